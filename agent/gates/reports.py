"""The JSON that reports and gates give, the same from the agent and from a command on its own."""

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from agent.clock import iso
from agent.engine import results
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Latest, Report, Result
from agent.gates import policy, slurm_report
from agent.gates.gates import Answer
from agent.gates.holds import Holds
from agent.gates.notices import Notices
from agent.gates.slurm_report import SlurmReport
from agent.reasons import FLEET_GUARD, MAINTENANCE, OUT_OF_SERVICE, REPEAT_OFFENDER
from agent.state import keys
from agent.state.overrides import Overrides
from agent.state.silences import Silence
from agent.state.standing import StoredStanding, cause_of
from agent.text import span
from checks import Finding
from checks.contract.findings import worst


class Reports:
    def __init__(
        self,
        node: Node,
        monitor: Monitor,
        holds: Holds,
        overrides: Overrides,
        notices: Notices,
        standing: StoredStanding,
    ) -> None:
        self._node, self._monitor, self._standing = node, monitor, standing
        self._holds, self._overrides, self._notices = holds, overrides, notices

    def latest(self) -> Report:
        found = [self._with_age(latest) for latest in self._monitor.all_latest()]
        return self._report(found, self.agent_findings(), self._monitor.last_run_id)

    def of_gate(self, answer: Answer) -> dict[str, Any]:
        config = self._node.config
        covered = config.covered_by(config.gates[answer.gate]) if answer.gate in config.gates else []
        found = [self._monitor.latest(spec.name).result for spec in covered]
        return structs.asdict(self._report(found, self.agent_findings(), answer.run_id)) | {
            "gate": answer.gate,
            "verdict": answer.verdict,
            "reason": answer.reason,
            "objections": answer.decision.objections,
        }

    def with_warnings(self, report: Report) -> Report:
        """For a run of all checks: the agent's warnings are added, but not what holds the node out."""
        warnings = [
            finding
            for finding in self.agent_findings()
            if finding.status == "warn" and finding.reason != OUT_OF_SERVICE.name
        ]
        return self._report(report.checks, warnings, report.run_id)

    def agent_findings(self) -> list[Finding]:
        store, now = self._node.store, self._node.clock.now()
        standing, slurm = self._standing.current, self.slurm()
        of_standing = [
            REPEAT_OFFENDER("", standing.repeat_offender) if standing.repeat_offender else None,
            policy.owed(standing) if standing.owes_validate else None,
            slurm.finding() if slurm else None,
            *(self._guard_finding(check, cause) for check, cause in sorted(policy.guarded(standing, now))),
        ]
        lost = [self._holds.undecodable(key) for key in store.undecodable() if not keys.may_deny(key)]
        return [
            *filter(None, of_standing),
            *self._holds.findings(now),
            *self._notices.findings(),
            *store.findings(),
            *lost,
        ]

    def slurm(self) -> SlurmReport | None:
        standing = self._standing.current
        return slurm_report.report(standing, self._node.config.slurm.node_name(standing.name))

    def silences(self) -> list[Silence]:
        in_force = self._overrides.silences_at(self._node.clock.now())
        return [silence for silence in in_force if silence.check in self._node.config.checks]

    def silenced(self) -> list[str]:
        """The checks that are silenced as a whole."""
        return sorted(silence.check for silence in self.silences() if silence.is_whole)

    def observed(self) -> list[str]:
        """The checks that can close no gate."""
        config = self._node.config
        enforced = {s.name for gate in config.gates.values() for s in config.covered_by(gate) if s.enforce}
        return [name for name in config.checks if name not in enforced] if config.gates else []

    def circumstances(self) -> dict[str, Any]:
        """What a reader needs beside the results: why a failure may not deny, and why a denial may be no fault."""
        return {
            "enforce": self._node.config.agent.enforce,
            "observed": self.observed(),
            "silences": self.silences(),
            "planned": self._planned(),
        }

    def _planned(self) -> list[str]:
        holds = self._holds.findings(self._node.clock.now())
        return [finding.detail for finding in holds if finding.code == MAINTENANCE.name]

    def _guard_finding(self, check: str, cause: str) -> Finding:
        findings = self._monitor.latest(check).result.findings if check in self._monitor else []
        marker = next((f.marker for f in findings if cause_of(f.marker) == cause), cause)
        return FLEET_GUARD(
            marker, f"too many nodes are drained for {marker} of {check}, so this one keeps taking jobs"
        )

    def _with_age(self, latest: Latest) -> Result:
        """A result that cannot be renewed says so."""
        result, record = latest.result, latest.record
        if not record or latest.spec.check.active or not (why := self._holds.blocked_reason(latest.spec)):
            return result
        age = span(self._node.clock.now().since(record.at))
        why = "of planned work" if self._planned() else why  # the report says once which
        return structs.replace(result, summary=f"not checked for {age} because {why}; then: {result.summary}")

    def _report(self, found: Iterable[Result], about_agent: list[Finding], run_id: str) -> Report:
        if about_agent:
            status, now = worst(finding.status for finding in about_agent), iso(self._node.clock.now().wall)
            found = [*found, Result("agent", "agent", status, now, 0.0, about_agent)]
        return results.report(found, run_id)
