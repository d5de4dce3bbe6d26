"""The cells and runs that a node's row gets from its burn-ins."""

from collections import Counter
from collections.abc import Mapping, Sequence

from agent.tools.burnin.figures import figures
from agent.tools.burnin.results import NodeResult, StageResult
from agent.tools.report import digests, outliers, swaps
from agent.tools.report.history import Attempt, settle
from agent.tools.report.swaps import Swap
from agent.tools.report.table import Cell, Row, Run
from checks.contract.findings import worst


def fill(
    row: Row, results: Sequence[tuple[str, NodeResult]], swapped: Sequence[Swap]
) -> dict[str, StageResult]:
    """`results` are the node's, the oldest first. Gives the stages that count, but for void ones."""
    attempts: dict[str, list[tuple[Attempt, StageResult]]] = {}
    for folder, result in results:
        void = swaps.voids(swapped, result.started)
        status = worst(stage.status for stage in result.stages if stage.chosen)
        row.runs.append(Run(result.started_at, _what(result), status, result.job, folder, bool(void)))
        for stage in result.stages:
            attempt = Attempt(_cell(stage, result, folder), void, ran=stage.chosen and stage.required)
            attempts.setdefault(stage.name, []).append((attempt, stage))
    counting = {}
    for name, pairs in attempts.items():
        row.stages[name], winner = settle(row, name, [attempt for attempt, _ in pairs])
        if not row.stages[name].void:
            counting[name] = next(stage for attempt, stage in pairs if attempt is winner)
    return counting


def not_covered(results: Sequence[tuple[str, NodeResult]], row: Row, swapped: Sequence[Swap]) -> set[str]:
    valid = {folder: set(r.not_covered) for folder, r in results if not swaps.voids(swapped, r.started)}
    lapsed = {name for name, cell in row.stages.items() if name in valid.get(cell.folder, ())}
    return set.intersection(*valid.values()) | lapsed if valid else set()


def mark_outliers(
    rows: Mapping[str, Row], counting: Mapping[str, Mapping[str, StageResult]], tolerance: float
) -> None:
    """`counting` has each node's stages."""
    for name in {name for stages in counting.values() for name in stages}:
        by_node = {node: stages[name] for node, stages in counting.items() if name in stages}
        for node, finding in [*digests.find(by_node), *outliers.find(by_node, tolerance)]:
            cell = rows[node].stages[name]
            cell.outlier, cell.status = True, worst([cell.status, finding.status])
            cell.findings.append(finding)


def _cell(stage: StageResult, result: NodeResult, folder: str) -> Cell:
    measured = figures(stage.runs)
    titles = Counter(quantity.title for quantity in measured)  # a stage can have several checks
    return Cell(
        stage.status,
        False,
        stage.summary,
        [*stage.findings],
        {quantity.name: value for quantity, value in measured.items()},
        folder,
        result.started_at,
        {q.title if titles[q.title] == 1 else q.name: q.show(value) for q, value in measured.items()},
        left_out=not stage.chosen,
    )


def _what(result: NodeResult) -> str:
    partial = any(stage.required and not stage.chosen for stage in result.stages)
    chosen = ", ".join(stage.name for stage in result.stages if stage.chosen and stage.required)
    return "burn-in" + f" of {chosen}" * partial + f", {result.rounds} rounds" * (result.rounds > 1)
