"""Was it the hardware? What one node's history says of one job."""

from collections.abc import Sequence

from msgspec import Struct

from agent.state.entries import About
from checks import Status

# From the worst to the best, each with its status and what it means.
VERDICTS: dict[str, tuple[Status, str]] = {
    "hardware": ("fail", "a part of the node failed"),
    "fault": ("fail", "a check failed, though not for a part of the node"),
    "denied": ("fail", "the prolog turned it away"),
    "unknown": ("error", "the agent has no record of it running, so it cannot tell"),
    "unchecked": ("error", "no fault was found, but a check could not run"),
    "warned": ("warn", "no failure, but a warning"),
    "clean": ("pass", "no fault was found"),
}


class Event(Struct):
    """An entry of history, as the command and the route give it."""

    at: str
    kind: str
    name: str
    status: str = ""
    text: str = ""
    check: str = ""
    finding: About | None = None
    jobs: list[str] = []
    ended_jobs: list[str] = []


class JobVerdict(Struct):
    verdict: str
    running: bool
    events: list[Event]  # that bear on the verdict, the worst first


def judge(events: Sequence[Event]) -> JobVerdict:
    """`events` are the job's, oldest first. A requeued job is judged by all its runs."""
    bearing = [event for event in events if _verdict_of(event)]
    verdicts = set(map(_verdict_of, bearing))
    steps = [event.name for event in events if event.kind == "job"]
    if not verdicts and not {"start", "found"} & set(steps):
        verdicts = {"unknown"}
    verdict = next((name for name in VERDICTS if name in verdicts), "clean")
    return JobVerdict(verdict, bool(steps) and steps[-1] != "end", sorted(bearing, key=rank))


def rank(event: Event) -> int:
    """Lower is worse."""
    return list(VERDICTS).index(_verdict_of(event))


def _verdict_of(event: Event) -> str:
    if event.kind == "gate" and event.status == "deny":
        return "denied"
    if event.kind == "job":
        return "warned" if event.status == "warn" else ""
    if not event.finding or (event.kind, event.name) == ("finding", "gone"):
        return ""
    if event.finding.status == "fail":
        return "hardware" if event.finding.hardware else "fault"
    return "unchecked" if event.finding.status == "error" else "warned"
