"""A fleet's overview as a node-by-check grid, with the findings below it."""

import textwrap
from collections.abc import Iterator

from agent.display.lines import Line
from agent.tools.fleet import drift
from agent.tools.fleet.folding import IN_SERVICE, Folded, Overview, Row, Unreachable
from checks import counted

_NODES_WIDTH = 28


def lines(overview: Overview, width: int | None) -> Iterator[Line]:
    """With no `width`, as for a pipe, a row is one line and has every check."""
    if overview.grid:
        yield from _grid(overview, width)
        yield []
    if overview.drift:
        yield from drift.lines(overview.drift)
        yield []
    for folded in overview.findings:
        yield from _finding(folded)
    yield from unreachable_lines(overview.unreachable)
    if overview.findings or overview.unreachable:
        yield []
    unreachable = sum(silent.count for silent in overview.unreachable)
    yield [
        f"{counted(overview.admit + overview.deny + unreachable, 'node')}: {overview.admit} admit, ",
        (f"{overview.deny} deny", "deny" if overview.deny else ""),
        ", ",
        (f"{unreachable} unreachable", "error" if unreachable else ""),
    ]


def unreachable_lines(groups: list[Unreachable]) -> Iterator[Line]:
    return ([("UNREACHABLE ", "error"), (group.nodes, "bold"), f": {group.why}"] for group in groups)


def _grid(overview: Overview, width: int | None) -> Iterator[Line]:
    rows = overview.grid
    labels = [_wrapped(row.nodes) if width else [row.nodes] for row in rows]
    left = max(len(part) for label in (["nodes"], *labels) for part in label if len(part) <= _NODES_WIDTH)
    middle = max(len(overview.gate), len("admit"))
    columns = {name: _width(name, rows) for name in sorted({name for row in rows for name in row.checks})}
    slurm = max(len("slurm"), *(len(row.slurm) for row in rows)) if any(row.slurm for row in rows) else 0
    # Checks with nothing to say give way until the grid fits.
    hidden: list[Line] = []
    for quiet, title in (({"skip"}, "skipped"), ({"skip", "pass"}, "passed or skipped")):
        if (
            width
            and left + middle + 2 + (slurm and slurm + 2) + sum(size + 2 for size in columns.values()) > width
        ):
            names = [name for name in columns if {row.checks.get(name, "skip") for row in rows} <= quiet]
            columns = {name: size for name, size in columns.items() if name not in names}
            hidden += [[(f"{title} on every node: {', '.join(names)}", "dim")]] if names else []

    heads = [
        "nodes".ljust(left),
        overview.gate.ljust(middle),
        *(["slurm".ljust(slurm)] if slurm else []),
        *(n.ljust(size) for n, size in columns.items()),
    ]
    yield [("  ".join(heads).rstrip(), "bold")]
    for row, label in zip(rows, labels, strict=True):
        verdict = "DENY" if row.verdict == "deny" else row.verdict
        cells = (_cell(row.checks.get(name), size) for name, size in columns.items())
        in_slurm = (
            [(f"  {row.slurm or '-':{slurm}}", "dim" if row.slurm in ("", IN_SERVICE) else "fail")]
            if slurm
            else []
        )
        yield [label[0].ljust(left), (f"  {verdict:{middle}}", row.verdict), *in_slurm, *cells]
        yield from ([part] for part in label[1:])
    yield from hidden


def _wrapped(nodes: str) -> list[str]:
    parts = textwrap.wrap(nodes.replace(",", ", "), _NODES_WIDTH, break_on_hyphens=False)
    return [part.replace(" ", "") for part in parts]


def _width(name: str, rows: list[Row]) -> int:
    return max(len(name), *(len(row.checks.get(name, "")) for row in rows))


def _cell(status: str | None, size: int) -> tuple[str, str]:
    """Trouble is in capitals, so that it shows without colour too."""
    text = "-" if status is None else status if status in ("pass", "skip") else status.upper()
    return f"  {text:{size}}", status or "dim"


def _finding(folded: Folded) -> Iterator[Line]:
    finding = folded.finding
    remarks = [counted(folded.count, "node"), f"scope {finding.scope}"]
    remarks += [f"waived: {folded.waived}"] if folded.waived else []
    yield [
        (f"{finding.status.upper()} ", finding.status),
        (folded.nodes, "bold"),
        f" {folded.check} ({', '.join(remarks)})",
    ]
    yield [
        "  ",
        (str(finding), finding.status),
        (f" (as on {folded.example})" if folded.example else "", "dim"),
    ]
    yield [f"  -> {finding.action}"]
