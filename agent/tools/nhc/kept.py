"""The lines that NHC goes on running, as `command` checks.

Each calls `nhc -e`, which never drains and sets no watchdog. A second nhc.conf would not do: NHC passes a
node whose config is missing.
"""

import re
import shlex
from typing import Any

from agent.tools.nhc.counterparts import LOADS
from agent.tools.nhc.lines import EVERYWHERE, Line, hosts

NHC = "/usr/sbin/nhc"
_LOAD_KEYS = {"active": True, "interval_seconds": 86400}


def function(line: Line) -> str:
    """Lines that call the same function share a check, and so what NHC gathers for them."""
    called = re.match(r"check_\w+", line.check, re.ASCII)
    return called[0] if called else "shell"


def keys(lines: list[Line], setup: list[Line], only_on: str) -> dict[str, Any]:
    """`setup` has the lines that prepare the shell. `only_on` is that of the file which the table goes into."""
    earlier = [line for line in setup if line.number < lines[-1].number]
    steps = [_step(line, only_on) for line in sorted([*earlier, *lines])]
    return {
        "type": "command",
        "command": [NHC, "-e", " && ".join(steps)],
        "format": "nagios",
        "exit_codes": {"1": "fail"},
        **(_LOAD_KEYS if LOADS.fullmatch(function(lines[0])) else {}),
    }


def _step(line: Line, only_on: str) -> str:
    # `eval` keeps a comment or an operator in one line from reaching the next.
    step = line.check if line.words and "#" not in line.check else f"eval {shlex.quote(line.check)}"
    if hosts(line.mask) in (EVERYWHERE, only_on):
        return step
    return f'if mcheck "$HOSTNAME" {shlex.quote(line.mask)}; then {step}; fi'
