"""Which of a stage's runs counts, and what is said of the others."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from agent.reasons import VOID
from agent.tools.report.table import BaseRow, Cell, Failure


class Attempt(NamedTuple):
    cell: Cell
    void: str  # why, if it is
    ran: bool = True  # not if the stage was left out, or did not apply
    retests: bool = True  # it tested all that an earlier run did, so it can replace a failure


def settle(row: BaseRow, stage: str, attempts: Sequence[Attempt]) -> tuple[Cell, Attempt]:
    """The cell, from attempts in the order of time, and the attempt behind it. `row` gets the earlier failures."""
    counting = attempts[0]
    for attempt in attempts[1:]:
        if _replaces(attempt, counting):
            counting = attempt
    failures = [
        Failure(
            each.cell.started_at,
            stage,
            [f for f in each.cell.findings if f.status == "fail"],
            each.cell.folder,
            bool(each.void),
        )
        for each in attempts
        if each.cell.status == "fail" and (each is not counting or each.void)
    ]
    row.earlier_failures += failures
    cell = structs.replace(
        counting.cell, runs=sum(each.ran for each in attempts), earlier_failures=len(failures)
    )
    if counting.void and counting.ran:
        findings = [VOID(stage, counting.void)]
        cell = structs.replace(
            cell, status="error", void=True, summary="", findings=findings, figures={}, readable={}
        )
    notes = [f"run {cell.runs}"] * (bool(failures) and not cell.void)
    if failures:
        notes.append(f"failed {times(len(failures))}" + " before" * (cell.status == "fail"))
    cell.note = "; ".join(filter(None, [*notes, cell.note]))
    return cell, counting


def _replaces(later: Attempt, earlier: Attempt) -> bool:
    if later.cell.left_out:  # a retest of one stage keeps the others
        return not earlier.ran
    # A node that has lost its GPUs since must neither keep their pass nor shed their failure.
    return (later.ran and later.retests) or earlier.cell.status != "fail"


def times(count: int) -> str:
    return {1: "once", 2: "twice"}.get(count, f"{count} times")
