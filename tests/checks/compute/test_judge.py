"""Verdicts on observations that are too slow, too large or too rare to bring about in a test."""

import pytest
from msgspec.structs import replace

from checks import Diagnosis, Outcome
from checks.compute import CHECK
from checks.compute.observation import Conditions, Element, Observation, Rank, Report, Run, Tally
from checks.ranks.observation import Attempt
from checks.testing import Bench

OFF = Element(7, "12", "13")
A, B, C, D = GPUS = [f"0000:0{number}:00.0" for number in range(1, 5)]


def gpu(wrong=0, element=OFF, unsteady=0, digest="aa", tflops=700, to_gpu=50, model="H100", **more):
    tallies = [
        Tally("fp32", "integers", 100, wrong, element if wrong else None),
        Tally("bf16", "wide", 100, unsteady, OFF if unsteady else None, digest, tflops),
    ]
    report = Report(
        "cuBLAS 12.9.3", "", model, tallies=tallies, gbps={"memory": 3000, "to_gpu": to_gpu}, **more
    )
    return Outcome("done", report, [(stage, 1.0) for stage in Rank.STAGES], exit_code=0)


def stopped_at(stage, outcome, error=""):
    steps = outcome.steps[: Rank.STAGES.index(stage) + 1]
    if error:
        return replace(outcome, steps=steps, exit_code=1, value=replace(outcome.value, error=error))
    return replace(outcome, end="timeout", steps=steps, exit_code=None, diagnosis=Diagnosis(7, "R", "", 1, 1))


def run(*outcomes, conditions=None, **facts):
    ranks = [Rank(number, GPUS[number], outcome) for number, outcome in enumerate(outcomes)]
    return Run(Attempt(ranks, **{"seconds": 70, "stalled_seconds": 32, **facts}), conditions or {})


def seen(*runs, **more):
    uuids = {rank.gpu: f"GPU-{rank.number}" for rank in runs[0].attempt.ranks}
    return Observation(dict.fromkeys(uuids, "H100"), **{"uuids": uuids, **more}, runs=list(runs))


def judge(*runs, named=True, **settings):
    return Bench(CHECK, named=named, **settings).judge(seen(*runs))


def named(verdict):
    return [(finding.reason, finding.status, finding.subject) for finding in verdict.findings]


OTHER = Element(9, "0", "4")


@pytest.mark.parametrize(
    ("gpus", "found"),
    [
        ([gpu(), gpu(), gpu()], []),
        ([gpu(), gpu(wrong=1), gpu()], [("WRONG_ANSWER", "fail", B)]),
        ([gpu(wrong=100), gpu(wrong=100), gpu()], [("WRONG_ANSWER", "fail", A), ("WRONG_ANSWER", "fail", B)]),
        ([gpu(wrong=100)] * 3, [("WRONG_ANSWER", "error", "")]),
        (
            [gpu(wrong=1), gpu(wrong=1, element=OTHER)],
            [("WRONG_ANSWER", "fail", A), ("WRONG_ANSWER", "fail", B)],
        ),
        ([gpu(wrong=1)], [("WRONG_ANSWER", "fail", A)]),
        ([gpu(wrong=100)], [("WRONG_ANSWER", "error", A)]),
        ([gpu(wrong=100), gpu(wrong=100), gpu(model="A100")], [("WRONG_ANSWER", "error", f"{A},{B}")]),
        ([gpu(), gpu(), gpu(digest="bb")], [("DISAGREES", "fail", C)]),
        ([gpu(), gpu(digest="bb")], [("DISAGREES", "fail", f"{A},{B}")]),
        ([gpu(), gpu(), gpu(digest="bb"), gpu(digest="bb")], [("DISAGREES", "fail", ",".join(GPUS))]),
        ([gpu(), gpu(digest="bb"), gpu(digest="cc")], [("DISAGREES", "error", "")]),
        ([gpu(), gpu(), gpu(digest="bb", model="A100", tflops=270)], []),
        ([gpu(), gpu(unsteady=1), gpu()], [("DISAGREES", "fail", B)]),
        ([gpu(), gpu(unsteady=99, digest="bb")], [("DISAGREES", "fail", B)]),
        ([gpu(), gpu(wrong=1, digest="bb")], [("WRONG_ANSWER", "fail", B), ("DISAGREES", "fail", B)]),
        ([gpu(unsteady=98), gpu(unsteady=98, digest="bb")], [("DISAGREES", "error", "")]),
    ],
)
def test_who_is_named_for_wrong_products(gpus, found):
    assert named(judge(run(*gpus))) == found


def test_a_mismatch_outlasts_runs_that_pass_and_a_reboot_but_not_its_gpu():
    bench, sound = Bench(CHECK, named=True), run(gpu(), gpu(), gpu())
    bench.judge(seen(run(gpu(), gpu(wrong=1), gpu())))
    bench.reboot()
    later = bench.judge(seen(sound), after=7 * 86400)
    assert named(later) == [("WRONG_ANSWER", "fail", B)]
    assert later.findings[0].detail.startswith("in a run on 2027-01-15, rank 1")
    assert bench.judge(Observation(mig=[A])).status == "fail"
    assert bench.judge(seen(sound, uuids={A: "GPU-0", B: "GPU-new", C: "GPU-2"})).status == "pass"


def test_an_error_is_not_remembered():
    bench = Bench(CHECK, named=True)
    assert bench.judge(seen(run(*[gpu(wrong=100)] * 2))).status == "error"
    assert bench.judge(seen(run(gpu(), gpu()))).status == "pass"


def test_a_wrong_answer_stands_though_the_gpu_then_hangs():
    verdict = judge(run(stopped_at("load", gpu(wrong=1)), *[stopped_at("bandwidth", gpu())] * 2))
    assert named(verdict) == [("WRONG_ANSWER", "fail", A), ("LOAD", "fail", A)]


@pytest.mark.parametrize(
    ("speeds", "status"),
    [
        ([652], None),
        ([651], "warn"),
        ([595], "warn"),
        ([595, 595], "fail"),
        ([595, 596], "warn"),
        ([300, 700], None),
    ],
)
def test_a_gpu_warns_at_7_percent_and_fails_at_15_twice_running(speeds, status):
    verdict = judge(*(run(gpu(), gpu(tflops=tflops), gpu()) for tflops in speeds))
    assert named(verdict) == ([("SLOW", status, B)] if status else [])


def test_of_two_gpus_the_slow_one_is_compared_with_the_other():
    slow = run(gpu(), gpu(tflops=550))
    assert named(judge(slow, slow)) == [("SLOW", "fail", B)]


def test_two_slow_runs_must_show_the_same_gpu():
    assert judge(run(gpu(tflops=300), gpu(), gpu()), run(gpu(), gpu(tflops=300), gpu())).status == "warn"


def test_a_retry_that_the_budget_ends_leaves_the_first_runs_warning():
    cut = run(*[stopped_at("setup", gpu())] * 3, cut_short=True)
    assert named(judge(run(gpu(), gpu(tflops=300), gpu()), cut)) == [("SLOW", "warn", B)]


@pytest.mark.parametrize(
    "floor", [{"min_tflops": {"bf16": 701}}, {"min_memory_gbps": 3001}, {"min_host_gbps": 51}]
)
def test_a_floor_fails_gpus_that_are_all_equally_slow(floor):
    assert named(judge(run(gpu(), gpu()), **floor)) == [("SLOW", "fail", A), ("SLOW", "fail", B)]


def test_a_floor_for_a_type_that_was_not_measured_is_an_error():
    assert named(judge(run(gpu()), min_tflops={"int8": 1})) == [("MISCONFIGURED", "error", "min_tflops")]


@pytest.mark.parametrize(
    ("own", "words", "status"),
    [
        (Conditions(400_000, 0x4), "its power limit is 400 W, against 700 W on like GPUs; BF16", "fail"),
        (Conditions(700_000, 0x44), "its clocks were held back by hardware thermal; BF16", "fail"),
        (
            Conditions(700_000, 0x4),
            "is slow: BF16 350 TFLOPS is 50% under the median of 700, in two runs",
            "fail",
        ),
        (Conditions(700_000, processes=2), "another process used it", "warn"),
    ],
)
def test_a_slow_gpu_comes_with_what_explains_it(own, words, status):
    slow = run(gpu(), gpu(tflops=350), gpu(), conditions={A: Conditions(700_000, 0x4), B: own})
    [finding] = judge(slow, slow).findings
    assert (words in finding.detail, finding.status) == (True, status), finding


def test_host_bandwidth_fails_only_where_the_slot_and_the_cpu_are_alike():
    def verdict(odd, **facts):
        return judge(*[run(gpu(), odd, gpu(), **facts)] * 2).status

    assert verdict(gpu(to_gpu=25)) == "fail"
    assert verdict(gpu(to_gpu=25, near=False)) == "warn"
    assert verdict(gpu(to_gpu=25), conditions={B: Conditions(slot=(5, 8))}) == "pass"


def test_cpu_ranks_get_no_verdict_and_no_figure_on_speed():
    verdict = judge(run(gpu(), gpu(tflops=1), gpu()), backend="torch", torch_device="cpu")
    assert verdict.status == "pass"
    assert {sample.metric.name for sample in verdict.samples} == {"compute_digest"}


def test_a_pass_says_what_it_left_out():
    summary = judge(run(gpu(), gpu(), gpu(model="V100", lacking={"tf32": "too old"}))).summary
    assert f"not covered: TF32 on {C}, a vote and a comparison of speed for {C}" in summary
    assert "corruption" not in summary


@pytest.mark.parametrize(
    ("stage", "error", "unnamed"),
    [
        ("import", "ImportError: libcublas.so.12: cannot open shared object file", "skip"),
        ("device", "CublasError: cublasCreate_v2 gave CUBLAS_STATUS_NOT_INITIALIZED (1)", "skip"),
        ("setup", "CudaError: cuMemAlloc_v2 gave CUDA_ERROR_OUT_OF_MEMORY (2)", "error"),
        ("load", "CudaError: cuEventSynchronize gave CUDA_ERROR_ILLEGAL_ADDRESS (700)", "error"),
        ("load", "", "error"),
    ],
)
def test_what_stops_every_rank_alike_blames_no_gpu(stage, error, unnamed):
    broken = run(*[stopped_at(stage, gpu(), error)] * 3)
    assert (judge(broken).status, judge(broken, named=False).status) == ("error", unnamed)


def test_a_budget_that_ends_a_long_step_is_no_hang():
    busy = run(stopped_at("load", gpu()), seconds=20, stalled_seconds=15, cut_short=True, step_seconds=100)
    assert judge(busy).status == "error"
