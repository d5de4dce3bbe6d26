"""What a process is doing, from the files of /proc that do not wait for its memory."""

import os
import re

from checks.contract.children import Diagnosis
from checks.readers.sysfs import attribute

_TICKS = os.sysconf("SC_CLK_TCK")


def inspect(pid: int, procfs: str = "/proc") -> Diagnosis | None:
    """The process's state, wait channel and CPU time; None if it is gone."""
    # The name comes first and can hold spaces and brackets.
    fields = attribute(f"{procfs}/{pid}/stat").rpartition(") ")[2].split()
    if len(fields) < 13:
        return None
    channel = attribute(f"{procfs}/{pid}/wchan")
    cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS
    return Diagnosis(pid, fields[0], "" if channel == "0" else channel, cpu_seconds)


def is_roots(pid: int, procfs: str) -> bool:
    """A job can take a daemon's name, but not root's real user id."""
    return not re.search(r"^Uid:\s+[1-9]", attribute(f"{procfs}/{pid}/status"), re.MULTILINE)


def age_seconds(pid: int, procfs: str) -> float | None:
    try:
        started = int(attribute(f"{procfs}/{pid}/stat").rpartition(")")[2].split()[19])
        return float(attribute(f"{procfs}/uptime").split()[0]) - started / _TICKS
    except (IndexError, ValueError):
        return None
