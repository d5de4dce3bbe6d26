"""Reading the drain reasons that healthctl writes: `hc: CODE[REASON]: detail`."""

import re

from agent.state.standing import NodeState, cause_of
from agent.text import DRAIN_PREFIX

_CHECK = re.compile(r"[^:]*:[^:]*: check ([\w-]+): ")


def marker_in(reason: str) -> str | None:
    """The `CODE[REASON]` of a reason of ours."""
    if not reason.startswith(DRAIN_PREFIX):
        return None
    return reason.removeprefix(DRAIN_PREFIX).partition(":")[0].strip()


def is_out_for(node: NodeState, check: str, cause: str) -> bool:
    """A reason that names no check, as release 0.1.0 writes them, counts for any."""
    if not node.is_out or cause_of(marker_in(node.reason) or "") != cause:
        return False
    named = _CHECK.match(node.reason)
    return named is None or named[1] == check
