"""Burn-in and acceptance by a user who is not root, through the real sudo. The user's umask is 077."""

import json
import shutil
import subprocess
import sysconfig

import psutil
import pytest

from tests.lab.racks import two_racks
from tests.lab.slurm import HOOKS, write_script
from tests.lab.test_accept import GPU_CHECKS, by_node, workload
from tests.node import eventually

pytestmark = pytest.mark.full

USER = "daemon"
# On a real node these are not needed. Here they tell one node from another.
KEPT = "HEALTHCTL_CONFIG SLURM_CONF CUDA_STANDIN STANDINS"


def load(script, more=""):
    """The config of a node whose burn-in runs this."""
    return '[checks.ok]\ntype = "command"\ncommand = ["true"]\n' + workload("load", script, more)


AS_ROOT, FAULTY = load('[ "$(id -u)" = 0 ]'), load("exit 2")


@pytest.fixture
def sudoers(open_to_all, tmp_path):
    """The rules that the docs ask for, on top of Debian's own."""
    rules = tmp_path / "sudoers.d/site"
    rules.parent.mkdir()
    rules.write_text(
        f'Defaults env_keep += "{KEPT}"\nDefaults !fqdn\n'
        f"{USER} ALL = (root) NOPASSWD: {open_to_all}, /usr/bin/scontrol\n"
    )
    subprocess.run(["mount", "--bind", rules.parent, "/etc/sudoers.d"], check=True)
    yield rules
    subprocess.run(["umount", "/etc/sudoers.d"], check=True)


class User:
    def __init__(self, cluster, healthctl):
        self.cluster, self.healthctl, self.home = cluster, healthctl, cluster.root / "home"
        self.home.mkdir()
        shutil.copy(HOOKS / "burnin.sbatch", self.home)
        shutil.chown(self.home, USER)
        for node in cluster.nodes:
            node.write("proc/1/comm", "slurmd\n")
            node.set_env(HEALTHCTL_BIN=healthctl)

    def run(self, *command):
        own = {"HEALTHCTL_BIN": self.healthctl, "HEALTHCTL_CONFIG": self.cluster.nodes[0].config}
        done = subprocess.run(
            command,
            env={"PATH": "/usr/bin:/bin", "SLURM_CONF": self.cluster.conf, **own},
            cwd=self.home,
            user=USER,
            group=USER,
            extra_groups=[],
            umask=0o077,
            capture_output=True,
            text=True,
            timeout=380,
        )
        print(done.stdout, done.stderr)
        assert "Traceback" not in done.stderr
        return done

    def burn_in(self, *options):
        return self.run("sbatch", "--parsable", "--nodes=2", *options, "burnin.sbatch").stdout.strip()

    def report(self, folder):
        return by_node(json.loads(self.run(self.healthctl, "report", folder, "--json").stdout))


def test_the_sbatch_script_drains_a_node_and_the_user_reads_a_rerun_on_it(sudoers, open_to_all, slurm):
    cluster = slurm(nodes=2)
    user, (bad, good) = User(cluster, open_to_all), cluster.nodes
    bad.configure(FAULTY)
    good.configure(AS_ROOT)
    job = user.burn_in("--export=ALL,BURNIN_DRAIN=1")
    assert cluster.wait(job, 200) == "FAILED"
    results = user.home / f"burnin-{job}"
    assert [found[0] for found in user.report(results).values()] == ["fail", "pass"]
    assert [node.reason() for node in cluster.nodes] == [f"burn-in failed: {results}", ""]

    bad.configure(AS_ROOT)
    assert user.run("sudo", open_to_all, "burnin", "--node=node1", f"--output={results}").returncode == 0
    assert [found[0] for found in user.report(results).values()] == ["pass", "pass"]


def test_the_user_can_cancel_a_burn_in_that_runs_as_root(sudoers, open_to_all, slurm):
    cluster = slurm(nodes=2)
    user = User(cluster, open_to_all)
    for node in cluster.nodes:
        node.configure(load("exec sleep 541", "timeout_seconds = 600"))

    def loads():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", "541"]]

    job = user.burn_in()
    eventually(lambda: len(loads()) == 2, 120)
    assert {each.username() for each in loads()} == {"root"}
    user.run("scancel", job)
    assert cluster.wait(job) == "CANCELLED"
    eventually(lambda: not loads())
    assert [found[0] for found in user.report(f"burnin-{job}").values()] == ["error", "error"]


def test_without_the_rule_no_node_passes_or_is_blamed_and_sudo_is_named(sudoers, open_to_all, slurm):
    sudoers.write_text("Defaults !fqdn\n")
    cluster = slurm(nodes=2)
    user = User(cluster, open_to_all)
    for node in cluster.nodes:
        node.configure(AS_ROOT)
    done = user.run(open_to_all, "accept", "node[1-2]", "--skip=racks,pods,soak", "--drain")
    assert (done.returncode, "sudo: a password is required" in " ".join(done.stdout.split())) == (3, True)
    job = user.burn_in("--export=ALL,BURNIN_DRAIN=1")
    assert cluster.wait(job, 200) == "FAILED"
    assert "Read the node's log" in (user.home / f"burnin-{job}.out").read_text()
    assert "sudo: a password is required" in (user.home / f"burnin-{job}/node1.log").read_text()
    assert [node.reason() for node in cluster.nodes] == ["", ""]


def test_an_acceptance_burns_soaks_and_drains(sudoers, open_to_all, slurm):
    racks = two_racks(slurm, nodes=3)
    user = User(racks.cluster, open_to_all)
    for name, node in racks.nodes.items():
        racks.cuda[name].install_cublas().gpus.set_all(pids="cuda")
        node.configure(GPU_CHECKS + (FAULTY if name == "node3" else AS_ROOT))
    racks.open_to_all()
    for node in racks.nodes.values():  # sudo removes LD_LIBRARY_PATH, whatever its rules say
        node.set_env(STANDINS=node.env["LD_LIBRARY_PATH"])
    options = ("--for=10s", "--skip=racks,pods", "--drain", "--json", *racks.SETTINGS)
    done = user.run(open_to_all, "accept", "node[1-3]", *options)
    rows = json.loads(done.stdout)["nodes"]
    assert (done.returncode, [row["stages"]["soak"]["status"] for row in rows[:2]]) == (2, ["pass", "pass"])
    assert [node.reason().partition(":")[0] for node in racks.nodes.values()] == ["", "", "acceptance failed"]


@pytest.fixture
def torch_python(open_to_all, lab_work):
    """A Python with PyTorch that any user can run."""
    folder, version = open_to_all.parent, sysconfig.get_python_version()
    (packages := folder / "torch").mkdir()
    installed = lab_work / f"all-reduce/torch/lib/python{version}/site-packages"
    subprocess.run(["mount", "--bind", "-o", "ro", installed, packages], check=True)
    write_script(
        python := folder / "torch-python",
        f'LD_LIBRARY_PATH={folder}/python/lib PYTHONPATH={packages} exec {folder}/python/bin/python{version} "$@"',
    )
    yield python
    subprocess.run(["umount", "--lazy", packages], check=True)


def test_a_soak_runs_where_no_nvml_shows_the_user_roots_load(sudoers, open_to_all, torch_python, slurm):
    cluster = slurm(nodes=2)
    user, torch = User(cluster, open_to_all), f'backend = "torch"\npython = "{torch_python}"\nranks = 1\n'
    for node in cluster.nodes:
        node.configure(
            f'[checks.compute]\n{torch}torch_device = "cpu"\nmatrix_size = 32\n'
            f'[checks.all_reduce]\n{torch}torch_backend = "gloo"\nmessage_mib = 1\n{AS_ROOT}'
        )
    done = user.run(open_to_all, "accept", "node[1-2]", "--for=10s", "--skip=nodes,racks,pods", "--json")
    assert [row["stages"]["soak"]["status"] for row in json.loads(done.stdout)["nodes"]] == ["pass", "pass"]
