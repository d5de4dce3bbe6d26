"""The node's standing with Slurm, as one pure function. docs/slurm.md states the rules that it keeps.

`step` is called whenever the gate may have changed, when news comes, and at `wake_at`. It asks for one call
to Slurm at a time, and changes the node's state only in the step that is told of a fresh reading.
"""

import copy
import math
import zlib

from msgspec import structs

from agent.clock import Moment
from agent.drain import debts, guard, offences
from agent.drain import messages as m
from agent.drain.messages import Action, Observation
from agent.drain.plan import is_debt, plan
from agent.drain.reasons import marker_in
from agent.events.kinds import HoldsChanged, SlurmUpdated
from agent.gates import policy
from agent.gates.policy import Decision, Objection
from agent.state.standing import Episode, NodeState, Standing
from checks import Finding

_STEADY_SECONDS = 3600.0  # for a healthy node, in case a hook drained it without telling the agent
# The first and the longest wait between two looks, which doubles each time.
_FAST_POLL = (1.0, 60.0)  # for a faulty node, which someone may resume, and after a failed call
_SLOW_POLL = (10.0, 300.0)  # for states that all nodes can be in at once
_IDLE_RETRY = (1.0, 300.0)  # after a failed call, if the node needs no change in Slurm
_VALIDATING_SECONDS = 2.0
_VALIDATE_RETRY = (60.0, 1800.0)
_PROLOG_SECONDS = 60.0  # how long after a denial the prolog may drain the node
_CLOCK_SKEW_SECONDS = 10.0
_REMEMBERED_DENIALS = 8


def step(state: Standing, seen: Observation, now: Moment) -> tuple[Standing, list[Action]]:
    before, state = state, copy.copy(state)
    if now.boot_id != state.boot_id:
        _note_boot(state, now)
    debts.note_configs(state, seen)
    actions = _take_news(state, seen, now)
    _note_gate(state, seen, now)
    if isinstance(seen.news, m.NodeRead):
        actions += _act_on_reading(state, seen, seen.news.node, now)
    _bring_look_forward(state, seen, now)
    if seen.may_call and now.uptime >= state.look_at and not any(isinstance(a, m.SlurmCall) for a in actions):
        actions.append(m.ReadNode())
    if seen.may_validate and now.uptime >= _validate_at(state, seen, now):
        actions.append(m.Validate())
    if _what_gates_read(state) != _what_gates_read(before):
        actions.append(HoldsChanged())
    return state, actions


def wake_at(state: Standing, seen: Observation, now: Moment) -> float:
    """The uptime of the next step, unless the gate changes or news comes before."""
    look = state.look_at if seen.may_call else math.inf
    return min(look, _validate_at(state, seen, now) if seen.may_validate else math.inf)


def _note_boot(state: Standing, now: Moment) -> None:
    if state.boot_id:
        debts.note_boot(state)
    state.boot_id = now.boot_id
    state.episode = state.episode and structs.replace(state.episode, open_since=None)
    state.look_at = state.look_wait = state.validate_at = state.validate_wait = 0.0


def _take_news(state: Standing, seen: Observation, now: Moment) -> list[Action]:
    match seen.news:
        case m.LookNow():
            state.look_at = state.look_wait = 0.0
        case m.Hooked(name):
            if name and name != seen.name:
                state.look_at, state.unreachable = 0.0, ""
            state.name, state.hooked = name or state.name, True
        case m.PeersRead(m.ReadPeers(neighbours=True)) as peers:
            offences.note_neighbours(state, seen, peers, now)
            state.look_at = 0.0
        case m.PeersRead() as peers:
            state.look_at = 0.0
            return [*guard.note_counts(state, seen, peers, now)]
        case m.Updated(update):
            return _note_update(state, seen, update, now)
        case m.CallFailed(asked, cause, unknown_node):
            if isinstance(asked, m.ReadPeers) and asked.neighbours:
                offences.note_failed_neighbour_read(state)
            # A login node can share the config. Slurm has never called a hook there, and has nothing to drain.
            is_spare = (
                unknown_node and isinstance(asked, m.ReadNode) and not state.hooked and seen.decision.admits
            )
            state.unreachable = "" if is_spare else state.unreachable or cause
            wait = _next_wait(state, _FAST_POLL if state.episode else _IDLE_RETRY)
            _look_after(state, seen, now, _STEADY_SECONDS if is_spare else wait)
        case m.RebootNotSaved():
            offences.take_back_reboot(state, seen.decision.denials)
            state.move, state.why = "wait", "no reboot is asked for while the state cannot be saved"
            _look_after(state, seen, now, _next_wait(state, _FAST_POLL))
        case m.Validated(denial) if state.owes_validate:
            _note_validate(state, denial, now)
        case m.JobDenied(at):
            state.denied_at, state.hooked = (*state.denied_at, at)[-_REMEMBERED_DENIALS:], True
            state.outlived, state.validate_at = None, 0.0
            _look_soon(state, now)
        case m.JobFinished():  # it may have been all that kept `validate` or a reboot waiting
            state.validate_at = 0.0
            if state.owes_validate or (state.faults and seen.slurm.reboot):
                _look_soon(state, now)
        case m.Cleared(check):
            debts.note_clear(state, seen, check)
            state.validate_at = 0.0
        case m.Silenced():
            state.validate_at = 0.0
    return []


def _note_validate(state: Standing, denial: Finding | None, now: Moment) -> None:
    if denial is None:
        debts.forgive(state)
    else:
        first, longest = _VALIDATE_RETRY
        state.validate_denial, state.validate_wait = denial, min(2 * state.validate_wait or first, longest)
        state.validate_at = now.uptime + state.validate_wait
    if not state.unreachable:
        state.look_at = 0.0


def _note_gate(state: Standing, seen: Observation, now: Moment) -> None:
    """Keep track of the node's faults and debts, and of how long its gate has been open."""
    if not seen.enforce:
        debts.forgive(state)
    debts.note_results(
        state, seen, policy.under_guard(seen.decision, policy.guarded(state, now)).objections, now
    )
    debts.note_pause(state, seen)
    guard.drop_needless_counts(state, seen)
    decision = _decide(state, seen, now)
    denials = _denials(seen, decision)
    if not seen.awaits_results:
        state.closed = bool(denials)
    if not all(map(is_debt, denials)):
        state.obstacle = ""
    if episode := state.episode or (Episode() if denials else None):
        # Grace is no reason to return a node. `undrain_after_seconds` keeps counting while `validate` is owed.
        troubled = any(o.waived == "grace" for o in _of_results(seen, decision.objections)) or not all(
            map(is_debt, denials)
        )
        markers = tuple(dict.fromkeys((*episode.markers, *(denial.finding.marker for denial in denials))))
        open_since = None if troubled else episode.open_since
        if open_since is None and not (troubled or seen.awaits_results):
            open_since = now.uptime
        resumed = episode.resumed and not troubled
        state.episode = structs.replace(episode, open_since=open_since, markers=markers, resumed=resumed)


def _bring_look_forward(state: Standing, seen: Observation, now: Moment) -> None:
    """Look at once when the denial changes, and when the node is due to return, unless calls are failing."""
    denials = _denials(seen, _decide(state, seen, now))
    first = guard.key_of(denials[0]) if denials else None
    would = [o.finding.marker for o in seen.decision.objections[:1]] if not seen.enforce else None
    open_since = state.episode.open_since if state.episode and not (denials or seen.awaits_results) else None
    summary = f"{first} {open_since} {would} {zlib.crc32(repr(seen.slurm).encode())}"
    if summary == state.gist:
        return
    state.gist = summary
    if state.unreachable and denials and state.look_wait > _FAST_POLL[1]:
        due = state.look_at
        _look_after(state, seen, now, _next_wait(state, _FAST_POLL))
        state.look_at = min(state.look_at, due)
    if state.unreachable or isinstance(seen.news, m.NodeRead | m.Updated):  # those plan the next look
        return
    in_a_hurry = state.episode and (state.episode.resumed or policy.guarded(state, now) or not seen.enforce)
    if open_since is not None and not in_a_hurry:
        state.look_at = min(state.look_at, open_since + seen.slurm.undrain_after_seconds)
    elif denials or in_a_hurry or not state.episode:
        state.look_at = state.look_wait = 0.0


def _act_on_reading(state: Standing, seen: Observation, node: NodeState, now: Moment) -> list[Action]:
    _note_ownership(state, node, now)
    actions: list[Action] = []
    if state.ours:
        state.episode = state.episode or Episode()
        debts.note_reason(state, seen, node)
        actions += offences.count_drain(state, seen, now)
        _note_gate(state, seen, now)
    guard.note_out(state, node, now)
    denials = _denials(seen, _decide(state, seen, now))
    next_move = plan(state, seen, denials, node, now)
    if guard.must_count(state, seen, denials, node, now) and (state.ours or not node.is_out):
        return [*actions, m.ReadPeers(node.partitions)]
    is_return = next_move.move in ("undrain", "resume")
    if (
        state.doubt
        and (is_return or offences.seconds_to_neighbour_read(state, now) <= 0)
        and next_move.move != "drain"
    ):
        return [*actions, m.ReadPeers(node.partitions, neighbours=True)]
    state.move, state.why, state.obstacle = next_move.move, next_move.why, next_move.obstacle
    if next_move.move == "reboot":
        offences.note_reboot(state, denials)
    if next_move.move == "drain" and is_debt(denials[0]) and state.episode:
        state.episode, state.validate_at = structs.replace(state.episode, resumed=True), 0.0
    if next_move.move not in ("leave", "wait"):
        return [*actions, m.Update(next_move.move, next_move.why, denials[0].check if denials else "")]
    state.unreachable = ""
    if not (denials or state.ours or seen.awaits_results):
        state.episode = None
    _plan_look(state, seen, now)
    return actions


def _note_ownership(state: Standing, node: NodeState, now: Moment) -> None:
    reason, has_our_prefix = (node.reason, node.reason_at), marker_in(node.reason) is not None
    if not node.is_out:
        # Slurm keeps this reason if it drains the node itself, which must not then look like our drain.
        state.outlived, state.adopted = reason if has_our_prefix else None, ""
        state.denied_at = tuple(at for at in state.denied_at if now.wall - at < _PROLOG_SECONDS)
    elif "INVALID_REG" in node.flags and state.ours:
        # Slurm 23.02 and later overwrite the reason. If it changes again, that was an administrator.
        state.adopted = state.adopted or node.reason
    # Slurm can add to a reason, as in "Low RealMemory : reboot issued".
    is_adopted = bool(state.adopted) and node.reason.partition(" : ")[0] == state.adopted.partition(" : ")[0]
    claimed = (has_our_prefix and reason != state.outlived) or is_adopted
    state.ours = node.is_out and (claimed or _is_our_prolog_error(state, node))
    state.seen, state.seen_at = node, now.wall


def _is_our_prolog_error(state: Standing, node: NodeState) -> bool:
    """Another script's failure gives the same words, so ours must have come just before them."""
    words, _, added = node.reason.partition(" : ")
    if words != "Prolog error" or (at := node.reason_at) is None:
        return False
    # With an addition, such as "reboot issued", Slurm also renews the reason's time.
    earliest = -math.inf if added else at - _PROLOG_SECONDS
    return any(earliest <= denied <= at + _CLOCK_SKEW_SECONDS for denied in state.denied_at)


def _note_update(state: Standing, seen: Observation, update: m.Update, now: Moment) -> list[Action]:
    """Assume the node's new state, so that Slurm need not be read again."""
    assert state.seen
    actions: list[Action] = [SlurmUpdated(update.move, update.why, update.check)]
    node = state.seen
    state.outlived, state.adopted, state.unreachable, state.look_wait = None, "", "", 0.0
    if update.move == "drain":
        state.seen = NodeState(node.flags | {"DRAIN"}, update.why, now.wall, node.partitions)
        state.ours, state.episode = True, state.episode or Episode()
        guard.note_out(state, state.seen, now, anew=True)
        actions += offences.count_drain(state, seen, now)
        state.why = f"it is drained for {marker_in(update.why)}"
    elif update.move != "reboot":
        flags = (node.flags - {"DRAIN", "DOWN"}) | ({"IDLE"} if "DOWN" in node.flags else set())
        state.seen = NodeState(flags, partitions=node.partitions)
        state.ours, state.episode, state.denied_at, state.why = (
            False,
            None,
            (),
            "it is in service, and the gate is open",
        )
    state.move = "wait" if state.ours else "leave"
    _plan_look(state, seen, now)
    if not state.ours and _denials(seen, _decide(state, seen, now)):  # the gate closed during the call
        state.look_at = 0.0
    return actions


def _plan_look(state: Standing, seen: Observation, now: Moment) -> None:
    lately_denied = bool(state.denied_at) and 0 <= now.wall - state.denied_at[-1] < _PROLOG_SECONDS
    if seen.validating or (state.owes_validate and not state.validate_denial and not state.paused):
        wait = _next_wait(state, (1.0, _VALIDATING_SECONDS) if seen.validating else _FAST_POLL)
    elif state.faults or state.owes_validate or state.repeat_offender or (lately_denied and not state.ours):
        wait = _next_wait(state, _FAST_POLL)
    elif state.move == "wait" or (state.seen and state.seen.is_out):
        wait = _next_wait(state, _SLOW_POLL)
    else:
        wait = _STEADY_SECONDS
    _look_after(state, seen, now, wait)
    waits = [guard.seconds_to_next_count(state, now), offences.seconds_to_neighbour_read(state, now)]
    state.look_at = min(state.look_at, *(now.uptime + max(wait, 0) + 0.001 for wait in waits))
    if state.ours and state.episode and state.episode.open_since is not None:
        due = state.episode.open_since + seen.slurm.undrain_after_seconds
        state.look_at = min(state.look_at, due) if due > now.uptime else state.look_at


def _next_wait(state: Standing, limits: tuple[float, float]) -> float:
    state.look_wait = min(max(2 * state.look_wait, limits[0]), limits[1])
    return state.look_wait


def _look_after(state: Standing, seen: Observation, now: Moment, wait: float) -> None:
    """With jitter that differs from node to node and from look to look."""
    jitter = zlib.crc32(f"{seen.name} {now.uptime}".encode()) / 2**32
    state.look_at = now.uptime + wait * (0.75 + jitter / 2)


def _look_soon(state: Standing, now: Moment) -> None:
    if not state.unreachable:
        state.look_at, state.look_wait = min(state.look_at, now.uptime + 1), 0.0


def _validate_at(state: Standing, seen: Observation, now: Moment) -> float:
    if not state.owes_validate:
        return math.inf
    others = [o for o in _decide(state, seen, now).objections if not is_debt(o)]
    return math.inf if any(objection.waived in ("", "grace") for objection in others) else state.validate_at


def _decide(state: Standing, seen: Observation, now: Moment) -> Decision:
    return policy.with_standing(seen.decision, state, now, guard=True, debts=True, enforce=seen.enforce)


def _denials(seen: Observation, decision: Decision) -> list[Objection]:
    return _of_results(seen, decision.denials)


def _of_results(seen: Observation, objections: list[Objection]) -> list[Objection]:
    """Without those of checks whose first result has yet to come: a start or a reload drains nothing."""
    waiting = {name for name, check in seen.checks.items() if check.status is None}
    return [objection for objection in objections if objection.check not in waiting]


def _what_gates_read(state: Standing) -> object:
    tripped = [(count.check, count.cause) for count in state.counts if count.tripped]
    return tripped, state.repeat_offender, state.owes_validate, state.validate_denial
