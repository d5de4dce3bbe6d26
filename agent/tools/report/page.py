"""The report as one web page, with no script and nothing to fetch. Its filters are style rules."""

import html
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from agent import __version__
from agent.clock import iso
from agent.config import hostlist
from agent.text import printable
from agent.tools.report.table import Cell, GroupRow, Row, Table, columns
from agent.tools.report.views import failure_text, folded_troubles, members, tally, word

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class _Markup(str):
    """Text that is already HTML. All other text is escaped on its way into an element."""


def as_html(table: Table) -> str:
    racks = [group for group in table.groups if group.kind == "rack"]
    style = Path(__file__).with_suffix(".css").read_text(encoding="utf-8") + "".join(
        f"#rack-{at}:checked ~ main .row:not(.rack-{at}) {{ display: none }}\n" for at in range(len(racks))
    )
    title = f"{'Acceptance' if table.tests else 'Burn-in'} of {tally(table.nodes)}"
    head = f'<meta charset="utf-8">\n<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += f'\n<meta name="viewport" content="width=device-width">\n{_tag("title", title)}\n<style>{style}</style>'
    body = [
        _tag("h1", _tag("span", table.status.upper(), css=f"badge {table.status}"), " ", title),
        *(_tag("p", text, css="faint") for text in _introduction(table)),
        *_filters(racks),
        _tag("main", *_Page(table, racks).sections()),
    ]
    return "\n".join(['<!doctype html>\n<html lang="en">', head, *body, "</html>\n"])


def _introduction(table: Table) -> Iterator[str]:
    dates = sorted(run.started_at for row in table.nodes for run in row.runs)
    runs = f"Runs started from {_date(dates[0])} to {_date(dates[-1])}. " if dates else ""
    yield f"{runs}Written {_date(iso(time.time()))} by healthctl {__version__}. Times are UTC."
    yield "* marks an outlier. VOID is a result from before a part was swapped. A name leads to its runs and parts."
    if table.not_covered:
        yield f"Not covered on some or all nodes: {', '.join(table.not_covered)}."


def _filters(racks: Sequence[GroupRow]) -> Iterator[str]:
    choices = [
        ("rack-all", "all racks", ""),
        *((f"rack-{at}", r.name, r.status) for at, r in enumerate(racks)),
    ]
    for key, name, status in choices if racks else ():
        yield f'<input type="radio" name="rack" id="{key}"{" checked" * (key == "rack-all")}>'
        yield _tag("label", name, css=status, **{"for": key})
    yield '<input type="checkbox" id="trouble"><label for="trouble">only what needs a look</label>'


class _Page:
    def __init__(self, table: Table, racks: Sequence[GroupRow]) -> None:
        self._table = table
        self._rows: list[Row | GroupRow] = [*table.groups, *table.nodes]
        self._anchors = {id(row): f"group-{at}" for at, row in enumerate(table.groups)}
        self._anchors |= {id(row): f"node-{at}" for at, row in enumerate(table.nodes)}
        self._racks_of: dict[str, list[str]] = {}
        for at, rack in enumerate(racks):
            for node in rack.nodes:
                self._racks_of.setdefault(node, []).append(f"rack-{at}")

    def sections(self) -> Iterator[_Markup]:
        table = self._table
        if table.groups:
            rows = (self._line(row, tally(members(table, row)), table.tests) for row in table.groups)
            yield from (
                _tag("h2", "Racks and pods"),
                _table(["group", "result", "nodes", *table.tests], rows),
            )
        stages, placed = columns(table.stages, table.nodes), bool(self._racks_of)
        rows = (self._line(row, row.rack if placed else None, stages) for row in table.nodes)
        yield from (
            _tag("h2", "Nodes"),
            _table(["node", "result", *["rack"] * placed, *stages, "last run"], rows),
        )
        yield from _section(
            "h2", "Figures of all nodes", ["stage", "figure", "lowest", "median", "highest"], _spread(table)
        )
        yield from _section("h2", "Versions on all nodes", ["of", "version", "nodes"], _versions(table))
        yield _tag("h2", "Findings, runs and parts")
        for row in sorted(self._rows, key=lambda row: not (row.troubles() or row.earlier_failures)):
            yield self._details(row)

    def _classes(self, row: Row | GroupRow) -> str:
        nodes = [row.node] if isinstance(row, Row) else row.nodes
        racks = dict.fromkeys(rack for node in nodes for rack in self._racks_of.get(node, ()))
        return " ".join(["row", *racks, *["fine"] * (row.status == "pass" and not row.note)])

    def _line(self, row: Row | GroupRow, place: str | None, names: Sequence[str]) -> _Markup:
        last = row.runs[-1].started_at if row.runs else ""
        return _tag(
            "tr",
            _tag("th", _tag("a", row.title, href=f"#{self._anchors[id(row)]}")),
            _tag("td", _tag("b", row.status.upper()), _small(row.note), css=row.status),
            "" if place is None else _tag("td", place),
            *(_cell(row.stages.get(name)) for name in names),
            _tag("td", _date(last), css="faint") if isinstance(row, Row) else "",
            css=self._classes(row),
        )

    def _details(self, row: Row | GroupRow) -> _Markup:
        badge = _tag("span", row.status.upper(), css=f"badge {row.status}")
        # A link to what is inside a closed element opens it.
        content = _tag("div", *_history(row), *_evidence(row), id=self._anchors[id(row)])
        gist = ", ".join(filter(None, [*dict.fromkeys(f.marker for _, f in row.troubles()), row.note]))
        summary = _tag("summary", badge, " ", _tag("b", row.title), " ", _tag("span", gist, css="faint"))
        return _tag("details", summary, content, css=self._classes(row))


def _history(row: Row | GroupRow) -> Iterator[_Markup]:
    for stages, finding in folded_troubles(row):
        yield _tag("p", _tag("span", stages or finding.status, css=f"badge {finding.status}"), f" {finding}")
        yield _tag("p", finding.action, css="remedy")
    for failure in row.earlier_failures:
        yield _tag(
            "p",
            _tag("span", "earlier", css="badge fail"),
            " ",
            failure_text(failure, _date(failure.started_at)),
        )
    if isinstance(row, Row):
        yield from (_tag("p", _tag("span", "parts", css="badge skip"), f" {swap}") for swap in row.swaps)
    runs = (
        [
            _date(run.started_at),
            run.what,
            run.status.upper() + " (void)" * run.void,
            run.job or "",
            run.folder,
        ]
        for run in row.runs
    )
    yield from _section("h3", "Runs", ["started", "what", "result", "job", "where"], runs)


def _evidence(row: Row | GroupRow) -> Iterator[_Markup]:
    stages = (
        [
            name,
            word(cell),
            _date(cell.started_at),
            "; ".join(map(" ".join, cell.readable.items())),
            cell.summary,
        ]
        for name, cell in row.stages.items()
        if not cell.left_out
    )
    yield from _section("h3", "Results that count", ["stage", "result", "from", "figures", "summary"], stages)
    if isinstance(row, GroupRow):
        yield _tag("p", f"Nodes: {hostlist.compress(row.nodes)}")
        return
    parts = (
        [p.kind, p.address, p.model, p.serial or "not known", p.uuid, p.firmware] for p in row.inventory.parts
    )
    yield from _section(
        "h3", "Parts", ["part", "address", "model", "serial", "UUID or GUID", "firmware"], parts
    )
    yield _tag("p", ", ".join(map(" ".join, row.versions().items())), css="faint")


def _spread(table: Table) -> Iterator[list[str]]:
    seen: dict[tuple[str, str, str], list[tuple[float, str, str]]] = {}
    for row in table.nodes:
        for stage, cell in row.stages.items():
            for (name, value), (title, shown) in zip(
                cell.figures.items(), cell.readable.items(), strict=False
            ):
                seen.setdefault((stage, name, title), []).append((value, shown, row.node))
    for (stage, _, title), values in seen.items():
        (_, lowest, first), (_, highest, last) = min(values), max(values)
        yield [stage, title, f"{lowest} ({first})", statistics.median_low(values)[1], f"{highest} ({last})"]


def _versions(table: Table) -> Iterator[list[str]]:
    nodes: dict[tuple[str, str], list[str]] = {}
    for row in table.nodes:
        for pair in row.versions().items():
            nodes.setdefault(pair, []).append(row.node)
    return ([*pair, hostlist.compress(nodes[pair])] for pair in sorted(nodes))


def _cell(cell: Cell | None) -> _Markup:
    if not cell:
        return _tag("td", "-", css="faint")
    figures = [" ".join(each) for each in cell.readable.items()]
    hint = " | ".join(filter(None, [*map(str, cell.findings), *figures, cell.summary]))
    first = next(iter(cell.readable.values()), "")
    return _tag("td", word(cell), _small(first), _small(cell.note), css=cell.status, title=hint)


def _section(level: str, title: str, header: list[str], rows: Iterable[list[str]]) -> Iterator[_Markup]:
    if lines := [_tag("tr", *(_tag("td", text) for text in row)) for row in rows]:
        yield from (_tag(level, title), _table(header, lines))


def _table(header: list[str], rows: Iterable[_Markup]) -> _Markup:
    return _tag("table", _tag("thead", _tag("tr", *(_tag("th", name) for name in header))), *rows)


def _small(text: str) -> str:
    return _tag("small", text) if text else ""


def _date(at: str) -> str:
    return at[:16].replace("T", " ")


def _tag(name: str, *content: str, css: str = "", **attributes: str) -> _Markup:
    written = "".join(
        f' {key}="{_text(value)}"' for key, value in ({"class": css} | attributes).items() if value
    )
    inside = "".join(each if isinstance(each, _Markup) else _text(each) for each in content)
    return _Markup(f"<{name}{written}>{inside}</{name}>" + "\n" * (name in ("tr", "details")))


def _text(text: str) -> str:
    return html.escape(printable(text))
