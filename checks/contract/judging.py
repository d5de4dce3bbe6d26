"""Running a judge on plain data, the same way for a live run, a replay and a test."""

import functools
import math
import typing
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Struct, structs

from checks.contract.check import Case, Check, Remember, Skip, Summary
from checks.contract.findings import (
    CRASHED,
    NO_RESULT,
    STATE_UNREADABLE,
    STATUSES,
    Finding,
    ProbeError,
    Status,
    worst,
)
from checks.contract.metrics import Sample
from checks.contract.subjects import pci_address

MAX_FINDINGS = 200
MAX_SAMPLES = 10_000
MAX_DETAIL = 2000


class Verdict(Struct):
    """What a judge said. `memory` is plain data, and None where it stays as it was."""

    findings: list[Finding] = []
    samples: list[Sample] = []
    summary: str = ""
    skipped: bool = False
    memory: Any = None
    misfit: str = ""  # why the observation does not have the type that the probe declares

    @property
    def status(self) -> Status:
        return worst((f.status for f in self.findings), "skip" if self.skipped else "pass")

    def rated(self, severity: Mapping[str, Status], ignored: Collection[str] = ()) -> "Verdict":
        """With the site's ratings applied, the worst finding first, and otherwise the judge's order.

        A finding about one of the `ignored` PCI addresses is rated as a pass.
        """
        findings = [
            structs.replace(f, status="pass")
            if ignored and pci_address(f.subject) in ignored
            else structs.replace(f, status=severity.get(f.marker, severity.get(f.reason, f.status)))
            for f in self.findings
        ]
        findings.sort(key=lambda finding: -STATUSES.index(finding.status))
        return structs.replace(self, findings=findings[:MAX_FINDINGS])


def plain(value: object) -> Any:
    """`value` as the lists, dicts and scalars that JSON would give back."""
    return msgspec.json.decode(encode(value))


def encode(value: object) -> bytes:
    """JSON, with bytes that are not UTF-8 (in a path, say) spelt out rather than refused."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return msgspec.json.encode(_spell_out(msgspec.to_builtins(value)))


def _spell_out(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, dict):
        return {_spell_out(key): _spell_out(item) for key, item in value.items()}
    return [_spell_out(item) for item in value] if isinstance(value, list | tuple) else value


@functools.cache
def _observation_type(probe: object) -> Any:
    return typing.get_type_hints(probe).get("return", Any)


def error_finding(error: Exception, where: str) -> Finding:
    if isinstance(error, ProbeError):
        return error.finding
    return CRASHED("", f"the {where} raised {type(error).__name__}: {error}"[:MAX_DETAIL])


def decide(check: Check[Any, Any, Any], case: Case[Any, Any, Any]) -> Verdict:
    """Judge a case whose observation and memory are plain data. Never raises."""
    verdict = Verdict()
    try:
        observation = msgspec.convert(case.observation, _observation_type(check.probe), str_keys=True)
    except Exception as error:
        return Verdict([error_finding(error, "judge")], misfit=str(error))
    memory, complaint = _recall(check, case)
    if complaint and any(clear.subject is None for clear in case.clears):
        verdict.memory, complaint = plain(memory), None
    try:
        for item in check.judge(structs.replace(case, observation=observation, memory=memory)):
            _take(verdict, item)
    except Exception as error:
        # What the judge found before it broke still stands.
        verdict.findings.append(error_finding(error, "judge"))
    if complaint:
        verdict.findings.append(complaint)
        if complaint.status == "error":
            verdict.memory = None  # what is stored stays, for a version that can read it
    if not (verdict.findings or verdict.summary):
        verdict.findings.append(NO_RESULT("", "the judge gave no finding, summary or skip"))
    return verdict


def _recall(check: Check[Any, Any, Any], case: Case[Any, Any, Any]) -> tuple[Any, Finding | None]:
    """The stored memory in the check's type, and a finding if any of it is left behind."""
    if check.memory is None:
        return None, None
    stored = case.memory or {}
    try:
        try:
            memory = msgspec.convert(stored, check.memory, str_keys=True)
        except msgspec.ValidationError:
            if not check.migrate:
                raise
            return check.migrate(stored), None
        known = getattr(check.memory, "__struct_encode_fields__", stored)
        dropped = (
            [name for name in stored if name not in known and stored[name]]
            if isinstance(stored, dict)
            else []
        )
        if dropped and check.migrate:
            return check.migrate(stored), None
    except Exception as error:
        detail = (
            f"what the check remembered cannot be read ({error}); healthctl clear CHECK --why TEXT drops it"
        )
        return _blank(check.memory), STATE_UNREADABLE("memory", detail[:MAX_DETAIL])
    detail = f"the check no longer remembers {', '.join(dropped)}"
    return memory, STATE_UNREADABLE("memory", detail[:MAX_DETAIL], status="warn") if dropped else None


def _blank(kind: type) -> Any:
    try:
        return msgspec.convert({}, kind)
    except msgspec.ValidationError:  # a field has no default, which the judge then reports by failing
        return None


def _take(verdict: Verdict, item: object) -> None:
    match item:
        case Sample():
            # JSON has no NaN or infinity, and one would make the whole verdict unreadable.
            if len(verdict.samples) < MAX_SAMPLES and math.isfinite(item.value):
                verdict.samples.append(item)
        case Finding():
            checked = msgspec.convert(plain(item), Finding)
            verdict.findings.append(structs.replace(checked, detail=checked.detail[:MAX_DETAIL]))
        case Summary(text) | Skip(text):
            verdict.skipped |= isinstance(item, Skip)
            verdict.summary = "; ".join(filter(None, [verdict.summary, text]))[:MAX_DETAIL]
        case Remember(memory):
            verdict.memory = plain(memory)
        case _:
            raise TypeError(f"a judge cannot yield {type(item).__name__}")
