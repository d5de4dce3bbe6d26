"""compute's cublas backend: the real library, and every fault on a stand-in built on the real headers."""

import ctypes
import json
import re
import signal
import subprocess
import sys

import pytest

from checks.compute.libcublas import CUBLAS
from tests.checks.all_reduce.runs import gpu_node
from tests.checks.compute.runs import QUICK, named, run
from tests.hardware import test_compute as for_hardware
from tests.node import eventually
from tests.standins import cuda as codes
from tests.standins.cuda import EVERY_RANK
from tests.standins.nvml import install_gpus

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def real(lab_work):
    assert (lab_work / "compute").exists(), "set HEALTHCTL_LAB_FULL=1, as make lab-full does"
    return lab_work / "compute/nvidia"


@pytest.fixture
def cuda(node, real):
    cuda = gpu_node(node, count=3)
    included = [f"-isystem{real}/{package}/include" for package in ("cuda_nvcc", "cuda_cccl")]
    yield cuda.install_cublas(real / "cublas/include/cublas_v2.h", *included)
    assert not cuda.living()


def detail(result):
    return result["findings"][0]["detail"]


def test_every_symbol_is_in_the_real_library_with_the_headers_signature(real):
    program = "import sys; from checks.compute.libcublas import load; load(sys.argv[1:])"
    subprocess.run([sys.executable, "-c", program, real / "cublas/lib/libcublas.so.12"], check=True)
    header = (real / "cublas/include/cublas_api.h").read_text()
    for name, arguments in CUBLAS.items():
        declared = re.search(rf"CUBLASWINAPI\s+{name}\(([^)]*)\)", header)[1].split(",")
        pointers = ["*" in each or "cublasHandle_t" in each for each in declared]
        assert pointers == [argument is not ctypes.c_int for argument in arguments], name


def test_the_real_library_without_a_driver_is_a_clear_error(node, real):
    install_gpus(node, count=2)
    result = run(node, f"cublas_library = '{real}/cublas/lib/libcublas.so.12'")
    assert named(result) == [("IMPORT", "error", "")]
    assert "libcuda.so.1: cannot open" in detail(result)


def test_the_real_library_on_a_driver_that_it_cannot_use_is_a_clear_error(node, cuda, real):
    result = run(node, f"cublas_library = '{real}/cublas/lib/libcublas.so.12'")
    assert named(result) == [("DEVICE", "error", "")]
    assert "cublasCreate_v2 gave CUBLAS_STATUS_NOT_INITIALIZED" in detail(result)


def test_the_tests_for_real_gpus_pass_on_sound_stand_ins_and_fail_on_inexact_tensor_cores(node, cuda):
    for_hardware.test_all_gpus_pass_and_give_the_same_digests_in_a_second_run(node, 3, QUICK)
    for_hardware.test_integer_products_are_exact_on_tensor_cores(node, QUICK, "")
    cuda.miscalculate(EVERY_RANK, "wrong_tf32")
    with pytest.raises(AssertionError, match="WRONG_ANSWER"):
        for_hardware.test_integer_products_are_exact_on_tensor_cores(node, QUICK, "")


def test_an_older_gpu_is_tested_in_the_types_that_it_has(node, cuda):
    cuda.fail(2, "volta", 1)
    cuda.fail(2, "lacks_int8", 1)
    result = run(node)
    assert result["status"] == "pass", result
    old = cuda.gpus.addresses[2]
    assert f"not covered: TF32 on {old}, BF16 on {old}, INT8 on {old}" in result["summary"]


@pytest.mark.parametrize(
    ("point", "options", "reasons", "words"),
    [
        ("wrong_fp32", {"call": 2}, ["WRONG_ANSWER"], "in FP32, in 1 of"),  # the one that the host reads
        ("wrong_fp64", {"call": 3}, ["WRONG_ANSWER"], "in FP64, in 1 of"),
        ("wrong_int8", {"call": 3, "bit": 31}, ["WRONG_ANSWER"], "in INT8, in 1 of"),
        ("wrong", {}, ["WRONG_ANSWER", "DISAGREES"], "in FP32, FP64, TF32, BF16, INT8, in"),
        ("wrong_tf32", {}, ["WRONG_ANSWER", "DISAGREES"], "wrong answer in TF32, in"),
        ("inexact_bf16", {}, ["DISAGREES"], "differed from the majority of 3"),
        ("inexact_fp32", {"call": 3}, ["DISAGREES"], "did not repeat its own result in FP32"),
        ("drop_product", {"call": 7}, ["WRONG_ANSWER"], "element 0 was nan"),
    ],
)
def test_one_wrong_element_names_its_gpu(node, cuda, point, options, reasons, words):
    cuda.miscalculate(1, point, **options)
    result = run(node)
    assert named(result) == [(reason, "fail", cuda.gpus.addresses[1]) for reason in reasons]
    assert words in detail(result)


def test_two_gpus_that_differ_are_both_named(node, cuda):
    cuda.miscalculate(1, "inexact_fp64")
    assert named(run(node, "ranks = 2")) == [("DISAGREES", "fail", ",".join(cuda.gpus.addresses[:2]))]


def test_all_gpus_wrong_alike_is_an_error(node, cuda):
    cuda.miscalculate(EVERY_RANK, "wrong_bf16")
    assert named(run(node)) == [("WRONG_ANSWER", "error", "")]


def test_a_comparison_that_sees_nothing_cannot_pass(node, cuda):
    cuda.fail(EVERY_RANK, "blind", 1)
    result = run(node)
    assert (named(result), "misses a changed bit" in detail(result)) == ([("LOAD", "error", "")], True)


def test_slow_gpus_fail_in_a_second_run_with_what_explains_it(node, cuda):
    cuda.slow(0, "product", 33)
    cuda.gpus.set(0, clock_events=0x40)
    cuda.slow(1, "to_host", 50)
    cuda.slow(2, "memory", 90)
    result = run(node)
    assert named(result) == list(
        zip(["SLOW"] * 3, ["fail", "fail", "warn"], cuda.gpus.addresses, strict=True)
    )
    assert "held back by hardware thermal; FP32 16.5 TFLOPS is 67% under the median of 50" in detail(result)
    assert len(cuda.environments()) == 6


@pytest.mark.parametrize(("how", "words"), [("spin", "spinning"), ("block", "stuck in the driver")])
def test_a_gpu_that_hangs_is_named(node, cuda, how, words):
    cuda.hang(2, "cublasGemmEx", how, call=20)
    result = run(node, "stall_timeout_seconds = 2")
    assert named(result) == [("LOAD", "fail", cuda.gpus.addresses[2])]
    assert words in detail(result)
    assert "2 more waited for it to arrive" in detail(result)


def test_a_rank_that_crashes_is_named(node, cuda):
    cuda.signal(1, "cublasGemmEx", signal.SIGSEGV, call=20)
    result = run(node)
    assert (named(result), "signal 11" in detail(result)) == (
        [("LOAD", "fail", cuda.gpus.addresses[1])],
        True,
    )


@pytest.mark.parametrize(
    ("point", "code", "reason", "status"),
    [
        ("cublasSgeam", codes.CUBLAS_EXECUTION_FAILED, "LOAD", "fail"),
        ("cuMemAlloc_v2", codes.OUT_OF_MEMORY, "LOAD", "error"),
        ("cublasCreate_v2", codes.CUBLAS_ALLOC_FAILED, "DEVICE", "error"),
    ],
)
def test_a_failed_call_counts_against_its_gpu_unless_memory_ran_out(node, cuda, point, code, reason, status):
    cuda.fail(0, point, code)
    assert named(run(node)) == [(reason, status, cuda.gpus.addresses[0])]


def test_a_library_newer_than_the_driver_is_not_loaded(node, cuda):
    cuda.fail(EVERY_RANK, "driver_version", 11080)
    result = run(node)
    assert (named(result), "libcublas.so.11: cannot" in detail(result)) == ([("IMPORT", "error", "")], True)


def test_it_repeats_on_an_idle_node_and_gives_way_to_a_prolog(node, cuda):
    node.configure("[checks.compute]\nmatrix_size = 48\nseconds = 600\ninterval_seconds = 1")
    node.serve()
    eventually(lambda: len(cuda.living()) == 3)
    assert node.gate(job=7) == "ADMIT"
    assert not cuda.living()


def test_a_mismatch_in_a_run_that_gave_way_to_a_job_is_reported_by_the_next(node, cuda):
    cuda.miscalculate(1, "wrong_fp32", call=3)
    cuda.hang(EVERY_RANK, "cublasDgeam", call=3)  # the first in the load
    node.configure(
        "[checks.compute]\nmatrix_size = 48\nseconds = 3\ninterval_seconds = 9e5\nrequired = true\nenforce = false"
    )
    node.serve()
    eventually(lambda: cuda.reached() and (cuda.folder / "reached").read_text().count("cublasDgeam") == 3)
    assert node.gate(job=7) == "ADMIT"
    cuda.heal()
    node.env["SLURM_JOB_ID"] = "7"
    assert named(node.check("compute")) == [("WRONG_ANSWER", "fail", cuda.gpus.addresses[1])]


def test_a_weekly_run_waits_for_this_nodes_turn(node, cuda):
    node.configure(
        f"[checks.compute]\n{QUICK}interval_seconds = 604800\n[checks.all_reduce]\nmessage_mib = 1"
    )
    node.serve()
    eventually(lambda: node.report()["all_reduce"]["status"] == "pass")
    assert node.check("all_reduce")["status"] == "pass"
    assert (node.report()["compute"]["status"], len(cuda.environments())) == ("skip", 6)


def test_a_burn_ins_mismatch_denies_only_once_enforced_and_then_until_it_is_cleared(node, cuda):
    cuda.miscalculate(1, "wrong_fp64", call=3)
    node.configure(f"[checks.compute]\n{QUICK}")
    node.serve()
    assert node.healthctl("burnin", "--only", "compute", "--output", node.root).returncode == 2
    assert (node.report()["compute"]["status"], node.gate()) == ("fail", "ADMIT")

    cuda.heal()
    node.reboot()
    node.configure(f"[checks.compute]\n{QUICK}enforce = true")
    node.serve()
    assert node.check("compute")["status"] == "fail"
    assert node.gate().startswith("DENY COMPUTE_FAILED[WRONG_ANSWER]: in a run on ")
    assert node.healthctl("clear", "compute", "--why", "replaced").returncode == 0
    assert (node.check("compute")["status"], node.gate()) == ("pass", "ADMIT")
    assert node.metric("compute_operations_per_second", gpu=cuda.gpus.addresses[0], type="bf16") > 6e14


def test_a_report_marks_the_node_whose_gpus_agree_only_with_each_other(node, cuda):
    node.configure(f"[checks.compute]\n{QUICK}")
    for name in ("n1", "n2", "n3"):
        if name == "n3":
            cuda.miscalculate(EVERY_RANK, "inexact_tf32")
        node.healthctl("burnin", "--only", "compute", "--node", name, "--output", node.root / "out")
    rows = json.loads(node.healthctl("report", node.root / "out", "--json").stdout)["nodes"]
    assert [row["stages"]["compute"]["status"] for row in rows] == ["pass", "pass", "warn"]
    assert "type tf32" in detail(rows[2]["stages"]["compute"])
