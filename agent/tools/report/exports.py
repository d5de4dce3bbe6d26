"""The report as files: a spreadsheet, and a web page."""

import csv as csv_module
import io

from agent.config import hostlist
from agent.text import printable
from agent.tools.report.page import as_html
from agent.tools.report.table import GroupRow, Row, Table
from agent.tools.report.views import failure_text

__all__ = ["as_csv", "as_html", "write"]

_MORE = (
    "kind",
    "rack",
    "nodes",
    "started_at",
    "runs",
    "notes",
    "void",
    "earlier_failures",
    "swaps",
    "versions",
    "serials",
)


def write(table: Table, *, html: str | None = None, csv: str | None = None) -> None:
    for path, render in ((html, as_html), (csv, as_csv)):
        if path:
            content = render(table)
            with open(path, "w", encoding="utf-8", newline="") as file:
                file.write(content)


def as_csv(table: Table) -> str:
    """A row for each node and then each group: its stages, every figure, its findings, and then `_MORE`."""
    # Of burn-ins alone, the rows are nodes alone: programs rely on that.
    rows: list[Row | GroupRow] = [*table.nodes, *(table.groups if table.tests else ())]
    stages = list(dict.fromkeys([*table.stages, *table.tests]))
    cells = [(name, row.stages[name]) for name in stages for row in rows if name in row.stages]
    figures = list(dict.fromkeys((name, figure) for name, cell in cells for figure in cell.figures))
    output = io.StringIO()
    writer = csv_module.writer(output)
    names = [*stages, "outliers", *(figure for _, figure in figures), "findings"]
    # A site's stage may have the name of a later column, and a reader by name must still find the stage.
    writer.writerow(
        map(_inert, ["node", "status", *names, *(name + "_" * (name in names) for name in _MORE)])
    )
    for row in rows:
        own, more = row.stages, _more(row)
        writer.writerow(
            [
                _inert(row.node if isinstance(row, Row) else row.name),
                row.status,
                *(own[name].status if name in own else "" for name in stages),
                _inert(" ".join(name for name, cell in own.items() if cell.outlier)),
                *(own[name].figures.get(figure, "") if name in own else "" for name, figure in figures),
                _inert(" | ".join(str(finding) for _, finding in row.troubles())),
                *(_inert(more.get(name, "")) for name in _MORE),
            ]
        )
    return output.getvalue()


def _more(row: Row | GroupRow) -> dict[str, str]:
    more = {
        "started_at": row.runs[-1].started_at if row.runs else "",
        "runs": str(len(row.runs)),
        "notes": " | ".join(f"{name}: {cell.note}" for name, cell in row.stages.items() if cell.note),
        "void": " ".join(name for name, cell in row.stages.items() if cell.void),
        "earlier_failures": " | ".join(failure_text(each, each.started_at) for each in row.earlier_failures),
    }
    if isinstance(row, GroupRow):
        return more | {
            "kind": row.kind,
            "rack": row.name * (row.kind == "rack"),
            "nodes": hostlist.compress(row.nodes),
        }
    parts = [part for part in row.inventory.parts if part.serial or part.uuid]
    return more | {
        "kind": "node",
        "rack": row.rack,
        "swaps": " | ".join(row.swaps),
        "versions": " | ".join(f"{name} {version}" for name, version in row.versions().items()),
        "serials": " | ".join(" ".join(filter(None, [p.kind, p.address, p.serial, p.uuid])) for p in parts),
    }


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return printable(f"'{text}" if text.startswith(("=", "+", "-", "@")) else text)
