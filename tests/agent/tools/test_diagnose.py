"""`healthctl diagnose` on real processes, which the node's /proc links to."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.tools import diagnose as hung_jobs
from checks.readers.processes import inspect
from tests.node import eventually

SLEEP = ["sleep", "600"]
SPIN = ["sh", "-c", "while :; do :; done"]
# A worker thread stays in state D, since its spawned child blocks on a FIFO before it can exec.
STUCK_THREAD = """
import ctypes, sys, threading, time
libc, actions = ctypes.CDLL(None), ctypes.create_string_buffer(256)
libc.posix_spawn_file_actions_addopen(actions, 0, sys.argv[1].encode(), 0, 0)
argv = (ctypes.c_char_p * 2)(b"true")
threading.Thread(target=libc.posix_spawnp, args=(None, b"true", actions, None, argv, None)).start()
time.sleep(600)
"""


@pytest.fixture
def start(node):
    def end(process):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    with contextlib.ExitStack() as processes:

        def start(argv, **variables):
            environment = {"PATH": os.environ["PATH"], **{k: str(v) for k, v in variables.items()}}
            process = subprocess.Popen(argv, env=environment, start_new_session=True)
            processes.callback(end, process)
            (node.procfs / str(process.pid)).symlink_to(f"/proc/{process.pid}")
            return process.pid

        yield start


def diagnose(node, *arguments):
    done = node.healthctl("diagnose", "--json", "--watch", "0.4", *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_it_finds_a_jobs_ranks_and_names_the_one_that_differs(node, start):
    start(SLEEP, SLURM_JOB_ID=42, SLURM_PROCID=0)  # the launcher
    start(SLEEP, SLURM_JOB_ID=421, RANK=0)
    ranks = [
        start(SPIN if rank == 1 else SLEEP, SLURM_JOB_ID=42, SLURM_PROCID=0, RANK=rank) for rank in range(3)
    ]
    report = diagnose(node, "--job", 42)
    assert len(report["processes"]) == 4
    assert report["suspects"] == [ranks[1]]
    assert report["conclusion"].startswith(
        f"rank 1 (pid {ranks[1]}) is spinning while the other 2 are waiting"
    )


def test_one_thread_in_state_d_makes_its_process_the_suspect(node, start):
    os.mkfifo(node.root / "fifo")
    stuck = start([sys.executable, "-S", "-c", STUCK_THREAD, node.root / "fifo"])
    tasks = f"/proc/{stuck}/task"
    eventually(
        lambda: any(inspect(tid, tasks).state == "D" for tid in os.listdir(tasks) if tid != str(stuck))
    )
    report = diagnose(node, start(SLEEP), stuck, 0)
    assert [process["hang"] for process in report["processes"]] == ["waiting", "driver"]
    assert (report["suspects"], report["gone"]) == ([stuck], [0])
    assert report["findings"] is None


@pytest.mark.slow
def test_a_stopped_process_is_shown_beside_the_nodes_findings_and_gets_no_signal(node, start):
    node.configure(f"[checks.vast]\npath = '{node.root}/share'")
    node.serve()
    pid = start(SLEEP, RANK=3)
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: inspect(pid).state == "T")
    text = node.healthctl("diagnose", "--watch", "0.1", pid).stdout
    assert f"rank 3 (pid {pid}) is stopped" in text
    now, _, earlier = text.partition("In the last 24 h")
    assert "FAIL VAST_NOT_READY[" in now
    assert "FAIL VAST_NOT_READY[" in earlier
    with open(f"/proc/{pid}/status") as file:
        status = dict(line.rstrip("\n").split(":\t", 1) for line in file)
    assert (status["State"][0], int(status["ShdPnd"], 16), int(status["SigPnd"], 16)) == ("T", 0, 0)


def test_an_environment_that_cannot_be_read_does_not_hang_it(node, monkeypatch):
    monkeypatch.setattr(hung_jobs, "_READ_SECONDS", 0.2)
    for folder in ("proc/7", "proc/7/task/7"):
        node.write(f"{folder}/stat", "7 (python) D" + " 0" * 20)
        node.write(f"{folder}/wchan", "rpc_wait_bit_killable")
    os.mkfifo(node.procfs / "7/environ")
    [process] = hung_jobs.examine([7], str(node.procfs), 0.01)
    os.close(os.open(node.procfs / "7/environ", os.O_RDWR))
    assert (process.rank, process.doing) == (None, "stuck in a file system")


def test_ranks_that_are_all_alike_give_no_suspect():
    ranks = [hung_jobs.Process(rank, "python", "spinning", "R", "", 1, rank, "RANK") for rank in range(4)]
    loaders = [
        hung_jobs.Process(9 + rank, "pt_data", "waiting", "S", "", 0, rank, "RANK") for rank in range(4)
    ]
    conclusion = hung_jobs.conclude(ranks + loaders)
    assert not conclusion.suspects
    assert "4 spinning." in conclusion.text


@pytest.mark.parametrize(("arguments", "words"), [([], "either PIDs or --job"), (["--job", "7"], "of job 7")])
def test_nothing_to_look_at_is_a_usage_error(node, arguments, words):
    done = node.healthctl("diagnose", *arguments)
    assert done.returncode == 3
    assert words in done.stderr


@given(st.text(), st.integers(0, 10**6))
def test_the_rank_is_found_among_any_other_variables(noise, rank):
    environment = f"A={noise.replace(chr(0), '')}\0LOCAL_RANK=1\0SLURM_PROCID=2\0RANK={rank}\0"
    assert hung_jobs.rank_in(environment) == ("RANK", rank)
