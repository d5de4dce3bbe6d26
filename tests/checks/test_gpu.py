import pytest

from checks import Clear, Outcome
from checks.gpu import CHECK
from checks.gpu.probe import Observation
from checks.readers.nvml import Failure
from checks.testing import Bench
from tests.checks.gpu_readings import at, board, found, gpu, hung, unopened


def seen(odd=None, **changes):
    return Observation(board(odd, **changes))


def test_healthy_gpus_pass_and_leave_the_memory_steady():
    bench = Bench(CHECK)
    first, second = bench.judge(seen()), bench.judge(seen(clock_events=0x117, temperature=80, pcie_width=8))
    assert (first.status, second.status) == ("pass", "pass")
    assert first.summary == "4 GPUs (NVIDIA H100), driver 580.65.06"
    assert first.memory == second.memory


def test_no_gpu_skips_unless_one_is_expected():
    assert Bench(CHECK).judge(seen(count=0)).status == "skip"
    assert Bench(CHECK, expected_count=0).judge(seen(count=0)).status == "skip"
    assert found(Bench(CHECK, named=True).judge(seen(count=0))) == [("fail", "MISSING", "")]
    [finding] = Bench(CHECK, expected_count=8).judge(seen()).findings
    assert str(finding) == "GPU_UNHEALTHY[MISSING]: the PCI bus shows 4 of 8 GPUs"


def test_a_gpu_that_is_gone_fails_across_a_reboot_until_cleared():
    bench = Bench(CHECK)
    bench.judge(seen())
    bench.reboot()
    verdict = bench.judge(seen({2: None}))
    assert found(verdict) == [("fail", "MISSING", at(2))]
    assert "3 of 4 GPUs (index 2, GPU-2, serial 1652)" in verdict.findings[0].detail
    assert bench.judge(seen({2: None}), clears=[Clear(at(1))]).status == "fail"
    assert bench.judge(seen({2: None}), clears=[Clear(f"0000{at(2).upper()}")]).status == "pass"
    assert bench.judge(seen({2: None})).status == "pass"


def test_losing_every_gpu_is_no_skip_and_their_return_heals():
    bench = Bench(CHECK)
    bench.judge(seen())
    assert found(bench.judge(seen(count=0))) == [("fail", "MISSING", at(number)) for number in range(4)]
    assert bench.judge(seen()).status == "pass"


def test_clearing_does_not_lower_a_configured_count():
    bench = Bench(CHECK, expected_count=4)
    bench.judge(seen())
    assert found(bench.judge(seen({2: None}), clears=[Clear()])) == [("fail", "MISSING", "")]


def test_a_renumbered_bus_is_no_loss_and_hides_none():
    bench = Bench(CHECK)
    bench.judge(seen())
    assert bench.judge(seen({n + 8: gpu(n + 8, uuid=f"GPU-{n}") for n in range(4)}, count=0)).status == "pass"
    [finding] = bench.judge(seen({n: gpu(n) for n in (0, 1, 3)}, count=0)).findings
    assert finding.reason == "MISSING"
    assert "GPU-2" in finding.detail


@pytest.mark.parametrize(
    ("outcome", "status", "reason"),
    [
        (unopened(1, "handle", 15), "fail", "LOST"),
        (unopened(1, "handle", 6), "fail", "LOST"),
        (unopened(1, "handle", 999), "fail", "LOST"),
        (unopened(1, "handle", 16), "fail", "RECOVERY_ACTION"),
        (unopened(1, "handle", 4), "error", "MISCONFIGURED"),
        (gpu(1, failures={"ECC mode": Failure(15, "GPU is lost")}), "fail", "LOST"),
        (gpu(1, failures={"recovery action": Failure(999, "?")}), "error", "NO_RESULT"),
        (Outcome("crashed", error="SIGSEGV"), "error", "CRASHED"),
    ],
)
def test_a_gpu_is_blamed_only_when_the_driver_blames_it(outcome, status, reason):
    bench = Bench(CHECK)
    bench.judge(seen())
    verdict = bench.judge(seen({1: outcome}))
    assert found(verdict) == [(status, reason, at(1))]
    assert status == "error" or "serial 1651" in verdict.findings[0].detail


@pytest.mark.parametrize(
    ("query", "code", "expected"),
    [
        ("init", 9, {("fail", "DRIVER_MISSING")}),
        ("init", 12, {("fail", "DRIVER_MISSING")}),
        ("init", 18, {("fail", "DRIVER_MISMATCH")}),
        ("init", 4, {("error", "MISCONFIGURED")}),
        ("init", 999, {("error", "NO_RESULT")}),
        ("handle", 999, {("error", "NO_RESULT")}),
    ],
)
def test_when_no_gpu_can_be_opened(query, code, expected):
    verdict = Bench(CHECK).judge(seen({number: unopened(number, query, code) for number in range(4)}))
    assert {(status, reason) for status, reason, _ in found(verdict)} == expected


@pytest.mark.parametrize(
    ("action", "repair"), [(1, "reset"), (2, "reset"), (3, "none"), (5, "none"), (42, "reset")]
)
def test_any_recovery_action_fails(action, repair):
    [finding] = Bench(CHECK).judge(seen({0: gpu(0, recovery_action=action)})).findings
    assert (finding.status, finding.reason, finding.repair) == ("fail", "RECOVERY_ACTION", repair)


def test_a_hang_is_an_error_until_it_has_lasted_a_minute():
    bench = Bench(CHECK)
    statuses = [bench.judge(seen({3: hung()})).status for _ in range(3)]
    assert statuses == ["error", "error", "fail"]
    assert found(bench.judge(seen({3: hung()}))) == [("fail", "HUNG", at(3))]
    assert bench.judge(seen()).status == "pass"
    assert bench.judge(seen({3: hung()})).status == "error"
    bench.reboot()
    assert bench.judge(seen({3: hung()}), after=9000).status == "error"


def test_a_probe_stuck_since_before_a_restart_counts_at_once():
    assert found(Bench(CHECK).judge(seen({3: hung(75, "stuck")}))) == [("fail", "HUNG", at(3))]


@pytest.mark.parametrize(
    "slow",
    [
        Outcome("timeout", steps=[("nvmlInit", 11)], seconds=11),
        Outcome("timeout", steps=[("nvmlInit", 4), ("NVML identity", 4), ("NVML state", 3)], seconds=11),
        Outcome("timeout", gpu(3).value, [("nvmlInit", 4), ("NVML links", 7)], seconds=11),
    ],
    ids=["to start", "to answer", "to close"],
)
def test_nvml_that_is_only_slow_never_blames_a_gpu(slow):
    bench = Bench(CHECK)
    for _ in range(5):
        [finding] = bench.judge(seen({3: slow})).findings
        assert (finding.status, finding.reason, finding.repair) == ("error", "TIMEOUT", "none")
    assert ("nvidia-persistenced" in finding.action) == (slow.step == "nvmlInit")


def test_a_start_of_nvml_that_survives_sigkill_is_a_hang():
    stuck = Outcome("stuck", steps=[("nvmlInit", 75)], seconds=75)
    assert found(Bench(CHECK).judge(seen({3: stuck}))) == [("fail", "HUNG", at(3))]


def test_a_child_that_never_reached_nvml_blames_no_gpu():
    bench = Bench(CHECK)
    assert {bench.judge(seen({3: Outcome("timeout", seconds=10)})).status for _ in range(5)} == {"error"}


@pytest.mark.parametrize(
    ("reading", "at_first", "lasting"),
    [
        ({"clock_events": 0x8}, "pass", ("fail", "SLOWDOWN")),
        ({"clock_events": 0x40}, "warn", ("fail", "SLOWDOWN")),
        ({"clock_events": 0x80}, "warn", ("fail", "SLOWDOWN")),
        ({"clock_events": 0x20}, "pass", ("warn", "HOT")),
        ({"temperature": 87}, "warn", ("warn", "HOT")),
        ({"memory_temperature": 95}, "warn", ("warn", "HOT")),
        ({"temperature_margin": 1, "slowdown_margin": -2}, "pass", None),
        ({"temperature_margin": 0, "slowdown_margin": -2}, "warn", ("warn", "HOT")),
        ({"temperature_margin": -2, "slowdown_margin": -2}, "warn", ("fail", "OVERHEATED")),
        ({"temperature_margin": -9}, "warn", ("warn", "HOT")),
        ({"temperature": 90}, "warn", ("fail", "OVERHEATED")),
    ],
)
def test_heat_and_slowdown_fail_only_when_they_last(reading, at_first, lasting):
    bench, strained = Bench(CHECK), seen({1: gpu(1, **reading)})
    assert bench.judge(strained).status == at_first
    assert bench.judge(seen(), after=100).status == "pass"
    assert bench.judge(strained, after=100).status == at_first
    assert found(bench.judge(strained, after=120)) == ([(*lasting, at(1))] if lasting else [])


@pytest.mark.parametrize(
    ("bit", "sum_up"), [(0x48, ("fail", "SLOWDOWN")), (0x80, ("fail", "SLOWDOWN")), (0x20, ("warn", "HOT"))]
)
def test_a_slowdown_that_comes_and_goes_adds_up_and_then_wears_off(bit, sum_up):
    bench, slowed = Bench(CHECK), seen({1: gpu(1, clock_events=bit)})
    steady = bench.judge(seen()).memory
    verdicts = [bench.judge(look) for look in [slowed, seen()] * 5]
    assert "fail" not in [verdict.status for verdict in verdicts[:8]]
    assert found(verdicts[-2]) == found(verdicts[-1]) == [(*sum_up, at(1))]
    later = [bench.judge(seen()) for _ in range(21)]
    assert (later[-1].status, later[-1].memory) == ("pass", steady)


def test_rare_slowdowns_never_fail_and_a_reboot_or_a_clear_forgets_them():
    bench, slowed = Bench(CHECK), seen({1: gpu(1, clock_events=0x40)})
    assert {bench.judge(look).status for look in ([slowed] + [seen()] * 9) * 8} == {"pass", "warn"}
    assert bench.judge(seen(), clears=[Clear(at(1))]).status == "pass"
    assert [bench.judge(look).status for look in [slowed, seen()] * 2] == ["warn", "pass", "warn", "warn"]
    bench.reboot()
    assert bench.judge(seen()).status == "pass"


def braked(seconds):
    return seen({1: gpu(1, slowed_nanoseconds={"power_brake": seconds * 10**9})})


def test_the_drivers_counters_show_a_slowdown_between_two_looks():
    bench = Bench(CHECK)
    statuses = [bench.judge(braked(seconds)).status for seconds in (7, 7, *range(32, 133, 25))]
    assert statuses == ["pass", "pass", "warn", "warn", "warn", "warn", "fail"]
    assert found(Bench(CHECK).judge(braked(900))) == [("warn", "SLOWED", at(1))]


def test_what_was_counted_while_nobody_looked_does_not_fail():
    bench = Bench(CHECK)
    bench.judge(braked(0))
    assert [bench.judge(braked(5000), after=after).status for after in (86400, 30)] == ["warn", "pass"]


def test_only_a_storm_of_pcie_replays_warns():
    bench = Bench(CHECK)
    counts = (9000, 9010, 9020, 0, 500, 500)
    verdicts = [bench.judge(seen({1: gpu(1, pcie_replays=count)})) for count in counts]
    assert list(map(found, verdicts)) == [[]] * 4 + [[("warn", "PCIE_REPLAYS", at(1))]] * 2
    assert bench.judge(seen({1: gpu(1, pcie_replays=500)}), after=600).status == "pass"


def test_a_temperature_with_no_limit_is_listed_as_not_checked():
    verdict = Bench(CHECK).judge(seen(temperature=95, max_temperature=None, slowdown_temperature=None))
    assert verdict.summary.endswith("not checked: temperature limit")


def test_the_sites_temperature_limit_replaces_the_gpus():
    bench = Bench(CHECK, max_temperature_celsius=70, lasting_seconds=1)
    bench.judge(seen({1: gpu(1, temperature=71)}, temperature=70))
    assert found(bench.judge(seen({1: gpu(1, temperature=71)}, temperature=70))) == [
        ("fail", "OVERHEATED", at(1))
    ]


def test_a_limit_given_as_a_margin_is_not_a_temperature():
    assert Bench(CHECK).judge(seen(max_temperature=0, slowdown_temperature=2)).status == "pass"


def test_pcie_width_is_judged_where_stated_and_not_beside_c2c():
    narrow = seen({0: gpu(0, pcie_width=8), 1: gpu(1, pcie_width=1, c2c=True)})
    verdict = Bench(CHECK, expected_pcie_width=16).judge(narrow)
    assert found(verdict) == [("fail", "PCIE_WIDTH", at(0))]
    assert verdict.summary.endswith("not checked: PCIe width on 1 GPU")


def test_only_a_finished_jobs_process_past_its_grace_is_left_over():
    gpus = board({0: gpu(0, pids=[10, 11]), 1: gpu(1, pids=[20]), 2: gpu(2, pids=[30, 40])})
    jobs = Outcome("done", {10: "old", 11: "old", 20: "just ended", 30: "running"})
    verdict = Bench(CHECK).judge(Observation(gpus, jobs, {"old": 3500, "just ended": 3550}))
    assert found(verdict) == [("fail", "LEFTOVER_PROCESS", at(0))]
    assert "pid 10 of job old, which ended 100 s ago, and by 1 more" in verdict.findings[0].detail
    assert verdict.findings[0].repair == "none"


def test_a_job_lookup_that_hangs_is_an_error():
    assert Bench(CHECK).judge(Observation(board(pids=[10]), Outcome("timeout"))).status == "error"


def after_three_boots(observation):
    bench = Bench(CHECK)
    for _ in range(3):
        bench.judge(seen())
        assert bench.judge(observation).status == "fail"
        bench.reboot()
    return found(bench.judge(seen()))


def test_a_gpu_lost_in_three_boots_is_a_repeat_offender():
    assert after_three_boots(seen({2: unopened(2, "handle", 15)})) == [("fail", "REPEAT_OFFENDER", at(2))]


def test_a_fault_of_most_gpus_or_of_the_driver_goes_on_no_record():
    assert after_three_boots(seen(recovery_action=2)) == []
    assert after_three_boots(seen({0: gpu(0)}, recovery_action=2)) == []
    assert after_three_boots(seen({n: unopened(n, "init", 18) for n in range(4)})) == []
