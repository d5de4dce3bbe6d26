"""The line that each event leaves in history."""

import time

from agent.events import kinds
from agent.state import keys
from agent.state.database import HistoryEntry
from agent.state.store import Store
from agent.text import printable

_MAX_TEXT = 500


class History:
    def __init__(self, store: Store) -> None:
        self._store = store

    def write(self, event: kinds.Event) -> None:
        match event:
            case kinds.ResultStored(differs=True) if self._is_news(event):
                self._add(
                    "status", event.check, event.status, event.headline, event.check, event.run_id, event.job
                )
            case kinds.GateAnswered(repeated=False) if event.finding:
                self._add(
                    "gate", event.gate, event.status, str(event.finding), event.check, event.run_id, event.job
                )
            case kinds.OperatorActed():
                self._add("operator", event.action, "", event.text, event.check, who=event.who)
            case kinds.NoticeRaised(finding):
                self._add("agent", finding.reason.lower(), finding.status, str(finding))
            case kinds.SlurmUpdated():
                self._add("slurm", event.move, "", event.why, event.check)
            case kinds.GuardTripped():
                self._add("slurm", "fleet_guard", "warn", event.marker, event.check)

    def _is_news(self, event: kinds.ResultStored) -> bool:
        """The first result after a restart is no change if history already ends with one like it."""
        before = self._store.get(keys.STATUS + event.key)
        self._store.put(keys.STATUS + event.key, event.signature)
        return bool(before != event.signature)

    def _add(
        self,
        kind: str,
        name: str,
        status: str,
        text: str,
        check: str = "",
        run_id: str = "",
        job: str | None = None,
        who: str = "",
    ) -> None:
        text = printable(text)[:_MAX_TEXT]
        self._store.append(
            HistoryEntry(time.time(), kind, name, status, text, run_id, job, printable(who), check)
        )
