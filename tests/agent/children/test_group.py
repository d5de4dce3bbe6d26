import asyncio
import os
import signal
import subprocess
import time

import psutil
import pytest

from agent.children.group import ChildGroup
from agent.children.launcher import _BOOT, Launcher
from agent.children.leases import Leases, Note
from checks import ProbeError
from tests.agent.children.subjects import act, descriptors, mistyped
from tests.node import eventually


@pytest.fixture
def run(tmp_path):
    """Run `scenario(children)`, where `children(seconds)` gives a probe's children."""

    def run(scenario):
        async def main():
            launcher = Launcher()

            def children(seconds=30):
                return ChildGroup(launcher, Leases(str(tmp_path)), "test", None, time.monotonic() + seconds)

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
