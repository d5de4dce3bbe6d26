"""What else decides whether RDMA works: the hypervisor, and slurmd's limit on locked memory."""

import os
import re

from msgspec import Struct

from checks import Paths
from checks.readers.sysfs import attribute

# arm64 has no CPU flag for it. AWS names its bare-metal types *.metal*.
_GUEST = re.compile(
    r"QEMU|KVM|VMware|Virtual Machine|Xen|OpenStack|Cloud Hypervisor|Compute Engine|EC2 (?!.*\.metal)"
)
_MEMLOCK = re.compile(r"^Max locked memory +(unlimited|[0-9]{1,20}) ", re.MULTILINE)
_NOT_ROOTS = re.compile(r"^Uid:\s+[1-9]", re.MULTILINE)


class Slurmd(Struct, frozen=True):
    pid: int
    memlock_bytes: int | None  # the soft limit; None is unlimited


def is_virtual(paths: Paths) -> bool:
    dmi = " ".join(attribute(f"{paths.sysfs}/class/dmi/id/{name}") for name in ("sys_vendor", "product_name"))
    flags = re.search(r"^flags\s*:.* hypervisor\b", attribute(f"{paths.procfs}/cpuinfo"), re.MULTILINE)
    return bool(flags or _GUEST.search(dmi))


def find_slurmd(procfs: str, last_pid: int | None, search: bool) -> Slurmd | None:
    if last_pid and (known := _slurmd(procfs, last_pid)):
        return known
    pids = sorted(int(name) for name in os.listdir(procfs) if name.isdecimal()) if search or last_pid else ()
    return next(filter(None, (_slurmd(procfs, pid) for pid in pids)), None)


def _slurmd(procfs: str, pid: int) -> Slurmd | None:
    folder = f"{procfs}/{pid}"
    # A job can take the name, but not root's real user id.
    if attribute(f"{folder}/comm") != "slurmd" or _NOT_ROOTS.search(attribute(f"{folder}/status")):
        return None
    limit = _MEMLOCK.search(attribute(f"{folder}/limits"))
    return Slurmd(pid, None if limit[1] == "unlimited" else int(limit[1])) if limit else None
