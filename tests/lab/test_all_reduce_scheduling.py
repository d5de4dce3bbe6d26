"""all_reduce is never in a job's way: with real Slurm, and with a rank that really will not die."""

import re
import time

import pytest

from tests.checks.all_reduce.runs import gpu_node, only_finding, run
from tests.lab.slurm import HOOKS
from tests.node import eventually, markers
from tests.standins.cuda import EVERY_RANK

CONFIG = "[checks.all_reduce]\nmessage_mib = 1\n"


@pytest.fixture
def cuda(node):
    return gpu_node(node, count=2)


def status(node):
    return node.report()["all_reduce"]["status"]


def test_a_rank_that_will_not_die_denies_the_job_until_it_is_gone(node, cuda, hung_mount):
    cuda.touch(0, "ncclAllReduce", hung_mount.path / "file")
    node.configure(CONFIG)
    node.serve()
    eventually(cuda.reached)
    assert node.gate(job=7).startswith("DENY CHECK_ERROR[STUCK]")
    assert len(cuda.living()) == 1
    hung_mount.release()
    eventually(lambda: node.gate(job=8) == "ADMIT")


def test_a_rank_that_will_not_die_is_named_and_gets_no_second_run(node, cuda, hung_mount):
    cuda.touch(1, "cuMemAlloc_v2", hung_mount.path / "file")
    finding = only_finding(run(node, "stall_timeout_seconds = 2"), "TENSOR")
    assert finding["subject"] == cuda.gpus.addresses[1]
    assert "had not died" in finding["detail"]
    assert markers(run(node)) == ["CHECK_ERROR[BUSY]"]
    assert len(cuda.environments()) == 2


def test_the_boot_run_waits_for_the_passive_gpu_checks_and_happens_once(node, cuda):
    cuda.gpus.set(1, remap_pending=1)
    node.configure(CONFIG + "[checks.hbm]")
    node.serve()
    assert node.check("hbm")["status"] == "fail"
    assert not cuda.environments()
    cuda.gpus.heal(1)
    assert node.check("hbm")["status"] == "pass"
    eventually(lambda: status(node) == "pass")
    node.stop()
    node.serve()
    assert node.check("hbm")["status"] == "pass"
    assert len(cuda.environments()) == 2


def test_on_an_interval_a_failure_clears_by_itself(node, cuda):
    cuda.corrupt(1, "spoil_output")
    node.configure(CONFIG + "interval_seconds = 1")
    node.serve()
    eventually(lambda: status(node) == "fail")
    cuda.heal()
    eventually(lambda: status(node) == "pass")


def test_under_a_prologs_run_it_tests_for_each_job_and_slowness_drains_nothing(node, cuda):
    node.configure(CONFIG + "[gates.prolog]\nrun = ['all_reduce']\nbudget_seconds = 6")
    node.serve()
    eventually(lambda: status(node) == "pass")
    cuda.hang(EVERY_RANK, "ncclCommInitRank")
    start = time.monotonic()
    assert node.gate(job=7) == "ADMIT"
    assert time.monotonic() - start < 30
    assert cuda.reached()
    assert not cuda.living()

    node.request("/v1/epilog?job=7", "POST")
    cuda.heal()
    cuda.corrupt(0, "spoil_output")
    assert node.gate(job=8).startswith("DENY ALL_REDUCE_FAILED[VERIFICATION]")


@pytest.fixture
def cluster(slurm):
    cluster = slurm(hooks={"Prolog": HOOKS / "prolog.sh", "Epilog": HOOKS / "epilog.sh"})
    node = cluster.nodes[0]
    (node.procfs / str(node.slurmd.pid)).symlink_to(f"/proc/{node.slurmd.pid}")
    node.configure(CONFIG)
    return cluster


def test_a_slurm_job_finds_the_gpus_free_though_a_run_was_in_progress(cluster):
    node = cluster.nodes[0]
    cuda = gpu_node(node, count=2)
    cuda.hang(1, "ncclAllReduce")
    node.serve()
    eventually(cuda.reached)
    job = cluster.sbatch(" && ".join(f"test ! -e /proc/{pid}" for pid in cuda.living()), "--no-requeue")
    assert cluster.wait(job) == "COMPLETED"
    assert node.reason() == ""

    cuda.heal()
    assert node.check("all_reduce")["status"] == "pass"


def test_an_allocation_that_has_run_no_prolog_and_touched_no_gpu_keeps_it_from_running(cluster):
    node = cluster.nodes[0]
    cuda = gpu_node(node, count=2)
    job = re.search(r"allocation (\d+)", cluster.run("salloc", "--no-shell").stderr)[1]
    node.serve()
    [finding] = eventually(lambda: node.check("all_reduce")["findings"])
    assert finding["reason"] == "BUSY"
    assert f"job {job}" in finding["detail"]
    assert not cuda.environments()

    cluster.run("scancel", job)
    eventually(lambda: status(node) == "pass")
