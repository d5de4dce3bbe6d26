import contextlib
import itertools
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.lab.guest import Guest
from tests.lab.guest_agent import GuestAgent
from tests.lab.hung_mount import HungMount
from tests.lab.nfs import Nfs
from tests.lab.slurm import VERSIONS, Cluster, installed, write_script
from tests.node import REPOSITORY, eventually

# With the `full` tests, these take about half of the time in a guest, which is worth a second boot.
SECOND_GUEST = {"test_burnin", "test_deployment", "test_package"}


def pytest_generate_tests(metafunc):
    if "slurm_version" in metafunc.fixturenames:
        marked = metafunc.definition.get_closest_marker
        once = marked("full") and not marked("every_slurm")
        metafunc.parametrize("slurm_version", VERSIONS[:1] if once else VERSIONS)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """A worker takes all the tests of a guest, or the host's tests of one file. The guests start first."""
    long_run = "not full" not in config.getoption("markexpr")

    def group(item):
        if "guest" not in item.fixturenames:
            return item.path.stem
        return "guest2" if long_run and item.path.stem in SECOND_GUEST else "guest"

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: "guest" not in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def lab_work():
    """The folder in which the NAME.prepare scripts left their results."""
    if os.environ.get("HEALTHCTL_LAB") != "isolated":
        pytest.fail("These tests mount file systems and start daemons: use `make lab`.", pytrace=False)
    return Path(os.environ["HEALTHCTL_LAB_WORK"])


@pytest.fixture(scope="session")
def guest(lab_work):
    """One boot serves the whole run, so a test puts back what it broke."""
    with contextlib.closing(Guest(lab_work)) as guest:
        guest.start()
        yield guest


@pytest.fixture
def guest_agent(guest):
    """Not yet started, and with no state."""
    with contextlib.closing(GuestAgent(guest)) as agent:
        yield agent
        print(guest.run(f"cat {agent.log_file}", check=False).stdout)


@pytest.fixture(scope="module")
def watch(guest):
    """`watch(TYPE, **settings)` makes that the one check of an agent that serves the whole module.

    It returns a function that probes and gives the result. A module uses this or `guest_agent`.
    """
    numbers = itertools.count()
    with contextlib.closing(GuestAgent(guest)) as agent:
        agent.serve()

        def watch(kind, **settings):
            name = f"{kind}{next(numbers)}"
            keys = "".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
            agent.configure(f'[checks.{name}]\ntype = "{kind}"\n{keys}')
            agent.reload()
            eventually(lambda: name in agent.report())
            return lambda: agent.fresh(name)

        watch.agent = agent
        yield watch


@pytest.fixture
def nfs(guest):
    with contextlib.closing(Nfs(guest)) as nfs:
        yield nfs


@pytest.fixture
def slurm(slurm_version, lab_work):
    """A function that starts a `Cluster`."""
    unpacked = lab_work / f"slurm-{slurm_version}"
    if not unpacked.exists():
        pytest.fail(
            f"Slurm {slurm_version} is not unpacked: add slurm to HEALTHCTL_LAB_PREPARE.", pytrace=False
        )
    with installed(unpacked.resolve()), contextlib.ExitStack() as clusters:

        def start(nodes=1, conf="", hooks=None, files=None):
            cluster = Cluster(slurm_version, nodes, conf, hooks, files)
            return clusters.enter_context(contextlib.closing(cluster)).start()

        yield start


@pytest.fixture
def open_to_all():
    """A copy of the `healthctl` command that any user can run, though Python or the checkout is in root's home."""
    with tempfile.TemporaryDirectory(prefix="hc-open-") as folder, contextlib.ExitStack() as mounts:
        os.chmod(folder, 0o755)
        os.mkdir(f"{folder}/run")
        os.chmod(f"{folder}/run", 0o777)
        sources = {"python": sys.base_prefix, "site": sysconfig.get_path("purelib"), "code": REPOSITORY}
        for name, source in sources.items():
            os.mkdir(target := f"{folder}/{name}")
            subprocess.run(["mount", "--bind", "-o", "ro", source, target], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", target], check=True)
        python = f"{folder}/python/bin/python{sysconfig.get_python_version()}"
        write_script(
            command := Path(folder, "healthctl"),
            f"export LD_LIBRARY_PATH=${{LD_LIBRARY_PATH:-$STANDINS}}:{folder}/python/lib\n"
            f"export PYTHONPATH={folder}/code:{folder}/site\n"
            f'export HEALTHCTL_BIN=$0 XDG_RUNTIME_DIR=${{CUDA_STANDIN:-{folder}/run}}\nexec {python} -m agent "$@"',
        )
        yield command


@pytest.fixture(scope="session")
def prometheus_3(lab_work):
    """Where prometheus.prepare unpacked Prometheus 3 and Alertmanager."""
    assert (lab_work / "prometheus-3").exists(), "set HEALTHCTL_LAB_FULL=1, as make lab-full does"
    return lab_work / "prometheus-3"


@pytest.fixture(scope="module", params=["prometheus2", pytest.param("prometheus3", marks=pytest.mark.full)])
def prometheus(request):
    """The folder that holds `prometheus` and `promtool`: the machine's own, or those of version 3."""
    root = request.getfixturevalue("prometheus_3") if request.param == "prometheus3" else Path("/")
    return root / "usr/bin"


@pytest.fixture
def hung_mount():
    # Not below tmp_path or a node's root: whatever walks those would hang.
    with tempfile.TemporaryDirectory(prefix="hc-hung-") as folder:
        mount = HungMount(Path(folder))
        yield mount
        mount.release()
