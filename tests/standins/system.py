"""Faults of the system that only a test's node sees. Install it before `node.serve()`."""

from pathlib import Path

from tests.standins.build import shared_library

SOURCE = Path(__file__).with_suffix(".c")


class System:
    def __init__(self, node):
        self._node = node
        libraries = [str(shared_library(SOURCE, SOURCE, "-ldl")), *node.env.get("LD_PRELOAD", "").split()]
        node.env |= {"LD_PRELOAD": " ".join(libraries), "SYSTEM_FAULTS": str(node.root / "system")}

    def skew_clock(self, seconds):
        self._node.write("system/skew", str(seconds))

    def refuse_processes(self, refuse=True):
        """Threads too, as when a limit on tasks is reached."""
        self._node.write("system/no-processes", str(int(refuse)))


def grace_memory(node, own=478, of_gpus=184):
    """The NUMA nodes of two Grace CPUs and four GPUs, each with this many GiB."""
    nodes = [("0-71", own), ("72-143", own), *[("", of_gpus)] * 4, ("", 0)]
    for number, (cpus, size) in enumerate(nodes):
        folder = f"sys/devices/system/node/node{number}"
        node.write(f"{folder}/cpulist", f"{cpus}\n")
        node.write(f"{folder}/meminfo", f"\nNode {number} MemTotal:       {size << 20} kB\n")
    node.write("proc/meminfo", f"MemTotal:       {sum(size for _, size in nodes) << 20} kB\n")
