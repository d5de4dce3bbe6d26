"""Events in the kernel log: a bounded tally for a digest, and a ledger for the judge's memory.

The tally holds what the log still shows. The ledger holds what it has shown in this boot and how far
each event was dealt with, so a restart, which reads the log again, neither forgets nor revives one.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from msgspec import Struct, structs

from checks import Case, Code, Finding, KernelLog, KernelRecord, Reason, Status, counted

MAX_KINDS = 128  # for each status, so that harmless kinds cannot crowd out a fault
_MAX_TEXT = 300
_INCIDENT_GAP_SECONDS = 5.0
# Our place in the log is remembered this coarsely, so that a chatty kernel causes few writes.
_BOOKMARK_STEP = 256


def declare_overflow(code: Code) -> Reason:
    return code.reason(
        "TOO_MANY",
        f"The log has over {MAX_KINDS} kinds of event with this status, and the rest are counted as one.",
        action="Read the kernel log with dmesg.",
    )


def declare_loss(code: Code) -> Reason:
    return code.reason(
        "RECORDS_LOST",
        "Kernel records were overwritten before they were read, so a fault may have been missed.",
        action="Look in the journal for what flooded the log. Raise log_buf_len if it recurs.",
        status="warn",
    )


class Kind(Struct, frozen=True):
    """What makes records one event. One reason can come with two statuses, such as Fatal and Nonfatal."""

    code: str
    reason: str
    subject: str
    status: Status


class Event(Struct):
    kind: Kind
    first: int  # sequence numbers
    last: int
    text: str  # of the latest incident's first record
    logged_at: float  # the last record's stamp, by the kernel's own clock, which drifts from ours
    read_at: float  # our uptime when we read that record
    records: int = 1
    incidents: int = 1  # bursts of records


class Events(Struct):
    events: list[Event] = []
    recovered: dict[str, int] = {}  # by subject, the last record that said its trouble was over
    records: int = 0
    last: int = 0


class Tally:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.clock = clock
        self._events: dict[Kind, Event] = {}
        self._recovered: dict[str, int] = {}
        self._records = self._last = 0
        self._kinds: dict[Status, int] = {}

    def see(self, record: KernelRecord) -> None:
        self._records += 1
        self._last = record.sequence

    def count(self, kind: Kind, record: KernelRecord) -> None:
        if kind not in self._events and self._kinds.get(kind.status, 0) >= MAX_KINDS:
            kind = Kind(kind.code, "TOO_MANY", "", kind.status)
        if (event := self._events.get(kind)) is None:
            self._kinds[kind.status] = self._kinds.get(kind.status, 0) + 1
            self._events[kind] = Event(
                kind, record.sequence, record.sequence, _excerpt(record), record.uptime, self.clock()
            )
            return
        if abs(record.uptime - event.logged_at) > _INCIDENT_GAP_SECONDS:
            event.incidents += 1
            event.text = _excerpt(record)
        event.records += 1
        event.last, event.logged_at, event.read_at = record.sequence, record.uptime, self.clock()

    def recover(self, subject: str, record: KernelRecord) -> None:
        """The record says that all logged about `subject` before it is over."""
        self._recovered.pop(subject, None)
        self._recovered[subject] = record.sequence
        if len(self._recovered) > MAX_KINDS:
            del self._recovered[next(iter(self._recovered))]

    def summary(self) -> Events:
        events = [structs.replace(event) for event in self._events.values()]
        return Events(events, dict(self._recovered), self._records, self._last)


def _excerpt(record: KernelRecord) -> str:
    return " ".join(record.text[:_MAX_TEXT].split())


class Entry(Struct):
    event: Event
    since: int  # the first record known not to be settled
    settled: int = -1  # the last record that a clear or a recovery dealt with
    carried: int = 0  # incidents whose records have left the log

    @property
    def open(self) -> bool:
        return self.event.last > self.settled

    @property
    def incidents(self) -> int:
        return self.carried + self.event.incidents

    def settle(self) -> None:
        self.settled = self.event.last

    def update(self, new: Event) -> None:
        old = self.event
        if new.last < old.last:  # another healthctl process has read further
            return
        if new.first > old.last:
            self.carried += old.incidents
        elif new.first > old.first:
            self.carried += max(0, old.incidents - new.incidents + (new.last > old.last))
        if not self.open:
            self.since = new.first if new.first > self.settled else new.last
        self.event = new if new.last > old.last else structs.replace(new, read_at=old.read_at)

    def evidence(self, saved: bool) -> str:
        """The record's text, and where to find it."""
        event = self.event
        where = f"line {event.last}" if saved else f"{event.logged_at:.0f} s after boot"
        where = f"{event.records} records, the last at {where}" if event.records > 1 else f"at {where}"
        return f'"{event.text}" ({where})'


class Ledger(Struct):
    boot_id: str = ""
    entries: list[Entry] = []
    bookmark: int | None = None  # no record from here on has been read
    lost_by_reader: int = 0  # `KernelLog.lost`, which starts again with the agent
    lost: int = 0
    lost_at: float = 0.0

    def take_in(self, case: Case[Any, Any, Any], log: KernelLog[Any], found: Events) -> None:
        if self.boot_id != case.boot_id:
            self.boot_id, self.entries, self.bookmark = case.boot_id, [], None
            self.lost_by_reader = self.lost = 0
        known = {entry.event.kind: entry for entry in self.entries}
        self.entries = []
        for event in found.events:
            entry = known.pop(event.kind, None) or Entry(event, event.first)
            entry.update(event)
            self.entries.append(entry)
        gone = sorted(known.values(), key=lambda entry: (not entry.open, entry.event.kind.status != "fail"))
        self.entries += gone[: 3 * MAX_KINDS]
        for entry in self.entries:
            if entry.event.last < found.recovered.get(entry.event.kind.subject, -1):
                entry.settle()
        self._note_losses(log, found, case.uptime)

    def _note_losses(self, log: KernelLog[Any], found: Events, uptime: float) -> None:
        lost = log.lost - self.lost_by_reader if log.lost >= self.lost_by_reader else log.lost
        self.lost_by_reader = log.lost
        if self.bookmark is not None:
            lost += max(0, log.first_sequence - self.bookmark)  # while no agent was reading
        if not log.error:
            steps = max(found.last, log.first_sequence) // _BOOKMARK_STEP + 1
            self.bookmark = max(self.bookmark or 0, steps * _BOOKMARK_STEP)
        if lost:
            self.lost, self.lost_at = self.lost + lost, uptime

    def clear(self, covers: Callable[[str, float | None], bool]) -> None:
        """What was read after the operator asked stays open."""
        for entry in self.entries:
            if covers(entry.event.kind.subject, entry.event.read_at):
                entry.settle()
        if covers("", None):
            self.lost = 0

    def standing(
        self, case: Case[Any, Any, Any], describe: Callable[[Entry], Finding], warn_for: float
    ) -> list[tuple[Entry, Finding]]:
        """The open entries, oldest first, one for each reason and subject. Only failures never lapse."""
        found: dict[tuple[str, str], tuple[Entry, Finding]] = {}
        for entry in sorted(self.entries, key=_mildest_first):
            if entry.open and _stands(case, finding := describe(entry), entry.event.read_at, warn_for):
                found[finding.marker, finding.subject] = entry, finding
        return sorted(found.values(), key=lambda pair: pair[0].since)

    def losses(self, case: Case[Any, Any, Any], reason: Reason, warn_for: float) -> Iterator[Finding]:
        finding = reason("", f"at least {self.lost} kernel records were overwritten before they were read")
        if self.lost and _stands(case, finding, self.lost_at, warn_for):
            yield finding


def _mildest_first(entry: Entry) -> int:
    return ("pass", "warn", "fail").index(entry.event.kind.status)


def _stands(case: Case[Any, Any, Any], finding: Finding, last_seen: float, warn_for: float) -> bool:
    return case.rating(finding) in ("fail", "error") or case.uptime - last_seen < warn_for


def incidents(entries: Iterable[Entry]) -> dict[tuple[str, str, str], int]:
    """By code, reason and subject."""
    totals: dict[tuple[str, str, str], int] = {}
    for entry in entries:
        key = entry.event.kind.code, entry.event.kind.reason, entry.event.kind.subject
        totals[key] = totals.get(key, 0) + entry.incidents
    return totals


def coverage(log: KernelLog[Any], found: Events) -> str:
    """What was read, for a summary."""
    records = counted(found.records, "kernel record")
    if log.saved:
        return f"{records} in the saved log"
    if log.first_sequence:
        return f"{records}; the log no longer held the first {log.first_sequence} of this boot"
    return f"{records} of this boot"
