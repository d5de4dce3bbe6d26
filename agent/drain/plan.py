"""The move to make in Slurm, given a fresh reading of the node. Part of the controller; no I/O."""

from msgspec import Struct

from agent.clock import Moment
from agent.drain import guard, offences
from agent.drain.messages import Move, Observation
from agent.drain.reasons import check_in, is_out_for, marker_in, reason_for
from agent.gates import policy
from agent.gates.policy import Objection
from agent.reasons import OWED
from agent.state.standing import NodeState, Obstacle, Standing

_POWER_REQUESTS = ("POWER_DOWN", "POWERING_DOWN", "POWERED_DOWN")
_PROLOG_END_SECONDS = 30.0  # from a denial until the prolog has made its calls and failed


class Plan(Struct, frozen=True):
    """After `wait`, Slurm is read again soon. After `leave`, only when the gate changes, and about hourly."""

    move: Move
    why: str
    obstacle: Obstacle = ""


def plan(state: Standing, seen: Observation, denials: list[Objection], node: NodeState, now: Moment) -> Plan:
    if untouchable := _why_not_to_touch(state, seen, denials, node):
        why, obstacle = untouchable
        is_healthy = all(is_debt(denial) for denial in denials)
        return Plan(
            "wait" if denials or state.ours else "leave", why, obstacle if node.is_out and is_healthy else ""
        )
    if denials:
        return _keep_out(state, seen, denials, node)
    if not node.is_out:
        if not seen.enforce:
            would = (
                f"; would drain: {seen.decision.objections[0].finding}" if seen.decision.objections else ""
            )
            return Plan("leave", f"observing only{would}")
        return Plan("leave", "it is in service, and the gate is open")
    return _bring_back(state, seen, node, now)


def is_debt(objection: Objection) -> bool:
    return objection.finding.code == OWED.code


def _why_not_to_touch(
    state: Standing, seen: Observation, denials: list[Objection], node: NodeState
) -> tuple[str, Obstacle] | None:
    flags = node.flags
    if any(flag.startswith("REBOOT") for flag in flags):
        return "a reboot is pending", "reboot"
    if not flags.isdisjoint(_POWER_REQUESTS):  # `power_down_asap` relies on the DRAIN
        return "it is being powered down", "power"
    if "INVALID_REG" in flags:  # Slurm refuses to return such a node
        return f"its registration is invalid: {node.reason}", "registration"
    if node.is_out and not state.ours:
        return f"its reason is not ours: {node.reason.strip() or 'none given'}", "foreign"
    if "DOWN" in flags and (denials or not seen.slurm.resume_down):
        return "it is DOWN", "down"
    return None


def _keep_out(state: Standing, seen: Observation, denials: list[Objection], node: NodeState) -> Plan:
    first = denials[0]
    check = first.check if guard.key_of(first) in guard.excusable(state, seen) else ""
    if (
        "DRAIN" not in node.flags
        or _reason_is_outdated(state, first, node)
        or (check and not check_in(node.reason))
    ):
        return Plan("drain", reason_for(first.finding, check))
    if seen.slurm.reboot and offences.wants_reboot(state, denials) and _is_idle(node):
        return Plan("reboot", first.finding.marker)
    if not is_debt(first):
        return Plan("wait", f"it is drained for {first.finding.marker}")
    if state.validate_denial:
        return Plan("wait", f"validate denies: {state.validate_denial}", "validate")
    return Plan("wait", "validate must admit first")


def _reason_is_outdated(state: Standing, first: Objection, node: NodeState) -> bool:
    """The fault that took the node out says more than a later error, or than the `validate` that it owes."""
    if is_debt(first) or (first.finding.status == "error" and state.faults and marker_in(node.reason)):
        return False
    return not is_out_for(node, *guard.key_of(first))


def _is_idle(node: NodeState) -> bool:
    return "IDLE" in node.flags and "COMPLETING" not in node.flags


def _denied_just_now(state: Standing, now: Moment) -> bool:
    return any(0 <= now.wall - at < _PROLOG_END_SECONDS for at in state.denied_at)


def _bring_back(state: Standing, seen: Observation, node: NodeState, now: Moment) -> Plan:
    # UNDRAIN where it will do, since RESUME also lifts DOWN and a reboot that came in meanwhile.
    move: Move = "resume" if "DOWN" in node.flags else "undrain"
    episode, wanted = state.episode, seen.slurm.undrain_after_seconds
    # When a denied prolog ends, Slurm drains the node again, with a reason that is not ours.
    if move == "undrain" and not _is_idle(node) and _denied_just_now(state, now):
        return Plan("wait", "a prolog that was denied may still be running")
    if not seen.enforce:
        return Plan(move, "observing only")
    # Even if another check is in grace: had the count come first, the node would never have been drained.
    if not seen.awaits_results and any(is_out_for(node, *key) for key in policy.guarded(state, now)):
        return Plan(move, "the fleet guard has tripped")
    if not episode or episode.open_since is None or seen.awaits_results:
        return Plan("wait", "a check has no result yet, or only grace holds the gate open")
    if episode.resumed:
        return Plan(move, "validate has admitted")
    open_for = now.uptime - episode.open_since
    if now.uptime < episode.open_since + wanted:
        return Plan("wait", f"the gate has been open for {open_for:.0f} of {wanted:g} s")
    return Plan(move, f"the gate has been open for {open_for:.0f} s")
