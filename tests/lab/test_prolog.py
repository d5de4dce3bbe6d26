"""The shipped prolog under real Slurm. A tmpfs stands in for the share: the host's kernel may lack NFS."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.lab.slurm import HOOKS

NOT_MOUNTED = "hc: VAST_NOT_READY[NOT_MOUNTED]: "


def unmount(node):
    subprocess.run(["umount", node.root / "vast"], check=True)


@pytest.fixture
def node(slurm):
    """A Slurm node whose share is mounted. Its agent is not started."""
    (node,) = slurm(hooks={"Prolog": HOOKS / "prolog.sh"}).nodes
    share = node.root / "vast"
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "vast:/fleet-slurm", share], check=True)
    node.procfs = Path("/proc")
    node.configure(f'[checks.vast]\npath = "{share}"\nexpected_fstypes = ["tmpfs"]\nprobe_subdir = "."')
    yield node
    subprocess.run(["umount", "--lazy", "--quiet", share])


@pytest.mark.parametrize("agent", ["running", "never started", "killed"])
def test_a_job_runs_while_the_share_is_mounted_and_drains_the_node_once_it_is_gone(node, agent):
    if agent != "never started":
        node.serve()
    if agent == "killed":
        node.stop(signal.SIGKILL)
    assert node.cluster.runs_a_job(node)
    assert "DRAIN" not in node.state()

    unmount(node)
    assert not node.cluster.runs_a_job(node)
    assert "DRAIN" in node.state()
    assert f"Reason={NOT_MOUNTED}" in node.cluster.scontrol("show", "node", node.name)


def test_a_healthy_node_needs_no_python_while_the_agent_runs(node):
    node.serve().set_env(HEALTHCTL_BIN="/nonexistent")
    assert node.cluster.runs_a_job(node)


def test_a_drain_that_an_administrator_made_as_the_job_arrived_keeps_its_reason(node):
    node.set_hook(
        "Prolog", f"scontrol update nodename=node1 state=drain reason='fan 3'\nexec {HOOKS}/prolog.sh"
    )
    unmount(node.serve())
    assert not node.cluster.runs_a_job(node)
    assert node.reason() == "fan 3"


def test_with_no_agent_and_no_healthctl_the_shell_drains_the_node(node):
    node.set_env(HEALTHCTL_BIN="/nonexistent")
    assert not node.cluster.runs_a_job(node)
    assert node.reason().startswith("hc: AGENT_DOWN")
