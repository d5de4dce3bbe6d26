"""The /metrics page, from memory. A family is rendered again only when its samples have changed."""

import platform
from collections.abc import Iterable, Iterator

import prometheus_client
from prometheus_client.openmetrics import exposition as openmetrics

from agent import __version__, reports
from agent.gates import Gates
from agent.monitor import Slot
from agent.text import printable
from checks import Finding, Metric, Sample
from checks.contract.findings import STATUSES

TEXT = "text/plain; version=0.0.4; charset=utf-8"
OPENMETRICS = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_EOF = b"# EOF\n"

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


class _Family:
    def __init__(self, samples: list[Sample]) -> None:
        self.samples = samples
        self._rendered: dict[bool, bytes] = {}

    def collect(self) -> Iterator[prometheus_client.Metric]:
        metric = self.samples[0].metric
        name = f"healthctl_{metric.name}"
        family = prometheus_client.Metric(name.removesuffix("_total"), metric.help, metric.kind)
        # One series twice would make Prometheus refuse the whole page.
        series = {}
        for sample in self.samples:
            labels = {k: printable(str(v))[:200] for k, v in sample.labels.items() if _is_label(k)}
            series[frozenset(labels.items())] = labels, sample.value
        for labels, value in series.values():
            family.add_sample(name, labels, value)
        yield family

    def render(self, open_metrics: bool) -> bytes:
        if open_metrics not in self._rendered:
            generate = openmetrics.generate_latest if open_metrics else prometheus_client.generate_latest
            self._rendered[open_metrics] = generate(self).removesuffix(_EOF)
        return self._rendered[open_metrics]


class Metrics:
    def __init__(self, gates: Gates) -> None:
        self._gates, self._monitor = gates, gates.monitor
        self._revision = -1
        self._own_findings: list[Finding] = []
        self._of_results: dict[str, _Family] = {}
        self._of_moment: dict[str, _Family] = {}

    def page(self, open_metrics: bool) -> bytes:
        own_findings = reports.agent_findings(self._monitor)
        if (self._revision, self._own_findings) != (self._monitor.revision, own_findings):
            self._revision, self._own_findings = self._monitor.revision, own_findings
            self._of_results = _regroup(self._results(), self._of_results)
        self._of_moment = _regroup(self._moment(), self._of_moment)
        families = [*self._of_moment.values(), *self._of_results.values()]
        return b"".join([family.render(open_metrics) for family in families]) + _EOF * open_metrics

    def _results(self) -> Iterator[Sample]:
        yield BUILD(1, version=__version__, python=platform.python_version())
        for slot in self._monitor.slots.values():
            yield from _of_check(slot)
        yield from _of_findings("agent", self._own_findings)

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
        for sample in record.samples:
            if sample.metric.name not in _OWN:
                yield Sample(sample.metric, sample.value, {**sample.labels, "check": name})


def _of_findings(check: str, findings: Iterable[Finding]) -> Iterator[Sample]:
    for f in findings:
        yield FINDING(
            1, check=check, code=f.code, reason=f.reason, subject=f.subject, scope=f.scope, status=f.status
        )


def _regroup(samples: Iterable[Sample], before: dict[str, _Family]) -> dict[str, _Family]:
    grouped: dict[str, list[Sample]] = {}
    for sample in samples:
        grouped.setdefault(sample.metric.name, []).append(sample)
    return {
        name: old if (old := before.get(name)) and old.samples == group else _Family(group)
        for name, group in grouped.items()
    }


def _is_label(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.startswith("__")
