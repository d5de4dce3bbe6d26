"""The pure functions that turn results and the node's standing into `admit` or `deny`, for every caller."""

from collections.abc import Collection, Iterable, Sequence

from msgspec import Struct, field, structs

from agent.clock import Moment
from agent.config.schema import GateTable
from agent.reasons import OWED, REPEAT_OFFENDER
from agent.state.standing import GUARD_SECONDS, Standing, cause_of
from checks import Finding


def denies(finding: Finding) -> bool:
    return finding.status in ("fail", "error")


def _can_get_grace(finding: Finding) -> bool:
    return finding.status == "error" or finding.scope == "shared"


class Grace(Struct, frozen=True):
    """Whether one check's errors and shared failures are still tolerated. It lasts one boot."""

    verified: bool = False  # it has had a result with no failure or error, and no fault of the node's since
    # The uptime of the first error or shared failure after that.
    failing_since: float | None = field(default=None, name="troubled_since")
    shared_failure: bool = False

    def after(self, findings: Iterable[Finding], uptime: float) -> "Grace":
        denials = [finding for finding in findings if denies(finding)]
        if not denials:
            return Grace(verified=True)
        if not (self.verified and all(map(_can_get_grace, denials))):
            return Grace()
        since = uptime if self.failing_since is None else self.failing_since
        return Grace(True, since, self.shared_failure or any(f.status == "fail" for f in denials))

    def covers(self, finding: Finding, gate: GateTable, uptime: float) -> bool:
        allowed = gate.shared_grace_seconds if finding.status == "fail" else gate.error_grace_seconds
        if self.shared_failure:  # else an error would reopen a gate that the failure had closed
            allowed = min(allowed, gate.shared_grace_seconds)
        return self.failing_since is not None and uptime - self.failing_since < allowed


class CheckFindings(Struct, frozen=True):
    """What a gate knows of one check. `severity` has been applied to the findings."""

    name: str
    findings: Sequence[Finding]
    grace: Grace = Grace()
    enforce: bool = True
    silenced: Collection[Finding] = ()


class Objection(Struct, frozen=True):
    check: str
    finding: Finding
    waived: str = ""  # why it does not deny: observe_only, silenced, grace or fleet_guard


class Decision(Struct, frozen=True):
    objections: list[Objection]  # holds first; then failures before errors, and the node's before others

    @property
    def denials(self) -> list[Objection]:
        return [objection for objection in self.objections if not objection.waived]

    @property
    def admits(self) -> bool:
        return all(objection.waived for objection in self.objections)


def decide(
    gate: GateTable,
    entries: Iterable[CheckFindings],
    *,
    uptime: float,
    enforce: bool = True,
    holds: Iterable[Finding] = (),
) -> Decision:
    """Objections of the same status and scope keep the order of `entries`."""
    objections = []
    for entry in entries:
        grace = entry.grace.after(entry.findings, uptime)
        for finding in filter(denies, entry.findings):
            if not (enforce and entry.enforce):
                waived = "observe_only"
            elif finding in entry.silenced:
                waived = "silenced"
            else:
                waived = "grace" if grace.covers(finding, gate, uptime) else ""
            objections.append(Objection(entry.name, finding, waived))
    objections.sort(key=lambda o: (o.finding.status != "fail", o.finding.scope != "node"))
    held = [Objection("agent", finding, "" if enforce else "observe_only") for finding in holds]
    return Decision([*held, *objections])


def with_standing(
    decision: Decision, standing: Standing, now: Moment, *, guard: bool, debts: bool, enforce: bool
) -> Decision:
    """Add what the node's past says. `guard` applies the fleet guard, and `debts` a `validate` that is owed."""
    objections, waived = decision.objections, "" if enforce else "observe_only"
    if guard and standing.counts:
        objections = under_guard(decision, guarded(standing, now)).objections
    if standing.repeat_offender:
        objections = [Objection("agent", REPEAT_OFFENDER("", standing.repeat_offender), waived), *objections]
    # Report the owed `validate` only if nothing else denies, since it cannot admit until then.
    if debts and standing.owes_validate and all(objection.waived for objection in objections):
        objections = [Objection("agent", owed(standing), waived), *objections]
    return Decision(objections)


def guarded(standing: Standing, now: Moment) -> set[tuple[str, str]]:
    """Each check and cause for which the fleet guard has tripped."""
    return {(c.check, c.cause) for c in standing.counts if c.tripped and now.since(c.at) < GUARD_SECONDS}


def under_guard(decision: Decision, tripped: Collection[tuple[str, str]]) -> Decision:
    return Decision(
        [
            structs.replace(o, waived="fleet_guard")
            if not o.waived and (o.check, cause_of(o.finding.marker)) in tripped
            else o
            for o in decision.objections
        ]
    )


def owed(standing: Standing) -> Finding:
    last = f"; it last denied: {standing.validate_denial}" if standing.validate_denial else ""
    return OWED("", f"validate has not admitted since {standing.owes_validate}{last}")
