"""These tests run the real command on this machine's own GPUs. Use `make test-gpu`, on an idle node."""

import os
from pathlib import Path

import pytest

from checks.readers.pci import nvidia_gpus


@pytest.fixture(scope="session")
def gpus():
    """How many there are. A run that tested nothing must not look like a pass."""
    # A sandbox may show the device files but not the bus.
    if not (found := nvidia_gpus("/sys") or list(Path("/dev").glob("nvidia[0-9]*"))):
        pytest.exit("make test-gpu needs an NVIDIA GPU: the PCI bus and /dev show none", returncode=1)
    return len(found)


@pytest.fixture
def machine(node, gpus):
    """A node with the real /proc, /sys and kernel log, but its own state, apart from any installed agent."""
    node.procfs, node.sysfs, node.devfs, node.kmsg = map(Path, ("/proc", "/sys", "/dev", "/dev/kmsg"))
    node.configure(agent="autodetect = true")
    return node


@pytest.fixture
def nccl():
    """Arguments that point all_reduce at the library that HEALTHCTL_NCCL_LIBRARY names, if any."""
    library = os.environ.get("HEALTHCTL_NCCL_LIBRARY")
    return ["--set", f"nccl_library={library}"] if library else []
