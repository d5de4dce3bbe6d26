"""What a process is doing, from the files of /proc that do not wait for its memory."""

import os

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
