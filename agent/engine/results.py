"""What a run of a check leaves behind, and the report made of that."""

import os
from collections.abc import Iterable
from typing import Any

from msgspec import Struct, structs

from agent.clock import Moment, iso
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
    busy: bool = False  # it did not run, so it replaces no verdict
    memory: Any = None  # the judge's, on its way from a burn-in to the agent


class Latest(Struct, frozen=True):
    """What the monitor knows of one check."""

    spec: Spec
    record: Record | None = None
    void: bool = False  # no probe has started since the last event that concerns the check
    change_seq: int = 0  # orders the checks by when their findings last changed, so that a cause comes first
    probing: bool = False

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
    rated = verdict.rated(spec.severity, spec.ignored)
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


def unrun(spec: Spec, finding: Finding) -> Result:
    return Result(spec.name, spec.type, "error", None, 0.0, [finding])


def rated_anew(spec: Spec, stored: Record) -> Record:
    """An active check's verdict outlives the config under which it was reached."""
    result = stored.result
    rated = Verdict(result.findings, skipped=result.status == "skip").rated(spec.severity)
    result = structs.replace(result, status=rated.status, findings=rated.findings)
    return structs.replace(stored, result=result)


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
