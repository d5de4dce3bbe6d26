"""Turning each check's results into an event for each finding that is raised or gone."""

from collections.abc import Iterator

from msgspec import Struct

from agent.clock import iso
from agent.config.schema import PROLOG
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.events.kinds import (
    ConfigAdopted,
    FindingGone,
    FindingRaised,
    JobFound,
    JobHit,
    OperatorActed,
    ResultStored,
)
from agent.gates.gates import Gates
from agent.record.jobs import RunningJobs
from agent.state import keys
from checks import Finding

_NO_TROUBLE = ("pass", "skip")


class Open(Struct, frozen=True):
    """A finding that was raised and is not gone. It outlives a restart, which therefore raises nothing anew."""

    check: str
    finding: Finding
    since: float


class Findings:
    def __init__(self, node: Node, monitor: Monitor, gates: Gates, jobs: RunningJobs) -> None:
        self._node, self._monitor, self._gates, self._jobs = node, monitor, gates, jobs
        self._open = node.store.get(keys.OPEN_FINDINGS, dict[str, list[Open]]) or {}  # by `Spec.key`
        self._looked_at: dict[str, float] = {}
        node.events.subscribe(ResultStored, self._on_result)
        node.events.subscribe(JobFound, self._on_job_found)
        node.events.subscribe(ConfigAdopted, lambda _: self._forget_removed_checks())
        node.events.subscribe(OperatorActed, self._forget_dropped_verdict)

    def raised(self) -> list[dict[str, str]]:
        """When each open finding was raised, for a report."""
        return [
            {"check": o.check, "code": f.code, "reason": f.reason, "subject": f.subject, "at": iso(o.since)}
            for o in self._all()
            for f in [o.finding]
        ]

    def since(self, check: str, finding: Finding) -> float | None:
        same = (o for o in self._all() if o.check == check and _identity(o.finding) == _identity(finding))
        return next((each.since for each in same), None)

    def _all(self) -> Iterator[Open]:
        return (each for of_check in self._open.values() for each in of_check)

    def _on_result(self, result: ResultStored) -> None:
        looked_at = self._looked_at.get(result.key)
        if not (result.active or result.status == "error"):
            self._looked_at[result.key] = result.at.uptime
        if not result.differs:
            return
        before = {_identity(each.finding): each for each in self._open.get(result.key, ())}
        found: dict[tuple[str, str, str], Open] = {}
        for finding in result.findings:
            if finding.status not in _NO_TROUBLE:
                found.setdefault(_identity(finding), Open(result.check, finding, result.at.wall))
        if result.status == "error":  # the check could not look, so it did not see a fault go
            found |= {key: each for key, each in before.items() if each.finding.status != "error"}
        self._save(result.key, [before.get(key, each) for key, each in found.items()])
        for key, each in before.items():
            if key not in found:
                self._publish_gone(each, result.run_id)
        for key, each in found.items():
            if key not in before:
                raised = FindingRaised(
                    check=result.check,
                    finding=each.finding,
                    hardware=self._is_hardware(each),
                    waived=self._waiver(each),
                    jobs=self._jobs.running(),
                    # A job often dies of a fault before a periodic check gets to see it.
                    ended_jobs=[] if looked_at is None else self._jobs.ended_since(looked_at),
                    run_id=result.run_id,
                    in_headline=result.headline.startswith(str(each.finding)),
                )
                self._node.events.publish(raised)

    def _on_job_found(self, event: JobFound) -> None:
        for each in self._all():
            if each.finding.status == "fail":
                hit = JobHit(
                    check=each.check,
                    finding=each.finding,
                    hardware=self._is_hardware(each),
                    waived=self._waiver(each),
                    job=event.job,
                )
                self._node.events.publish(hit)

    def _forget_removed_checks(self) -> None:
        for key in self._open.keys() - {spec.key for spec in self._node.config.checks.values()}:
            self._forget(key)

    def _forget_dropped_verdict(self, event: OperatorActed) -> None:
        if event.action == "clear" and event.check in self._monitor:
            latest = self._monitor.latest(event.check)
            if latest.spec.check.active and not latest.record:
                self._forget(latest.spec.key)

    def _forget(self, key: str) -> None:
        for each in self._open.get(key, ()):
            self._publish_gone(each, "")
        self._save(key, [])

    def _save(self, key: str, of_check: list[Open]) -> None:
        self._open = {k: v for k, v in (self._open | {key: of_check}).items() if v}
        self._node.store.put(keys.OPEN_FINDINGS, self._open or None)

    def _publish_gone(self, each: Open, run_id: str) -> None:
        gone = FindingGone(
            check=each.check,
            finding=each.finding,
            hardware=self._is_hardware(each),
            jobs=self._jobs.running(),
            since=each.since,
            run_id=run_id,
        )
        self._node.events.publish(gone)

    def _is_hardware(self, each: Open) -> bool:
        return blames_hardware(self._node, each.check, each.finding)

    def _waiver(self, each: Open) -> str:
        if PROLOG not in self._node.config.gates:  # a command that runs some checks alone
            return ""
        same = (o for o in self._gates.peek(PROLOG).objections if o.check == each.check)
        return next((o.waived for o in same if _identity(o.finding) == _identity(each.finding)), "")


def blames_hardware(node: Node, check: str, finding: Finding) -> bool:
    spec = node.config.checks.get(check)
    of_a_part = spec is not None and spec.check.part != "service"
    return of_a_part and finding.scope == "node" and finding.status != "error" and not finding.injected


def _identity(finding: Finding) -> tuple[str, str, str]:
    """Not its detail, in which a temperature or a count changes from run to run."""
    return finding.status, finding.marker, finding.subject
