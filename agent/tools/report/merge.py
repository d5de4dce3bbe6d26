"""The results of many burn-ins, and of tests across nodes, as one table."""

import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence

from agent.config.tables import suggestion
from agent.errors import UsageError
from agent.reasons import NO_REPORT, VOID
from agent.tools.burnin.groups import Acceptance, Group, GroupResult
from agent.tools.burnin.plan import AFTER
from agent.tools.burnin.results import FILE, Inventory, NodeResult
from agent.tools.report import burn_ins, groups, reading, swaps
from agent.tools.report.history import times
from agent.tools.report.reading import Found
from agent.tools.report.swaps import Sighting, Swap
from agent.tools.report.table import BaseRow, Cell, GroupRow, Row, Table
from checks import Finding
from checks.contract.findings import worst


def merge(
    folders: Sequence[str],
    expected: Iterable[str],
    tolerance: float,
    *,
    described: Sequence[Group] = (),
    racks: Sequence[str] = (),
    ask_slurm: Callable[[list[str]], Mapping[str, Finding]] | None = None,
) -> Table:
    """With `racks`, only those are shown, though all nodes are compared. `ask_slurm` says what holds nodes up."""
    found, expected = reading.read(folders), set(expected)
    accepted = _latest_acceptances(found)
    results: dict[str, list[tuple[str, NodeResult]]] = {}
    for each in found.burn_ins:
        results.setdefault(each[1].node, []).append(each)
    tested = {node for _, result in found.tests for node in result.group.nodes}
    if not (nodes := sorted({*results, *tested, *found.problems, *expected, *accepted}, key=_natural)):
        raise UsageError(f"there is no {FILE} in {', '.join(folders)}, and no result of a test across nodes")

    swapped = {node: swaps.find(found.sightings.get(node, ())) for node in nodes}
    notes = {node: acceptance.notes.get(node, []) for node, acceptance in accepted.items()}
    rows = {
        node: Row(node=node, findings=[*found.problems.get(node, ()), *notes.get(node, ())]) for node in nodes
    }
    counting = {node: burn_ins.fill(rows[node], own, swapped[node]) for node, own in results.items()}
    burn_ins.mark_outliers(rows, counting, tolerance)
    uncovered = {node: burn_ins.not_covered(own, rows[node], swapped[node]) for node, own in results.items()}
    stages = sorted(_names(rows.values()), key=lambda name: name == AFTER)
    for node, row in rows.items():
        tests = [each for each in found.tests if node in each[1].group.nodes]
        groups.fill_node(row, tests, swapped[node])
        row.swaps = [swap.what for swap in swapped[node]]
        row.inventory = _inventory(found.sightings.get(node, ()), swapped[node])
        # Only in a report of collectives alone does a node need no burn-in.
        needs_burn_in = node in accepted or (node in expected and (results or not tests))
        if needs_burn_in and node not in results and not row.findings:
            row.findings.append(NO_REPORT(node, f"{node} left no result"))
        if node in accepted:
            row.findings += _owed(row, accepted[node], [test for _, test in tests])
        _conclude(row)
    if ask_slurm and (held := [n for n in nodes if n in expected and rows[n].status in ("fail", "error")]):
        for node, finding in ask_slurm(held).items():
            _explain(rows[node], finding)

    group_rows = groups.rows([*_known_groups(found, described, rows)], found.tests, swapped)
    for group in group_rows:
        _conclude(group, [rows[node] for node in group.nodes])
        for node in group.nodes if group.kind == "rack" else ():
            rows[node].rack = rows[node].rack or group.name
    group_rows.sort(key=lambda group: (group.kind != "rack", group.kind != "pod", _natural(group.name)))
    shown, group_rows = _within(racks, [*rows.values()], group_rows, found.problems)
    skipped = {name for group in group_rows for name, cell in group.stages.items() if cell.status == "skip"}
    return Table(
        status=worst(row.status for row in (*shown, *group_rows)),
        stages=list(dict.fromkeys([*stages, *_names(shown)])),
        nodes=shown,
        not_covered=sorted(skipped.union(*(uncovered.get(row.node, ()) for row in shown))),
        tests=_names(group_rows),
        groups=group_rows,
    )


def _inventory(sightings: Iterable[Sighting], swapped: Sequence[Swap]) -> Inventory:
    """The latest that is not void. A burn-in's names the kernel, and is fuller than a collective's."""
    valid = [each for each in sightings if not swaps.voids(swapped, each.started)]
    best = max(valid, key=lambda each: ("kernel" in each.inventory.versions, each.started), default=None)
    return best.inventory if best else Inventory()


def _latest_acceptances(found: Found) -> dict[str, Acceptance]:
    """By node."""

    def last_result(folder: str) -> float:
        times = [result.started for at, result in found.burn_ins if at.startswith(f"{folder}/")]
        return max(times, default=0.0)

    ordered = sorted(found.acceptances, key=lambda each: last_result(each[0]))
    return {node: each for _, each in ordered for node in each.nodes}


def _owed(row: Row, acceptance: Acceptance, tests: Sequence[GroupResult]) -> Iterator[Finding]:
    """What the acceptance's own notes cannot know: that results are void, or are gone from its folder."""
    action = f"Run the same healthctl accept command with --rerun {row.node}."
    done = {test.test.partition(":")[0] for test in tests}
    if any(cell.void for cell in row.stages.values()):
        yield VOID(row.node, f"{row.node} must start its acceptance again", action=action)
    elif not row.findings and (missing := [name for name in acceptance.tests if name not in done]):
        yield NO_REPORT(row.node, f"{row.node} has no result of {', '.join(missing)}", action=action)


def _known_groups(found: Found, described: Sequence[Group], rows: Mapping[str, Row]) -> list[Group]:
    """Narrowed to the report's nodes. A tray that none places is in the rack whose serial its GPUs give."""
    known = [*described, *(group for _, each in found.acceptances for group in each.groups), *found.groups]
    placed = {node for group in known if group.kind == "rack" for node in group.nodes}
    chassis: dict[str, list[str]] = {}
    for node, row in rows.items():
        if node not in placed and (serial := next((p.chassis for p in row.inventory.parts if p.chassis), "")):
            chassis.setdefault(serial, []).append(node)
    known += [Group("rack", serial, nodes) for serial, nodes in chassis.items()]
    return [Group(group.kind, group.name, [node for node in group.nodes if node in rows]) for group in known]


def _conclude(row: BaseRow, members: Sequence[Row] = ()) -> None:
    parts: list[Cell | Finding | Row] = [*row.stages.values(), *row.findings, *members]
    row.status = worst(part.status for part in parts)
    row.runs.sort(key=lambda run: run.started_at)
    row.earlier_failures.sort(key=lambda failure: failure.started_at)
    if failed := {failure.folder for failure in row.earlier_failures}:
        row.note = f"failed {times(len(failed))} before"


def _explain(row: Row, finding: Finding) -> None:
    """A node that is drained or queued is not lost. One with a result gains the way to rerun it."""
    lost = NO_REPORT(row.node, f"{row.node} left no result")
    if lost in row.findings:
        row.findings[row.findings.index(lost)] = finding
    elif finding.reason != NO_REPORT.name and all(f.reason != finding.reason for f in row.findings):
        row.findings.append(finding)


def _within(
    racks: Sequence[str], rows: list[Row], group_rows: list[GroupRow], unreadable: Container[str]
) -> tuple[list[Row], list[GroupRow]]:
    """Those racks and their nodes, with the pods that they are in. A damaged file may be about any rack."""
    if not racks:
        return rows, group_rows
    known = {group.name: group.nodes for group in group_rows if group.kind == "rack"}
    for name in racks:
        if name not in known:
            advice = suggestion(name, known) if known else "name a file that has the racks with --topology"
            raise UsageError(f"there is no rack {name} in these results; {advice}")
    nodes = {node for name in racks for node in known[name]}
    rows = [row for row in rows if row.node in nodes or (row.node in unreadable and not row.rack)]
    group_rows = [group for group in group_rows if not nodes.isdisjoint(group.nodes)]
    for group in group_rows:  # a node of another rack must not turn this report red
        _conclude(group, [row for row in rows if row.node in group.nodes])
    return rows, group_rows


def _names(rows: Iterable[BaseRow]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.stages))


def _natural(name: str) -> list[tuple[int, str]]:
    """So that gpu2 comes before gpu10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
