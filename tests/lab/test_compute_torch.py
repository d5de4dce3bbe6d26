"""compute's torch backend, with real PyTorch on the CPU."""

import sys

import pytest

from tests.checks.compute.runs import named, run
from tests.node import REPOSITORY


@pytest.fixture(scope="module")
def python(lab_work):
    return lab_work / "all-reduce/torch/bin/python"


def on_cpus(node, python, fault="- - -", more=""):
    node.patience = 200  # beside the guests, importing PyTorch can take most of a minute
    faults = REPOSITORY / "tests/standins/torch_faults"
    return run(
        node,
        f"backend = 'torch'\ntorch_device = 'cpu'\npython = '{python}'\n{more}\n"
        f"env = {{ PYTHONPATH = '{faults}', TORCH_FAULT = '{fault}', TORCH_NOTES = '{node.root}' }}\n",
    )


@pytest.mark.full
def test_three_ranks_pass(node, python):
    result = on_cpus(node, python, more="matrix_size = 256\nseconds = 1")
    assert result["status"] == "pass", result
    assert "size 256 in FP32, FP64, BF16, INT8 on 3 CPU ranks for 1 s (PyTorch 2.13.0" in result["summary"]
    assert "not covered: TF32, speed" in result["summary"]


def test_one_wrong_element_in_one_product_names_its_rank_and_no_other(node, python):
    result = on_cpus(node, python, "1 PRODUCT fp64:3")
    assert named(result) == [("WRONG_ANSWER", "fail", "rank 1")]
    assert "in FP64, in 1 of" in result["findings"][0]["detail"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "reasons", "words"),
    [
        ("any:all", ["WRONG_ANSWER", "DISAGREES"], "in FP32, FP64, BF16, INT8, in"),
        ("bf16:all", ["WRONG_ANSWER", "DISAGREES"], "wrong answer in BF16, in"),
        ("fp32:fractions", ["DISAGREES"], "differed from the majority of 3"),
    ],
)
def test_one_element_that_is_wrong_every_time_names_its_rank(node, python, fault, reasons, words):
    result = on_cpus(node, python, f"2 PRODUCT {fault}")
    assert named(result) == [(reason, "fail", "rank 2") for reason in reasons]
    assert words in result["findings"][0]["detail"]


@pytest.mark.full
def test_a_pytorch_without_cuda_is_an_error(node, python):
    result = run(node, f"backend = 'torch'\nranks = 1\npython = '{python}'")
    assert named(result) == [("IMPORT", "error", "rank 0")]
    assert "built without cuda" in result["findings"][0]["detail"]


@pytest.mark.full
def test_an_interpreter_without_pytorch_is_an_error(node):
    assert named(on_cpus(node, sys.executable)) == [("IMPORT", "error", "")]
