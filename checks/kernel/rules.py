"""Matching a record against the kernel's messages that the check knows.

A message that starts with a process name lets a job choose its first 15 characters, and a file name further
on. So each pattern holds from the start of a record, and records that start with a process are passed over.
"""

import re
from collections.abc import Mapping

from checks import Reason
from checks.kernel.messages import gpus, network, system

_FROM_A_PROCESS = re.compile(
    r"(?:\\x[0-9a-f]{2}|.){0,15}(?:\[\d+\]| \(\d+\)| invoked oom-killer|: page allocation |: vmalloc error)",
    re.DOTALL,
)


class _Rules:
    """The first match wins, and its group, if any, is the subject."""

    def __init__(self, *tables: Mapping[Reason, list[str]]) -> None:
        rules = [
            (reason, each) for table in tables for reason, patterns in table.items() for each in patterns
        ]
        # One expression, with a group around each pattern, is many times faster than trying them in turn.
        self._any = re.compile("|".join(f"(?P<rule{n}>{pattern})" for n, (_, pattern) in enumerate(rules)))
        self._reasons = {f"rule{n}": reason for n, (reason, _) in enumerate(rules)}

    def match(self, text: str) -> tuple[Reason, str] | None:
        match = self._any.match(text)
        if not (match and match.lastgroup) or _FROM_A_PROCESS.match(text):
            return None
        return self._reasons[match.lastgroup], next(filter(None, match.groups()[match.lastindex :]), "")


# The reason and subject of the fault that a record shows, and of the one that it says is over.
classify = _Rules(system.FAULTS, gpus.FAULTS, network.FAULTS).match
recovery = _Rules(system.RECOVERIES, gpus.RECOVERIES, network.RECOVERIES).match
