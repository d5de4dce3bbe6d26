"""The lab's faults are as real as the other tests take them to be."""

import subprocess
from pathlib import Path

import psutil
import pytest

from tests.node import eventually


def test_a_caller_of_the_hung_mount_survives_sigkill_until_release(hung_mount):
    caller = subprocess.Popen(["stat", "-f", hung_mount.path])
    eventually(lambda: Path(f"/proc/{caller.pid}/wchan").read_text() == "request_wait_answer")
    with pytest.raises(subprocess.TimeoutExpired):
        caller.wait(0.3)
    caller.kill()
    eventually(lambda: psutil.Process(caller.pid).status() == psutil.STATUS_DISK_SLEEP)
    hung_mount.release()
    assert caller.wait(30) == -9


def test_each_slurm_node_has_its_own_name_hooks_and_environment(slurm):
    cluster = slurm(nodes=6, hooks={"Prolog": "exit $VERDICT"})
    good, bad = cluster.nodes[4:]
    bad.set_env(VERDICT=1)
    assert not cluster.runs_a_job(bad)
    assert (bad.reason(), good.reason()) == ("Prolog error", "")
    job = cluster.sbatch("srun sh -c 'echo $(hostname) $HEALTHCTL_CONFIG'", "-N", "5")
    assert cluster.wait(job) == "COMPLETED"
    assert sorted(cluster.job_output(job).splitlines()) == [f"{n.name} {n.config}" for n in cluster.nodes[:5]]
