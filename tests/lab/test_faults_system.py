"""A clock that jumps, reloads under load, a launcher that dies, and no processes or descriptors left."""

import concurrent.futures
import contextlib
import itertools
import random
import signal
import threading
import time

import psutil
import pytest

from tests.lab.faults import KILLS, act, ask_database, footprint, launcher, reload, warnings, xid
from tests.node import eventually
from tests.share import Share
from tests.standins.system import System
from tests.standins.tray import install_tray

YEAR = 365 * 86400


@contextlib.contextmanager
def asked_without_pause(node, *gates):
    """Gives each gate's answers, which are complete after the block."""
    answers, done = {gate: [] for gate in gates}, threading.Event()

    def ask(gate):
        while not done.is_set():
            answers[gate].append(node.gate(gate))

    with concurrent.futures.ThreadPoolExecutor(len(gates)) as pool:
        askers = [pool.submit(ask, gate) for gate in gates]
        try:
            yield answers
        finally:
            done.set()
        for asker in askers:
            asker.result()


def gists(answers):
    return {answer.partition(":")[0] for answer in answers}


@pytest.mark.parametrize("jump", [-10 * YEAR, 10 * YEAR])
def test_a_jump_of_the_clock_ends_no_fault_silence_or_drill_and_stops_no_probe(node, jump):
    system, share = System(node), Share(node)
    node.configure(f"{share.table}[checks.xid]", agent="autodetect = false\ninterval_seconds = 0.2")
    node.serve().log_kernel(xid(0x18))
    act(node, "silence", check="xid", seconds=3600)
    assert node.gate() == "ADMIT"

    system.skew_clock(jump)
    eventually(
        lambda: abs(node.metric("check_last_run_timestamp_seconds", check="vast") - time.time()) > YEAR
    )
    assert (node.gate(), node.metric("gate_open", gate="prolog")) == ("ADMIT", 1)
    assert node.request("/", tcp=True)[0] == 200
    act(node, "drill", seconds=3600)
    act(node, "silence", check="xid", seconds=1)

    system.skew_clock(-jump)
    node.stop(signal.SIGKILL)
    assert node.serve().gate().startswith("DENY MAINTENANCE[DRILL]")
    act(node, "drill")
    eventually(lambda: node.gate().startswith("DENY XID_ERROR[79]"))
    assert warnings(node) == []


def test_a_clock_that_is_far_ahead_for_a_while_costs_no_history(node):
    system = System(node)
    node.configure("[checks.xid]")
    act(node.serve(), "drill")
    kept = ask_database(node, "SELECT text FROM history")
    system.skew_clock(10 * YEAR)
    act(node, "drill")
    assert ask_database(node, "SELECT text FROM history")[: len(kept)] == kept


def test_reloads_under_load_neither_open_a_closed_gate_nor_close_an_open_one(node):
    share = Share(node)
    gates = (
        '[gates.sound]\nchecks = ["vast"]\nmax_age_seconds = 0\nerror_grace_seconds = 0\n'
        '[gates.faulty]\nchecks = ["xid"]\n'
    )

    def configure(number):
        """Every check's settings change, so each reload cancels the probes in flight."""
        timeout = f"timeout_seconds = {11 + number / 1e4}\n"
        node.configure(f"{share.table}{timeout}[checks.xid]\n{timeout}{gates}" + "oops" * (number % 7 == 6))

    configure(0)
    node.serve().log_kernel(xid(0x18))
    assert node.gate("faulty").startswith("DENY")
    before, chance = footprint(node), random.Random(9)
    with asked_without_pause(node, "sound", "faulty", "prolog", "validate") as answers:
        for number in range(1, 5 * KILLS):
            configure(number)
            node.agent.send_signal(signal.SIGHUP)
            time.sleep(chance.uniform(0, 0.05))
    assert gists(answers.pop("sound")) == {"ADMIT"}
    assert [gists(each) for each in answers.values()] == [{"DENY XID_ERROR[79]"}] * 3
    configure(0)
    reload(node)
    eventually(lambda: (node.gate("validate"), footprint(node).descriptors)[1] == before.descriptors)
    assert (warnings(node), "Traceback" in node.log()) == ([], False)


def test_a_launcher_killed_under_probes_is_never_blamed_on_the_hardware(node):
    install_tray(node)
    node.serve()
    before, chance = footprint(node), random.Random(9)
    with asked_without_pause(node, "validate", "prolog") as answers:
        for kills in itertools.count():
            if kills >= KILLS // 4 and any("launcher died" in answer for answer in answers["validate"]):
                break
            assert kills < 5 * KILLS, answers["validate"][-1:]
            victim = launcher(node)
            eventually(victim.children)
            time.sleep(chance.uniform(0, 0.05))
            victim.kill()
            eventually(lambda: not victim.is_running())  # noqa: B023
    assert gists(answers["prolog"]) == {"ADMIT"}
    assert ask_database(node, "SELECT text FROM history WHERE status = 'fail'") == []
    eventually(lambda: node.gate("validate") == "ADMIT")
    eventually(lambda: footprint(node).descriptors <= before.descriptors)


@pytest.mark.parametrize("lacking", ["processes", "processes and a launcher", "descriptors"])
def test_an_agent_that_can_start_no_probe_blames_no_hardware_and_still_sees_an_xid(node, lacking):
    tray, system = install_tray(node), System(node)
    agent = psutil.Process(node.serve().agent.pid)
    before, limit = footprint(node), agent.rlimit(psutil.RLIMIT_NOFILE)
    system.refuse_processes("processes" in lacking)
    if "launcher" in lacking:
        launcher(node).kill()
    if lacking == "descriptors":
        agent.rlimit(psutil.RLIMIT_NOFILE, (agent.num_fds() + 4, limit[1]))

    assert node.gate("validate").startswith("DENY CHECK_ERROR")
    assert node.gate() == "ADMIT"  # in grace
    report = node.report()
    assert {report[name]["status"] for name in ("gpu", "hbm", "nvme", "rdma", "vast")} == {"error"}
    assert [name for name, check in report.items() if check["status"] == "fail"] == []
    tray.log_xid(1, 79, "pid=7")
    assert node.gate().startswith("DENY XID_ERROR[79]")
    assert act(node, "clear", check="xid")["saved"]

    system.refuse_processes(False)
    agent.rlimit(psutil.RLIMIT_NOFILE, limit)
    assert node.gate("validate") == "ADMIT"
    assert (footprint(node).descriptors, "Traceback" in node.log()) == (before.descriptors, False)
