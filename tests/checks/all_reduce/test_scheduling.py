"""all_reduce under the agent: when it runs, and that it is never in a job's way."""

import pytest

from tests.checks.all_reduce.runs import gpu_node
from tests.node import eventually, markers

CONFIG = "[checks.all_reduce]\nmessage_mib = 1\n"


@pytest.fixture
def cuda(node):
    return gpu_node(node, count=2)


def status(node):
    return node.report()["all_reduce"]["status"]


def test_a_prolog_ends_the_boot_run_and_the_node_is_then_busy_for_all_but_that_job(node, cuda):
    cuda.hang(1, "ncclAllReduce")
    node.configure(CONFIG)
    node.serve()
    eventually(cuda.reached)
    assert node.gate(job=7) == "ADMIT"
    assert not cuda.living()

    cuda.heal()
    assert markers(node.check("all_reduce")) == ["CHECK_ERROR[BUSY]"]
    node.env["SLURM_JOB_ID"] = "7"
    assert node.check("all_reduce")["status"] == "pass"


@pytest.mark.slow
def test_a_failure_denies_across_a_reboot_until_a_run_passes(node, cuda):
    cuda.corrupt(1, "spoil_output")
    node.configure(CONFIG)
    node.serve()
    eventually(lambda: status(node) == "fail")

    cuda.heal()
    cuda.gpus.set(0, pids=[4242])
    node.reboot()
    node.serve()
    assert node.gate().startswith("DENY ALL_REDUCE_FAILED[VERIFICATION]: rank 1")

    cuda.gpus.set(0, pids=[])
    eventually(lambda: node.request("/gate/validate", "POST")[1].strip() == "ADMIT")
    assert node.gate() == "ADMIT"
    assert node.metric("all_reduce_bus_bandwidth_bytes_per_second") > 0
