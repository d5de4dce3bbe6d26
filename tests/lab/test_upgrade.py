"""The released agent is upgraded in place to this checkout, and the hooks that it installed stay as they are."""

import concurrent.futures
import json
import shutil
import subprocess
import threading

import pytest

from tests.node import HEALTHCTL, REPOSITORY, eventually
from tests.released.nodes import LOST_GPU, Slurm

RELEASE = "9d8b7c4"
DENIAL = "hc: XID_ERROR[79]: GPU 0000:18:00.0"


class Site:
    """A node with the release installed in a folder that an upgrade replaces."""

    def __init__(self, node):
        self.node, self.code, self.slurm = node, node.root / "installed", Slurm(node)
        self.code.mkdir()
        git = [
            "git",
            "-c",
            f"safe.directory={REPOSITORY}",
            "archive",
            RELEASE,
            "agent",
            "checks",
            "config",
            "systemd",
        ]
        archive = subprocess.run(git, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", self.code], input=archive, check=True)
        node.env["PYTHONPATH"] = str(self.code)
        node.configure(f"[checks.xid]\ninterval_seconds = 80\n{self.slurm.table}")
        assert node.healthctl("setup", "--root", node.root / "image").returncode == 0

    def upgrade(self):
        for package in ("agent", "checks"):
            shutil.rmtree(self.code / package)
            shutil.copytree(
                REPOSITORY / package, self.code / package, ignore=shutil.ignore_patterns("__pycache__")
            )

    def modules_used(self):
        """Those that were compiled in the installed folder, which shows that the agent runs from there."""
        return list(self.code.glob("agent/**/*.pyc"))

    def hook(self, name, job=1):
        """Run it as Slurm would, with /etc/default/healthctl's settings in its environment."""
        [script] = self.node.root.glob(f"image/**/{name}.sh")
        env = {
            "PATH": f"{self.node.root}/bin",
            "PYTHONPATH": str(self.code),
            "HEALTHCTL_BIN": HEALTHCTL,
            "HEALTHCTL_CONFIG": str(self.node.config),
            "HEALTHCTL_SOCKET": str(self.node.socket),
            "SLURMD_NODENAME": "gpu001",
            "SLURM_JOB_ID": str(job),
        }
        return subprocess.run([script], env=env, capture_output=True, text=True, timeout=60)

    def assert_denied(self):
        done = self.hook("prolog")
        assert done.returncode == 1
        assert done.stderr.startswith(DENIAL)


@pytest.fixture
def site(node):
    node.env.pop("PYTHONDONTWRITEBYTECODE", None)
    return Site(node)


def test_a_latched_fault_denies_throughout_an_upgrade_and_is_then_cleared(node, site):
    node.serve()
    assert site.modules_used()
    assert site.hook("prolog").returncode == 0
    node.log_kernel(LOST_GPU)  # the node's log is a FIFO, so only this agent ever sees the record
    site.assert_denied()
    assert site.slurm.orders()[0].startswith(f"update NodeName=gpu001 State=DRAIN Reason={DENIAL}")
    site.slurm.show(DENIAL)

    site.upgrade()
    site.assert_denied()  # the old agent, whose files are gone
    node.stop()
    site.assert_denied()  # no agent: the hook falls back on the new command
    assert site.modules_used()

    asking, started = threading.Barrier(3), threading.Event()

    def keep_asking():
        asking.wait()
        while not started.is_set():
            site.assert_denied()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        jobs = [pool.submit(keep_asking) for _ in range(2)]
        try:
            asking.wait()
            node.start()
            eventually(node.socket.exists)
            site.assert_denied()  # as soon as the new agent can be asked
        finally:
            started.set()
        for job in jobs:
            job.result()

    site.assert_denied()
    assert node.gate().startswith("DENY XID_ERROR[79]")
    assert site.hook("healthcheck").stdout.startswith("wait: it is drained for XID_ERROR[79]")

    assert node.healthctl("clear", "xid", "--why", "the GPU was reset").returncode == 0
    assert site.hook("healthcheck").stdout.startswith("undrain")
    assert site.slurm.orders()[-1].startswith("update NodeName=gpu001 State=UNDRAIN")
    assert site.hook("prolog", job=2).returncode == 0

    # The epilog always exits 0, so look for its effect.
    site.hook("epilog", job=2)
    events = json.loads(node.healthctl("history", "--job", "2", "--json").stdout)
    assert [event["name"] for event in events if event["kind"] == "job"] == ["start", "end"]
