"""One agent on a whole tray, for HEALTHCTL_RUNS runs."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import time

import pytest

from agent.state import database, entries
from tests.lab.faults import RUNS, act, ask_database, footprint, launcher, reload, warnings
from tests.node import eventually
from tests.standins.tray import install_tray

pytestmark = pytest.mark.full

# Each request to one of these gates, or to validate, is a run. The first starts no child.
# Memory is given back after a run on an interval, so one check has a short one.
GATES = """
[checks.kernel]
interval_seconds = 0.5
[gates.log]
checks = ["kernel"]
max_age_seconds = 0
[gates.share]
checks = ["vast", "kernel"]
max_age_seconds = 0
shared_grace_seconds = 0
"""
LAP = ["validate", *(["share"] + ["log"] * 19) * 5][:100]
MEMORY_SLACK_KIB = 1024  # 13 bytes a run, at 100,000 runs
DISK_SLACK_KIB = 64


def faults(tray):
    """Each as its check, its marker, what causes it and what mends it."""
    node, gpus, share, drive, port = tray.node, tray.gpus, tray.share, tray.drives[1], tray.ports[2]
    memory_error = "EDAC MC0: 1 UE memory read error on DIMM_A1 (channel:0 slot:0 page:0x1 offset:0x0)"
    return [
        ("xid", "XID_ERROR[79]", lambda: tray.log_xid(1, 79, f"pid={node.sequence}"), lambda: None),
        ("vast", "VAST_NOT_READY[NOT_MOUNTED]", share.unmount, share.mount),
        ("kernel", "KERNEL_FAULT[MEMORY_UNCORRECTED]", lambda: node.log_kernel(memory_error), lambda: None),
        ("nvme", "NVME_", lambda: drive.set(critical_warning=4), lambda: drive.set(critical_warning=0)),
        ("hbm", "HBM_", lambda: gpus.set(2, remap_failed=1), lambda: gpus.heal(2)),
        ("rdma", "RDMA_", port.down, port.up),
        ("gpu", "CHECK_ERROR[CRASHED]", lambda: gpus.segfault(3, "Handle"), lambda: gpus.heal(3)),
        ("nvme", "NVME_", drive.unplug, drive.plug),
    ]


@contextlib.contextmanager
def asking(node):
    """A function that asks a gate on one open connection, for a fraction of http.client's cost."""
    with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
        connection.connect(str(node.socket))

        def ask(gate):
            connection.sendall(f"GET /gate/{gate} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
            while replies.readline().strip():
                pass
            return replies.readline().decode().strip()

        yield ask


def fill_history(node):
    """History and its routine events grow until their bounds, so start there."""
    event = entries.HistoryEntry(time.time(), "status", "vast", text="x" * 300)
    routine = entries.HistoryEntry(time.time(), "job", "start", text="x" * 500, job="0", routine=True)
    with contextlib.closing(database.connect(str(node.state_dir), create=True)) as connection:
        database.write(connection, {}, [event] * entries.ROWS + [routine] * entries.ROUTINE_ROWS)


@pytest.mark.timeout(400 + RUNS // 10)
def test_nothing_grows_while_faults_come_and_go(node):
    tray = install_tray(node)
    tray.configure(GATES)
    fill_history(node)
    node.serve()
    troubles, jobs = faults(tray), itertools.count(1)

    def run_job():
        answer = node.gate(job=(job := next(jobs)))
        node.request(f"/v1/epilog?job={job}", "POST")
        return answer

    def round_of_faults(ask):
        for check, marker, cause, mend in troubles:
            cause()
            assert ask("validate").startswith(f"DENY {marker}")
            assert run_job() != "ADMIT" or marker.startswith("CHECK_ERROR")
            node.request("/metrics", tcp=True)
            mend()
            assert act(node, "clear", check=check)["admits"]
            for gate in LAP:
                assert ask(gate) == "ADMIT"
            assert run_job() == "ADMIT"
        node.request("/", tcp=True)
        reload(node)
        assert ask("validate") == "ADMIT"

    rounds, prints = -(-RUNS // (len(troubles) * len(LAP))), []
    with asking(node) as ask:
        for number in range(1, rounds + 1):
            round_of_faults(ask)
            if number == 2:  # the one that is measured must live long, so kill its forerunner
                launcher(node).kill()
                ask("validate")
            if number >= 3 and (number in (3, rounds) or number % (rounds // 10 + 1) == 0):
                last_run = node.report()["kernel"]["run_id"]
                eventually(lambda before=last_run: node.report()["kernel"]["run_id"] != before)
                prints.append(footprint(node))
                print(f"after {number * len(troubles) * len(LAP)} runs: {prints[-1]}", flush=True)

    first, last = prints[len(prints) // 4], prints[-1]
    assert first is not last, "HEALTHCTL_RUNS is too small to show growth"
    assert last.memory_kib <= first.memory_kib + MEMORY_SLACK_KIB
    assert last.disk_kib <= first.disk_kib + DISK_SLACK_KIB
    assert (last.descriptors, last.series, last.files) == (first.descriptors, first.series, first.files)
    assert ask_database(node, "SELECT count(*) FROM history") == [entries.ROWS]
    assert (warnings(node), "Traceback" in node.log()) == ([], False)


SPIN = "while True: pass"
WRITE = """import os, sys
file = os.open(sys.argv[1], os.O_WRONLY | os.O_CREAT)
while True:
    os.pwrite(file, bytes(32 << 20), 0)
    os.fsync(file)
"""


@pytest.mark.timeout(400 + RUNS // 10)
def test_a_healthy_node_under_cpu_and_io_load_is_never_denied(node):
    tray = install_tray(node)
    tray.configure(agent="interval_seconds = 1")
    node.serve()
    loads = [[SPIN]] * 2 * len(os.sched_getaffinity(0))
    loads += [[WRITE, folder / "load"] for folder in (tray.share.path, node.state_dir)]
    with contextlib.ExitStack() as running:
        for load in loads:
            running.callback(running.enter_context(subprocess.Popen([sys.executable, "-c", *load])).kill)
        for job in range(1, 20 + RUNS // 1000):
            assert (node.gate("validate"), node.gate(job=job)) == ("ADMIT", "ADMIT")
    assert ask_database(node, "SELECT text FROM history WHERE status IN ('fail', 'error', 'deny')") == []
