"""The host's CPUs, memory, modules, RAID arrays and blocked processes, from /proc and /sys."""

import os
import re
import time
from collections.abc import Iterable

from msgspec import Struct

from checks.readers.platform import x86_flags
from checks.readers.sysfs import attribute, entries

_CPU_RANGE = re.compile(r"([0-9]{1,6})(?:-([0-9]{1,6}))?")
_MEM_TOTAL = re.compile(r"^(?:Node [0-9]+ )?MemTotal: +([0-9]{1,18}) kB", re.MULTILINE)
_ARRAY = re.compile(r"^(md\w+) : (\w+)(.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)
_MEMBERS = re.compile(r"\[([0-9]{1,4})/([0-9]{1,4})\] \[[U_]+\]")
_PF_KTHREAD = 0x00200000
_STILL_SECONDS = 0.1


class Array(Struct, frozen=True):
    """An md array. `wanted` and `working` are 0 for a level that has no redundancy."""

    name: str
    state: str  # active, inactive or broken
    level: str = ""
    wanted: int = 0
    working: int = 0
    faulty: tuple[str, ...] = ()
    recovery: str = ""  # how far a rebuild is


class Blocked(Struct, frozen=True):
    """A process in state D. If `started` and `switches` are as before, it has not run in between."""

    pid: int
    name: str
    started: int
    switches: int
    wait_channel: str = ""


def online_cpus(sysfs: str) -> int | None:
    """Logical CPUs, whatever cpuset this process is in."""
    return count_cpus(attribute(f"{sysfs}/devices/system/cpu/online"))


def count_cpus(ranges: str) -> int | None:
    """6 from `0-3,8-9`."""
    count = 0
    for part in ranges.split(","):
        if not (match := _CPU_RANGE.fullmatch(part)) or int(match[2] or match[1]) < int(match[1]):
            return None
        count += int(match[2] or match[1]) - int(match[1]) + 1
    return count


def memory_bytes(folder: str) -> int | None:
    """MemTotal, of /proc or of a NUMA node's folder."""
    match = _MEM_TOTAL.search(attribute(f"{folder}/meminfo"))
    return int(match[1]) * 1024 if match else None


def memory_sizes(procfs: str, sysfs: str) -> tuple[int | None, int]:
    """The host's own memory, and that of GPUs.

    On Grace, the driver adds the GPUs' memory to MemTotal as NUMA nodes without CPUs, unless CDMM is on.
    CXL and persistent memory make such nodes too, through a DAX device, and are the host's. On x86 all are.
    """
    root, dax = f"{sysfs}/devices/system/node", f"{sysfs}/bus/dax/devices"
    nodes = [name for name in entries(root) if re.fullmatch(r"node[0-9]+", name)]
    own = {node for node in nodes if attribute(f"{root}/{node}/cpulist")}
    if own and len(own) < len(nodes) and not x86_flags(procfs):
        own |= {f"node{attribute(f'{dax}/{device}/target_node')}" for device in entries(dax)}
        sizes = {node: memory_bytes(f"{root}/{node}") or 0 for node in nodes}
        if of_gpus := sum(size for node, size in sizes.items() if node not in own):
            return sum(sizes.values()) - of_gpus or None, of_gpus
    return memory_bytes(procfs), 0


def module_version(sysfs: str, name: str) -> str | None:
    """The version of a loaded module: "" if it states none, and None if it is not loaded."""
    folder = f"{sysfs}/module/{name.replace('-', '_')}"
    # A module that is built in has no initstate.
    if not os.path.isdir(folder) or attribute(f"{folder}/initstate") not in ("live", ""):
        return None
    return attribute(f"{folder}/version")


def read_arrays(procfs: str) -> list[Array]:
    try:
        with open(f"{procfs}/mdstat", errors="replace") as file:
            return parse_mdstat(file.read())
    except FileNotFoundError:
        return []


def parse_mdstat(text: str) -> list[Array]:
    arrays = []
    for name, state, rest in _ARRAY.findall(text):
        level = re.search(r"\b(raid[0-9]+|linear)\b", rest)
        members = _MEMBERS.search(rest)
        recovery = re.search(r"recovery *= *(\S+)", rest)
        arrays.append(
            Array(
                name,
                state,
                level=level[1] if level else "",
                wanted=int(members[1]) if members else 0,
                working=int(members[2]) if members else 0,
                faulty=tuple(re.findall(r"([^\s\[]+)\[[0-9]+\](?:\([A-Z]\))*?\(F\)", rest)),
                recovery=recovery[1] if recovery else "",
            )
        )
    return arrays


def blocked_processes(procfs: str) -> list[Blocked]:
    """User processes whose main thread stays in state D for a moment. A busy reader runs meanwhile."""
    first = _in_state_d(procfs, filter(str.isdecimal, os.listdir(procfs)))
    if first:
        time.sleep(_STILL_SECONDS)
    return [process for process in _in_state_d(procfs, (str(p.pid) for p in first)) if process in first]


def _in_state_d(procfs: str, pids: Iterable[str]) -> list[Blocked]:
    """Kernel threads are left out, since some idle in that state."""
    blocked = []
    for pid in pids:
        # The name comes first, and can hold spaces and brackets.
        head, _, tail = attribute(f"{procfs}/{pid}/stat").rpartition(") ")
        fields = tail.split() if tail.startswith("D ") else []
        if len(fields) < 20 or not (fields[6] + fields[19]).isdecimal() or int(fields[6]) & _PF_KTHREAD:
            continue
        try:
            with open(f"{procfs}/{pid}/status", errors="replace") as file:
                switches = sum(map(int, re.findall(r"ctxt_switches:\s+([0-9]+)", file.read())))
        except OSError:
            continue
        channel = attribute(f"{procfs}/{pid}/wchan")
        name = head.partition("(")[2]
        blocked.append(Blocked(int(pid), name, int(fields[19]), switches, "" if channel == "0" else channel))
    return blocked
