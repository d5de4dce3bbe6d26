"""slurmd's limit on locked memory, which jobs inherit and RDMA needs."""

import os
import re

from msgspec import Struct

from checks.readers.processes import is_roots
from checks.readers.sysfs import attribute

_MEMLOCK = re.compile(r"^Max locked memory +(unlimited|[0-9]{1,20}) ", re.MULTILINE)


class Slurmd(Struct, frozen=True):
    pid: int
    memlock_bytes: int | None  # the soft limit; None is unlimited


def find_slurmd(procfs: str, last_pid: int | None, search: bool) -> Slurmd | None:
    if last_pid and (known := _slurmd(procfs, last_pid)):
        return known
    pids = sorted(int(name) for name in os.listdir(procfs) if name.isdecimal()) if search or last_pid else ()
    return next(filter(None, (_slurmd(procfs, pid) for pid in pids)), None)


def _slurmd(procfs: str, pid: int) -> Slurmd | None:
    folder = f"{procfs}/{pid}"
    if attribute(f"{folder}/comm") != "slurmd" or not is_roots(pid, procfs):
        return None
    limit = _MEMLOCK.search(attribute(f"{folder}/limits"))
    return Slurmd(pid, None if limit[1] == "unlimited" else int(limit[1])) if limit else None
