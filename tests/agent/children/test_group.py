import asyncio
import math
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from agent.children.allowance import Allowance
from agent.children.group import ChildGroup
from agent.children.launcher import _BOOT, Launcher
from agent.children.leases import Leases, Note
from checks import ProbeError
from tests.agent.children.subjects import act, descriptors, mistyped, take
from tests.node import eventually


@pytest.fixture
def run(tmp_path):
    """Run `scenario(children)`, where `children(seconds)` gives a probe's children."""

    def run(scenario):
        async def main():
            launcher = Launcher()

            leases = Leases(str(tmp_path))

            def children(seconds=30, limit=math.inf, slack=0):
                now = time.monotonic()
                return ChildGroup(
                    launcher, leases, "test", None, Allowance(now + seconds, now + limit, slack)
                )

            children.launcher = launcher
            await children().call(act, "warm up")
            try:
                return await scenario(children)
            finally:
                await launcher.shut_down()

        return asyncio.run(main())

    return run


def test_a_child_that_hangs_comes_back_as_data_and_is_gone(run):
    outcome = run(lambda children: children().call(act, "hang", timeout=1.5))
    assert (outcome.end, outcome.step, outcome.value) == ("timeout", "hang", 1)
    assert outcome.diagnosis.state == "S"
    eventually(lambda: not psutil.pid_exists(outcome.diagnosis.pid))


def test_a_child_is_asked_for_its_stack(run):
    async def scenario(children):
        child = await children().start(act, "hang")
        while child.step != "hang":
            await child.wait(0.02)
        await child.diagnose(1)
        return await child.stop()

    assert "in act" in run(scenario).diagnosis.stack


def test_a_child_holds_only_its_own_streams_channel_and_lease(run, tmp_path):
    folder, *held = run(lambda children: children().call(descriptors, None, lease="thing")).value
    assert folder == "/"
    assert sorted(
        link.split(":")[0].split("-")[0] for link in held if not link.startswith(("/proc", str(tmp_path)))
    ) == [
        "/dev/null",
        *["pipe"] * 3,
    ]
    assert sum(link.startswith(f"{tmp_path}/thing") for link in held) == 1


def test_a_result_of_the_wrong_type_is_the_check_s_crash(run):
    assert run(lambda children: children().call(mistyped, None)).failure("x").marker == "CHECK_ERROR[CRASHED]"


def test_a_program_s_output_is_capped_and_its_stragglers_are_killed(run):
    script = "sleep 600 & echo $!; head -c 1000000 /dev/zero; echo last >&2; exit 7"
    outcome = run(lambda children: children().execute(["sh", "-c", script], keep_bytes=100))
    assert (outcome.end, outcome.exit_code, len(outcome.stdout), outcome.stderr) == ("done", 7, 100, "last\n")
    straggler = int(outcome.stdout.split()[0])
    eventually(lambda: not psutil.pid_exists(straggler) or psutil.Process(straggler).status() == "zombie")


def test_a_missing_program_is_named(run):
    outcome = run(lambda children: children().execute(["no-such-program"]))
    assert (outcome.end, outcome.error) == ("unstarted", "no-such-program: No such file or directory")


def test_one_child_serves_all_healthy_devices(run):
    outcomes = run(lambda children: children().survey(act, {f"d{n}": "fine" for n in range(8)}))
    assert {outcome.end for outcome in outcomes.values()} == {"done"}
    assert len({outcome.value for outcome in outcomes.values()}) == 1


@pytest.mark.parametrize(("what", "end"), [("hang", "timeout"), ("segfault", "crashed"), ("raise", "raised")])
def test_one_bad_device_hides_none_of_the_rest(run, what, end):
    outcomes = run(
        lambda children: children().survey(act, {"a": "fine", "b": what, "c": "fine", "d": "fine"}, timeout=3)
    )
    assert [outcome.end for outcome in outcomes.values()] == ["done", end, "done", "done"]
    assert outcomes["b"].step == what


def test_a_probe_within_its_deadline_is_waited_for(run):
    async def scenario(children):
        return await asyncio.gather(*(children().call(act, "nap", lease="thing") for _ in range(2)))

    assert [outcome.end for outcome in run(scenario)] == ["done", "done"]


def test_time_spent_waiting_for_a_lease_is_not_the_resource_s_and_turns_come_in_order(run):
    async def scenario(children):
        order = []

        async def probe(number):
            outcome = await children(2).call(take, 0.8, lease="thing")
            order.append((number, outcome.end))

        first, second = asyncio.create_task(probe(1)), asyncio.create_task(probe(2))
        await first
        await asyncio.gather(second, probe(3))
        return order

    assert run(scenario) == [(1, "done"), (2, "done"), (3, "done")]


def test_a_survey_that_waited_for_another_still_takes_one_child(run):
    async def scenario(children):
        return await asyncio.gather(*(children().survey(take, {"a": 0.1, "b": 0, "c": 0}) for _ in range(2)))

    assert [len({outcome.value for outcome in found.values()}) for found in run(scenario)] == [1, 1]


@pytest.mark.parametrize(("slack", "end"), [(1, "done"), (0, "cut")])
def test_a_device_that_waited_for_a_slow_one_gets_its_own_time_or_no_verdict(run, slack, end):
    outcomes = run(lambda children: children(3, slack=slack).survey(take, {"a": 1, "b": 2}))
    assert [outcome.end for outcome in outcomes.values()] == ["done", end]


def test_devices_that_are_probed_apart_keep_their_turn(run):
    async def scenario(children):
        async def ended():
            await children(3, slack=1).survey(take, {"a": 1, "b": 1})
            return time.monotonic()

        return await asyncio.gather(ended(), ended())

    first, second = run(scenario)
    assert second - first > 1.2, "the second had to start on its own, and to split in its turn"


def test_a_probe_that_is_cut_short_or_never_has_its_turn_is_not_hung(run):
    async def scenario(children):
        return await asyncio.gather(
            children(limit=1).call(act, "hang", lease="thing"),
            children(limit=0.4).call(act, "fine", lease="thing"),
        )

    cut, waited = run(scenario)
    assert (cut.hung, waited.hung) == (False, False)
    assert "cut short" in cut.failure("x").detail
    assert "never started, since a probe of test had its turn first" in waited.failure("x").detail


def test_a_child_that_was_stopped_early_is_not_stuck_before_its_own_deadline(tmp_path):
    leases = Leases(str(tmp_path))
    lease = leases.try_take("thing", Note("earlier"), time.monotonic() + 60)
    with subprocess.Popen(["sleep", "600"], pass_fds=[lease.descriptor]) as slow:
        lease.note(slow.pid, "statvfs")
        lease.abandon(overdue=False)
        holder = leases.holder("thing")
        slow.kill()
    assert not holder.stuck


@pytest.mark.parametrize("then", ["exit 0", "sleep 600"])
@pytest.mark.parametrize("as_load", [False, True])
def test_a_daemon_that_a_program_leaves_behind_keeps_no_lease(run, tmp_path, then, as_load):
    script = ["sh", "-c", f"setsid sh -c 'echo $$; exec sleep 600' & sleep 0.3; {then}"]

    async def scenario(children):
        group = children()
        async with group.lease("thing" if as_load else "other"):
            return await group.execute(script, lease="thing", timeout=1)

    daemon = psutil.Process(int(run(scenario).stdout))
    try:
        eventually(lambda: Leases(str(tmp_path)).holder("thing") is None, 5)
        assert daemon.status() != "zombie"
    finally:
        daemon.kill()


def test_a_stopped_program_takes_along_what_it_runs_under_timeout(run):
    script = ["sh", "-c", "timeout 600 sh -c 'echo $$; exec sleep 600'; true"]
    pid = int(run(lambda children: children().execute(script, timeout=0.7)).stdout)
    eventually(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie", 5)


def test_children_do_not_inherit_protection_from_the_oom_killer(run):
    score = Path("/proc/self/oom_score_adj")
    before = score.read_text()
    try:
        score.write_text("-900")
    except PermissionError:
        pytest.skip("lowering the score needs CAP_SYS_RESOURCE")
    try:
        assert run(lambda children: children().execute(["cat", str(score)])).stdout == "0\n"
    finally:
        score.write_text(before)


def test_a_probe_that_was_just_killed_is_not_taken_for_a_stuck_one(run):
    async def scenario(children):
        probe = asyncio.create_task(children().call(act, "hang", lease="thing"))
        await asyncio.sleep(0.2)
        probe.cancel()
        await asyncio.wait([probe])
        return await children().call(act, "fine", lease="thing")

    assert run(scenario).end == "done"


def test_a_stuck_probe_keeps_its_lease_for_exactly_as_long_as_it_lives(run, tmp_path):
    lease = Leases(str(tmp_path)).try_take(
        "thing", Note("earlier", since=time.monotonic()), time.monotonic() + 60
    )
    with subprocess.Popen(["sleep", "600"], pass_fds=[lease.descriptor]) as stuck:
        lease.note(stuck.pid, "statvfs")
        lease.abandon()

        async def scenario(children):
            held = await children().survey(act, {"thing": "fine", "other": "fine"})
            with pytest.raises(ProbeError, match=r"BUSY.*earlier is stuck"):
                async with children().lease("thing"):
                    pass
            stuck.kill()
            stuck.wait()
            return held, await children().call(act, "fine", lease="thing")

        try:
            held, after = run(scenario)
        finally:
            stuck.kill()
    assert (held["thing"].end, held["thing"].step, held["thing"].diagnosis.pid) == (
        "stuck",
        "statvfs",
        stuck.pid,
    )
    assert held["other"].end == after.end == "done"


def test_a_lease_that_a_frozen_healthctl_keeps_is_never_blamed_on_the_resource(run, tmp_path):
    kept = Leases(str(tmp_path)).try_take("thing", Note("earlier"), time.monotonic() - 2)
    with subprocess.Popen(["true"]) as finished:
        kept.note(finished.pid, "statvfs")
    outcome = run(lambda children: children().call(act, "fine", lease="thing"))
    kept.release()
    assert (outcome.hung, f"healthctl process {os.getpid()}" in outcome.error) == (False, True)


def test_a_killed_launcher_costs_the_probes_in_flight_and_is_replaced(run):
    async def scenario(children):
        child = await children().start(act, "hang")
        while child.step != "hang":
            await child.wait(0.02)
        os.kill(psutil.Process(child.pid).ppid(), signal.SIGKILL)
        await child.wait(20)
        return child.outcome(), await children().call(act, "fine")

    lost, after = run(scenario)
    assert (lost.end, lost.error, after.end) == ("crashed", "the probe launcher died", "done")


def test_a_launcher_that_is_slow_to_start_is_not_replaced(run, monkeypatch):
    busy = "import time\nwhile time.process_time() < 0.3: pass\n"
    monkeypatch.setattr("agent.children.launcher._BOOT", busy + _BOOT)
    monkeypatch.setattr("agent.children.launcher._FROZEN_AFTER", 0.05)

    async def scenario(children):
        first = await children().start(act, "fine")
        await first.wait(0.1)
        return await children().call(act, "fine"), await first.wait(30) and first.outcome()

    assert [outcome.end for outcome in run(scenario)] == ["done", "done"]


def test_a_frozen_launcher_is_never_blamed_on_the_resource_and_is_replaced(run, monkeypatch):
    async def scenario(children):
        child = await children().start(act, "hang")
        while child.step != "hang":
            await child.wait(0.02)
        server = psutil.Process(child.pid).ppid()
        await child.stop()
        os.kill(server, signal.SIGSTOP)
        frozen = await children().call(act, "fine", timeout=0.3)
        monkeypatch.setattr("agent.children.launcher._FROZEN_AFTER", 0.1)
        return frozen, await children().call(act, "fine")

    frozen, after = run(scenario)
    assert (frozen.end, frozen.hung, after.end) == ("unstarted", False, "done")
