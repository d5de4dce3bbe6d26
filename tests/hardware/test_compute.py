"""compute on real, healthy GPUs. The lab runs some of these on its stand-ins."""

import json
import os

import pytest

from tests.node import markers


@pytest.fixture
def cublas():
    """Keys that point compute at the library that HEALTHCTL_CUBLAS_LIBRARY names, if any."""
    library = os.environ.get("HEALTHCTL_CUBLAS_LIBRARY")
    return f"cublas_library = '{library}'\n" if library else ""


def reports(machine, settings):
    """Each rank's report from a run that passed, or warned of speed alone."""
    machine.configure(f"[checks.compute]\n{settings}")
    done = machine.healthctl("burnin", "--only", "compute", "--json", "--output", machine.root, timeout=800)
    [stage] = [stage for stage in json.loads(done.stdout)["stages"] if stage["name"] == "compute"]
    print(stage["summary"], stage["findings"])
    assert set(markers(stage)) <= {"COMPUTE_FAILED[SLOW]"}, ", ".join(markers(stage))
    assert stage["status"] in ("pass", "warn"), stage
    raw = max(machine.root.glob("*/raw/round-1/compute/compute.json"), key=os.path.getmtime)
    ranks = json.loads(raw.read_text())["observation"]["runs"][-1]["attempt"]["ranks"]
    return [rank["outcome"]["value"] for rank in ranks]


def by_case(report):
    return {(tally["kind"], tally["data_set"]): tally for tally in report["tallies"]}


def test_all_gpus_pass_and_give_the_same_digests_in_a_second_run(machine, gpus, cublas):
    first, second = (
        [[tally.get("digest") for tally in report["tallies"]] for report in reports(machine, cublas)]
        for _ in range(2)
    )
    assert (len(first), first) == (gpus, second)


@pytest.mark.parametrize("size", ["", "matrix_size = 1024", "matrix_size = 16384"])
def test_integer_products_are_exact_on_tensor_cores(machine, cublas, size):
    """At 1024 the integers are greatest, and at 16384 the sums are longest."""
    for report in reports(machine, cublas + size):
        if "tf32" in report["lacking"]:
            pytest.skip(f"{report['model']} has no tensor cores for TF32 and BF16")
        cases = by_case(report)
        for kind in ("tf32", "bf16", "int8"):
            assert (cases[kind, "integers"]["products"] >= 4, cases[kind, "integers"]["wrong"]) == (True, 0)
        # That tensor cores did the work shows in TF32's rounding of the same data, and in the others' speed.
        assert cases["tf32", "unit"]["digest"] != cases["fp32", "unit"]["digest"]
        for case in (("bf16", "unit"), ("int8", "bytes")):
            assert cases[case]["tflops"] > 1.5 * cases["fp32", "unit"]["tflops"]


def test_the_gpus_multiply_for_most_of_the_time(machine, cublas):
    for report in reports(machine, cublas):
        timed = [tally for tally in report["tallies"] if "tflops" in tally]
        busy = sum(tally["products"] * 2 * 8192**3 / (tally["tflops"] * 1e12) for tally in timed)
        assert busy > 0.5 * 60 * len(timed) / len(report["tallies"])


def test_all_gpus_pass_through_pytorch(machine, gpus):
    if not (python := os.environ.get("HEALTHCTL_TORCH_PYTHON")):
        pytest.skip("HEALTHCTL_TORCH_PYTHON names no interpreter with a CUDA build of PyTorch")
    assert len(reports(machine, f"backend = 'torch'\npython = '{python}'")) == gpus
