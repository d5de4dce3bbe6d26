"""What a process is doing, from the files of /proc that do not wait for its memory."""

import os

from checks.contract.children import Diagnosis

_TICKS = os.sysconf("SC_CLK_TCK")


def inspect(pid: int, procfs: str = "/proc") -> Diagnosis | None:
    """The process's state, wait channel and CPU time; None if it is gone."""
    # The name comes first and can hold spaces and brackets.
    fields = _read(f"{procfs}/{pid}/stat").rpartition(") ")[2].split()
    if len(fields) < 13:
        return None
    channel = _read(f"{procfs}/{pid}/wchan").strip()
    cpu_seconds = (int(fields[11]) + int(fields[12])) / _TICKS
    return Diagnosis(pid, fields[0], "" if channel == "0" else channel, cpu_seconds)


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
