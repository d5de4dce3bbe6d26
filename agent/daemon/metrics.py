"""What the /metrics page holds, from memory."""

import collections
import platform
from collections.abc import Iterable, Iterator

from agent import __version__
from agent.daemon.exposition import EOF, PagePart
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Latest
from agent.events.kinds import Change, GateAnswered
from agent.gates.gates import Gates
from agent.gates.reports import Reports
from agent.record.drains import Drains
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
IN_SERVICE = Metric(
    "slurm_in_service", "1 if Slurm gave the node jobs when it was last asked; 0 if drained or down."
)
KEPT_OUT = Metric("slurm_healthy_but_out", "1 for what keeps the node out of service though its checks pass.")
PARTITION = Metric("slurm_partition_info", "Always 1, for each of the node's partitions.")
DRAINS = Metric("hardware_drains_total", "Drains for a part of the node's own.", "counter")
BUILD = Metric("build_info", "Always 1; the labels give the versions.")
_OWN = {value.name for value in list(globals().values()) if isinstance(value, Metric)}
_WAIVERS = ("observe_only", "silenced", "grace", "fleet_guard")


class Metrics:
    """The page in one of the two formats."""

    def __init__(
        self,
        node: Node,
        monitor: Monitor,
        gates: Gates,
        reports: Reports,
        drains: Drains,
        *,
        open_metrics: bool,
    ) -> None:
        self._node, self._monitor, self._gates, self._reports = node, monitor, gates, reports
        self._drains = drains
        self._ending = EOF if open_metrics else b""
        self._requests: collections.Counter[tuple[str, bool]] = collections.Counter()
        self._shown_findings: list[Finding] | None = (
            None  # the agent's own; None if the results must be read again
        )
        self._of_moment, self._of_results, self._of_checks = (PagePart(open_metrics) for _ in range(3))
        node.events.subscribe(Change, self._on_change)
        node.events.subscribe(GateAnswered, lambda event: self._requests.update([(event.gate, event.admits)]))

    def page(self) -> bytes:
        own_findings = self._reports.agent_findings()
        if self._shown_findings != own_findings:
            self._shown_findings, checks = own_findings, self._monitor.all_latest()
            self._of_results.update({"": list(_of_results(checks, own_findings))})
            self._of_checks.update({latest.spec.name: _own_samples(latest) for latest in checks})
        self._of_moment.update({"": list(self._moment())})
        return b"".join([self._of_moment.text, self._of_results.text, self._of_checks.text, self._ending])

    def _on_change(self, event: Change) -> None:
        self._shown_findings = None

    def _moment(self) -> Iterator[Sample]:
        """What can change with no new result."""
        for gate in self._node.config.gates:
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
            yield REQUESTS(self._requests[gate, True], gate=gate, verdict="admit")
            yield REQUESTS(self._requests[gate, False], gate=gate, verdict="deny")
        if slurm := self._reports.slurm():
            yield IN_SERVICE(slurm.in_service, state=slurm.state)
            yield from (PARTITION(1, partition=partition) for partition in slurm.partitions)
            if slurm.obstacle:
                yield KEPT_OUT(1, obstacle=slurm.obstacle)
        stuck = [holder.note.check for holder in self._node.leases.stuck()]
        yield from (STUCK(stuck.count(name), check=name) for name in self._node.config.checks)
        for name, spec in self._node.config.checks.items():
            if spec.check.part != "service" or name in self._drains.counts:
                yield DRAINS(self._drains.counts.get(name, 0), check=name)
        yield from (SILENCED(1, check=name) for name in self._reports.silenced())


def _of_results(checks: list[Latest], own_findings: list[Finding]) -> Iterator[Sample]:
    yield BUILD(1, version=__version__, python=platform.python_version())
    for latest in checks:
        yield from _of_check(latest)
    yield from _of_findings("agent", own_findings)


def _of_check(latest: Latest) -> Iterator[Sample]:
    name, result = latest.spec.name, latest.result
    for status in STATUSES:
        yield STATUS(status == result.status, check=name, status=status)
    if record := latest.record:
        yield from _of_findings(name, result.findings)
        yield DURATION(result.duration_seconds, check=name)
        yield LAST_RUN(round(record.at.wall, 3), check=name)


def _own_samples(latest: Latest) -> list[Sample]:
    return [s for s in latest.record.samples if s.metric.name not in _OWN] if latest.record else []


def _of_findings(check: str, findings: Iterable[Finding]) -> Iterator[Sample]:
    for f in findings:
        yield FINDING(
            1, check=check, code=f.code, reason=f.reason, subject=f.subject, scope=f.scope, status=f.status
        )
