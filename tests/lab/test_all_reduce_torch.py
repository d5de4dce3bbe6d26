"""all_reduce's torch backend, with real PyTorch and gloo."""

import sys

import pytest

from checks.readers.processes import inspect
from tests.checks.all_reduce.runs import POINTS, log_of, only_finding, run
from tests.lab.fault_matrix import CASES, assert_named, started
from tests.node import REPOSITORY


@pytest.fixture(scope="module")
def python(lab_work):
    return lab_work / "all-reduce/torch/bin/python"


def gloo(node, python, ranks, fault="- - -"):
    faults = REPOSITORY / "tests/standins/torch_faults"
    # Not the node's root: a value of `env` is removed from findings, and they name logs below that.
    notes = node.write("notes/.keep", "").parent
    node.patience = 200  # beside the guests, importing PyTorch can take most of a minute
    return (
        f"backend = 'torch'\ntorch_backend = 'gloo'\npython = '{python}'\nranks = {ranks}\n"
        f"env = {{ PYTHONPATH = '{faults}', TORCH_FAULT = '{fault}', TORCH_NOTES = '{notes}' }}\n"
    )


def ranks_left(node):
    pids = [int(file.stem) for file in node.root.glob("notes/*.pid")]
    assert pids
    return list(filter(inspect, pids))


def victim(stage):
    return list(POINTS).index(stage) % 2


@pytest.fixture(scope="module")
def matrix(request, python):
    nodes = {}

    def arrange(node, stage, fault):
        nodes[stage, fault] = node
        # Importing PyTorch costs seconds a rank. But inside one call it takes three to tell the odd one.
        ranks = 3 if (stage, fault) == ("PROCESS_GROUP", "late") else 2
        limits = "startup_timeout_seconds = 25\nstall_timeout_seconds = 8"
        return gloo(node, python, ranks, f"{victim(stage)} {stage} {fault}") + limits, (
            node.root / "notes/struck"
        ).exists

    with started(request, arrange) as results:
        yield {case: (results[case], nodes[case]) for case in results}


@pytest.mark.full
@pytest.mark.parametrize(("stage", "fault"), CASES)
def test_a_fault_at_a_stage_gives_that_stage_and_rank(matrix, stage, fault):
    result, node = matrix[stage, fault]
    finding = assert_named(result.result(), stage, fault, f"rank {victim(stage)}")
    assert fault != "late" or "in strike" in log_of(finding, victim(stage))
    assert not ranks_left(node)


def test_four_ranks_pass_inside_another_jobs_environment(node, python):
    node.env |= {"RANK": "9", "WORLD_SIZE": "64", "MASTER_PORT": "1", "GLOO_SOCKET_IFNAME": "absent0"}
    result = run(node, gloo(node, python, 4) + "message_mib = 9")
    assert result["status"] == "pass", result
    assert "verified 9 MiB on 4 CPU ranks (PyTorch 2.13.0" in result["summary"]
    assert not ranks_left(node)


@pytest.mark.full
def test_one_of_four_ranks_with_wrong_data_is_named(node, python):
    result = run(node, gloo(node, python, 4, "2 VERIFICATION wrong"))
    assert only_finding(result, "VERIFICATION")["subject"] == "rank 2"


def test_an_interpreter_without_pytorch_is_an_error(node):
    result = run(node, gloo(node, sys.executable, 2))
    assert "No module named 'torch'" in only_finding(result, "IMPORT", "error")["detail"]


def test_a_pytorch_without_the_backend_is_an_error(node, python):
    result = run(node, f"backend = 'torch'\ntorch_backend = 'xccl'\nranks = 1\npython = '{python}'")
    assert "built without xccl" in only_finding(result, "IMPORT", "error")["detail"]
