"""Reports for people and pipes. They arrive as plain JSON data, so showing one imports little."""

import json
import os
import sys
import time

from agent.text import EXIT_CODES, printable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


WAIVERS = {
    "observe_only": "it is only observed",
    "silenced": "it is silenced",
    "grace": "it is within its grace",
    "fleet_guard": "the fleet guard has tripped",
}


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def complain(text: str) -> None:
    print(f"healthctl: {printable(text)}", file=sys.stderr, flush=True)


def finding_text(finding: "dict[str, Any]") -> str:
    return printable(f"{finding['code']}[{finding['reason']}]: {finding['detail']}")


def silence_text(silence: "dict[str, Any]") -> str:
    target = [silence["check"], silence["reason"], silence["subject"] and f"on {silence['subject']}"]
    term = f"by {silence['who']} until {local_time(silence['until'])}"
    return f"{' '.join(filter(None, target))}, {term}" + (f": {silence['why']}" if silence["why"] else "")


def is_planned(finding: "dict[str, Any]", in_planned_work: bool) -> bool:
    """Whether it is a pause, a burn-in or a drill, or only follows from one."""
    follows = (finding["code"], finding["reason"]) in (("VALIDATION", "OWED"), ("CHECK_ERROR", "BUSY"))
    return finding["code"] == "MAINTENANCE" or (in_planned_work and follows)


def seconds_of(at: str) -> float:
    from datetime import datetime

    return datetime.fromisoformat(at.replace("Z", "+00:00")).timestamp()


def local_time(at: str) -> str:
    """On a terminal, in the time zone that Slurm's commands use. A pipe keeps UTC."""
    if not on_terminal():
        return at
    try:
        local = time.localtime(seconds_of(at))
    except (ValueError, OverflowError, OSError):  # it may come from another node
        return at
    return time.strftime("%Y-%m-%dT%H:%M:%S%z", local) if local.tm_gmtoff else at


def show_report(
    report: "dict[str, Any]", *, as_json: bool, coverage: bool = True, heading: bool = True
) -> int:
    """Print a report, and give its exit code."""
    if as_json:
        print_json(report)
    else:
        from agent.display import lines
        from agent.display.report import lines as report_lines

        lines.show(report_lines(report, terminal=on_terminal(), heading=heading, coverage=coverage))
    return EXIT_CODES[report["status"]]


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
