import os
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.node import Node

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# Under nohup or a script's `&`, every process that a test starts would ignore these too.
# A handler is not inherited.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture
def node():
    # Not tmp_path: a Unix socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="hc-") as root:
        node = Node(root)
        yield node
        node.close()


@pytest.fixture(scope="session")
def samples():
    """A folder of third-party captures, which the project cannot ship."""
    if not (folder := os.environ.get("HEALTHCTL_SAMPLES")):
        pytest.skip("HEALTHCTL_SAMPLES is not set")
    return Path(folder)
