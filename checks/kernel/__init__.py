"""Faults of the host that the kernel logs, and a site's own messages."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from checks import (
    NO_RESULT,
    BaseSettings,
    Case,
    Check,
    Context,
    Finding,
    Judgement,
    KernelLog,
    KernelRecord,
    Metric,
    Reason,
    Remember,
    Seconds,
    Skip,
    Summary,
    require_pattern,
)
from checks.kernel.reasons import CODE, RECORDS_LOST
from checks.kernel.rules import NFS_IS_BACK, classify
from checks.rules.kernel_events import Entry, Events, Kind, Ledger, Tally, coverage, incidents

_MAX_SUBJECT = 100


class Pattern(BaseSettings, frozen=True):
    """A site's own rule. A group named `subject` says what the record is about."""

    reason: Annotated[str, Meta(pattern=r"^[A-Z][A-Z0-9_]*\Z")]
    pattern: Annotated[str, Meta(min_length=1)]
    status: Literal["pass", "warn", "fail"] = "warn"
    scope: Literal["node", "shared"] = "node"
    action: str = "Read the kernel log with dmesg."

    def __post_init__(self) -> None:
        require_pattern("pattern", self.pattern)
        if self.reason in CODE.reasons:
            raise ValueError(f"reason {self.reason} is built in; choose another name")


class Settings(BaseSettings, frozen=True):
    patterns: tuple[Pattern, ...] = ()
    ignore: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    warn_for_seconds: Seconds = 86400

    def __post_init__(self) -> None:
        for pattern in self.ignore:
            require_pattern("ignore", pattern)
        names = [rule.reason for rule in self.patterns]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"patterns has reason {twice} twice; join the two patterns with |")


FAULTS = Metric("kernel_faults_total", "Faults in this boot's kernel log; a burst counts once.", "counter")


class HostDigest:
    def __init__(self, settings: Settings, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._own = [(rule, re.compile(rule.pattern)) for rule in settings.patterns]
        self._ignore = [re.compile(pattern) for pattern in settings.ignore]

    def add(self, record: KernelRecord) -> bool:
        self._tally.see(record)
        if back := NFS_IS_BACK.match(record.text):
            self._tally.recover(back[1], record)
            return True
        kind = self._kind(record.text)
        if kind is None or any(pattern.search(record.text) for pattern in self._ignore):
            return False
        self._tally.count(kind, record)
        return True

    def summary(self) -> Events:
        return self._tally.summary()

    def _kind(self, text: str) -> Kind | None:
        for rule, pattern in self._own:
            if match := pattern.search(text):
                subject = match.groupdict().get("subject") or ""
                return Kind(CODE.name, rule.reason, subject[:_MAX_SUBJECT], rule.status)
        if known := classify(text):
            reason, subject = known
            return Kind(CODE.name, reason.name, subject, reason.status)
        return None


async def probe(context: Context, settings: Settings) -> KernelLog[Events]:
    return await context.kernel_log(lambda: HostDigest(settings))


def judge(case: Case[Settings, KernelLog[Events], Ledger]) -> Judgement:
    log, ledger, settings = case.observation, case.memory, case.settings
    reasons = CODE.reasons | {
        rule.reason: Reason(CODE.name, rule.reason, "", rule.action, rule.status, rule.scope)
        for rule in settings.patterns
    }

    def still_wanted(entry: Entry) -> bool:
        ignored = any(re.search(pattern, entry.event.text) for pattern in settings.ignore)
        return entry.event.kind.reason in reasons and not ignored

    def describe(entry: Entry) -> Finding:
        kind = entry.event.kind
        reason = reasons[kind.reason]
        status = kind.status if kind.reason in CODE.reasons else reason.status
        return reason(kind.subject, entry.evidence(log.saved), status=status)

    # The settings may have changed since these were remembered.
    ledger.entries = list(filter(still_wanted, ledger.entries))
    ledger.take_in(case, log, log.summary)
    ledger.clear(case.cleared)
    yield Remember(ledger)

    if log.error and not case.named and ledger.bookmark is None:
        yield Skip(log.error)
        return
    for _, finding in ledger.standing(case, describe, settings.warn_for_seconds):
        yield finding
    yield from ledger.losses(case, RECORDS_LOST, settings.warn_for_seconds)
    if log.error:
        yield NO_RESULT("", f"cannot see kernel faults: {log.error}")
    else:
        yield Summary(f"read {coverage(log, log.summary)}")
    for (_, reason, subject), count in incidents(ledger.entries).items():
        yield FAULTS(count, reason=reason, subject=subject)


CHECK = Check(
    description="Memory, PCIe, disk, network and lockup faults in the kernel log.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Ledger,
    autodetect=True,
    part="device",
    probe_settings=("patterns", "ignore"),
    markers_for=lambda settings: [f"{CODE.name}[{pattern.reason}]" for pattern in settings.patterns],
    reads_kernel_log=True,
)
