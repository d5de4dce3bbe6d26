"""What the fault tests share: their size, a quick way to act, and what the agent takes up."""

import contextlib
import json
import os
import signal
import sqlite3
from typing import NamedTuple

import psutil

from tests.node import eventually

KILLS = int(os.environ.get("HEALTHCTL_KILLS", 20))
RUNS = int(os.environ.get("HEALTHCTL_RUNS", 4000))


def xid(bus, number=79):
    return f"NVRM: Xid (PCI:0000:{bus:02x}:00): {number}, pid=7, name=python, trouble"


def act(node, name, **action):
    """The receipt for an operator's action, without the cost of a command."""
    reply = node.request(f"/v1/{name}", "POST", body=json.dumps({"who": "test", "why": "test", **action}))[1]
    *_, last, _ = reply.split("\n")
    return json.loads(last)["result"]


def warnings(node):
    """The reasons that the agent gives about itself."""
    return sorted(finding["reason"] for finding in node.report().get("agent", {}).get("findings", []))


def reload(node):
    seen = node.log().count("reloaded the config")
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: node.log().count("reloaded the config") > seen)


def launcher(node):
    (process,) = eventually(
        lambda: [p for p in psutil.Process(node.agent.pid).children() if p.status() != psutil.STATUS_ZOMBIE]
    )
    return process


def ask_database(node, query):
    with contextlib.closing(sqlite3.connect(node.state_dir / "state.sqlite", timeout=30)) as database:
        return [row[0] for row in database.execute(query)]


class Footprint(NamedTuple):
    memory_kib: int  # what the agent and its launcher have allocated and touched
    descriptors: int
    series: int
    files: int
    disk_kib: int


def footprint(node):
    """Taken at rest: a child or a zombie that stays fails here."""
    agent = psutil.Process(node.agent.pid)
    series = sum(not line.startswith("#") for line in node.request("/metrics")[1].splitlines())
    # The fork server, and beside the event loop the thread that writes the log.
    eventually(lambda: len(agent.children(recursive=True)) == 1 and agent.num_threads() == 2)
    eventually(lambda: agent.status() == psutil.STATUS_SLEEPING)  # it has closed what its clients closed
    family = [agent, *agent.children()]
    files = [path for top in (node.state_dir, node.socket.parent) for path in top.rglob("*")]
    return Footprint(
        sum(memory.rss - memory.shared for memory in (p.memory_info() for p in family)) >> 10,
        sum(process.num_fds() for process in family),
        series,
        len(files),
        sum(path.stat().st_size for path in files) >> 10,
    )
