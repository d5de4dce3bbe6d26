"""Judging a snapshot again under a config. Nothing here probes the machine or opens its state."""

from typing import Any, Literal

from msgspec import Struct, structs

from agent.clock import Moment
from agent.config.schema import PROLOG, Config, Spec
from agent.engine import results
from agent.engine.results import Latest, Record, Result
from agent.errors import UsageError
from agent.gates import policy
from agent.gates.gates import active_findings
from agent.gates.policy import CheckFindings, Objection
from agent.state.silences import Silence, silenced
from agent.state.standing import cause_of
from agent.tools.snapshots import settings
from agent.tools.snapshots.file import Evidence, Snapshot
from checks import NO_RESULT, Case, Finding, Status
from checks.contract.findings import CHECK_ERROR, worst
from checks.contract.judging import Verdict, decide

_PLUGIN_SECONDS = 30
_RETAKE = "Take a snapshot under the new config: healthctl snapshot --config FILE."


class Change(Struct):
    """A finding that is new (`was` is None), gone (`now` is None) or rated differently."""

    check: str
    was: Status | None
    now: Status | None
    finding: Finding


class Replay(Struct, kw_only=True):
    """A report and a gate's answer, with how they differ from what was recorded."""

    file: str
    node: str
    taken_at: str
    note: str
    status: Status
    gate: str = PROLOG
    verdict: Literal["admit", "deny", "unknown"]
    recorded_verdict: Literal["admit", "deny"]
    reason: str | None
    objections: list[Objection]
    checks: list[Result]
    not_covered: list[str]
    changes: list[Change]
    remarks: list[str]


class _Judged(Struct):
    result: Result
    at_gate: list[Finding]
    enforce: bool = True
    unknown: bool = False  # the snapshot cannot say what the check would find
    remark: str = ""


def replay(
    path: str, snapshot: Snapshot, config: Config, *, only: list[str], as_recorded: list[str]
) -> Replay:
    """`only` narrows the report, but not the gate. `as_recorded` are checks that this machine cannot judge."""
    recorded = {evidence.result.name: evidence for evidence in snapshot.checks}
    judged = {
        name: _check(spec, recorded.get(name), snapshot, config) for name, spec in config.checks.items()
    }
    judged |= {name: _as_recorded(recorded[name], snapshot) for name in as_recorded if name in recorded}
    then = snapshot.gates[PROLOG].objections
    covered = {*as_recorded, *(spec.name for spec in config.covered_by(config.gates[PROLOG]))}
    silences = [*map(Silence, snapshot.silenced), *snapshot.silences]
    # There is no grace, since the question is whether the node would stay in service.
    decision = policy.decide(
        config.gates[PROLOG],
        [
            CheckFindings(
                name, each.at_gate, enforce=each.enforce, silenced=silenced(silences, name, each.at_gate)
            )
            for name, each in judged.items()
            if name in covered
        ],
        uptime=0,
        enforce=config.agent.enforce,
        holds=[objection.finding for objection in then if objection.check == "agent"],
    )
    tripped = {(o.check, cause_of(o.finding.marker)) for o in then if o.waived == "fleet_guard"}
    decision = policy.under_guard(decision, tripped)
    unknown = {name for name, each in judged.items() if each.unknown}
    certain = [objection for objection in decision.denials if objection.check not in unknown]
    remarks = [each.remark for each in judged.values() if each.remark]
    if any(objection.waived == "grace" for objection in then):
        remarks.append("the node was within its grace, which counts as a denial here")

    found = [each.result for name, each in judged.items() if not only or name in only]
    if snapshot.agent_findings and not only:
        status = worst(finding.status for finding in snapshot.agent_findings)
        found.append(Result("agent", "agent", status, snapshot.taken_at, 0.0, snapshot.agent_findings))
    report = results.report(found, "")
    return Replay(
        file=path,
        node=snapshot.node,
        taken_at=snapshot.taken_at,
        note=snapshot.note,
        status=report.status,
        verdict="deny" if certain else "admit" if decision.admits else "unknown",
        recorded_verdict="deny" if any(objection.waived in ("", "grace") for objection in then) else "admit",
        reason=None if decision.admits else str((certain or decision.denials)[0].finding),
        objections=decision.objections,
        checks=found,
        not_covered=[] if only else report.not_covered,
        changes=_changes(
            {name: each.result.findings for name, each in recorded.items() if name not in unknown},
            {name: each.result.findings for name, each in judged.items() if name not in unknown},
        ),
        remarks=remarks,
    )


def _check(spec: Spec, evidence: Evidence | None, snapshot: Snapshot, config: Config) -> _Judged:
    if evidence and evidence.result.type != spec.type:
        evidence = None
    if evidence is None and _is_newer_than(snapshot, spec):
        return _Judged(Result(spec.name, spec.type, "skip", None, 0.0, [], "newer than the snapshot"), [])
    gap = _gap(spec, evidence)
    if gap and not spec.check.active:
        findings = [NO_RESULT(spec.name, gap, action=_RETAKE)]
        return _Judged(
            Result(spec.name, spec.type, "error", None, 0.0, findings), findings, spec.enforce, True
        )
    if evidence is None:
        result = Result(spec.name, spec.type, "skip", None, 0.0, [], "not in the snapshot")
    else:
        result = _judged(spec, evidence, snapshot, again=not gap)
    if spec.check.active:
        boot_id = evidence.boot_id if evidence else None
        latest = Latest(spec, None if boot_id is None else Record(result, Moment(0, 0, boot_id)))
        at_gate = active_findings(latest, config.gates[PROLOG], Moment(0, 0, snapshot.boot_id), {})
        remark = gap and f"{gap}, so it is not judged again"
        if spec.name in config.gates[PROLOG].run and (gap or boot_id is None):
            unrun = NO_RESULT(spec.name, f"the gate would run {spec.name}, and the snapshot has no such run")
            return _Judged(
                result, [*at_gate, unrun], spec.enforce, not any(map(policy.denies, at_gate)), remark
            )
        return _Judged(result, at_gate, spec.enforce, evidence is None, remark)
    # A judge may itself say that the observation lacks what the new settings ask about.
    before = evidence.result.findings if evidence else []
    denials = [finding for finding in result.findings if policy.denies(finding)]
    lacking = [f for f in denials if f.marker == "CHECK_ERROR[NO_RESULT]" and f not in before]
    # Only the gate knew that the observation was out of date, and no config makes it newer.
    stale = [
        objection.finding
        for objection in snapshot.gates[PROLOG].objections
        if objection.check == spec.name and objection.finding.marker == "CHECK_ERROR[STALE]"
    ]
    return _Judged(result, [*result.findings, *stale], spec.enforce, bool(denials) and lacking == denials)


def _as_recorded(evidence: Evidence, snapshot: Snapshot) -> _Judged:
    result = evidence.result
    objections = [
        objection for objection in snapshot.gates[PROLOG].objections if objection.check == result.name
    ]
    return _Judged(
        result,
        [objection.finding for objection in objections],
        enforce=all(objection.waived != "observe_only" for objection in objections),
        remark=f"{result.name} is as recorded, since its type, {result.type}, is not installed here",
    )


def _is_newer_than(snapshot: Snapshot, spec: Spec) -> bool:
    """A passive check that runs unasked, and that the snapshot's config did not turn off, did not exist then."""
    autodetected = snapshot.config.get("agent", {}).get("autodetect", True)
    mentioned = spec.name in snapshot.config.get("checks", {})
    return bool(autodetected) and not (spec.named or spec.check.active or mentioned)


def _gap(spec: Spec, evidence: Evidence | None) -> str:
    """Why the snapshot cannot say what this check would find."""
    if evidence is None:
        # Even for absent hardware a passive check leaves a skip, so this one was turned off.
        wanted = spec.named or not spec.check.active
        return f"the snapshot has no observation of {spec.name}" if wanted else ""
    if evidence.case and (keys := settings.unanswerable(spec, evidence.case.settings)):
        return f"{spec.name} was probed under another value of {', '.join(keys)}"
    return ""


def _judged(spec: Spec, evidence: Evidence, snapshot: Snapshot, *, again: bool) -> Result:
    before = evidence.result
    if evidence.case and again:
        case = structs.replace(
            evidence.case, settings=spec.settings, named=spec.named, severity=spec.severity
        )
        verdict = _ask_plugin(spec, case) if spec.plugin else decide(spec.check, case)
        _require_readable(spec, verdict, before, snapshot)
    else:
        findings = [_unrated(finding, spec, snapshot) for finding in before.findings]
        verdict = Verdict(findings, summary=before.summary, skipped=before.status == "skip")
    rated = verdict.rated(spec.severity, spec.ignored)
    return structs.replace(before, status=rated.status, findings=rated.findings, summary=rated.summary)


def _require_readable(spec: Spec, verdict: Verdict, before: Result, snapshot: Snapshot) -> None:
    """An observation that does not fit its type is the file's fault, and must not count against the node."""
    if verdict.misfit and not any(finding in before.findings for finding in verdict.findings):
        raise UsageError(
            f"the observation of {spec.name} is damaged, or healthctl "
            f"{snapshot.versions.get('healthctl', '?')} wrote it in another form: {verdict.misfit}"
        )


def _unrated(finding: Finding, spec: Spec, snapshot: Snapshot) -> Finding:
    """A finding that no judge made, as it was before the old config's `severity`."""
    old = snapshot.config.get("checks", {}).get(spec.name, {}).get("severity", {})
    codes = {code.name: code for code in (*spec.check.codes, CHECK_ERROR)}
    reason = codes[finding.code].reasons.get(finding.reason) if finding.code in codes else None
    rated = finding.marker in old or finding.reason in old
    return structs.replace(finding, status=reason.status) if rated and reason else finding


def _ask_plugin(spec: Spec, case: Case[Any, Any, Any]) -> Verdict:
    from agent.children.group import run_alone
    from agent.engine import plugins

    return run_alone(spec.name, _PLUGIN_SECONDS, lambda children: plugins.judge(spec, children, case))


def _changes(before: dict[str, list[Finding]], after: dict[str, list[Finding]]) -> list[Change]:
    """A detail that is only worded differently, say with the new limit in it, is no change."""
    changes = []
    for check in sorted({*before, *after}):
        old, new = (
            {(f.marker, f.subject): f for f in reversed(side.get(check, []))} for side in (before, after)
        )
        for key in reversed(old | new):
            was, now = (side[key].status if key in side else None for side in (old, new))
            if was != now:
                changes.append(Change(check, was, now, new.get(key) or old[key]))
    return changes
