"""The line that each event leaves in history."""

import time
from collections.abc import Callable
from typing import Any

from agent.events import kinds
from agent.state import keys
from agent.state.entries import About, HistoryEntry
from agent.state.store import Store
from agent.text import printable, serial_in, span
from checks import Finding

_MAX_TEXT = 500
_ENDS = {
    "epilog": ("", "its epilog ran"),
    "unseen": ("", "it is gone; the agent did not see its epilog"),
    "reboot": ("warn", "the node rebooted before the agent saw its epilog"),
}


class History:
    def __init__(self, store: Store, blames_hardware: Callable[[str, Finding], bool]) -> None:
        self._store, self._blames_hardware = store, blames_hardware
        self._last_answer: dict[str, tuple[str, str] | None] = {}

    def write(self, event: kinds.Event) -> None:
        match event:
            case kinds.ResultStored(differs=True) if self._is_news(event):
                ids = {"run_id": event.run_id, "job": event.job}
                self._add("status", event.check, event.status, event.headline, event.check, **ids)
            case kinds.FindingRaised():
                jobs = {"jobs": tuple(event.jobs), "ended_jobs": tuple(event.ended_jobs)}
                self._add_finding("raised", str(event.finding), event, run_id=event.run_id, **jobs)
            case kinds.FindingGone():
                text = f"after {span(max(0, time.time() - event.since))}: {event.finding}"
                self._add_finding("gone", text, event, run_id=event.run_id, jobs=tuple(event.jobs))
            case kinds.JobHit():
                self._add_finding("open", str(event.finding), event, job=event.job, routine=True)
            case kinds.JobStarted():
                self._add("job", "start", "", "its prolog admitted it", job=event.job, routine=True)
            case kinds.JobFound():
                text = "found running; the agent did not see its prolog"
                self._add("job", "found", "", text, job=event.job, routine=True)
            case kinds.JobLeft():
                self._add("job", "end", *_ENDS[event.how], job=event.job, routine=True)
            case kinds.GateAnswered():
                self._add_answer(event)
            case kinds.OperatorActed():
                self._add("operator", event.action, "", event.text, event.check, who=printable(event.who))
            case kinds.NoticeRaised(finding):
                self._add("agent", finding.reason.lower(), finding.status, str(finding))
            case kinds.SlurmUpdated():
                self._add("slurm", event.move, "", event.why, event.check)
            case kinds.DrainCounted(check, finding):
                self._add(
                    "drain", "hardware", finding.status, str(finding), check, finding=_about(finding, True)
                )
            case kinds.GuardTripped():
                self._add("slurm", "fleet_guard", "warn", event.marker, event.check)

    def _is_news(self, event: kinds.ResultStored) -> bool:
        """The first result after a restart is no change if history already ends with one like it."""
        before = self._store.get(keys.STATUS + event.key)
        self._store.put(keys.STATUS + event.key, event.signature)
        return bool(before != event.signature)

    def _add_answer(self, event: kinds.GateAnswered) -> None:
        """Job after job can get the same answer, which is news only the first time."""
        answer = (event.status, event.finding.marker) if event.finding else None
        same = answer == self._last_answer.get(event.gate)
        self._last_answer[event.gate] = answer
        if event.finding and not event.repeated:
            more = {
                "run_id": event.run_id,
                "job": event.job,
                "routine": same and bool(event.job and event.admits),
            }
            about = _about(event.finding, self._blames_hardware(event.check, event.finding))
            self._add(
                "gate", event.gate, event.status, str(event.finding), event.check, finding=about, **more
            )

    def _add_finding(self, name: str, text: str, event: kinds.FindingEvent, **more: Any) -> None:
        about = _about(event.finding, event.hardware)
        self._add("finding", name, event.finding.status, text, event.check, finding=about, **more)

    def _add(self, kind: str, name: str, status: str, text: str, check: str = "", **more: Any) -> None:
        text = printable(text)[:_MAX_TEXT]
        self._store.append(HistoryEntry(time.time(), kind, name, status, text, check=check, **more))


def _about(finding: Finding, hardware: bool = False) -> About:
    return About.of(finding, hardware, serial_in(finding.detail))
