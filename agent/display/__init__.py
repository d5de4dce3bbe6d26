"""Reports for people and pipes. They arrive as plain JSON data, so showing one imports little."""

import json
import os
import sys

from agent.text import EXIT_CODES, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def complain(text: str) -> None:
    print(f"healthctl: {printable(text)}", file=sys.stderr, flush=True)


def finding_text(finding: "dict[str, Any]") -> str:
    return printable(f"{finding['code']}[{finding['reason']}]: {finding['detail']}")


def slurm_text(slurm: "dict[str, Any]") -> str:
    reason = f" ({slurm['reason']})" if slurm["reason"] else ""
    return printable(f"slurm: {slurm['state']}{reason} at {slurm['checked_at']}: {slurm['why']}")


def show_report(report: "dict[str, Any]", *, as_json: bool, coverage: bool = True) -> int:
    """Print a report, and give its exit code."""
    if as_json:
        print_json(report)
    elif on_terminal():
        from agent.display import terminal

        terminal.show_report(report, coverage)
    else:
        _show_lines(report, coverage)
    return EXIT_CODES[report["status"]]


def _show_lines(report: "dict[str, Any]", coverage: bool) -> None:
    for check in report["checks"]:
        for finding in check["findings"]:
            print(f"{finding['status'].upper()} {check['name']}: {finding_text(finding)}")
        if check["status"] in ("pass", "skip") and (check["summary"] or not check["findings"]):
            print(f"{check['status'].upper()} {check['name']}: {printable(check['summary'])}")
    for gate, verdict in report.get("gates", {}).items():
        print(f"gate {gate}: {verdict}")
    if slurm := report.get("slurm"):
        print(slurm_text(slurm))
        if slurm["remedy"]:
            print(printable(f"  -> {slurm['remedy']}"))
    if coverage and report["not_covered"]:
        print(f"not covered: {', '.join(report['not_covered'])}")


class Watch:
    """Live progress on a terminal, fed with the lines that the agent streams. Elsewhere it shows nothing."""

    def __init__(self, *, as_json: bool) -> None:
        self._wanted = on_terminal() and not as_json
        self._live: Any = None

    def __enter__(self) -> "Watch":
        return self

    def __call__(self, message: "dict[str, Any]") -> None:
        if self._wanted and self._live is None:
            from agent.display.terminal import LiveProgress

            self._live = LiveProgress()
        if self._live:
            self._live.update(message)

    def __exit__(self, *error: object) -> None:
        if self._live:
            self._live.stop()
