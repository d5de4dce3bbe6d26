"""The report for a terminal or a log."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from agent import display
from agent.config import hostlist
from agent.display import lines
from agent.display.lines import Line
from agent.reasons import LEFT_OUT, VOID
from agent.tools.report.table import BaseRow, Cell, Failure, GroupRow, Row, Table, columns
from checks import Finding, counted
from checks.contract.findings import STATUSES

_NODE = "\0"  # stands for the name in the lines that several nodes share


def show_table(table: Table) -> None:
    lines.show(_table_lines(table))


def word(cell: Cell) -> str:
    return "VOID" if cell.void else cell.status.upper() + "*" * cell.outlier


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.status for row in rows)
    parts = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    return f"{counted(counts.total(), 'node')}: {parts}"


def members(table: Table, group: GroupRow) -> list[Row]:
    nodes = set(group.nodes)
    return [row for row in table.nodes if row.node in nodes]


def folded_troubles(row: BaseRow) -> list[tuple[str, Finding]]:
    """A finding that several stages have is given once, with them all."""
    stages: dict[Finding, list[str]] = {}
    for stage, finding in row.troubles():
        if stage and finding.marker == LEFT_OUT("", "").marker:
            finding = LEFT_OUT("", "left out")
        elif stage and finding.marker == VOID("", "").marker:
            finding = VOID("", finding.detail)
        stages.setdefault(finding, []).append(stage)
    return [(", ".join(dict.fromkeys(names)), finding) for finding, names in stages.items()]


def failure_text(failure: Failure, when: str) -> str:
    found = "; ".join(map(str, failure.findings))
    return f"{failure.stage} failed at {when}{', before a swap' * failure.void}: {found}"


def _table_lines(table: Table) -> Iterator[Line]:
    stages = columns(table.stages, table.nodes)
    yield from _grid(["node", "result", *stages], [_texts(row, stages) for row in table.nodes])
    if table.groups:
        rows = [[*_texts(row, table.tests), (tally(members(table, row)), "")] for row in table.groups]
        yield from ([], *_grid(["group", "result", *table.tests, "nodes"], rows))
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for row in table.nodes:
        alike.setdefault(tuple(_details(row)), []).append(row.node)
    for details, nodes in alike.items():
        yield from _block(hostlist.compress(nodes), details)
    of_nodes = {finding for row in table.nodes for _, finding in row.troubles()}
    of_nodes |= {finding for row in table.nodes for each in row.earlier_failures for finding in each.findings}
    for group in table.groups:
        yield from _block(group.title, list(_details(group, of_nodes)))
    marked = any(cell.outlier for row in table.nodes for cell in row.stages.values())
    yield from ([], [(tally(table.nodes), table.status), ("; * marks an outlier" if marked else "", "")])
    if red := [
        g.title for g in table.groups if any(c.status in ("fail", "error") for c in g.stages.values())
    ]:
        yield [(f"tests across nodes did not pass on: {', '.join(red)}", table.status)]
    if table.not_covered:
        yield [(f"not covered on some or all nodes: {', '.join(table.not_covered)}", "skip")]


def _texts(row: Row | GroupRow, names: Sequence[str]) -> list[tuple[str, str]]:
    def noted(text: str, note: str) -> str:
        return f"{text} ({note})" if note else text

    texts = [(row.title, ""), (noted(row.status.upper(), row.note), row.status)]
    for cell in map(row.stages.get, names):
        figures = list(cell.readable.values()) if cell and isinstance(row, GroupRow) else []
        figure = f" {figures[0]}" if len(figures) == 1 else ""
        texts.append((noted(word(cell) + figure, cell.note), cell.status) if cell else ("-", ""))
    return texts


def _grid(header: list[str], rows: list[list[tuple[str, str]]]) -> Iterator[Line]:
    rows = [[(name, "") for name in header], *rows]
    widths = [max(len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    for row in rows:
        yield [(f"{text:{width}}  ", tone) for (text, tone), width in zip(row, widths, strict=True)]


def _details(row: Row | GroupRow, shown: set[Finding] | None = None) -> Iterator[tuple[str, str]]:
    """Lines with their tones. `shown` are findings that need not be repeated."""
    name = re.compile(rf"(?<![\w/.-]){re.escape(row.title)}(?![\w/-])")
    for stages, finding in folded_troubles(row):
        if finding not in (shown or ()):
            text, action = str(finding), finding.action
            if finding.subject == row.title:
                text, action = name.sub(_NODE, text), name.sub(_NODE, action)
            yield (f"  {stages}: {text}" if stages else f"  {text}"), finding.status
            yield f"    -> {action}", ""
    for failure in row.earlier_failures:
        if not (shown and shown.issuperset(failure.findings)):
            yield f"  earlier: {failure_text(failure, display.local_time(failure.started_at))}", "dim"
    for swap in row.swaps if isinstance(row, Row) else ():
        yield f"  {swap}", "dim"


def _block(title: str, details: Sequence[tuple[str, str]]) -> Iterator[Line]:
    if details:
        yield from ([], [title])
        yield from ([(text.replace(_NODE, title), tone)] for text, tone in details)
