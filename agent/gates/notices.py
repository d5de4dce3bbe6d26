"""Warnings about the agent itself, one at most for each reason."""

from agent.events.kinds import NoticeRaised
from agent.events.stream import Stream
from checks import Finding, Reason


class Notices:
    def __init__(self, events: Stream) -> None:
        self._events = events
        self._raised: dict[str, Finding] = {}

    def set(self, reason: Reason, finding: Finding | None) -> None:
        """None withdraws the warning."""
        if finding is None:
            self._raised.pop(reason.name, None)
        elif finding != self._raised.get(reason.name):
            self._raised[reason.name] = finding
            self._events.publish(NoticeRaised(finding))

    def findings(self) -> list[Finding]:
        return list(self._raised.values())
