"""A check: settings, reasons, a probe that does the I/O and a pure judge."""

from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct

from checks.contract.context import Context, Reader
from checks.contract.findings import Code, Finding, Status
from checks.contract.metrics import Metric, Sample
from checks.contract.subjects import pci_address

S = TypeVar("S")
O = TypeVar("O")  # noqa: E741
M = TypeVar("M")


class Clear(Struct, frozen=True):
    """An operator's `healthctl clear`. The judge sees it once, and drops what it covers from memory."""

    subject: str | None = None
    asked_at: float | None = None  # an uptime; the operator cannot have seen what came later

    def covers(self, subject: str) -> bool:
        return self.subject is None or pci_address(self.subject.lower()) == pci_address(subject.lower())


class Case(Struct, Generic[S, O, M], frozen=True):
    """All that a judge may look at, and so all that a replay needs."""

    settings: S
    observation: O
    memory: M  # the judge's own copy of what it last remembered
    now: float  # the wall clock, which can jump; within a boot, measure with `uptime`
    uptime: float
    boot_id: str
    named: bool  # by the config or the command, so absent hardware is no reason to skip
    clears: tuple[Clear, ...] = ()
    severity: Mapping[str, Status] = {}  # the site's ratings, which are applied after the judge

    def rating(self, finding: Finding) -> Status:
        """The status that the finding will end up with."""
        return self.severity.get(finding.marker, self.severity.get(finding.reason, finding.status))

    def cleared(self, subject: str, seen_at: float | None = None) -> bool:
        """With `seen_at`, an uptime, only a clear that was asked for after that counts."""
        return any(
            clear.covers(subject) and (seen_at is None or clear.asked_at is None or seen_at <= clear.asked_at)
            for clear in self.clears
        )


class Summary(Struct, frozen=True):
    """One line on what was checked, and what was not."""

    text: str


class Skip(Struct, frozen=True):
    """Why the check does not apply to this node."""

    why: str


class Remember(Struct, frozen=True):
    """The next case's `memory`. It is written to disk when it changes, so keep it steady and bounded."""

    memory: object


# A judge that gives no finding, summary or skip has checked nothing: that is an error, not a pass.
Judgement = Iterator[Finding | Sample | Summary | Skip | Remember]


class Active(Struct, frozen=True):
    """Marks a check that loads the hardware."""

    timeout_seconds: float
    needs_idle: bool = True  # never starts beside another job, and gives way to a prolog
    at_boot_after: tuple[str, ...] | None = None  # runs once a boot, when checks of these types admit
    suspends: tuple[str, ...] = ()  # types of passive checks that must not probe meanwhile
    validates: bool = False  # the `validate` gate runs it, unless the site lists others
    opt_in: bool = False  # no gate covers it unless the site says so, so its first run can wait


class Check(Struct, Generic[S, O, M], frozen=True, kw_only=True):
    """Export one as `CHECK`. The probe's return annotation says how its observation is decoded."""

    description: str
    settings: type[S]
    codes: tuple[Code, ...]
    probe: Callable[[Context, S], Awaitable[O]]
    judge: Callable[[Case[S, O, M]], Judgement]
    memory: type[M] | None = None  # a struct whose fields all have defaults
    autodetect: bool = False  # runs without being named; its judge skips where the hardware is absent
    part: Literal["gpu", "device", "service"] = "service"  # what a failure blames
    readers: tuple[Reader[Any], ...] = ()  # checks that share one run together
    active: Active | None = None
    active_for: Callable[[S], Active | None] | None = None  # instead, where the settings decide
    # For an active check whose settings say how long it may take.
    timeout_for: Callable[[S], float] | None = None
    # For a built-in check that takes defaults from others: it gets the settings of all that the config names.
    complete: Callable[[S, Mapping[str, Any]], S] | None = None
    # For a built-in check: a preset's keys for it, given the site's own tables of all checks.
    fit_preset: Callable[[dict[str, Any], Mapping[str, Any]], dict[str, Any]] | None = None
    # Stored memory that no longer fits `memory`, from plain data to today's form.
    migrate: Callable[[Any], M] | None = None
    # The settings that say what the probe looks at, so that a replay cannot answer for another value. None
    # stands for all. With `NAME.keys`, only the keys of that table count.
    probe_settings: tuple[str, ...] | None = None
    # Each `CODE[REASON]` that the settings add to `codes`, or None if the check can give any.
    markers_for: Callable[[S], Collection[str] | None] | None = None
    reads_kernel_log: bool = False  # and little else, so that it can judge a saved log
    figures: tuple[Metric, ...] = ()  # metrics that a burn-in compares between nodes only as they declare
    # A job can change what it looks at, and no event would show that. So the next job waits for a new result.
    after_job: bool = True
    # For a built-in check: a quick look after a job. If it gives True, a result that admitted still stands.
    unchanged_by_job: Callable[[Context, S], Awaitable[bool]] | None = None
