"""Progress and the closing table, for a terminal or a log."""

from collections.abc import Iterator, Sequence

from agent.config.hostlist import compress
from agent.display import lines
from agent.display.lines import Line
from agent.tools.collective.bandwidth import gbps_text
from agent.tools.collective.model import Conclusion, Figure, Row, Trial, TrialResult
from agent.tools.collective.wording import ending, title
from checks import counted

_TONES = {"warn": "error"}  # the table has three colours: what is neither green nor red is yellow


def round_line(trials: Sequence[Trial]) -> str:
    first = trials[0]
    part = "pair" if len(first.nodes) == 2 else "group"
    groups = {"search": f"{counted(len(trials), part)}, to compare", "whole": "the whole"}
    where = groups.get(first.scope, counted(len(trials), first.scope))
    return f"round {first.round}: {title(first.test, first.path)} in {where}"


def result_line(result: TrialResult) -> str:
    return f"{result.trial.name}: {ending(result)}"


def show(conclusion: Conclusion) -> None:
    lines.show(closing_lines(conclusion))


def closing_lines(conclusion: Conclusion) -> Iterator[Line]:
    steps = [[f"  {number}. {step}"] for number, step in enumerate(conclusion.next_steps, 1)]
    blocks: list[Sequence[Line]] = [
        list(_table(conclusion)),
        list(_findings(conclusion)),
        [[(note, "dim")] for note in conclusion.notes],
        [[("Next steps", "bold")], *steps] if steps else [],
    ]
    for block in filter(None, blocks):
        yield from (*block, [])
    blamed = f"blamed: {compress(conclusion.blamed)}" if conclusion.blamed else "no node is blamed"
    unproven = f"unproven: {compress(conclusion.unproven)}" if conclusion.unproven else ""
    passed = f"{counted(len(conclusion.passed), 'node')} passed in {counted(conclusion.rounds, 'round')}"
    yield [_word(conclusion.status), ": " + "; ".join(filter(None, (passed, blamed, unproven)))]


def _table(conclusion: Conclusion) -> Iterator[Line]:
    columns = list(dict.fromkeys((f.path, f.test) for row in conclusion.rows for f in row.figures))
    header = [
        ["", "", "", *(path for path, _ in columns), ""],
        ["group", "result", "nodes", *(test for _, test in columns), ""],
    ]
    table = [[(text, "bold") for text in texts] for texts in header]
    for row in conclusion.rows:
        figures = {(figure.path, figure.test): figure for figure in row.figures}
        table.append(
            [
                (_name(row), ""),
                _word(row.status),
                (f"{len(row.nodes)} of {row.size}" if len(row.nodes) < row.size else str(len(row.nodes)), ""),
                *(_cell(figures.get(column)) for column in columns),
                (_without(row), ""),
            ]
        )
    widths = [max(len(text) for text, _ in column) for column in zip(*table, strict=True)]
    for cells in table[0 if {path for path, _ in columns} - {"default"} else 1 :]:
        padded = [(f"{text:{width}}  ", tone) for (text, tone), width in zip(cells, widths, strict=True)]
        yield [*padded[:-1], cells[-1]]
    if any(figure.busbw_gbps for row in conclusion.rows for figure in row.figures):
        slowest = "; for rails, of the slowest" if any(path == "rails" for path, _ in columns) else ""
        yield [(f"Bus bandwidth in GB/s at {conclusion.options.message_mib} MiB{slowest}.", "dim")]


def _name(row: Row) -> str:
    if row.scope == "whole":
        return "whole"
    return row.name if row.name.startswith(row.scope) else f"{row.scope} {row.name}"


def _without(row: Row) -> str:
    if not row.without or row.without == row.nodes:
        return ""
    names = compress(row.without)
    return f"without {names if len(names) <= 40 else counted(len(row.without), 'node')}"


def _cell(figure: Figure | None) -> tuple[str, str]:
    if figure is None:
        return "-", "dim"
    text: str = figure.outcome
    if figure.busbw_gbps is not None and figure.outcome in ("completed", "slow"):
        text = gbps_text(figure.busbw_gbps) + (" slow" if figure.outcome == "slow" else "")
    return text, _TONES.get(figure.status, figure.status)


def _findings(conclusion: Conclusion) -> Iterator[Line]:
    evidence = {blame.finding: blame.evidence for blame in conclusion.blames}
    evidence |= {switch.finding: switch.evidence for switch in conclusion.switches}
    for finding in conclusion.findings:
        yield [_word(finding.status), " ", (str(finding), _TONES.get(finding.status, finding.status))]
        yield from ([f"  {line}"] for line in evidence.get(finding, ()))


def _word(status: str) -> tuple[str, str]:
    return status.upper(), f"strong {_TONES.get(status, status)}"
