"""A burn-in, and the table of many, for a terminal or a log."""

from collections import Counter
from collections.abc import Iterable, Iterator

from agent import display
from agent.display import lines
from agent.display.lines import Line
from agent.text import printable
from agent.tools.burnin.merge import Cell, Row, Table
from agent.tools.burnin.plan import Stage
from agent.tools.burnin.results import NodeResult
from checks import Finding, counted
from checks.contract.findings import STATUSES
from checks.contract.judging import plain


def show_plan(stages: list[Stage], *, as_json: bool) -> None:
    rows = {
        stage.name: {"required": stage.required, "runs": _checks_run(stage), "why_not": _why_not(stage)}
        for stage in stages
    }
    if as_json:
        display.print_json(rows)
        return
    for stage in stages:
        what = f"runs {', '.join(_checks_run(stage))}" if stage.runs else _why_not(stage)
        print(f"{stage.name:{max(map(len, rows))}}  {'required' if stage.required else 'optional'}  {what}")


def _checks_run(stage: Stage) -> list[str]:
    return [spec.name for spec in stage.specs] if stage.runs else []


def _why_not(stage: Stage) -> str:
    if stage.runs:
        return ""
    return "left out" if (stage.required or stage.if_possible) and not stage.chosen else stage.why_not


def show_node(result: NodeResult) -> None:
    if display.on_terminal():
        from agent.display import terminal

        terminal.show_report(plain(result) | {"checks": plain(result.stages)}, coverage=True)
        return
    width = max(len(stage.name) for stage in result.stages)
    for stage in result.stages:
        details = [line for f in stage.findings for line in _finding_lines(f)] + (
            [stage.summary] if stage.summary else []
        )
        for index, line in enumerate(details or [""]):
            head = "" if index else f"{stage.status.upper():5}  {stage.name}"
            print(f"{head:{width + 7}}  {printable(line)}".rstrip())
    print(f"\n{result.node}: {result.status.upper()}")
    if result.not_covered:
        print(f"not covered: {', '.join(result.not_covered)}")


def show_table(table: Table) -> None:
    lines.show(_table_lines(table))


def label(cell: Cell | None) -> str:
    return cell.status.upper() + ("*" if cell.outlier else "") if cell else "-"


def troubles(row: Row) -> list[tuple[str, Finding]]:
    """A node's findings, each with its stage."""
    staged = [(name, finding) for name, cell in row.stages.items() for finding in cell.findings]
    return [each for each in [*(("", f) for f in row.findings), *staged] if each[1].status != "pass"]


def tally(rows: Iterable[Row]) -> str:
    counts = Counter(row.status for row in rows)
    parts = ", ".join(f"{counts[status]} {status}" for status in STATUSES if counts[status])
    return f"{counted(counts.total(), 'node')}: {parts}"


def _table_lines(table: Table) -> Iterator[Line]:
    header = ["node", "result", *table.stages]
    widths = [max(4, *(len(row.node) for row in table.nodes)), *(max(len(name), 6) for name in header[1:])]
    yield [(f"{name:{width}}  ", "") for name, width in zip(header, widths, strict=True)]
    for row in table.nodes:
        cells = [row.stages.get(name) for name in table.stages]
        texts = [(row.node, ""), (row.status.upper(), row.status)]
        texts += [(label(cell), cell.status if cell else "") for cell in cells]
        yield [(f"{text:{width}}  ", status) for (text, status), width in zip(texts, widths, strict=True)]
    for row in table.nodes:
        for index, (stage, finding) in enumerate(troubles(row)):
            if index == 0:
                yield from ([], [(row.node, "")])
            text, action = _finding_lines(finding)
            yield [(f"  {stage}: " if stage else "  ", ""), (text, finding.status)]
            yield [(f"    {action}", "")]
    marked = any(cell.outlier for row in table.nodes for cell in row.stages.values())
    yield from ([], [(tally(table.nodes), table.status), ("; * marks an outlier" if marked else "", "")])
    if table.not_covered:
        yield [(f"not covered on some or all nodes: {', '.join(table.not_covered)}", "skip")]


def _finding_lines(finding: Finding) -> list[str]:
    return [str(finding)] if finding.status == "pass" else [str(finding), f"-> {finding.action}"]
