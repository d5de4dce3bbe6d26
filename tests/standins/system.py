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
