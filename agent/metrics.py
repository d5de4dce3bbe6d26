"""What the /metrics page holds, from memory."""

import platform
from collections.abc import Iterable, Iterator

from agent import __version__, reports
from agent.exposition import EOF, Section
from agent.gates import Gates
from agent.monitor import Slot
from checks import Finding, Metric, Sample
from checks.contract.findings import STATUSES

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"

STATUS = Metric("check_status", "1 for the status of the check's latest result, 0 for the others.")
FINDING = Metric("finding", "1 for each current finding.")
DURATION = Metric("check_duration_seconds", "How long the check's latest run took.")
LAST_RUN = Metric("check_last_run_timestamp_seconds", "When the check's latest result came in.")
STUCK = Metric("probes_stuck", "Probes past their deadline whose process will not end.")
SILENCED = Metric("check_silenced", "1 while an operator's silence stops the check from denying.")
GATE_OPEN = Metric("gate_open", "1 if the gate admits, on the latest results.")
GATE_WAIVED = Metric("gate_waived", "1 if the gate would deny but for this waiver.")
GATE_DENIAL = Metric("gate_denial", "1 for each reason for which the gate denies.")
REQUESTS = Metric("gate_requests_total", "Requests that the gate has answered.", "counter")
BUILD = Metric("build_info", "Always 1; the labels give the versions.")
_OWN = {value.name for value in list(globals().values()) if isinstance(value, Metric)}
_WAIVERS = ("observe_only", "silenced", "grace", "fleet_guard")


class Metrics:
    """The page in one of the two formats."""

    def __init__(self, gates: Gates, *, open_metrics: bool) -> None:
        self._gates, self._monitor = gates, gates.monitor
        self._ending = EOF if open_metrics else b""
        self._shown: tuple[int, list[Finding]] | None = None
        self._of_moment, self._of_results, self._of_checks = (Section(open_metrics) for _ in range(3))

    def page(self) -> bytes:
        monitor = self._monitor
        own_findings = reports.agent_findings(monitor)
        if self._shown != (monitor.revision, own_findings):
            self._shown = monitor.revision, own_findings
            self._of_results.update({"": list(self._results(own_findings))})
            self._of_checks.update({name: _its_own(slot) for name, slot in monitor.slots.items()})
        self._of_moment.update({"": list(self._moment())})
        return b"".join([self._of_moment.text, self._of_results.text, self._of_checks.text, self._ending])

    def _results(self, own_findings: list[Finding]) -> Iterator[Sample]:
        yield BUILD(1, version=__version__, python=platform.python_version())
        for slot in self._monitor.slots.values():
            yield from _of_check(slot)
        yield from _of_findings("agent", own_findings)

    def _moment(self) -> Iterator[Sample]:
        """What can change with no new result."""
        monitor = self._monitor
        for gate in monitor.config.gates:
            decision = self._gates.peek(gate)
            waivers = {objection.waived for objection in decision.objections}
            yield GATE_OPEN(decision.admits, gate=gate)
            yield from (GATE_WAIVED(1, gate=gate, waiver=waiver) for waiver in _WAIVERS if waiver in waivers)
            for denial in decision.denials:
                f = denial.finding
                yield GATE_DENIAL(
                    1,
                    gate=gate,
                    check=denial.check,
                    code=f.code,
                    reason=f.reason,
                    scope=f.scope,
                    status=f.status,
                )
            for verdict in ("admit", "deny"):
                yield REQUESTS(self._gates.requests[gate, verdict], gate=gate, verdict=verdict)
        stuck = [holder.note.check for holder in monitor.services.leases.stuck()]
        now = monitor.clock.now()
        for name in monitor.slots:
            yield STUCK(stuck.count(name), check=name)
            if monitor.overrides.silenced(name, now):
                yield SILENCED(1, check=name)


def _of_check(slot: Slot) -> Iterator[Sample]:
    name, result = slot.spec.name, reports.latest_of(slot)
    for status in STATUSES:
        yield STATUS(status == result.status, check=name, status=status)
    if record := slot.record:
        yield from _of_findings(name, result.findings)
        yield DURATION(result.duration_seconds, check=name)
        yield LAST_RUN(round(record.at.wall, 3), check=name)


def _its_own(slot: Slot) -> list[Sample]:
    return [s for s in slot.record.samples if s.metric.name not in _OWN] if slot.record else []


def _of_findings(check: str, findings: Iterable[Finding]) -> Iterator[Sample]:
    for f in findings:
        yield FINDING(
            1, check=check, code=f.code, reason=f.reason, subject=f.subject, scope=f.scope, status=f.status
        )
