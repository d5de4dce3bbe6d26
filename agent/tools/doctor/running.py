"""The running agent: that it answers, has the config on disk, and sees the mounts that a job sees."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from typing import Any

import msgspec

from agent.config.build import Document
from agent.config.files import merge
from agent.errors import error_text
from agent.state import keys
from agent.state.silences import Silence
from agent.state.store import Store
from agent.tools.doctor.notes import Look, Note, fault
from agent.tools.doctor.site import Site
from checks import Finding, Skip, Summary
from checks.readers.mounts import Mount, mount_holding
from decoding import decode

NO_AGENT = fault(
    "NO_AGENT",
    "No agent answers on the socket.",
    "Run systemctl start healthctl. If that fails, see journalctl -u healthctl.",
)
NOT_RELOADED = fault(
    "NOT_RELOADED",
    "The config on disk is not the one that the agent runs on.",
    "Run systemctl reload healthctl.",
    "warn",
)
OTHER_VIEW = fault(
    "OTHER_VIEW",
    "The agent sees another mount on a checked path than a job does.",
    "Take Protect*, Private* and *Paths settings out of the unit: see systemctl cat healthctl.",
)

_CREDENTIALS = struct.Struct("iII")


class Agent(msgspec.Struct):
    pid: int  # 0 if it is in another PID namespace
    checks: list[dict[str, Any]]
    silences: list[Silence]


def ask(site: Site, look: Look) -> Agent | str:
    """The agent's latest report, or why there is none."""
    look(f"the agent at {site.socket}")
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            # The peer of an activated socket is systemd, but the reply's sender is the agent.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
            connection.settimeout(site.seconds / 2)
            connection.connect(site.socket)
            connection.sendall(b"GET /v1/report HTTP/1.0\r\n\r\n")
            reply, sender, _, _ = connection.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
            while more := connection.recv(1 << 16):
                reply += more
        report = decode(reply.partition(b"\r\n\r\n")[2])
        checks, silences = report["checks"], msgspec.convert(report.get("silences", []), list[Silence])
        return Agent(_CREDENTIALS.unpack(sender[0][2])[0] if sender else 0, checks, silences)
    except OSError as error:
        return error_text(error)
    except (ValueError, LookupError, TypeError):
        return "its reply is not a report"


def examine_agent(site: Site, look: Look) -> Iterator[Note]:
    if isinstance(agent := ask(site, look), str):
        hint = "; to examine the node's agent, run this as root" if os.geteuid() else ""
        yield NO_AGENT(site.socket, f"no answer from the agent at {site.socket}: {agent}{hint}")
        return
    for check in agent.checks:
        if check["type"] == "agent":
            yield from (msgspec.convert(f, Finding) for f in check["findings"] if f["code"] == "AGENT")
    look(site.paths.state_dir)
    in_use = Store(site.paths.state_dir).get(keys.LAST_GOOD_CONFIG, list[Document])
    if in_use is not None and site.documents is not None and merge(in_use)[0] != merge(site.documents)[0]:
        yield NOT_RELOADED("config", "the config on disk is not the one that the agent runs on")
    silenced = ", ".join(silence.target for silence in agent.silences)
    yield Summary(f"pid {agent.pid} answers at {site.socket}" + (silenced and f"; silenced: {silenced}"))


def examine_mounts(site: Site, look: Look) -> Iterator[Note]:
    if not site.watched_paths:
        yield Skip("no check watches a mount")
        return
    if isinstance(agent := ask(site, look), str) or not agent.pid:
        yield Skip("the agent's process was not found")
        return
    look("the mount tables")
    slurmd = _slurmd()
    witness = "slurmd" if slurmd else "this shell"
    agents, jobs = _table(str(agent.pid)), _table(slurmd or "self")
    for path in site.watched_paths:
        seen, real = (_describe(mount_holding(table, path)) for table in (agents, jobs))
        if seen != real:
            yield OTHER_VIEW(path, f"for the agent {path} is on {seen}, but for {witness} on {real}")
    yield Summary(f"the agent sees {', '.join(site.watched_paths)} as {witness} does")


def _describe(mount: Mount | None) -> str:
    if mount is None:
        return "nothing"
    return f"{mount.source} at {mount.point} ({mount.fstype} {mount.device}, {'ro' if mount.read_only else 'rw'})"


def _table(pid: str) -> bytes:
    with open(f"/proc/{pid}/mountinfo", "rb") as file:
        return file.read()


def _slurmd() -> str:
    """Jobs get their mounts from it. One in a container is not this node's."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
            ours = file.read() == b"slurmd\n" and os.stat(f"/proc/{pid}").st_uid == 0
            if ours and os.readlink(f"/proc/{pid}/ns/pid") == os.readlink("/proc/self/ns/pid"):
                return pid
    return ""
