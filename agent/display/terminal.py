"""Tables and progress bars. All text goes in as `Text`, so that a bracket in a finding is never markup."""

from typing import Any

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from agent.display import finding_text
from agent.text import printable

COLOURS = {
    "pass": "green",
    "skip": "bright_black",
    "warn": "blue",
    "fail": "red",
    "error": "yellow",
    "planned": "cyan",
}


def status_text(status: str) -> Text:
    return Text(status.upper(), f"bold {COLOURS[status]}")


def show_report(report: dict[str, Any], coverage: bool) -> None:
    """A burn-in's stages, in the order in which they ran."""
    table = Table("check", "status", "result", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.columns[2].overflow = "fold"
    table.add_column("took", justify="right", style="dim", no_wrap=True)
    for check in report["checks"]:
        took = f"{check['duration_seconds']:.2f} s"
        table.add_row(Text(check["name"]), status_text(check["status"]), _result(check), took)
    console = Console(highlight=False)
    console.print(table)
    console.print(Text.assemble("\n", printable(report["node"]), ": ", status_text(report["status"])))
    if coverage and report["not_covered"]:
        console.print(Text(f"not covered: {', '.join(report['not_covered'])}", "dim"))


def _result(check: dict[str, Any]) -> Text:
    lines = []
    for finding in check["findings"]:
        lines.append(Text(finding_text(finding), COLOURS[finding["status"]]))
        if finding["status"] != "pass":
            lines.append(Text(f"-> {printable(finding['action'])}"))
    if check["summary"]:
        lines.append(Text(printable(check["summary"]), "dim" if lines or check["status"] == "skip" else ""))
    return Text("\n").join(lines)


class LiveProgress:
    def __init__(self) -> None:
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            transient=True,
        )
        self._rows: dict[tuple[str, str], TaskID] = {}
        self._progress.start()

    def update(self, message: dict[str, Any]) -> None:
        waiting: list[dict[str, Any]] = [
            {"check": name, "subject": "", "label": "", "fraction": None}
            for name in message.get("checks", ())
        ]
        for row in [*waiting, *message.get("progress", ())]:
            key = row["check"], row["subject"]
            if key not in self._rows:
                self._rows[key] = self._progress.add_task("", total=None)
            text = printable(" ".join(filter(None, [*key, row["label"]])))
            total = None if row["fraction"] is None else 1
            self._progress.update(self._rows[key], description=text, total=total, completed=row["fraction"])

    def stop(self) -> None:
        self._progress.stop()
