import pytest

from checks import Clear
from checks.hbm import CHECK
from checks.readers.nvml import Failure, Hbm
from checks.testing import Bench
from tests.checks.gpu_readings import at, board, found, gpu, hung, unopened

PENDING = board({1: gpu(1, remap_pending=True)})


@pytest.mark.parametrize(
    ("reading", "status", "reason", "repair"),
    [
        ({"remap_pending": True}, "fail", "PENDING", "reset"),
        ({"remap_failed": True}, "fail", "FAILED", "replace"),
        ({"unrepairable": True}, "fail", "UNREPAIRABLE", "replace"),
        ({"sram_threshold_exceeded": True}, "fail", "SRAM_THRESHOLD", "replace"),
        ({"channel_repair_pending": True}, "fail", "REPAIR_PENDING", "reset"),
        ({"tpc_repair_pending": True}, "fail", "REPAIR_PENDING", "reset"),
        ({"uncorrected": 1}, "fail", "UNCORRECTED_ECC", "reset"),
        ({"retirement_pending": True}, "fail", "RETIREMENT_PENDING", "reset"),
        ({"retired_single_bit": 60, "retired_double_bit": 3}, "fail", "RETIREMENT_LIMIT", "replace"),
        ({"banks": {"max": 2559, "none": 1}}, "warn", "SPARES_EXHAUSTED", "none"),
        ({"ecc_enabled": False}, "warn", "ECC_OFF", "none"),
    ],
)
def test_a_fault_names_its_gpu_and_repair(reading, status, reason, repair):
    verdict = Bench(CHECK).judge(board({2: gpu(2, **reading)}))
    assert found(verdict) == [(status, reason, at(2))]
    assert verdict.findings[0].repair == repair
    assert verdict.findings[0].detail.endswith("(index 2, GPU-2, serial 1652)")


def test_counts_alone_are_metrics():
    worn = board(remapped_uncorrectable=400, corrected=10**6, uncorrected_lifetime=9, retired_single_bit=62)
    verdict = Bench(CHECK).judge(worn)
    assert verdict.status == "pass"
    assert {s.value for s in verdict.samples if s.metric.name == "hbm_remapped_rows"} == {400}


def test_the_fault_that_needs_a_new_gpu_is_told_first():
    verdict = Bench(CHECK).judge(board({0: gpu(0, remap_pending=True), 3: gpu(3, remap_failed=True)}))
    assert found(verdict) == [("fail", "FAILED", at(3)), ("fail", "PENDING", at(0))]


def test_gpus_that_do_not_answer_are_errors_and_hide_no_other():
    verdict = Bench(CHECK).judge(
        board({0: hung(600), 1: unopened(1, "handle", 15), 3: gpu(3, uncorrected=2)})
    )
    assert found(verdict) == [
        ("fail", "UNCORRECTED_ECC", at(3)),
        ("error", "TIMEOUT", at(0)),
        ("error", "NO_RESULT", at(1)),
    ]


def test_a_fault_read_before_a_hang_stands():
    verdict = Bench(CHECK).judge(board({0: hung(value=gpu(0, remap_failed=True).value)}))
    assert found(verdict) == [("fail", "FAILED", at(0)), ("error", "TIMEOUT", at(0))]


@pytest.mark.parametrize(
    ("query", "code", "expected"),
    [("row remaps", 999, ("error", "NO_RESULT")), ("SRAM status", 4, ("warn", "MISCONFIGURED"))],
)
def test_a_refused_query_is_never_a_pass(query, code, expected):
    verdict = Bench(CHECK).judge(board({1: gpu(1, failures={query: Failure(code, "no")})}))
    assert found(verdict) == [(*expected, at(1))]


def test_without_anything_to_check_it_skips_unless_named():
    assert Bench(CHECK).judge({}).summary == "the PCI bus shows no NVIDIA GPU"
    assert Bench(CHECK).judge({}).status == "skip"
    assert Bench(CHECK).judge(board(hbm=Hbm())).status == "skip"
    assert found(Bench(CHECK, named=True).judge({})) == [("fail", "NO_GPU", "")]


def test_an_ignored_gpu_may_be_spelt_as_nvidia_smi_does():
    assert Bench(CHECK, ignore=["00000000:1B:00.0"]).judge(PENDING).status == "pass"


def offending(bench, days_apart=0):
    for _ in range(2):
        assert [reason for _, reason, _ in found(bench.judge(PENDING))] == ["PENDING"]
        bench.judge(PENDING)
        bench.reboot()
        assert bench.judge(board(), after=days_apart * 86400).status == "pass"
    return bench.judge(PENDING)


def test_a_fault_that_returns_after_two_reboots_needs_a_ticket_until_cleared():
    bench = Bench(CHECK)
    verdict = offending(bench)
    assert found(verdict) == [("fail", "REPEAT_OFFENDER", at(1)), ("fail", "PENDING", at(1))]
    assert {finding.repair for finding in verdict.findings} == {"replace"}
    bench.reboot()
    assert found(bench.judge(board(), after=90 * 86400)) == [("fail", "REPEAT_OFFENDER", at(1))]
    assert bench.judge(board(), clears=[Clear(at(2))]).status == "fail"
    assert bench.judge(board(), clears=[Clear(at(1))]).status == "pass"
    assert bench.judge(board()).status == "pass"


def test_clearing_cannot_hide_what_the_gpu_still_reports():
    bench = Bench(CHECK)
    offending(bench)
    assert found(bench.judge(PENDING, clears=[Clear()])) == [("fail", "PENDING", at(1))]


def test_faults_months_apart_make_no_offender():
    assert found(offending(Bench(CHECK), days_apart=20)) == [("fail", "PENDING", at(1))]


def test_the_record_follows_the_gpu_and_not_the_slot():
    bench = Bench(CHECK)
    offending(bench)
    swapped = board({1: gpu(1, uuid="GPU-2"), 2: gpu(2, uuid="GPU-1")})
    assert found(bench.judge(swapped)) == [("fail", "REPEAT_OFFENDER", at(2))]
    assert bench.judge(board({1: gpu(1, uuid="GPU-2"), 2: gpu(2, uuid="GPU-new")})).status == "pass"


def test_a_fault_that_the_site_only_warns_of_makes_no_offender():
    bench = Bench(CHECK)
    bench.severity = {"PENDING": "warn"}
    assert offending(bench).status == "warn"


def test_only_a_storm_of_corrected_errors_warns():
    bench = Bench(CHECK)
    verdicts = [bench.judge(board({1: gpu(1, corrected=count)})) for count in (10**6, 10**6 + 5, 2 * 10**6)]
    assert list(map(found, verdicts)) == [[], [], [("warn", "CORRECTED_STORM", at(1))]]
    bench.reboot()
    assert bench.judge(board({1: gpu(1, corrected=3 * 10**6)})).status == "pass"


@pytest.mark.parametrize(
    ("name", "default", "status"),
    [
        ("NVIDIA GeForce RTX 4090", None, "pass"),
        ("NVIDIA RTX PRO", True, "warn"),
        ("NVIDIA X", False, "pass"),
    ],
)
def test_ecc_that_is_off_as_sold_is_no_finding_unless_the_site_rates_it(name, default, status):
    bench, cards = Bench(CHECK), board(name=name, ecc_enabled=False, ecc_on_by_default=default)
    assert {finding.status for finding in bench.judge(cards).findings} == {status} - {"pass"}
    bench.severity = {"ECC_OFF": "fail"}
    assert bench.judge(cards).status == "fail"
