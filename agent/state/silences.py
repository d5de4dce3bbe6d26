"""A silence, as reports and snapshots show it and as the gates apply it."""

from collections.abc import Iterable

from msgspec import Struct

from checks import Clear, Finding


class Silence(Struct, frozen=True):
    check: str
    reason: str | None = None  # `REASON` or `CODE[REASON]`; None for any
    subject: str | None = None
    until: str = ""
    who: str = ""
    why: str = ""

    @property
    def is_whole(self) -> bool:
        return self.reason is None and self.subject is None

    @property
    def target(self) -> str:
        return " ".join(filter(None, [self.check, self.reason, self.subject and f"on {self.subject}"]))

    def covers(self, finding: Finding) -> bool:
        of_reason = self.reason in (None, finding.reason, finding.marker)
        return of_reason and Clear(self.subject).covers(finding.subject)

    def __str__(self) -> str:
        return f"by {self.who} until {self.until}" + (f": {self.why}" if self.why else "")


def silenced(silences: Iterable[Silence], check: str, findings: Iterable[Finding]) -> frozenset[Finding]:
    own = [silence for silence in silences if silence.check == check]
    return frozenset(f for f in findings if any(silence.covers(f) for silence in own)) if own else frozenset()
