"""Verdicts on observations that are too slow, too large or too rare to bring about in a test."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from checks import Diagnosis, Outcome
from checks.all_reduce import CHECK
from checks.all_reduce.observation import Mismatch, Observation, Rank, Report
from checks.ranks.observation import Attempt
from checks.testing import Bench

H100 = "NVIDIA H100 80GB HBM3"
JOINING = "process_group: joining"
STARTING, WAITING = (f"collective: {verb} the first all_reduce" for verb in ("starting", "waiting for"))
TIMED = "collective: waiting for the timed all_reduce"
MEETING = "pre_collective: waiting for the other ranks"
STEPS = [
    *("import", "device", "process_group", "process_group: waiting for the other ranks", JOINING, "tensor"),
    *("pre_collective", MEETING, "collective", STARTING, WAITING),
    *("collective: starting the timed all_reduce", TIMED, "verification", "teardown", "exit"),
]
PEER_LEFT = "NcclError: the all_reduce gave remote process exited or there was a network error (6)"


def gpu(number):
    return f"0000:{number + 1:02x}:00.0"


def at(step, end="done", exit_code=0, stdout="", stderr="", **report):
    steps = [(name, 0.5) for name in STEPS[: STEPS.index(step) + 1]] if step else []
    value = Report("NCCL 2.27.3", **report)
    return Outcome(end, value, steps, exit_code=exit_code, stdout=stdout, stderr=stderr)


def sound(gbps=400, ranks=8, **more):
    return at("exit", seconds=(256 << 20) / gbps / 1e9 * 2 * (ranks - 1) / ranks or 1e-4, **more)


def failed(step, error, stdout=""):
    return at(step, exit_code=1, error=error, stdout=stdout)


def hung(step, state="S", busy=0.0, file="libnccl.py"):
    stack = f'Current thread 0x1 (most recent call first):\n  File "{file}", line 1 in wait\n'
    seen = Diagnosis(77, state, "os_acquire_rwlock_write" if state == "D" else "", 1, busy, stack)
    return replace(at(step, "timeout", None), diagnosis=seen)


def attempt(outcomes, **facts):
    ranks = [Rank(n, gpu(n), outcome, f"/logs/run/rank-{n}.log") for n, outcome in enumerate(outcomes)]
    return Attempt(ranks, **{"seconds": 40, "stalled_seconds": 30, **facts})


def judge(*attempts, name=H100, named=True, **settings):
    gpus = {rank.gpu: name for rank in attempts[0].ranks}
    return Bench(CHECK, named=named, **settings).judge(Observation(gpus, attempts=list(attempts)))


def one_of_four(odd, others, **facts):
    """The only finding when rank 2 differs from the rest."""
    [finding] = judge(attempt([others, others, odd, others], **facts)).findings
    return finding


def samples_of(verdict):
    return {sample.metric.name.removeprefix("all_reduce_"): sample.value for sample in verdict.samples}


def test_a_sound_run_reports_bandwidth_apart_from_start_up():
    verdict = judge(attempt([sound(400)] * 7 + [sound(100)]))
    assert verdict.status == "pass"
    assert "400.0 GB/s, 95% of the published 422" in verdict.summary
    assert samples_of(verdict) == pytest.approx(
        {
            "bus_bandwidth_bytes_per_second": 400e9,
            "published_bus_bandwidth_bytes_per_second": 422e9,
            "startup_seconds": 5.5,
            "collective_seconds": 0.0011744,
        },
        rel=1e-4,
    )


def test_bandwidth_agrees_with_nccl_tests_on_a_real_node(samples):
    rows = (line.split() for line in (samples / "nccl/01-h100x8-full.txt").read_text().splitlines())
    row = next(row for row in rows if row[:1] == [str(256 << 20)])
    verdict = judge(attempt([at("exit", seconds=float(row[5]) / 1e6)] * 8))
    assert verdict.status == "pass"
    assert samples_of(verdict)["bus_bandwidth_bytes_per_second"] == pytest.approx(float(row[7]) * 1e9, 1e-3)


@pytest.mark.parametrize(
    ("name", "ranks", "published"),
    [
        ("NVIDIA A100-SXM4-80GB", 8, 214),
        (H100, 8, 422),
        ("NVIDIA H200", 8, 432),
        ("NVIDIA B200", 8, 646),
        ("NVIDIA GB200", 4, 594),
    ],
)
def test_slow_warns_below_seventy_percent_of_the_published_figure(name, ranks, published):
    assert judge(attempt([sound(published * 0.71, ranks)] * ranks), name=name).status == "pass"
    [finding] = judge(attempt([sound(published * 0.69, ranks)] * ranks), name=name).findings
    assert (finding.reason, finding.status) == ("SLOW", "warn")
    assert f"69% of the {published} GB/s" in finding.detail


@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("NVIDIA H100 PCIe", 8, {}),
        ("NVIDIA H200 NVL", 8, {}),
        ("NVIDIA GH200", 8, {}),
        ("NVIDIA GB300", 4, {}),
        (H100, 4, {}),
        (H100, 8, {"message_mib": 100}),
        (H100, 8, {"transport": "ib_loopback"}),
    ],
)
def test_without_a_published_figure_it_says_so_and_does_not_warn(name, ranks, settings):
    verdict = judge(attempt([sound(20, ranks)] * ranks), name=name, **settings)
    assert verdict.status == "pass"
    assert "no published figure" in verdict.summary


@pytest.mark.parametrize(("rates", "status"), [((340, 340), "fail"), ((340, 400), "pass"), ((340,), "warn")])
def test_the_sites_floor_fails_only_when_a_retry_confirms_it(rates, status):
    assert judge(*(attempt([sound(rate)] * 8) for rate in rates), min_busbw_gbps=350).status == status


def test_a_retry_that_runs_out_of_budget_leaves_the_first_runs_warning():
    retry = attempt([hung("device")] * 8, seconds=3, stalled_seconds=3, cut_short=True)
    [finding] = judge(attempt([sound(340)] * 8), retry, min_busbw_gbps=350).findings
    assert (finding.reason, finding.status) == ("SLOW", "warn")


def test_one_gpu_passes_with_no_bandwidth_claim():
    verdict = judge(attempt([sound(ranks=1)]), min_busbw_gbps=100)
    assert verdict.status == "pass"
    assert "GB/s" not in verdict.summary
    assert "bus_bandwidth_bytes_per_second" not in samples_of(verdict)


@pytest.mark.parametrize("transport", ["mnnvl", "ib_loopback"])
def test_one_gpu_cannot_vouch_for_a_transport(transport):
    [finding] = judge(attempt([sound(ranks=1)]), transport=transport).findings
    assert (finding.reason, finding.status) == ("TRANSPORT", "error")


@pytest.mark.parametrize(
    ("odd", "others", "reason", "words"),
    [
        (hung("tensor"), hung(MEETING), "TENSOR", "3 more waited for it to arrive"),
        (hung("tensor"), failed(MEETING, "RuntimeError: Timed out waiting"), "TENSOR", "waiting"),
        (hung(STARTING, "R", 0.3), hung(WAITING), "COLLECTIVE", "spinning"),
        (hung(WAITING, "D"), hung(STARTING, "R", 1), "COLLECTIVE", "stuck in the driver"),
        (hung(JOINING, "T"), hung(JOINING), "PROCESS_GROUP", "stopped"),
        (hung(JOINING), hung(JOINING, "R", 1), "PROCESS_GROUP", "waiting"),
        (hung(JOINING, file="os.py"), hung(JOINING), "PROCESS_GROUP", "waiting"),
        (hung("device", "D"), hung(JOINING), "DEVICE", "in os_acquire_rwlock_write"),
        (hung("exit", "D"), sound(), "CHILD_EXIT", "after teardown"),
        (at(TIMED, "crashed", -11), failed(WAITING, PEER_LEFT), "COLLECTIVE", "signal 11"),
        (at("device", "crashed", -9), hung("import"), "DEVICE", "signal 9"),
        (at("tensor"), hung(MEETING), "TENSOR", "exited with status 0"),
        (at("exit", exit_code=3), sound(), "CHILD_EXIT", "status 3"),
        (
            failed(TIMED, "CudaError: CUDA_ERROR_LAUNCH_TIMEOUT"),
            failed(WAITING, PEER_LEFT),
            "COLLECTIVE",
            "LAUNCH",
        ),
    ],
)
def test_the_rank_that_caused_it_is_blamed_not_those_that_noticed(odd, others, reason, words):
    finding = one_of_four(odd, others)
    assert (finding.status, finding.reason, finding.subject) == ("fail", reason, gpu(2))
    assert finding.detail.startswith(f"rank 2 (GPU {gpu(2)})")
    assert words in finding.detail
    assert finding.detail.endswith("logs in /logs/run")


def aborted(step, message):
    """As PyTorch's watchdog ends a rank."""
    stderr = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [Rank 1] Process group watchdog thread terminated with exception: {message}\n"
        "Exception raised from run at ProcessGroupNCCL.cpp:2 (most recent call first):\n"
        "frame #0: clone + 0x43 (0x7f89 in /lib/libc.so.6)\n\nFatal Python error: Aborted\n"
    )
    return at(step, "crashed", -6, stderr=stderr)


@pytest.mark.parametrize(
    "peers",
    [
        aborted(STARTING, "NCCL error: remote process exited or there was a network error"),
        failed(STARTING, "NcclError: internal error (3): Socket recv failed while polling for opId=0x7f1c"),
        failed(STARTING, "NcclError: system error (2): ncclProxyClientGetFd call to tpRank 2 failed : 2"),
    ],
)
def test_the_peers_of_a_rank_that_ran_out_of_memory_fail_no_gpu(peers):
    finding = one_of_four(failed(STARTING, "NcclError: Cuda failure 2 'out of memory'"), peers)
    assert finding.subject == gpu(2)
    assert_blameless(finding)


def test_an_abort_by_pytorch_is_told_by_its_message_and_not_its_backtrace():
    finding = one_of_four(aborted(TIMED, "CUDA error: uncorrectable ECC error encountered"), hung(TIMED))
    assert "uncorrectable ECC error encountered; logs" in finding.detail


def test_a_nics_error_is_not_laid_on_the_ranks_that_spin_as_they_wait():
    error = f"{PEER_LEFT}: NET/IB: Got completion from peer with status=12 hca mlx5_2"
    finding = one_of_four(failed(TIMED, error), hung(TIMED, "S", 1))
    assert finding.subject == gpu(2)
    assert "mlx5_2" in finding.detail


@pytest.mark.parametrize("each", [hung(TIMED), hung(WAITING, "R", 1)], ids=["waiting", "spinning"])
def test_no_gpu_is_singled_out_or_reset_when_all_hang_alike(each):
    finding = one_of_four(each, each)
    assert (finding.status, finding.reason, finding.subject) == ("fail", "COLLECTIVE", "")
    assert finding.detail.startswith("all 4 ranks hung")
    assert finding.repair == "none"
    assert "ACS" in finding.action


def test_a_rank_that_hangs_alone_is_reset():
    assert one_of_four(hung(STARTING), hung(WAITING)).repair == "reset"


def test_no_gpu_is_singled_out_when_all_have_the_same_wrong_sum():
    wrong = Mismatch(7, "1", "2")
    finding = one_of_four(*[sound(first_read=wrong, second_read=wrong)] * 2)
    assert (finding.status, finding.reason, finding.subject) == ("fail", "VERIFICATION", "")


def test_the_earliest_of_two_faults_gives_the_reason():
    ranks = [at("teardown", "crashed", -11), failed("tensor", "CudaError: bad"), hung(MEETING)]
    assert [(f.reason, f.subject) for f in judge(attempt(ranks)).findings] == [("TENSOR", gpu(1))]


@pytest.mark.parametrize(
    ("outcome", "settings", "repair"),
    [
        (hung(TIMED, "D"), {}, "reset"),
        (failed(TIMED, "CUDA_ERROR_ECC_UNCORRECTABLE"), {"transport": "ib_loopback"}, "reset"),
        (hung(TIMED), {"transport": "ib_loopback"}, "none"),
        (hung(TIMED), {"backend": "torch", "torch_backend": "gloo"}, "none"),
        (hung(TIMED, "T"), {}, "none"),
        (at(TIMED, "crashed", -9), {}, "none"),
        (failed(TIMED, "CudaError: cuStreamQuery gave CUDA_ERROR_LAUNCH_FAILED (719)"), {}, "reset"),
        (failed(STARTING, "NcclError: ncclAllReduce gave internal error (3)"), {}, "none"),
        (failed("device", "RuntimeError: PyTorch sees 6 GPUs, not 12"), {}, "none"),
    ],
)
def test_a_reset_is_asked_for_only_where_a_gpu_is_the_suspect(outcome, settings, repair):
    [finding] = judge(attempt([outcome] * 2), **settings).findings
    assert (finding.status, finding.repair) == ("fail", repair)


def assert_blameless(finding):
    assert (finding.status, finding.scope, finding.repair) == ("error", "agent", "none")
    assert "health is unknown" in finding.detail
    assert not {"reboot", "reset"} & set(finding.action.lower().split())


@pytest.mark.parametrize(
    ("odd", "others", "facts"),
    [
        (hung("import"), hung("import"), {}),
        (hung("device", "D"), hung(JOINING), {}),
        (hung(JOINING, "R", 1), hung(JOINING, "R", 1), {}),
        (hung(STARTING), hung(STARTING), {}),
        (hung("exit", "D"), sound(), {}),
        (hung(TIMED), hung(TIMED), {"stalled_seconds": 0.1}),
        (hung("tensor", "R", 1), hung(MEETING), {"stalled_seconds": 2}),
    ],
)
def test_a_small_budget_does_not_blame_ranks_that_may_only_be_slow(odd, others, facts):
    assert_blameless(
        one_of_four(odd, others, **{"seconds": 14, "stalled_seconds": 12, **facts}, cut_short=True)
    )


@pytest.mark.parametrize(
    ("odd", "others"),
    [(hung("device", "T"), hung(JOINING)), (hung(STARTING), hung(WAITING)), (hung(TIMED), hung(TIMED))],
)
def test_a_small_budget_still_fails_a_clear_hang(odd, others):
    assert one_of_four(odd, others, seconds=14, stalled_seconds=12, cut_short=True).status == "fail"


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("import", "ModuleNotFoundError: No module named 'torch'"),
        ("device", "CudaError: cuInit gave CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)"),
        ("device", "RuntimeError: The NVIDIA driver on your system is too old (found version 11040)"),
        ("device", "CudaError: cuDevicePrimaryCtxRetain gave CUDA_ERROR_DEVICE_UNAVAILABLE (46)"),
        (JOINING, "NcclError: Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"),
        (JOINING, "NcclError: Error while creating shared memory segment /dev/shm/nccl-x1 (size 9637888)"),
        (JOINING, "NcclError: Call to ibv_reg_mr failed with error Cannot allocate memory"),
        (JOINING, "TypeError: init_process_group() got an unexpected keyword argument"),
        ("tensor", "OutOfMemoryError: CUDA out of memory. Tried to allocate 256.00 MiB"),
        ("tensor", "MemoryError: "),
        ("device", "CudaError: cuInit gave CUDA_ERROR_OPERATING_SYSTEM (304)"),
        (STARTING, "NcclError: Cuda failure 801 'operation not supported'"),
        (STARTING, "NcclError: Cuda failure 'API call is not supported in the installed CUDA driver'"),
        (STARTING, "NcclError: Cuda failure 'no kernel image is available for execution on the device'"),
    ],
)
def test_software_and_limits_are_not_blamed_on_the_gpus(step, error):
    assert_blameless(one_of_four(failed(step, error), failed(WAITING, PEER_LEFT)))


def test_a_crash_on_the_host_resets_no_gpu_and_on_every_rank_is_the_librarys():
    crashed = at(STARTING, "crashed", -11)
    alone = one_of_four(crashed, hung(STARTING))
    assert (alone.status, alone.repair) == ("fail", "none")
    assert_blameless(one_of_four(crashed, crashed))


def test_a_wrong_sum_fails_whatever_befalls_its_rank_afterwards():
    wrong = Mismatch(7, "1", "2")
    odd = at("teardown", exit_code=1, error="MemoryError: ", first_read=wrong, second_read=wrong)
    finding = one_of_four(odd, sound())
    assert (finding.status, finding.reason, finding.repair) == ("fail", "VERIFICATION", "reset")


def test_a_rank_that_the_kernel_killed_for_memory_is_not_blamed():
    assert_blameless(one_of_four(at("tensor", "crashed", -9), hung(MEETING), oom_killed=True))


@pytest.mark.parametrize(
    "outcome",
    [
        Outcome("unstarted", error="No such file or directory"),
        at("", exit_code=2, stderr="python: can't open file 'rank.py'"),
        at("tensor", "flooded", -9),
        replace(at("tensor", "crashed", None), error="the probe launcher died"),
        Outcome("done", steps=[("import", 0), ("exit", 0)], exit_code=0),
        replace(sound(), steps=[("import", 0), *sound().steps]),
    ],
)
def test_ranks_that_never_ran_or_misreport_are_a_harness_error(outcome):
    findings = judge(attempt([outcome] * 2)).findings
    assert {finding.reason for finding in findings} == {"HARNESS"}
    assert_blameless(findings[0])


@pytest.mark.parametrize(
    ("sample", "advice"),
    [("04-error-802-system-not-ready.txt", "Start Fabric Manager"), ("05-error-nvls-bind.txt", "Reset all")],
)
def test_real_fabric_errors_fail_with_their_own_advice(samples, sample, advice):
    log = (samples / "nccl" / sample).read_text()
    error = "NcclError: unhandled cuda error" if "NCCL WARN" in log else log
    finding = one_of_four(*[failed(JOINING, error, log)] * 2)
    assert (finding.status, finding.subject) == ("fail", "")
    assert finding.action.startswith(advice)


@pytest.mark.parametrize(("named", "status"), [(False, "skip"), (True, "error")])
@pytest.mark.parametrize(
    "seen",
    [
        Observation(),
        Observation(
            {gpu(0): H100},
            attempts=[
                attempt([failed("import", "ImportError: libnccl.so.2: cannot open shared object file")])
            ],
        ),
    ],
)
def test_no_gpu_or_no_nccl_skips_unless_the_check_was_asked_for(seen, named, status):
    assert Bench(CHECK, named=named).judge(seen).status == status


def test_fewer_gpus_than_the_config_expects_is_a_failure():
    [finding] = Bench(CHECK, ranks=8).judge(Observation({gpu(0): H100})).findings
    assert (finding.status, finding.reason) == ("fail", "DEVICE")


def test_a_dead_driver_is_an_error_even_when_only_autodetected():
    [finding] = Bench(CHECK).judge(Observation({gpu(0): ""}, driver_error="Driver Not Loaded")).findings
    assert finding.reason == "IMPORT"
    assert_blameless(finding)


steps, texts = st.sampled_from(["", *STEPS]), st.text(max_size=40)
unsound = st.one_of(
    st.builds(hung, steps, st.sampled_from("RSDTZ"), st.floats(0, 1), texts),
    st.builds(failed, steps, texts | st.just(PEER_LEFT), texts),
    st.builds(at, steps, st.just("crashed"), st.integers(-64, -1), texts, texts),
    st.builds(sound, second_read=st.just(Mismatch(0, "nan", "1"))),
)


@given(st.lists(unsound | st.just(sound()), max_size=4), unsound, st.booleans())
def test_whatever_went_wrong_has_a_reason_of_its_own_and_never_passes(others, bad, cut_short):
    verdict = judge(attempt([*others, bad], cut_short=cut_short))
    assert verdict.status in ("fail", "error")
    assert {finding.code for finding in verdict.findings} == {"ALL_REDUCE_FAILED"}
