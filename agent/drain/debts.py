"""Which faults are the node's own, and what it owes for them. Part of the controller; no I/O."""

from msgspec import structs

from agent.clock import Moment
from agent.drain.messages import CheckState, Observation
from agent.drain.reasons import marker_in
from agent.gates.policy import Objection
from agent.reasons import PAUSED
from agent.state.standing import Fault, NodeState, Standing
from checks import Finding

_LIFTED = ("observe_only", "silenced", "fleet_guard")


def name_of(finding: Finding) -> str:
    return f"{finding.marker} {finding.subject}"


def note_boot(state: Standing) -> None:
    """A GPU's fault that is gone after a reboot did not heal by itself."""
    state.faults = {
        check: structs.replace(fault, needs_validate=fault.needs_validate or fault.of_gpu)
        for check, fault in state.faults.items()
    }
    state.worked = ()


def note_clear(state: Standing, seen: Observation, check: str | None) -> None:
    if check is None or check in seen.validate_runs:
        forgive(state)
    if check is None:
        state.drains, state.doubt, state.rebooted_for, state.repeat_offender = (), None, (), ""


def note_configs(state: Standing, seen: Observation) -> None:
    """A check that a new config adds or changes is unproven until it passes, if the gate was open just before."""
    configs = {name: check.config for name, check in seen.checks.items()}
    if configs == state.configs:
        return
    changed = [name for name, digest in configs.items() if digest != state.configs.get(name)]
    doubted = [name for name in changed if name in state.unproven or (state.gist and not state.closed)]
    state.unproven = {n: found for n, found in state.unproven.items() if n in configs} | dict.fromkeys(
        doubted
    )
    state.configs = configs
    state.worked = tuple(name for name in state.worked if name not in changed)


def note_results(state: Standing, seen: Observation, objections: list[Objection], now: Moment) -> None:
    """`objections` are the gate's, with the fleet guard applied."""
    faults = {name: fault for name, fault in state.faults.items() if name in seen.checks}
    for name, check in seen.checks.items():
        # A storm of events voids every result, and a fault must still be noted. A new config gets no old result.
        if check.status is None or (check.void and name in state.unproven):
            continue
        against = [objection for objection in objections if objection.check == name]
        if name in state.unproven:
            _note_first_run(state, name, against)
        if not against:
            if name not in state.worked and check.status != "skip" and not check.void:
                state.worked += (name,)
            if (healed := faults.pop(name, None)) and healed.needs_validate:
                owe(state, seen, healed.finding.marker)
        elif all(objection.waived in _LIFTED for objection in against):
            faults.pop(name, None)
        elif fault := _fault(state, seen, check, against, faults.get(name), now):
            faults[name] = fault
    state.faults = faults


def note_pause(state: Standing, seen: Observation) -> None:
    """A burn-in's hold has a subject. It owes nothing, being a longer test than `validate`."""
    paused = any(o.finding.reason == PAUSED.name and not o.finding.subject for o in seen.decision.objections)
    if paused and not state.paused:
        owe(state, seen, "a pause")
    state.paused = paused


def note_reason(state: Standing, seen: Observation, node: NodeState) -> None:
    """A drain for a GPU's fault that we did not witness: the reason is all that there is to go by."""
    assert state.episode
    marker = marker_in(node.reason)
    if not marker or marker in state.episode.markers:
        return
    state.episode = structs.replace(state.episode, markers=(*state.episode.markers, marker))
    code = marker.partition("[")[0]
    if any(check.part == "gpu" and code in check.codes for check in seen.checks.values()):
        owe(state, seen, marker)


def owe(state: Standing, seen: Observation, since: str) -> None:
    """A node that Slurm does not use has nothing to return to, and one that only observes denies nothing."""
    if seen.enforce and (seen.slurm.manage or state.hooked) and not state.owes_validate:
        state.owes_validate, state.validate_at, state.validate_wait = since, 0.0, 0.0


def forgive(state: Standing) -> None:
    state.owes_validate, state.validate_denial = "", None


def is_excusable(state: Standing, seen: Observation, objection: Objection) -> bool:
    """Whether the fleet guard covers it: the cause may be a broken check or a config, not the hardware."""
    finding, fault = objection.finding, state.faults.get(objection.check)
    if objection.check == "agent":
        return False
    if finding.status == "error":
        return fault is None  # a check that breaks does not undo the fault that it had found
    return _may_be_a_mistake(state, seen, objection) and (fault is None or fault.excusable)


def _may_be_a_mistake(state: Standing, seen: Observation, objection: Objection) -> bool:
    finding, codes = objection.finding, seen.slurm.guard_codes
    from_first_run = name_of(finding) in (state.unproven.get(objection.check) or ())
    return from_first_run or finding.code in codes or finding.marker in codes


def _note_first_run(state: Standing, name: str, against: list[Objection]) -> None:
    """Only what the first run found can be the config's doing. A later fault of the same check is not."""
    failures = tuple(name_of(o.finding) for o in against if o.finding.status == "fail")
    if not against:
        state.unproven = {other: found for other, found in state.unproven.items() if other != name}
    elif failures and state.unproven[name] is None:
        state.unproven = state.unproven | {name: failures}


def _fault(
    state: Standing,
    seen: Observation,
    check: CheckState,
    against: list[Objection],
    before: Fault | None,
    now: Moment,
) -> Fault | None:
    failures = [
        o
        for o in against
        if o.finding.status == "fail" and o.finding.scope == "node" and o.waived in ("", "fleet_guard")
    ]
    if not any(not objection.waived for objection in failures):
        return None
    real = [objection for objection in failures if not _may_be_a_mistake(state, seen, objection)]
    first, of_gpu = (real or failures)[0], check.part == "gpu"
    # A fault that needs no reset, such as heat, owes nothing once the passive checks pass again.
    needs_reset = of_gpu and any(objection.finding.repair != "none" for objection in failures)
    is_real_part = check.part != "service" and not all(o.finding.injected for o in failures)
    return Fault(
        before.finding if before and name_of(before.finding) == name_of(first.finding) else first.finding,
        of_gpu,
        needs_reset or bool(before and before.needs_validate),
        counts=is_real_part and first.check in state.worked,
        excusable=not real and (before is None or before.excusable),
        since=before.since if before else now,
    )
