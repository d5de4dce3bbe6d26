"""Matching a record against the kernel's messages that the check knows.

A message that starts with a process name lets a job choose its first 15 characters, and a file name further
on. So each pattern holds from the start of a record, and records that start with a process are passed over.
"""

import functools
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
        self._rules = [
            (reason, each) for table in tables for reason, rules in table.items() for each in rules
        ]

    @functools.cached_property  # most commands import this check and never run it
    def _any(self) -> re.Pattern[str]:
        # One expression is many times faster than trying each in turn. The group that tells them apart comes
        # last, so that a rule is passed over at its first letter.
        return re.compile("|".join(f"(?:{rule})(?P<rule{n}>)" for n, (_, rule) in enumerate(self._rules)))

    def match(self, text: str) -> tuple[Reason, str] | None:
        match = self._any.match(text)
        if not (match and match.lastgroup) or _FROM_A_PROCESS.match(text):
            return None
        reason, _ = self._rules[int(match.lastgroup.removeprefix("rule"))]
        return reason, next(filter(None, match.groups()), "")


# The reason and subject of the fault that a record shows, and of the one that it says is over.
classify = _Rules(system.FAULTS, gpus.FAULTS, network.FAULTS).match
recovery = _Rules(system.RECOVERIES, gpus.RECOVERIES, network.RECOVERIES).match
