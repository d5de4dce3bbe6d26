import contextlib
import itertools
import json
import os
import tempfile
from pathlib import Path

import pytest

from tests.lab.guest import Guest
from tests.lab.guest_agent import GuestAgent
from tests.lab.hung_mount import HungMount
from tests.lab.nfs import Nfs
from tests.lab.slurm import Cluster
from tests.node import eventually


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker owns a guest, and the other the host's ports and mounts."""
    for item in items:
        # The package's tests are a quarter of the guest's time, so the host's worker boots one for them.
        in_guest = "guest" in item.fixturenames and item.path.name != "test_package.py"
        item.add_marker(pytest.mark.xdist_group("guest" if in_guest else "host"))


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
def slurm():
    """A function that starts a `Cluster`."""
    with contextlib.ExitStack() as clusters:

        def start(nodes=1, conf="", hooks=None):
            return clusters.enter_context(contextlib.closing(Cluster(nodes, conf, hooks))).start()

        yield start


@pytest.fixture
def hung_mount():
    # Not below tmp_path or a node's root: whatever walks those would hang.
    with tempfile.TemporaryDirectory(prefix="hc-hung-") as folder:
        mount = HungMount(Path(folder))
        yield mount
        mount.release()
