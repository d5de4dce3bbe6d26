"""The files that ship with healthctl: the source tree's `config/` and `systemd/`."""

import os


def path(relative: str) -> str:
    """Where a file or folder such as `config/slurm/prolog.sh` is, in an installed package or a checkout."""
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    share = os.path.join(package, "share")
    return os.path.join(share if os.path.isdir(share) else os.path.dirname(package), relative)
