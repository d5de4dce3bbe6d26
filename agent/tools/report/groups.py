"""The rows of racks and pods, and the cells that a node's row gets from tests across nodes."""

from collections.abc import Iterable, Mapping, Sequence

from agent.config import hostlist
from agent.reasons import NO_VERDICT
from agent.text import span
from agent.tools.burnin.figures import rounded
from agent.tools.burnin.groups import Group, GroupResult
from agent.tools.report import swaps
from agent.tools.report.history import Attempt, settle
from agent.tools.report.swaps import Swap
from agent.tools.report.table import Cell, GroupRow, Row, Run
from checks.contract.findings import worst

_KINDS = ("rack", "pod", "all")
# A pass in its rack does not make up for a pod's test that says nothing of the node.
_WORSE = ("pass", "skip", "warn", "error", "fail")

Results = Sequence[tuple[str, GroupResult]]  # the oldest first, each with its folder


def rows(
    described: Iterable[Group], results: Results, swapped: Mapping[str, Sequence[Swap]]
) -> list[GroupRow]:
    found: list[GroupRow] = []
    for group in [*described, *(result.group for _, result in results)]:
        if group.kind in _KINDS and group.nodes:
            if row := _row_of(found, group):
                row.nodes = list(dict.fromkeys([*row.nodes, *group.nodes]))
            else:
                found.append(GroupRow(kind=group.kind, name=group.name, nodes=[*group.nodes]))
    for row in found:
        _fill_group(row, [each for each in results if _row_of(found, each[1].group) is row], swapped)
    names = [(row.kind, row.name) for row in found]
    for row in found:
        if names.count((row.kind, row.name)) > 1:
            row.name += f" ({hostlist.compress(row.nodes)})"
    return sorted(found, key=lambda row: _KINDS.index(row.kind))


def fill_node(row: Row, results: Results, swapped: Sequence[Swap]) -> None:
    """A cell for each test: the worst over the node's rack, its pod and the whole."""
    attempts: dict[tuple[str, str], list[Attempt]] = {}
    runs: dict[str, Run] = {}
    soaked = 0.0  # a soak can take several jobs
    for folder, result in results:
        void = swaps.voids(swapped, result.started)
        own = result.by_node.get(row.node, [])
        passed = row.node in result.passed or (
            result.status in ("pass", "warn") and result.finished_at is not None
        )
        # If the group did not pass and another is at fault, the test says nothing of this node.
        status = worst([*(finding.status for finding in own), "pass" if passed else "skip"])
        where = f"{_column(result)} on {result.group.name}"
        cell = Cell(status, False, where, [*own], {}, folder, result.started_at)
        if result.test == "soak" and not void:
            soaked += result.soaked_seconds
            cell.readable = {"soaked": span(soaked)} if soaked else {}
        attempts.setdefault((result.test, result.group.kind), []).append(
            Attempt(cell, void, ran=status != "skip")
        )
        # A collective has many tests and groups, but is one run.
        what = result.test.partition(":")[0] if ":" in result.test else where
        run = runs.setdefault(folder, Run(result.started_at, what, status, result.job, folder, bool(void)))
        run.status = max(run.status, status, key=_WORSE.index)
    row.runs += runs.values()
    stages = set(row.stages)
    for (test, _), each in attempts.items():
        name = test.partition(":")[0]
        name += " (across nodes)" * (name in stages)
        cell = settle(row, name, each)[0]
        row.stages[name] = max(row.stages.get(name, cell), cell, key=_badness)


def _badness(cell: Cell) -> tuple[int, int]:
    return _WORSE.index(cell.status), cell.earlier_failures


def _row_of(found: Iterable[GroupRow], group: Group) -> GroupRow | None:
    """A name alone is not enough: the rack of each separate allocation can be called `clique1`."""
    named = (row for row in found if (row.kind, row.name) == (group.kind, group.name))
    return next((row for row in named if not set(row.nodes).isdisjoint(group.nodes)), None)


def _fill_group(row: GroupRow, results: Results, swapped: Mapping[str, Sequence[Swap]]) -> None:
    attempts: dict[str, list[Attempt]] = {}
    suspects: dict[str, set[str]] = {}  # by test: the nodes of its latest failure, if that named none of them
    for folder, result in results:
        test, nodes = _column(result), result.group.nodes
        changed = [node for node in nodes if swaps.voids(swapped.get(node, ()), result.started)]
        void = f"a part of {hostlist.compress(changed)} was swapped since" if changed else ""
        cell = _cell(result, folder)
        cell.note = (
            f"{len(nodes)} of {len(row.nodes)} nodes" if len(nodes) < len(row.nodes) and not void else ""
        )
        if blamed := [
            node for node, found in result.by_node.items() if any(f.status == "fail" for f in found)
        ]:
            cell.note = f"blames {hostlist.compress(blamed)}"
        retests = suspects.get(test, set()) <= set(nodes)
        if retests:
            suspects[test] = (
                set(nodes) if cell.status == "fail" and not any(result.by_node.values()) else set()
            )
        attempts.setdefault(test, []).append(Attempt(cell, void, cell.status != "skip", retests))
        what = f"{test} on {hostlist.compress(nodes)}"
        row.runs.append(Run(result.started_at, what, cell.status, result.job, folder, bool(void)))
    row.stages = {test: settle(row, test, each)[0] for test, each in attempts.items()}


def _cell(result: GroupResult, folder: str) -> Cell:
    findings = [*result.findings, *(finding for found in result.by_node.values() for finding in found)]
    if result.finished_at is None and result.status not in ("fail", "error"):
        findings.append(
            NO_VERDICT(result.test, "it was killed, or is still running", action="Wait, or run it again.")
        )
    return Cell(
        worst([result.status, *(finding.status for finding in findings)]),
        False,
        result.summary,
        list(dict.fromkeys(findings)),
        {
            f"{_column(result)}:{each.name}" + f" ({each.unit})" * bool(each.unit): each.value
            for each in result.figures
        },
        folder,
        result.started_at,
        {each.name: f"{rounded(each.value)} {each.unit}".strip() for each in result.figures},
    )


def _column(result: GroupResult) -> str:
    return result.test.rpartition(":")[2]
