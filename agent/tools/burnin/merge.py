"""The results of many burn-ins as one table of nodes and stages."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from agent.errors import UsageError
from agent.reasons import NO_REPORT
from agent.tools.burnin import digests, outliers
from agent.tools.burnin.plan import AFTER
from agent.tools.burnin.results import FILE, NodeResult, StageResult
from checks import Finding, Status
from checks.contract.findings import worst
from decoding import decode, text_of

_DEPTH = 3  # enough for a folder of jobs, each with a folder for each node
_FOLDER = re.compile(r"(.+)-\d{8}T\d{6}Z-[0-9a-f]+")


class Cell(Struct):
    status: Status
    outlier: bool
    summary: str
    findings: list[Finding]
    figures: dict[str, float]
    folder: str


class Row(Struct):
    node: str
    status: Status
    stages: dict[str, Cell]
    findings: list[Finding]  # of no stage


class Table(Struct, kw_only=True):
    schema: int = 1
    status: Status
    stages: list[str]
    nodes: list[Row]
    not_covered: list[str]  # on at least one node


def merge(folders: Sequence[str], expected: Iterable[str], tolerance: float) -> Table:
    found, problems = _read(folders)
    for node in set(expected) - {result.node for _, result in found} - set(problems):
        problems[node] = [NO_REPORT(node, f"{node} left no result")]
    if not (found or problems):
        raise UsageError(f"there is no {FILE} in {', '.join(folders)}")
    latest: dict[str, dict[str, tuple[str, StageResult]]] = {}
    uncovered: dict[str, set[str]] = {}
    for folder, result in sorted(found, key=lambda each: each[1].started):
        uncovered[result.node] = uncovered.get(result.node, set(result.not_covered)) & set(result.not_covered)
        for stage in result.stages:
            by_node = latest.setdefault(stage.name, {})
            if result.node not in by_node or _replaces(stage, by_node[result.node][1]):
                by_node[result.node] = folder, stage
                uncovered[result.node] |= {stage.name} & set(result.not_covered)
    names = sorted(latest, key=lambda name: name == AFTER)
    nodes = sorted({*uncovered, *problems}, key=_natural)
    rows = {node: Row(node, "skip", {}, problems.get(node, [])) for node in nodes}
    for name in names:
        for node, (folder, stage) in latest[name].items():
            figures = {quantity.name: value for quantity, value in outliers.figures(stage).items()}
            rows[node].stages[name] = Cell(
                stage.status, False, stage.summary, [*stage.findings], figures, folder
            )
        stages = {node: stage for node, (_, stage) in latest[name].items()}
        for node, finding in [*digests.find(stages), *outliers.find(stages, tolerance)]:
            cell = rows[node].stages[name]
            cell.outlier, cell.status = True, worst([cell.status, finding.status])
            cell.findings.append(finding)
    for row in rows.values():
        row.status = worst([*(c.status for c in row.stages.values()), *(f.status for f in row.findings)])
    return Table(
        status=worst(row.status for row in rows.values()),
        stages=names,
        nodes=list(rows.values()),
        not_covered=sorted(set().union(*uncovered.values())),
    )


def _replaces(later: StageResult, earlier: StageResult) -> bool:
    if not later.chosen:  # a retest of one stage keeps the others
        return not earlier.required
    # A node that has lost its GPUs since must neither keep their pass nor shed their failure.
    return later.required or earlier.status != "fail"


def _read(folders: Sequence[str]) -> tuple[list[tuple[str, NodeResult]], dict[str, list[Finding]]]:
    found: list[tuple[str, NodeResult]] = []
    problems: dict[str, list[Finding]] = {}

    def unreadable(folder: str, what: str, error: Exception) -> None:
        name = os.path.basename(folder)
        node = named[1] if (named := _FOLDER.fullmatch(name)) else name
        why = getattr(error, "strerror", None) or error
        problems.setdefault(node, []).append(NO_REPORT(node, f"cannot read {what}: {why}"))

    def runs(folder: str, depth: int) -> Iterator[str]:
        """Raises OSError for `folder` itself. One below it may hold later results, so it gets a row."""
        if _FOLDER.fullmatch(os.path.basename(folder)) or FILE in (names := os.listdir(folder)):
            yield folder
            return
        for path in (os.path.join(folder, name) for name in sorted(names) if depth):
            try:
                yield from runs(path, depth - 1)
            except NotADirectoryError:
                continue
            except OSError as error:
                if os.path.basename(path) != "lost+found":
                    unreadable(path, path, error)

    for folder in dict.fromkeys(run for given in folders for run in runs(os.path.abspath(given), _DEPTH)):
        try:
            with open(f"{folder}/{FILE}", "rb") as file:
                found.append((folder, decode(text_of(file.read()), NodeResult)))
        except (OSError, ValueError) as error:
            unreadable(folder, f"{folder}/{FILE}", error)
    return found, problems


def _natural(name: str) -> list[tuple[int, str]]:
    """So that gpu2 comes before gpu10."""
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
