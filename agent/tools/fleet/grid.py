"""A fleet's overview as a node-by-check grid, with the findings below it."""

import textwrap
from collections.abc import Iterator

from msgspec import structs

from agent.display import silence_text
from agent.display.lines import Line
from agent.tools.fleet import drift
from agent.tools.fleet.folding import IN_SERVICE, Folded, Overview, Row, Unreachable, Waiver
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
    yield from _findings(overview.findings)
    yield from map(_waiver, overview.waivers)
    yield from unreachable_lines(overview.unreachable)
    if overview.findings or overview.waivers or overview.unreachable:
        yield []
    unreachable = sum(silent.count for silent in overview.unreachable)
    waived, planned = (
        sum(r.count for r in overview.grid if _verdict(r) == word) for word in ("waived", "planned")
    )
    deny = overview.deny - planned
    yield [
        f"{counted(overview.admit + overview.deny + unreachable, 'node')}: {overview.admit} admit",
        (f" ({waived} by a waiver)" if waived else "", "warn"),
        (f", {planned} in planned work" if planned else "", "planned"),
        ", ",
        (f"{deny} deny", "deny" if deny else ""),
        ", ",
        (f"{unreachable} unreachable", "error" if unreachable else ""),
    ]


def unreachable_lines(groups: list[Unreachable]) -> Iterator[Line]:
    return ([("UNREACHABLE ", "error"), (group.nodes, "bold"), f": {group.why}"] for group in groups)


def _grid(overview: Overview, width: int | None) -> Iterator[Line]:
    rows = overview.grid
    labels = [_wrapped(row.nodes) if width else [row.nodes] for row in rows]
    left = max(len(part) for label in (["nodes"], *labels) for part in label if len(part) <= _NODES_WIDTH)
    middle = max(len(overview.gate), len("admit"), *(len(_verdict(row)) for row in rows))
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
        verdict = _verdict(row)
        tone = {"waived": "warn", "planned": "planned"}.get(verdict, row.verdict)
        cells = (_cell(_status(row, name), size) for name, size in columns.items())
        in_slurm = (
            [
                (
                    f"  {row.slurm or '-':{slurm}}",
                    "dim" if row.slurm in ("", IN_SERVICE) else "planned" if verdict == "planned" else "fail",
                )
            ]
            if slurm
            else []
        )
        yield [label[0].ljust(left), (f"  {verdict:{middle}}", tone), *in_slurm, *cells]
        yield from ([part] for part in label[1:])
    yield from hidden


def _verdict(row: Row) -> str:
    if row.verdict == "admit":
        return "waived" if row.waived else "admit"
    faulty = any(status in ("fail", "error") for check, status in row.checks.items() if check != "agent")
    return "planned" if row.planned and not faulty else "DENY"


def _status(row: Row, check: str) -> str | None:
    return "planned" if row.planned and check == "agent" else row.checks.get(check)


def _wrapped(nodes: str) -> list[str]:
    parts = textwrap.wrap(nodes.replace(",", ", "), _NODES_WIDTH, break_on_hyphens=False)
    return [part.replace(" ", "") for part in parts]


def _width(name: str, rows: list[Row]) -> int:
    return max(len(name), *(len(_status(row, name) or "") for row in rows))


def _cell(status: str | None, size: int) -> tuple[str, str]:
    """Trouble is in capitals, so that it shows without colour too."""
    text = "-" if status is None else status if status in ("pass", "skip", "planned") else status.upper()
    return f"  {text:{size}}", status or "dim"


def _findings(findings: list[Folded]) -> Iterator[Line]:
    """One lost GPU fails one check and breaks others, which follow in a line."""
    by_part: dict[object, list[Folded]] = {}
    for at, folded in enumerate(findings):
        finding = folded.finding
        part = (folded.nodes, finding.subject or (folded.planned and "planned") or at)
        first = by_part.setdefault(part, [folded])[0]
        if first is folded:
            continue
        if finding.status == "error" or (finding.action, folded.waived) == (
            first.finding.action,
            first.waived,
        ):
            by_part[part].append(folded)
        else:
            by_part[at] = [folded]
    for main, *others in by_part.values():
        yield from _finding(main)
        if others:
            yield [("  also " + ", ".join(f"{each.check}: {each.finding.marker}" for each in others), "dim")]


def _waiver(waiver: Waiver) -> Line:
    if silence := waiver.silence:
        whose = " (as on the first)" if waiver.count > 1 else ""
        text = silence_text(structs.asdict(silence)) + whose
        return [("SILENCED ", "warn"), (waiver.nodes, "bold"), f": {text}"]
    text = f"{waiver.what} never denies" if waiver.what else "no gate denies (enforce = false)"
    return [("OBSERVING ", "warn"), (waiver.nodes, "bold"), f": {text}"]


def _finding(folded: Folded) -> Iterator[Line]:
    finding = folded.finding
    status = "planned" if folded.planned else finding.status
    remarks = [counted(folded.count, "node"), f"scope {finding.scope}"]
    remarks += [f"waived: {folded.waived}"] if folded.waived else []
    yield [
        (f"{status.upper()} ", status),
        (folded.nodes, "bold"),
        f" {folded.check} ({', '.join(remarks)})",
    ]
    yield [
        "  ",
        (str(finding), status),
        (f" (as on {folded.example})" if folded.example else "", "dim"),
    ]
    yield [f"  -> {finding.action}"]
