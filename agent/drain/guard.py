"""The fleet guard: a cause that is not the hardware takes out only a share of the nodes. Pure."""

import math
from collections.abc import Mapping, Sequence

from msgspec import structs

from agent.clock import Moment
from agent.config.schema import SlurmTable
from agent.drain import debts
from agent.drain.messages import Observation, PeersRead
from agent.drain.reasons import is_out_for
from agent.events.kinds import GuardTripped
from agent.gates.policy import Objection
from agent.state.standing import Count, NodeState, Standing, cause_of

# Slurm answers a listing with every node of the cluster, so a larger group reads a few nodes one by one.
LARGEST_LISTED = 256
_LARGEST_CELL = 32
_NEIGHBOURS = 4  # on each side
_FRESH_SECONDS = 30.0  # a count that is older does not allow a drain
_SETTLING_SECONDS = 15.0  # after a drain, while nodes that failed with us may still be draining
_EARLY_RECOUNT_SECONDS = 4.0
_RECOUNT_SECONDS, _SAMPLED_RECOUNT_SECONDS = 300.0, 900.0

Key = tuple[str, str]  # a check, and a cause


def key_of(objection: Objection) -> Key:
    return objection.check, cause_of(objection.finding.marker)


def excusable(state: Standing, seen: Observation) -> dict[Key, Objection]:
    """What the guard could waive. A cause is left out if any of its findings cannot be waived."""
    denials = seen.decision.denials
    refused = {key_of(o) for o in denials if not debts.is_excusable(state, seen, o)}
    return {key_of(o): o for o in reversed(denials) if key_of(o) not in refused}


def drop_needless_counts(state: Standing, seen: Observation) -> None:
    """A check with no current result keeps its counts, so that a restart of the agent closes no gate."""
    if state.counts:
        wanted = excusable(state, seen)
        waiting = {name for name, check in seen.checks.items() if check.status is None}
        state.counts = tuple(c for c in state.counts if (c.check, c.cause) in wanted or c.check in waiting)


def must_count(
    state: Standing, seen: Observation, denials: list[Objection], node: NodeState, now: Moment
) -> bool:
    wanted = excusable(state, seen)
    if any(key_of(denial) not in wanted for denial in denials):
        return False  # the node stays out whatever the count
    counts = {(count.check, count.cause): count for count in state.counts}
    for key in wanted:
        if (count := counts.get(key)) is None:
            return True
        age = now.since(count.at)
        if count.next_after is not None and age >= count.next_after:
            return True
        if not (count.tripped or node.is_out) and age > _FRESH_SECONDS:
            return True
    return False


def seconds_to_next_count(state: Standing, now: Moment) -> float:
    waits = [c.next_after - now.since(c.at) for c in state.counts if c.next_after is not None]
    return min((wait for wait in waits if wait > 0), default=math.inf)


def note_counts(state: Standing, seen: Observation, peers: PeersRead, now: Moment) -> list[GuardTripped]:
    """Nodes that fail in the same instant all count zero and all drain. So each counts again afterwards, in an
    order that they all agree on, until one count has succeeded after the others had time to drain too."""
    before = {(count.check, count.cause): count for count in state.counts}
    nodes = peers.nodes | ({seen.name: state.seen} if state.seen else {})
    counts, events = [], []
    for key, objection in excusable(state, seen).items():
        tripped, earlier = trips(seen.slurm, nodes, seen.name, key, sampled=peers.sampled), before.get(key)
        out = state.seen is not None and is_out_for(state.seen, *key)
        out_since = (earlier and earlier.out_since) or now if out else None
        next_after: float | None = None
        if tripped:
            next_after = _SAMPLED_RECOUNT_SECONDS if peers.sampled else _RECOUNT_SECONDS
            if not (earlier and earlier.tripped):
                events.append(GuardTripped(objection.finding.marker, objection.check))
        elif out_since and (left := _SETTLING_SECONDS - now.since(out_since)) > 0:
            next_after = left if peers.sampled else min(left, _EARLY_RECOUNT_SECONDS)
        counts.append(Count(*key, now, tripped, next_after, out_since, peers.sampled))
    state.counts = tuple(counts)
    return events


def note_out(state: Standing, node: NodeState, now: Moment, *, anew: bool = False) -> None:
    """The node is out, by our call or by the prolog's. A count from before that must be repeated.

    `anew` says that its reason has a new time, and so a new place in the order.
    """
    counts = []
    for count in state.counts:
        if not is_out_for(node, count.check, count.cause):
            count = structs.replace(count, out_since=None)
        elif not count.tripped and (anew or not count.out_since):
            wait = now.since(count.at) + (_SETTLING_SECONDS if count.sampled else 1.0)
            count = structs.replace(count, next_after=wait, out_since=now)
        counts.append(count)
    state.counts = tuple(counts)


def trips(
    slurm: SlurmTable, nodes: Mapping[str, NodeState], name: str, key: Key, *, sampled: bool = False
) -> bool:
    """Whether enough of `nodes` went out for this cause before the one called `name`."""
    share = slurm.max_drained_fraction * len(nodes)
    limit = max(slurm.min_drained_nodes, math.floor(share + 1e-9) if sampled else math.ceil(share - 1e-9))
    out = sorted((node.reason_at or 0, other) for other, node in nodes.items() if is_out_for(node, *key))
    names = [other for _, other in out]
    return (names.index(name) if name in names else len(names)) >= limit


def sample(slurm: SlurmTable, group: Sequence[str], name: str, *, neighbours: bool) -> list[str] | None:
    """The other nodes to read one by one, or None if the whole `group` is to be listed.

    For the guard, a large group falls into cells: the fewest nodes of which the guard's share is its minimum,
    spread evenly over the group. Each cell keeps to the share by itself, so the group does too.
    """
    size = math.ceil(slurm.min_drained_nodes / slurm.max_drained_fraction - 1e-9)
    if len(group) <= LARGEST_LISTED or name not in group or (size > _LARGEST_CELL and not neighbours):
        return None
    place, cells = group.index(name), len(group) // size
    chosen = (
        group[max(place - _NEIGHBOURS, 0) : place + _NEIGHBOURS + 1]
        if neighbours
        else group[place % cells :: cells]
    )
    return [other for other in chosen if other != name]
