"""From a fault to a finding: whether it counts against the node, and what to do about it."""

import os
import signal
from collections.abc import Sequence
from typing import Any

from checks import Finding, Reason, Skip, counted
from checks.ranks import causes
from checks.ranks.blame import Fault, hang_of, last_words
from checks.ranks.causes import Cause, Words, cause_of
from checks.ranks.observation import AnyRank, Attempt, Inventory
from checks.rules.gpus import ALL_IGNORED

UNKNOWN = "the GPUs' health is unknown"
_CLEAR_STALL_SECONDS = 5
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)


def why_not_run(
    seen: Inventory, ranks: int | None, no_driver: Reason, too_few: Reason
) -> Finding | Skip | None:
    """Why no rank started. None if the node simply has no NVIDIA GPU."""
    if seen.driver_error:
        return no_driver("", f"the NVIDIA driver cannot be used, so {UNKNOWN}: NVML says {seen.driver_error}")
    if ranks:
        aside = f", and {len(seen.ignored)} under ignore" if seen.ignored else ""
        return too_few(
            "",
            f"ranks is {ranks}, but this node has {counted(len(seen.gpus), 'NVIDIA GPU')}{aside}",
            action="Correct ranks, or find the missing GPUs with lspci.",
            repair="none",
        )
    return Skip(ALL_IGNORED) if seen.ignored else None


def name(ranks: Sequence[AnyRank], attempt: Attempt[Any]) -> tuple[str, str]:
    """A finding's subject, and the words that its detail starts with."""
    if len(ranks) == len(attempt.ranks) > 1:
        return "", f"all {len(ranks)} ranks"
    return ",".join(rank.subject for rank in ranks), ", ".join(map(str, ranks))


def logs(rank: AnyRank) -> str:
    return f"; logs in {os.path.dirname(rank.log)}" if rank.log else ""


def finding(
    fault: Fault, attempt: Attempt[Any], reason: Reason, cause: Cause | None, words: Words
) -> Finding:
    subject, who = name(fault.ranks, attempt)
    action = cause.action.format(**words._asdict()) if cause else ""
    if cause and not cause.unfit:
        changes = {"status": "error", "scope": "agent", "action": action, "repair": "none"}
    elif action and reason.status == "fail":
        changes = {"action": action, "repair": "none"}
    else:
        changes = {}
    unknown = f"; {UNKNOWN}" if changes.get("status", reason.status) == "error" else ""
    return reason(subject, f"{who} {fault.what}{unknown}{logs(fault.ranks[0])}", **changes)


def explain(fault: Fault, attempt: Attempt[Any], otherwise: Cause | None = None) -> Cause | None:
    """None leaves the GPU as the suspect. `otherwise` is the check's own suspect, where the ranks give none."""
    return _cause(fault, attempt) or _other_suspect(fault, len(fault.ranks) == len(attempt.ranks), otherwise)


def _cause(fault: Fault, attempt: Attempt[Any]) -> Cause | None:
    first = fault.ranks[0]
    if fault.hung:
        return causes.BUDGET if attempt.cut_short and not _clearly_hung(fault, attempt) else None
    if first.lost or not fault.ended or fault.stage in ("", "import"):
        return None
    if first.outcome.exit_code == -signal.SIGKILL and attempt.oom_killed and not first.report.error:
        return causes.OUT_OF_MEMORY
    # NCCL's first warning is often the cause, and its last error only the effect.
    warnings = [line for line in first.outcome.stdout.splitlines() if "NCCL WARN" in line]
    return cause_of("\n".join([last_words(first), *warnings]))


def _other_suspect(fault: Fault, everyone: bool, otherwise: Cause | None) -> Cause | None:
    """Where resetting a GPU, which can mean a reboot, would not help."""
    first = fault.ranks[0]
    died_of = -(first.outcome.exit_code or 0) if fault.ended else 0
    several = len(fault.ranks) > 1
    if hang_of(first) == "stopped" or died_of in _SENT_BY_OTHERS:
        return causes.SIGNALLED
    if died_of in _CRASHES:
        return causes.ALL_CRASH if several and everyone else causes.CRASH
    if otherwise:
        return otherwise
    if several and everyone and fault.hung and hang_of(first) != "driver":
        return causes.ALL_HANG
    return causes.SHARED_ERROR if several and fault.ended else None


def _clearly_hung(fault: Fault, attempt: Attempt[Any]) -> bool:
    """Whether a stall shows a hang, though the budget ended it before the check's own limit did."""
    first = fault.ranks[0]
    if hang_of(first) == "stopped":
        return True
    alone = len(fault.ranks) == 1 < len(attempt.ranks)
    quick_step = not first.in_slow_step or (fault.stage == "collective" and alone)
    overdue = attempt.stalled_seconds - attempt.step_seconds
    return quick_step and overdue >= max(_CLEAR_STALL_SECONDS, attempt.seconds / 2)


def broken_protocol(attempt: Attempt[Any], reason: Reason) -> list[Finding]:
    return [
        reason(rank.subject, f"{rank} did not report each stage once and in order, so {UNKNOWN}")
        for rank in attempt.ranks
        if tuple(step for step in rank.steps if step in rank.STAGES) != rank.STAGES
    ]
