"""How a Slurm job or step starts this program on another node."""

import os
import sys


def healthctl() -> list[str]:
    if named := os.environ.get("HEALTHCTL_BIN"):
        return [named]
    return [sys.executable, "-m", "agent"] if sys.argv[0].endswith(".py") else [os.path.abspath(sys.argv[0])]
