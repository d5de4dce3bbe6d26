"""What a run of a check leaves behind, and the report made of that."""

import os
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from agent.clock import Moment, iso
from agent.config import secrets
from agent.config.schema import Spec
from checks import NO_RESULT, Case, Finding, Sample, Status
from checks.catalog import GENERIC, built_in_types
from checks.contract.findings import worst
from checks.contract.judging import Verdict


class Result(Struct, frozen=True):
    name: str
    type: str
    status: Status
    checked_at: str | None
    duration_seconds: float
    findings: list[Finding]
    summary: str = ""
    run_id: str = ""

    @property
    def signature(self) -> list[str]:
        """What makes one result differ from the last in the log and in history."""
        return [
            self.status,
            *sorted({f"{f.status} {f.marker} {f.subject}" for f in self.findings if f.status != "pass"}),
        ]

    @property
    def headline(self) -> str:
        worse = [finding for finding in self.findings if finding.status != "pass"]
        more = f" (and {len(worse) - 1} more)" if len(worse) > 1 else ""
        return f"{worse[0]}{more}" if worse else self.summary


class Record(Struct):
    """A result, with its metrics and the judge's inputs. `case` is None if the probe gave nothing."""

    result: Result
    at: Moment
    samples: list[Sample] = []
    case: Case[Any, Any, Any] | None = None
    busy: bool = False  # some or all of it did not run, so it lifts no failure
    memory: Any = None  # the judge's, on its way from a burn-in to the agent


class Latest(Struct, frozen=True):
    """What the monitor knows of one check."""

    spec: Spec
    record: Record | None = None
    void: bool = False  # no probe has started since the last event that concerns the check
    change_seq: int = 0  # orders the checks by when their findings last changed, so that a cause comes first
    probing: bool = False
    job_ended: bool = False  # that alone makes it void

    @property
    def result(self) -> Result:
        name = self.spec.name
        if self.record:
            return self.record.result
        if self.spec.check.active:
            return Result(name, self.spec.type, "skip", None, 0.0, [], "an active check that has not run")
        return unrun(self.spec, NO_RESULT(name, f"{name} has no result yet"))


class Report(Struct, kw_only=True):
    schema: int = 1
    node: str
    run_id: str
    status: Status
    checks: list[Result]
    not_covered: list[str]  # types of check with no verdict here, which a green report says nothing about


def record(spec: Spec, verdict: Verdict, at: Moment, seconds: float = 0.0, run_id: str = "") -> Record:
    rated = _without_secrets(spec, verdict.rated(spec.severity, spec.ignored))
    result = Result(
        spec.name,
        spec.type,
        rated.status,
        iso(at.wall),
        round(seconds, 4),
        rated.findings,
        rated.summary,
        run_id,
    )
    return Record(result, at, rated.samples)


def _without_secrets(spec: Spec, verdict: Verdict) -> Verdict:
    """Every result is made here, so no port, metric, history or drain reason has to look for them."""
    if not (scrub := secrets.of_check(spec.settings)):
        return verdict
    findings = [
        structs.replace(f, subject=scrub(f.subject), detail=scrub(f.detail), action=scrub(f.action))
        for f in verdict.findings
    ]
    samples = {}  # two series may now have the same labels
    for sample in verdict.samples:
        labels = {name: scrub(str(value)) for name, value in sample.labels.items()}
        samples[(sample.metric.name, *labels.items())] = structs.replace(sample, labels=labels)
    return structs.replace(
        verdict, findings=findings, samples=[*samples.values()], summary=scrub(verdict.summary)
    )


def unrun(spec: Spec, finding: Finding) -> Result:
    return Result(spec.name, spec.type, "error", None, 0.0, [finding])


def rated_anew(spec: Spec, stored: Record) -> Record:
    """An active check's verdict outlives the config under which it was reached."""
    result = stored.result
    verdict = Verdict(result.findings, stored.samples, result.summary, skipped=result.status == "skip")
    rated = _without_secrets(spec, verdict.rated(spec.severity))
    result = structs.replace(result, status=rated.status, findings=rated.findings, summary=rated.summary)
    return structs.replace(stored, result=result, samples=rated.samples)


def with_earlier_faults(new: Record, before: Record | None) -> Record:
    """For a run that found a fault and left something unchecked: the failures that it did not disprove stay."""
    seen = {(finding.marker, finding.subject) for finding in new.result.findings}
    earlier = before.result.findings if before else []
    kept = [f for f in earlier if f.status == "fail" and (f.marker, f.subject) not in seen]
    merged = Verdict([*new.result.findings, *kept]).rated({})
    result = structs.replace(new.result, status=merged.status, findings=merged.findings)
    return structs.replace(new, result=result, busy=False)


def report(results: Iterable[Result], run_id: str) -> Report:
    checks = list(results)
    covered = {result.type for result in checks if result.status in ("pass", "warn", "fail")}
    return Report(
        node=os.uname().nodename,
        run_id=run_id,
        status=worst(result.status for result in checks),
        checks=checks,
        not_covered=sorted({*built_in_types(), *(result.type for result in checks)} - covered - GENERIC),
    )


def new_run_id() -> str:
    return os.urandom(6).hex()
