"""Counting drains toward REPEAT_OFFENDER, and allowing a reboot. Part of the controller; no I/O."""

import math

from msgspec import structs

from agent.clock import Moment
from agent.drain import debts
from agent.drain.messages import Observation, PeersRead
from agent.drain.reasons import marker_in
from agent.events.kinds import DrainCounted
from agent.gates.policy import Objection
from agent.state.standing import ProvisionalDrain, Standing
from agent.text import DRAIN_PREFIX, span

# When to read the neighbours' states after a drain. By the second time they have run their checks again.
_READ_AFTER_SECONDS = (2.0, 40.0)
_SAME_TIME_SECONDS = 90.0
_MOST_FAILED_READS = 3
_REMEMBERED_REBOOTS = 200


def count_drain(state: Standing, seen: Observation, now: Moment) -> list[DrainCounted]:
    """The drain counts at once, and is taken back if the neighbours turn out to have had the same fault."""
    # A fault of a node that is out for something else is no drain, and its neighbours would not show it either.
    marker = marker_in(state.seen.reason) if state.seen else None
    found = next(((c, f) for c, f in state.faults.items() if f.counts and f.finding.marker == marker), None)
    if not (found and state.episode) or state.episode.counted:
        return []
    slurm, (check, fault) = seen.slurm, found
    finding = fault.finding
    state.episode = structs.replace(state.episode, counted=True)
    state.drains = (*(at for at in state.drains if now.since(at) < slurm.drain_window_seconds), now)
    if not state.repeat_offender:
        state.doubt = ProvisionalDrain(finding.marker, now, delay=now.since(fault.since or now))
        if len(state.drains) >= slurm.max_drains:
            often = f"{len(state.drains)} times in {span(slurm.drain_window_seconds)}"
            state.repeat_offender = f"drained {often}, last for {finding}"
    return [DrainCounted(check, finding)]


def seconds_to_neighbour_read(state: Standing, now: Moment) -> float:
    return _READ_AFTER_SECONDS[state.doubt.looks] - now.since(state.doubt.at) if state.doubt else math.inf


def note_neighbours(state: Standing, seen: Observation, peers: PeersRead, now: Moment) -> None:
    if not (doubt := state.doubt):
        return
    # By Slurm's clock where it gave our own drain's time.
    ours = (state.seen.reason_at if state.seen and state.ours else None) or doubt.at.wall
    # Our drain comes late if Slurm gave no answer, or if the node was someone else's when the fault began.
    first = ours - doubt.delay - _SAME_TIME_SECONDS
    # Our drain is older than the fault if that came back while the node was still out.
    last = max(ours, doubt.at.wall) + _SAME_TIME_SECONDS
    shared = any(
        # A neighbour that became a repeat offender has the marker further on in its reason.
        node.is_out and node.reason.startswith(DRAIN_PREFIX) and doubt.marker in node.reason
        for name, node in peers.nodes.items()
        if name != seen.name and first <= (node.reason_at or 0) <= last
    )
    if shared:
        state.drains, state.repeat_offender = tuple(at for at in state.drains if at != doubt.at), ""
    looks = sum(now.since(doubt.at) >= after for after in _READ_AFTER_SECONDS)
    # A read that came early was the last one before the node returns.
    is_last = shared or looks == len(_READ_AFTER_SECONDS) or looks == doubt.looks
    state.doubt = None if is_last else structs.replace(doubt, looks=looks)


def note_failed_neighbour_read(state: Standing) -> None:
    """A listing that always fails must not keep the node out."""
    if doubt := state.doubt:
        failed = doubt.failed_looks + 1
        state.doubt = structs.replace(doubt, failed_looks=failed) if failed < _MOST_FAILED_READS else None


def wants_reboot(state: Standing, denials: list[Objection]) -> bool:
    # Not for a part that must be replaced anyway, nor while an operator is at work.
    if any(o.finding.repair == "replace" or o.check == "agent" for o in denials):
        return False
    faults = _resettable(denials)
    return bool(faults and state.episode and not state.episode.rebooted) and set(faults).isdisjoint(
        state.rebooted_for
    )


def note_reboot(state: Standing, denials: list[Objection]) -> None:
    assert state.episode
    state.rebooted_for = (*state.rebooted_for, *_resettable(denials))[-_REMEMBERED_REBOOTS:]
    state.episode = structs.replace(state.episode, rebooted=True)
    state.faults = {
        check: structs.replace(fault, needs_validate=True) for check, fault in state.faults.items()
    }


def take_back_reboot(state: Standing, denials: list[Objection]) -> None:
    faults = _resettable(denials)
    state.rebooted_for = tuple(name for name in state.rebooted_for if name not in faults)
    state.episode = state.episode and structs.replace(state.episode, rebooted=False)


def _resettable(denials: list[Objection]) -> list[str]:
    return [
        debts.name_of(o.finding)
        for o in denials
        if o.finding.status == "fail" and o.finding.repair == "reset"
    ]
