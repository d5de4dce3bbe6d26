"""Which trials come next. The plan keeps no state: it is replayed from the results so far."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from agent.tools.collective.model import SCOPES, NodeFacts, Options, Path, Scope, Test, Trial, TrialResult
from agent.tools.collective.record import Record, Step
from agent.tools.collective.search import Rounds, Search
from agent.tools.collective.topology import Group, Topology

# Rails come before the NICs together, so that a bad NIC is found by the test that can name it.
_IN_TURN: tuple[Path, ...] = ("nvlink", "rails", "nics", "default")
_FASTEST_FIRST: tuple[Path, ...] = ("nvlink", "nics", "default", "rails")


def next_round(
    options: Options, topology: Topology, facts: Mapping[str, NodeFacts], results: Sequence[TrialResult]
) -> list[Trial]:
    """Disjoint groups, to be run at once; none when all is done."""
    return replay(Record(options, topology, facts), results)


def replay(record: Record, results: Sequence[TrialResult]) -> list[Trial]:
    """Fill the record from the results, and give the trials that lack one."""
    known = {result.trial: result for result in results}
    plan = rounds(record)
    try:
        trials = next(plan)
        while not (missing := [trial for trial in trials if trial not in known]):
            trials = plan.send([known[trial] for trial in trials])
    except StopIteration:
        return []
    return missing


def rounds(record: Record) -> Rounds:
    floor_at = floor_holds_for(record)
    for step, groups in steps(record):
        floor = record.options.min_busbw_gbps if step[1:] == floor_at else None
        yield from Search(record, step, groups, floor).rounds()


def groups_of(topology: Topology, scope: Scope) -> tuple[Group, ...]:
    if scope == "whole":
        return (Group("all", tuple(topology.nodes)),)
    return topology.racks if scope == "rack" else topology.pods


def steps(record: Record) -> Iterator[tuple[Step, list[Group]]]:
    """A pod that is a rack, or the whole, is run only as that."""
    options, seen = record.options, set()
    distinct: dict[Scope, list[Group]] = {}
    for scope in sorted(set(options.scopes), key=("rack", "whole", "pod").index):
        groups = groups_of(record.topology, scope)
        distinct[scope] = [g for g in groups if len(g.nodes) > 1 and frozenset(g.nodes) not in seen]
        seen |= {frozenset(group.nodes) for group in groups}
    for scope in SCOPES:
        paths = [(group, _paths(record, group)) for group in distinct.get(scope, ())]
        for path in _IN_TURN:
            if chosen := [group for group, its in paths if path in its]:
                yield from ((Step(scope, test, path), chosen) for test in dict.fromkeys(options.tests))


def floor_holds_for(record: Record) -> tuple[Test, Path] | None:
    """One number cannot fit NVLink and a rail alike. It is for the first test, on the racks' fastest path."""
    paths = {path for rack in record.topology.racks for path in _paths(record, rack)}
    fastest = [path for path in _FASTEST_FIRST if path in paths]
    return next(itertools.product(record.options.tests, fastest), None)


def _paths(record: Record, group: Group) -> set[Path]:
    in_rack = any(map(set(group.nodes).issubset, (rack.nodes for rack in record.topology.racks)))
    if record.options.paths:
        return {path for path in record.options.paths if in_rack or path != "nvlink"}
    nodes = [record.facts[node] for node in group.nodes if node in record.facts]
    paths: set[Path] = set()
    if record.options.backend == "nccl":
        cliques = [node.clique for node in nodes if node.clique]
        if len(set(cliques)) < len(cliques):
            paths.add("nvlink" if in_rack else "default")
        # Not this group's alone: all ports of a rack are down if its leaf switch is.
        if any(node.nics for node in record.facts.values()):
            paths |= {"nics", "rails"} if any(len(node.gpus) > 1 for node in nodes) else {"nics"}
    return paths or {"default"}
