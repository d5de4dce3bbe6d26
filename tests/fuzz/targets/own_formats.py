"""What healthctl wrote itself, after a disk, a network or a child has had it."""

import asyncio
import contextlib
import fcntl
import io
import json
import sqlite3
import tempfile
import types
from pathlib import Path
from unittest import mock

from agent.children import leases
from agent.children.child import RunningChild
from agent.children.protocol import Work
from agent.daemon.http import listeners, routes
from agent.engine import configuration
from agent.errors import UsageError
from agent.gates.grace import GraceFiles
from agent.gates.operators import Action
from agent.state import database, entries
from agent.state.overrides import Overrides
from agent.state.store import Store
from agent.tools import client
from agent.tools.fleet import asking
from agent.tools.install import setup
from agent.tools.report import exports
from agent.tools.report.merge import merge
from agent.tools.snapshots import file as snapshot_file
from agent.tools.snapshots.replay import replay
from checks.contract.judging import plain
from decoding import decode
from tests.agent.tools.report.results import leave, stage
from tests.fuzz.targets.registry import as_file, target, text
from tests.node import REPOSITORY


def _one_check_each():
    whole = json.loads((REPOSITORY / "examples/snapshots/gb300-failing.json").read_text())
    del whole["sha256"]
    for check in whole["checks"]:
        name = check["result"]["name"]
        table = {"agent": {"autodetect": False}, "checks": {name: whole["config"]["checks"].get(name, {})}}
        yield json.dumps(whole | {"checks": [check], "history": [], "config": table}, separators=",:")


@target(*_one_check_each())
def snapshots(data):
    with contextlib.suppress(UsageError):
        taken = snapshot_file.parse(data)
        plain(replay("-", taken, configuration.build([("-", taken.config)]), only=[], as_recorded=[]))


def _burn_in_result():
    with tempfile.TemporaryDirectory() as root:
        return (
            leave(Path(root), "n1", stage("nvme_fio", 1e9, 2e9, fails="bad")) / "burnin.json"
        ).read_bytes()


@target(_burn_in_result(), '{"schema": 1, "node": "n", "status": "pass", "checks": [], "gates": {}}')
def reports(data):
    asking.parse(data)
    with as_file(data, "burnin.json") as file:
        table = merge([str(file.parent)], [], 0.1)
    exports.as_html(table), exports.as_csv(table)


def _state_file():
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.closing(sqlite3.connect(f"{folder}/{database.FILE}")) as small:
            small.executescript("PRAGMA page_size = 512; VACUUM")
        with contextlib.closing(database.connect(folder, create=True)) as connection:
            database.write(connection, {"overrides": b"{}"}, [entries.HistoryEntry(4e9, "status", "xid")])
        return Path(folder, database.FILE).read_bytes()


@target(_state_file())
def state_file(data):
    with as_file(data, database.FILE) as file:
        store = Store(str(file.parent))
        Overrides.read(store)
        plain(asyncio.run(store.history(entries.Query())))


@target('["boot",{"verified":true,"troubled_since":1.5,"shared_failure":false}]', f"{'a' * 64}  /etc/a b\n")
def small_records(data):
    with as_file(data) as file:
        standing = GraceFiles(str(file.parent), "boot", writable=False).of(file.name)
        installed = setup._read_record(str(file))
    assert not standing.verified or b"true" in data
    assert all(digest in text(data) for digest in installed.values())


def _counts(step) -> list[int]:
    raise NotImplementedError


@target(
    '{"argument":0}\n{"step":"a","at":1.5}\n{"value":[1]}\n{"value":[1,2],"returned":true}\n',
    '{"raised":"OSError: a"}\n{"unstarted":"b"}\n',
)
def child_channel(data):
    """A library in a child can write anything there. How the pipe cuts it up makes no difference."""

    def outcome(*chunks):
        child = RunningChild(_counts, Work())
        for chunk in chunks:
            if child.running:
                child._take_messages(chunk)
        found = child.outcome()
        return plain([found.end, found.value, [name for name, _ in found.steps]])

    assert outcome(data) == outcome(data[: len(data) // 2], data[len(data) // 2 :])


@target('{"who": "root", "why": "a", "check": "xid", "subject": null, "seconds": 60}')
def request_bodies(data):
    async def read():
        return data

    with contextlib.suppress(UsageError):
        action = asyncio.run(routes.body(types.SimpleNamespace(read=read), Action))
        assert 0 <= action.seconds < float("inf")


def holder_with_note(data, deadline):
    with as_file(data) as file, open(file, "r+b") as held:
        leases._lock(held.fileno(), fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 0, deadline * 1000)
        return leases._holder_of(str(file))


@target('{"check":"vast","job":"42","since":1.5,"pid":7,"step":"stat /v","earlier_pids":[6],"owner":5}')
def lease_notes(data):
    """The lock says that a lease is taken, whatever a torn write has left of its note."""
    assert holder_with_note(data, 1 << 40).deadline == 1 << 40
    # An overdue one ends if the processes that its note names are gone.
    assert holder_with_note(data, 5) or decode(data[: leases._NOTE_BYTES], leases.Note).has_ended()


def exchange(request, reply):
    connection = types.SimpleNamespace(
        recv=lambda *_: reply[:1],
        sendall=lambda _: None,
        settimeout=lambda _: None,
        makefile=lambda _: io.BytesIO(reply),
    )
    with mock.patch.object(client, "_connect", return_value=contextlib.nullcontext(connection)):
        return client._exchange("", request, b"", None)


@target(
    'HTTP/1.0 200 OK\r\nServer: a\r\n\r\n{"step": "a"}\n{"result": {"status": "pass"}}\n',
    'HTTP/1.0 200 OK\r\n\r\n{"error": "no such check"}\n',
    "HTTP/1.0 404 Not Found\r\n\r\nno such gate\n",
)
def agent_replies(data):
    """Only a reply that says 200 gives a result."""
    for request in ("GET /v1/report", "POST /v1/run"):
        with contextlib.suppress(UsageError):
            exchange(request, data)
            assert b" 200" in data.partition(b"\n")[0]


@target("Bearer made-up", "bearer  made-up ", "Basic made-up")
def authorization(data):
    async def admitted(*_, **__):
        return None

    header = data.decode(errors="surrogateescape")
    server = types.SimpleNamespace(token=b"made-up", _routes=types.SimpleNamespace(handle=admitted))
    request = types.SimpleNamespace(path="/metrics", headers={"Authorization": header}, transport=None)
    if refusal := asyncio.run(listeners.TcpServer._handle(server, request)):
        assert (refusal.status, header == "Bearer made-up") == (401, False)
    else:
        assert (header[:7].lower(), header[7:].strip()) == ("bearer ", "made-up")
