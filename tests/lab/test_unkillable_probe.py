"""A mount whose callers survive SIGKILL costs its own check's verdict, and nothing else."""

import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.node import HEALTHCTL, eventually, markers

TIMEOUT = 3
HUNG = "VAST_NOT_READY[HUNG]"


@pytest.fixture
def node(node, hung_mount):
    node.procfs = Path("/proc")
    (node.root / "local").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100g", "local", node.root / "local"], check=True)
    node.configure(
        f"""[checks.vast]
        path = "{hung_mount.path}"
        expected_fstypes = ["{hung_mount.fstype}"]
        probe_timeout_seconds = {TIMEOUT}
        [checks.disk]
        paths = ["{node.root}/local"]""",
        agent="autodetect = false\ninterval_seconds = 1",
    )
    yield node
    subprocess.run(["umount", "--lazy", node.root / "local"], check=True)


def callers():
    """The processes that wait for the hung mount."""
    waiting = []
    for pid in psutil.pids():
        try:
            if Path(f"/proc/{pid}/wchan").read_text() == "request_wait_answer":
                waiting.append(pid)
        except (FileNotFoundError, ProcessLookupError):
            continue
    return waiting


def test_check_says_hung_and_ends_a_command_substitution_on_time(node):
    shell = subprocess.Popen(
        ["sh", "-c", f'out=$({HEALTHCTL} check vast 2>&1); status=$?; echo "$out exit $status"'],
        env=node.env,
        stdout=subprocess.PIPE,
        text=True,
    )
    # Timed from the probe's first call: how long Python takes to start depends on the machine's load.
    stuck = eventually(callers)
    started = time.monotonic()
    output = shell.communicate(timeout=60)[0]
    assert time.monotonic() - started < TIMEOUT + 1
    assert HUNG in output
    assert output.endswith("exit 2\n")
    assert callers() == stuck


def test_200_gate_requests_leave_one_stuck_probe_while_the_rest_carries_on(node):
    node.serve()
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(node.gate, ["prolog", "validate"] * 100))
    assert {reply.partition(":")[0] for reply in replies} == {f"DENY {HUNG}"}
    assert len(callers()) == 1
    assert node.metric("probes_stuck", check="vast") == 1

    last_run = node.metric("check_last_run_timestamp_seconds", check="disk")
    eventually(lambda: node.metric("check_last_run_timestamp_seconds", check="disk") > last_run)
    assert node.report()["disk"]["status"] == "pass"
    assert node.request("/healthz")[0] == 200
    assert node.stop() == 0
    assert len(callers()) == 1


def test_neither_a_restart_nor_a_local_run_adds_a_second_probe(node):
    assert HUNG in node.serve().gate()
    stuck = callers()
    node.stop()
    assert markers(node.check("vast", "--local")) == [HUNG]
    assert HUNG in node.serve().gate()
    assert callers() == stuck


def test_probing_resumes_once_the_stuck_probe_has_gone(node, hung_mount):
    assert HUNG in node.serve().gate()
    hung_mount.release()
    eventually(lambda: "NOT_MOUNTED" in node.gate())
    eventually(lambda: node.metric("probes_stuck", check="vast") == 0)
