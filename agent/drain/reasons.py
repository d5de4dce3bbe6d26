"""The drain reasons that healthctl writes: `hc: CODE[REASON]: detail`."""

import re

from agent.gates.brief import brief
from agent.state.standing import NodeState, cause_of
from agent.text import DRAIN_PREFIX, drain_reason
from checks import Finding

_CHECK = re.compile(r"[^:]*:[^:]*: check ([\w-]+): ")


def marker_in(reason: str) -> str | None:
    """The `CODE[REASON]` of a reason of ours."""
    if not reason.startswith(DRAIN_PREFIX):
        return None
    return reason.removeprefix(DRAIN_PREFIX).partition(":")[0].strip()


def reason_for(finding: Finding, check: str = "") -> str:
    """With `check`, for a cause that the fleet guard counts: all checks share the runner's errors."""
    finding = brief(finding)
    return drain_reason(f"{finding.marker}: check {check}: {finding.detail}" if check else str(finding))


def check_in(reason: str) -> str | None:
    named = _CHECK.match(reason)
    return named[1] if named else None


def is_out_for(node: NodeState, check: str, cause: str) -> bool:
    """A reason that names no check, as the prolog and release 0.1.0 write them, counts for any."""
    return (
        node.is_out
        and cause_of(marker_in(node.reason) or "") == cause
        and check_in(node.reason) in (None, check)
    )
