"""The table of many burn-ins as a web page and as a spreadsheet."""

import csv
import html
import io

from agent.text import printable
from agent.tools.burnin.merge import Row, Table
from agent.tools.burnin.views import label, tally, troubles

_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; margin: 2em; color: #1f2328; background: #fff }
table { border-collapse: collapse }
th, td { border: 1px solid #d0d7de; padding: .3em .8em; text-align: left }
thead th { position: sticky; top: 0; background: #f6f8fa }
a { color: inherit }
dd { margin: .1em 0 .8em 1.5em }
.pass { background: #c8f0cf } .warn { background: #cfe3ff } .fail { background: #ffc9c9 }
.error { background: #fff0a8 } .skip { background: #eee; color: #59636e }
"""


def as_html(table: Table) -> str:
    """One file, with no script and nothing to fetch."""
    header = "".join(f"<th>{_text(name)}</th>" for name in ["node", "result", *table.stages])
    uncovered = (
        f" Not covered on some or all nodes: {', '.join(table.not_covered)}." if table.not_covered else ""
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            f"<title>Burn-in: {tally(table.nodes)}</title>\n<style>{_STYLE}</style>",
            f"<h1>Burn-in of {tally(table.nodes)}</h1>",
            f"<p>* marks an outlier.{_text(uncovered)}</p>",
            f"<table>\n<thead><tr>{header}</tr></thead>",
            *(_html_row(table, number, row) for number, row in enumerate(table.nodes)),
            "</table>",
            *(_html_troubles(number, row) for number, row in enumerate(table.nodes) if troubles(row)),
            "</html>\n",
        ]
    )


def as_csv(table: Table) -> str:
    """A row for each node: its stages, then every compared figure in base units, then its findings."""
    cells = [(name, row.stages[name]) for name in table.stages for row in table.nodes if name in row.stages]
    figures = list(dict.fromkeys((name, figure) for name, cell in cells for figure in cell.figures))
    output = io.StringIO()
    writer = csv.writer(output)
    names = [*table.stages, "outliers", *(figure for _, figure in figures)]
    writer.writerow(map(_inert, ["node", "status", *names, "findings"]))
    for row in table.nodes:
        stages = row.stages
        writer.writerow(
            [
                _inert(row.node),
                row.status,
                *(stages[name].status if name in stages else "" for name in table.stages),
                _inert(" ".join(name for name, cell in stages.items() if cell.outlier)),
                *(stages[name].figures.get(figure, "") if name in stages else "" for name, figure in figures),
                _inert(" | ".join(str(finding) for _, finding in troubles(row))),
            ]
        )
    return output.getvalue()


def _html_row(table: Table, number: int, row: Row) -> str:
    name = f'<a href="#node-{number}">{_text(row.node)}</a>' if troubles(row) else _text(row.node)
    cells = [f'<th>{name}</th><td class="{row.status}">{row.status.upper()}</td>']
    for cell in map(row.stages.get, table.stages):
        look = f' class="{cell.status}" title="{_text(cell.summary)}"' if cell else ""
        cells.append(f"<td{look}>{label(cell)}</td>")
    return f"<tr>{''.join(cells)}</tr>"


def _html_troubles(number: int, row: Row) -> str:
    items = [
        f'<dt><span class="{finding.status}">{_text(stage or finding.status)}</span> {_text(str(finding))}</dt>'
        f"<dd>{_text(finding.action)}{f'<br><code>{_text(row.stages[stage].folder)}</code>' if stage else ''}</dd>"
        for stage, finding in troubles(row)
    ]
    return f'<h2 id="node-{number}">{_text(row.node)}</h2>\n<dl>{"".join(items)}</dl>'


def _text(text: str) -> str:
    return html.escape(printable(text))


def _inert(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return printable(f"'{text}" if text.startswith(("=", "+", "-", "@")) else text)
