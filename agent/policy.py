"""The one pure function that turns results into `admit` or `deny`, for every caller."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from agent.config.schema import GateTable
from checks import Finding


def denies(finding: Finding) -> bool:
    return finding.status in ("fail", "error")


def _may_be_a_hiccup(finding: Finding) -> bool:
    return finding.status == "error" or finding.scope == "shared"


class Standing(Struct, frozen=True):
    """One check's claim to grace in this boot."""

    verified: bool = False  # its last verdict admitted
    troubled_since: float | None = None  # the first error or shared failure after that
    shared_failure: bool = False

    def after(self, findings: Iterable[Finding], uptime: float) -> "Standing":
        denials = [finding for finding in findings if denies(finding)]
        if not denials:
            return Standing(verified=True)
        if not (self.verified and all(map(_may_be_a_hiccup, denials))):
            return Standing()
        since = uptime if self.troubled_since is None else self.troubled_since
        return Standing(True, since, self.shared_failure or any(f.status == "fail" for f in denials))

    def in_grace(self, finding: Finding, gate: GateTable, uptime: float) -> bool:
        grace = gate.shared_grace_seconds if finding.status == "fail" else gate.error_grace_seconds
        if self.shared_failure:  # else an error would reopen a gate that the failure had closed
            grace = min(grace, gate.shared_grace_seconds)
        return self.troubled_since is not None and uptime - self.troubled_since < grace


class Entry(Struct, frozen=True):
    """What a gate knows of one check. `severity` has been applied to the findings."""

    name: str
    findings: Sequence[Finding]
    standing: Standing = Standing()
    enforce: bool = True
    silenced: bool = False


class Objection(Struct, frozen=True):
    check: str
    finding: Finding
    waived: str = ""  # why it does not deny: observe_only, silenced, grace or fleet_guard


class Decision(Struct, frozen=True):
    objections: list[Objection]  # the weightiest first

    @property
    def denials(self) -> list[Objection]:
        return [objection for objection in self.objections if not objection.waived]

    @property
    def admits(self) -> bool:
        return all(objection.waived for objection in self.objections)


def decide(
    gate: GateTable,
    entries: Iterable[Entry],
    *,
    uptime: float,
    enforce: bool = True,
    guarded: frozenset[str] = frozenset(),
    holds: Iterable[Finding] = (),
) -> Decision:
    """Among findings of equal weight, the order of `entries` holds."""
    objections = []
    for entry in entries:
        standing = entry.standing.after(entry.findings, uptime)
        for finding in filter(denies, entry.findings):
            if not (enforce and entry.enforce):
                waived = "observe_only"
            elif entry.silenced:
                waived = "silenced"
            elif standing.in_grace(finding, gate, uptime):
                waived = "grace"
            else:
                waived = "fleet_guard" if finding.marker in guarded else ""
            objections.append(Objection(entry.name, finding, waived))
    objections.sort(key=lambda o: (o.finding.status != "fail", o.finding.scope != "node"))
    held = [Objection("agent", finding, "" if enforce else "observe_only") for finding in holds]
    return Decision([*held, *objections])
