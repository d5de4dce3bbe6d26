"""A burn-in, for a terminal or a log."""

from agent import display
from agent.display import lines
from agent.text import printable
from agent.tools.burnin.plan import BEFORE, Stage
from agent.tools.burnin.results import NodeResult
from checks import Finding, counted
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
    """A stage that --only or --skip left out gets no line of its own."""
    stages = [stage for stage in result.stages if stage.chosen]
    if display.on_terminal():
        from agent.display import terminal

        terminal.show_report(plain(result) | {"checks": plain(stages)}, coverage=False)
    else:
        width = max(len(stage.name) for stage in stages)
        for stage in stages:
            details = [line for f in stage.findings for line in _finding_lines(f)]
            for index, line in enumerate([*details, *filter(None, [stage.summary])] or [""]):
                head = "" if index else f"{stage.status.upper():5}  {stage.name}"
                print(f"{head:{width + 7}}  {printable(line)}".rstrip())
        print(f"\n{result.node}: {result.status.upper()}")
    left_out = [stage.name for stage in result.stages if stage.required and not stage.chosen]
    # Without the passive stage, every passive check would be listed as well.
    uncovered = [name for name in result.not_covered if name not in left_out and BEFORE not in left_out]
    notes = [
        f"ran {counted(result.rounds, 'round')}" if result.for_seconds else "",
        result.stopped,
        f"left out: {', '.join(left_out)}; healthctl report merges this run with others" if left_out else "",
        f"not covered: {', '.join(uncovered)}" if uncovered else "",
    ]
    lines.show([(note, "dim")] for note in notes if note)


def _finding_lines(finding: Finding) -> list[str]:
    return [str(finding)] if finding.status == "pass" else [str(finding), f"-> {finding.action}"]
