"""The status page: one document from memory, with no script and nothing more to fetch."""

import asyncio
import base64
import calendar
import hashlib
import html
import itertools
import os
import time
from collections.abc import Iterator, Mapping, Sequence

from agent import __version__
from agent.clock import iso
from agent.daemon.http.history import without_secrets
from agent.display import WAIVERS, is_planned
from agent.engine.node import Node
from agent.engine.results import Report, Result
from agent.events.kinds import Change
from agent.gates.gates import Gates
from agent.gates.policy import Decision, denies
from agent.gates.reports import Reports
from agent.gates.slurm_report import SlurmReport
from agent.state.entries import HistoryEntry, Query
from agent.tasks import Tasks
from agent.text import printable, span
from checks import Finding
from checks.contract.findings import STATUSES

_KEPT_SECONDS = 1.0
_HISTORY_PATIENCE_SECONDS = 0.5
_RELOAD_SECONDS = 30
_FINDINGS_SHOWN = 12  # of one check
_EVENTS_SHOWN = 20
_OBSERVING = "Observing only: no gate denies, and nothing is drained (enforce = false)."
_SIGNS = {
    "pass": "\u2713",
    "skip": "\u2013",
    "warn": "!",
    "error": "?",
    "fail": "\u2715",
    "planned": "\u2016",
}

with open(os.path.join(os.path.dirname(__file__), "page.css"), encoding="utf-8") as _file:
    _STYLE = _file.read()
_STYLE_HASH = base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()

HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": (
        f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


class Page:
    """Anyone may ask, so all share one rendering until something changes or a second has passed."""

    def __init__(self, node: Node, gates: Gates, reports: Reports, tasks: Tasks) -> None:
        self._node, self._gates, self._reports = node, gates, reports
        self._tasks = tasks
        self._body = b""
        self._kept_until = 0.0
        self._events: list[HistoryEntry] = []
        self._reading: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        node.events.subscribe(Change, self._on_change)

    async def body(self) -> bytes:
        async with self._turn:
            if time.monotonic() > self._kept_until:
                # A state disk that hangs costs the page its newest history, and nothing else.
                if self._reading is None or self._reading.done():
                    self._reading = self._tasks.start(self._read_history())
                    await asyncio.wait([self._reading], timeout=_HISTORY_PATIENCE_SECONDS)
                now = self._node.clock.now()
                gates = {name: self._gates.peek(name) for name in self._node.config.gates}
                self._body = render(
                    self._reports.latest(),
                    gates,
                    self._notes(),
                    self._events,
                    now.wall,
                    self._reports.slurm(),
                    enforce=self._node.config.agent.enforce,
                )
                self._kept_until = now.uptime + _KEPT_SECONDS
        return self._body

    def _on_change(self, event: Change) -> None:
        self._kept_until = 0.0

    async def _read_history(self) -> None:
        events = await self._node.store.history(Query(limit=_EVENTS_SHOWN))
        self._events = without_secrets(events, self._node.config)

    def _notes(self) -> dict[str, str]:
        notes = dict.fromkeys(self._reports.observed(), "Only observed: it never denies.")
        for silence in self._reports.silences():
            what = "" if silence.is_whole else f" ({silence.target})"
            notes[silence.check] = f"{notes.get(silence.check, '')} Silenced{what} {silence}".strip()
        return notes


class Markup(str):
    """HTML. Any other string is text, and `tag` escapes it."""


def tag(name: str, *children: str, **attributes: str) -> Markup:
    written = "".join(
        f' {key.rstrip("_")}="{html.escape(printable(value))}"' for key, value in attributes.items()
    )
    inside = "".join(c if isinstance(c, Markup) else html.escape(printable(c)) for c in children)
    return Markup(f"<{name}{written}>{inside}</{name}>")


def render(
    report: Report,
    gates: Mapping[str, Decision],
    notes: Mapping[str, str],
    events: Sequence[HistoryEntry],
    now: float,
    slurm: SlurmReport | None = None,
    enforce: bool = True,
) -> bytes:
    findings = [finding for result in report.checks for finding in result.findings]
    status = _shown_status(report.status, findings)
    head = tag(
        "head",
        Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'),
        Markup(f'<meta http-equiv="refresh" content="{_RELOAD_SECONDS}">'),
        tag("title", f"{status.upper()} {report.node} - healthctl"),
        tag("style", Markup(_STYLE)),
    )
    worst_first = sorted(report.checks, key=lambda result: -STATUSES.index(result.status))
    checks = [_check(result, notes.get(result.name, ""), now) for result in worst_first]
    uncovered = f"Not covered: {', '.join(report.not_covered)}." if report.not_covered else ""
    body = tag(
        "body",
        tag("header", tag("h1", report.node), _badge(status), tag("p", iso(now), class_="faint")),
        tag(
            "main",
            *([] if enforce else [tag("p", tag("b", _OBSERVING), id="observing")]),
            tag(
                "div",
                *itertools.starmap(_gate, gates.items()),
                *([_slurm(slurm)] if slurm else []),
                id="gates",
            ),
            *_table("Checks", ("Status", "Check", "Result", "Age"), checks, "No check is enabled."),
            tag("p", uncovered, class_="faint"),
            *_table("History", ("Time", "What", "Detail"), [*map(_event, reversed(events))], "Nothing yet."),
        ),
        tag(
            "footer",
            f"healthctl {__version__} \u00b7 reloads every {_RELOAD_SECONDS} s \u00b7 ",
            tag("a", "report", href="v1/report"),
            " \u00b7 ",
            tag("a", "metrics", href="metrics"),
        ),
    )
    return f"<!doctype html>{tag('html', head, body, lang='en')}\n".encode()


def _shown_status(status: str, findings: Sequence[Finding]) -> str:
    """Planned work is no failure, unless something else denies too."""
    denials = [{"code": f.code, "reason": f.reason} for f in findings if denies(f)]
    planned = any(is_planned(finding, False) for finding in denials)
    return "planned" if planned and all(is_planned(finding, True) for finding in denials) else status


def _badge(status: str, word: str = "") -> Markup:
    return tag("span", f"{_SIGNS[status]} {(word or status).upper()}", class_=f"badge {status}")


def _gate(name: str, decision: Decision) -> Markup:
    status, verdict = ("pass", "admit") if decision.admits else ("fail", "deny")
    status = _shown_status(status, [denial.finding for denial in decision.denials])
    lines = [tag("p", "Nothing stands against a job.", class_="faint")]
    if objections := decision.denials or decision.objections:
        first, others = objections[0], len(objections) - 1
        lines = [_finding(first.finding)]
        if first.waived:
            lines.append(tag("p", f"This would deny, but {WAIVERS[first.waived]}."))
        if others:
            lines.append(tag("p", f"And {others} more.", class_="faint"))
    heading = tag("h2", f"Gate {name} ", _badge(status, verdict))
    return tag("section", heading, *lines, class_=f"gate {status}", id=f"gate-{name}")


def _slurm(slurm: SlurmReport) -> Markup:
    status = "pass" if slurm.in_service else "warn" if slurm.obstacle else "fail"
    lines = [tag("p", text) for text in (slurm.reason, slurm.remedy) if text]
    asked = tag("p", f"At {slurm.checked_at}: {slurm.why}", class_="faint")
    return tag(
        "section",
        tag("h2", "Slurm ", _badge(status, slurm.state)),
        *lines,
        asked,
        class_=f"gate {status}",
        id="slurm",
    )


def _table(title: str, columns: Sequence[str], rows: Sequence[Markup], if_empty: str) -> Iterator[Markup]:
    yield tag("h2", title)
    heads = (tag("th", c, scope="col", class_="wide" if c in ("Result", "Detail") else "") for c in columns)
    table = tag("table", tag("thead", tag("tr", *heads)), tag("tbody", *rows), id=title.lower())
    yield table if rows else tag("p", if_empty)


def _check(result: Result, note: str, now: float) -> Markup:
    lines: list[Markup] = []
    for action, findings in itertools.groupby(result.findings[:_FINDINGS_SHOWN], _remedy):
        lines += map(_finding, findings)
        if action:
            lines.append(tag("p", tag("b", "Remedy: "), action, class_="remedy"))
    if (others := len(result.findings) - _FINDINGS_SHOWN) > 0:
        lines.append(tag("p", f"And {others} more: see healthctl status."))
    if result.summary:
        lines.append(tag("p", result.summary, class_="" if result.status == "pass" else "faint"))
    if note:
        lines.append(tag("p", tag("b", note)))
    return tag(
        "tr",
        tag("td", _badge(_shown_status(result.status, result.findings)), class_="narrow"),
        tag("th", result.name, scope="row"),
        tag("td", *lines, class_="text"),
        tag("td", _age(result.checked_at, now), class_="when", title=result.checked_at or ""),
        id=f"check-{result.name}",
    )


def _remedy(finding: Finding) -> str:
    return "" if finding.status == "pass" else finding.action


def _finding(finding: Finding) -> Markup:
    status = _shown_status(finding.status, [finding])
    whose = " (shared: it may not be this node's fault)" if finding.scope == "shared" else ""
    return tag(
        "p",
        tag("code", f"{_SIGNS[status]} {finding.marker}", title=status),
        f": {finding.detail}",
        tag("span", whose, class_="faint"),
        class_=f"finding {status}",
    )


def _age(checked_at: str | None, now: float) -> str:
    if not checked_at:
        return "never"
    return span(max(0, now - calendar.timegm(time.strptime(checked_at, "%Y-%m-%dT%H:%M:%SZ"))))


def _event(event: HistoryEntry) -> Markup:
    what = " ".join(filter(None, ["" if event.kind == "status" else event.kind, event.name, event.status]))
    whose = ", ".join(filter(None, [event.who and f"by {event.who}", event.job and f"job {event.job}"]))
    return tag(
        "tr",
        tag("td", iso(event.at), class_="when"),
        tag("td", what, class_="narrow"),
        tag("td", event.text, tag("span", whose and f" ({whose})", class_="faint"), class_="text"),
    )
