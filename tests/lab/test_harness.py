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


def test_slurms_daemons_and_a_hooks_commands_are_of_the_version_asked_for(slurm):
    cluster = slurm(hooks={"Prolog": "scontrol --version >$NOTE"})
    (node,) = cluster.nodes
    node.set_env(NOTE=node.root / "note")
    assert cluster.runs_a_job(node)
    assert f" {cluster.version}." in (node.root / "note").read_text()
    assert f" Version={cluster.version}." in cluster.scontrol("show", "node", node.name)


def test_only_slurm_24_11_keeps_the_reason_of_a_node_that_has_returned(slurm):
    (node,) = slurm().nodes
    node.update("state=drain", "reason=fan")
    node.update("state=undrain")
    assert "DRAIN" not in node.state()
    assert node.reason() == ("fan" if node.cluster.version == "24.11" else "")


def test_each_slurm_node_has_its_own_name_hooks_and_environment(slurm):
    cluster = slurm(nodes=6, hooks={"Prolog": "exit $VERDICT"})
    good, bad = cluster.nodes[4:]
    bad.set_env(VERDICT=1)
    assert not cluster.runs_a_job(bad)
    assert (bad.reason(), good.reason()) == ("Prolog error", "")
    job = cluster.sbatch("srun sh -c 'echo $(hostname) $HEALTHCTL_CONFIG'", "-N", "5")
    assert cluster.wait(job) == "COMPLETED"
    assert sorted(cluster.job_output(job).splitlines()) == [f"{n.name} {n.config}" for n in cluster.nodes[:5]]
