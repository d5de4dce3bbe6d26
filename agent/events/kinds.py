"""Every kind of event."""

from msgspec import Struct

from agent.clock import Moment
from checks import Finding, Status


class Event(Struct, frozen=True):
    pass


class Change(Event, frozen=True):
    """An event after which a gate may decide differently."""


class ConfigAdopted(Change, frozen=True):
    pass


class ResultStored(Change, frozen=True, kw_only=True):
    check: str
    key: str  # the check's name in stored state
    active: bool
    status: Status
    findings: list[Finding]
    headline: str
    signature: list[str]
    differs: bool  # from this process's previous result, by `signature`
    at: Moment
    run_id: str
    job: str | None


class OperatorActed(Change, frozen=True):
    action: str
    check: str
    who: str
    text: str


class HoldsChanged(Change, frozen=True):
    """A burn-in started or ended, or the node's standing changed what its gates decide."""


class Voided(Event, frozen=True):
    """Something that a check looks at has changed, so its latest result no longer counts."""

    check: str


class Progress(Event, frozen=True):
    check: str
    subject: str
    label: str
    fraction: float | None


class JobAnnounced(Event, frozen=True):
    """A job is asking a gate whether it may start."""

    job: str


class JobEnded(Event, frozen=True):
    job: str | None  # None if the epilog did not name it


class JobStarted(Event, frozen=True):
    """Its prolog admitted it."""

    job: str


class JobFound(Event, frozen=True):
    """It is running, though we did not see its prolog."""

    job: str


class JobLeft(Event, frozen=True):
    job: str
    how: str  # we know by its `epilog` or a `reboot`, or it left `unseen`


class FindingEvent(Event, frozen=True, kw_only=True):
    check: str
    finding: Finding
    hardware: bool  # it blames a part of this node


class FindingRaised(FindingEvent, frozen=True, kw_only=True):
    waived: str = ""  # why it does not close the prolog gate
    jobs: list[str] = []  # running now
    ended_jobs: list[str] = []  # since the check last looked
    run_id: str = ""
    in_headline: bool = False  # of its result


class FindingGone(FindingEvent, frozen=True, kw_only=True):
    jobs: list[str] = []
    since: float
    run_id: str = ""


class JobHit(FindingEvent, frozen=True, kw_only=True):
    """A failure was open when this job was found."""

    waived: str = ""
    job: str


class GateAnswered(Event, frozen=True, kw_only=True):
    gate: str
    admits: bool
    acted: bool = False  # the gate could stop a load and run its own, as for a POST
    run_id: str
    job: str | None
    check: str = ""  # this and the next two describe the weightiest objection, if there is one
    finding: Finding | None = None
    waived: str = ""
    repeated: bool = False  # a poll that got the same answer as the request before it

    @property
    def status(self) -> str:
        if self.waived:
            return f"admit ({self.waived})"
        return "admit" if self.admits else "deny"


class NoticeRaised(Event, frozen=True):
    """A warning about the agent itself."""

    finding: Finding


class SlurmUpdated(Event, frozen=True):
    move: str  # drain, undrain, resume or reboot
    why: str
    check: str


class DrainCounted(Event, frozen=True):
    """The node is out for a part of its own that had worked and then failed. Once for each drain."""

    check: str
    finding: Finding


class HookCalled(Event, frozen=True):
    """One of Slurm's hooks gave the node's name."""

    node: str


class GuardTripped(Event, frozen=True):
    marker: str
    check: str = ""
