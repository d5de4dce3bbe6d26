"""The JSON that reports and gates give, the same from the agent and from a command on its own."""

from collections.abc import Iterable
from typing import Any

from msgspec import structs

from agent.clock import iso
from agent.engine import results
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Report, Result
from agent.gates.gates import Answer
from agent.gates.holds import Holds
from agent.gates.notices import Notices
from agent.reasons import FLEET_GUARD
from agent.state import keys
from agent.state.overrides import Overrides
from checks import Finding
from checks.contract.findings import worst


class Reports:
    def __init__(
        self, node: Node, monitor: Monitor, holds: Holds, overrides: Overrides, notices: Notices
    ) -> None:
        self._node, self._monitor = node, monitor
        self._holds, self._overrides, self._notices = holds, overrides, notices

    def latest(self) -> Report:
        found = [latest.result for latest in self._monitor.all_latest()]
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
        """For a run of all checks: the agent's warnings are added, but not what holds the gates."""
        warnings = [finding for finding in self.agent_findings() if finding.status == "warn"]
        return self._report(report.checks, warnings, report.run_id)

    def agent_findings(self) -> list[Finding]:
        store, now = self._node.store, self._node.clock.now()
        guard = [
            FLEET_GUARD(marker, f"too many nodes are drained for {marker}, so this one keeps taking jobs")
            for marker in sorted(self._overrides.guarded_markers(now))
        ]
        lost = [self._holds.undecodable(key) for key in store.undecodable() if not keys.may_deny(key)]
        return [*self._holds.findings(now), *guard, *self._notices.findings(), *store.findings(), *lost]

    def silenced(self) -> list[str]:
        now = self._node.clock.now()
        return [name for name in self._node.config.checks if self._overrides.silenced(name, now)]

    def _report(self, found: Iterable[Result], about_agent: list[Finding], run_id: str) -> Report:
        if about_agent:
            status, now = worst(finding.status for finding in about_agent), iso(self._node.clock.now().wall)
            found = [*found, Result("agent", "agent", status, now, 0.0, about_agent)]
        return results.report(found, run_id)
