"""What the pairs that have run prove about nodes and switches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from agent.tools.collective.bandwidth import OF_LIKE, OF_LIKE_IF_NOISY, Yardstick
from agent.tools.collective.model import TrialResult
from agent.tools.collective.network import SAME_LEAF, Network

Nodes = tuple[str, ...]

_FAILURES_IF_NOISY = 4
# On a busy fabric healthy pairs scatter, so a slow node must be slower than all of them. Few failures are
# enough only if it is far slower, and there are many healthy pairs.
_FAR_BELOW, _WELL_BELOW = 0.75, 0.85  # for two failures, and for more
_MANY_PAIRS, _FAILURES_OTHERWISE = 8, 7


class Culprit(NamedTuple):
    nodes: Nodes  # the one node, or those below the switch
    failures: list[TrialResult]
    switch: str = ""


class Evidence:
    """`spans` has each node under suspicion, with how far apart its group's nodes are. `good` groups passed."""

    def __init__(
        self,
        network: Network,
        yardstick: Yardstick,
        spans: Mapping[str, int],
        good: Iterable[Nodes],
        pairs: Sequence[TrialResult],
    ) -> None:
        self.network, self.spans, self.noisy = network, spans, yardstick.noisy
        self.passed: dict[str, None] = {}  # a set that keeps its order, since a plan must repeat exactly
        self.reach: dict[str, int] = defaultdict(lambda: -1)  # the farthest that each leaf's nodes passed
        self.failures: dict[str, list[TrialResult]] = defaultdict(list)
        self.tried: dict[str, set[str]] = defaultdict(set)
        self.passes: list[Nodes] = []
        self._passing_gbps: list[float] = []
        for nodes in good:
            self._passed(nodes)
        for result in pairs:
            nodes, verdict = result.trial.nodes, yardstick.verdict(result)
            for node in nodes:
                self.tried[node].update(nodes)
                if verdict not in ("pass", "error"):
                    self.failures[node].append(result)
            if verdict == "pass":
                self._passed(nodes)
                self._passing_gbps.append(result.busbw_gbps or 0)
        cleared = (result for result in pairs if all(node in self.passed for node in result.trial.nodes))
        self._cleared_gbps = [result.busbw_gbps for result in cleared if result.busbw_gbps]
        self._farthest = max(self.reach.values(), default=SAME_LEAF)

    def _passed(self, nodes: Nodes) -> None:
        self.passes.append(nodes)
        self.passed |= dict.fromkeys(nodes)
        span = self.network.span(nodes)
        for leaf in {self.network.leaf[node] for node in nodes}:
            self.reach[leaf] = max(self.reach[leaf], span)

    def can_vouch(self, partner: str, node: str) -> bool:
        """A partner whose own uplink may be the fault proves nothing about the node."""
        distance = self.network.distance(node, partner)
        if partner not in self.passed or (distance != SAME_LEAF and not self.network.connected):
            return False
        return self.reach[self.network.leaf[partner]] >= min(distance, self.spans[node], self._farthest)

    def against(self, node: str) -> list[TrialResult]:
        """Its failures with partners that pass elsewhere."""
        return [result for result in self.failures[node] if self.can_vouch(partner_in(result, node), node)]

    def has_two_partners(self, node: str) -> bool:
        return len({partner_in(result, node) for result in self.against(node)}) >= 2

    def is_proven_bad(self, node: str) -> bool:
        if node in self.passed or not self.has_two_partners(node):
            return False
        failures = self.against(node)
        slow = [result.busbw_gbps or 0 for result in failures if was_only_slow(result)]
        return not slow or self._is_not_scatter(slow, len(failures))

    def _is_not_scatter(self, slow: Sequence[float], failures: int) -> bool:
        """One lucky pair can make all others look slow, so a node must also be well below the usual pair."""
        if self.noisy:
            usual = median_low(self._passing_gbps or [0])
            return failures >= _FAILURES_IF_NOISY and median_low(slow) < OF_LIKE_IF_NOISY * usual
        cleared = self._cleared_gbps or [math.inf]
        share = _WELL_BELOW if failures > 2 else _FAR_BELOW
        if len(cleared) >= _MANY_PAIRS and max(slow) < share * min(cleared):
            return True
        below = max(slow) < min(cleared) and median_low(slow) < OF_LIKE * median_low(cleared)
        return below and failures >= _FAILURES_OTHERWISE

    def lacks_healthy_figures(self) -> bool:
        """Whether too few are known to tell a slow suspect from scatter."""
        slow = any(any(map(was_only_slow, self.failures[node])) for node in self.undecided())
        return slow and not self.noisy and len(self._cleared_gbps) < _MANY_PAIRS

    def undecided(self) -> list[str]:
        return [node for node in self.spans if node not in self.passed and not self.is_proven_bad(node)]

    def cut_off(self) -> list[str]:
        """Nodes that are proven bad, unless the fault is in the way to them."""
        return [node for node in self.spans if self.is_proven_bad(node) and not self._leaf_works_for(node)]

    def culprits(self, groups: Sequence[Nodes]) -> list[Culprit]:
        """`groups` are those under suspicion."""
        cut_off = self.cut_off()
        bad = [node for node in self.spans if self.is_proven_bad(node) and node not in cut_off]
        found = [Culprit((node,), self.against(node)) for node in bad]
        found += self._switches_above(cut_off)
        named = {node for culprit in found for node in culprit.nodes}
        for group in groups:
            if self.passes and named.isdisjoint(group) and (failures := self._failures_across(group)):
                found.append(Culprit(group, failures, self.network.switch_above(group)))
        return found

    def _leaf_works_for(self, node: str) -> bool:
        """Whether a neighbour passed over the way on which this node failed. A node without any stands alone."""
        distance = min(self.network.span(result.trial.nodes) for result in self.against(node))
        if self.reach[self.network.leaf[node]] >= distance:
            return True
        return len(self._below(self.network.leaf[node])) == 1 and self._farthest >= self.spans[node]

    def _below(self, leaf: str) -> list[str]:
        return [node for node in self.spans if self.network.leaf[node] == leaf]

    def _switches_above(self, cut_off: Sequence[str]) -> list[Culprit]:
        """Their leaves, or the pod where that is all of its leaves."""
        network = self.network
        # If nothing passes between leaves, no leaf stands out, and the switch that joins them is named.
        leaves = {network.leaf[node] for node in cut_off if self._farthest >= self.spans[node]}
        leaves |= self._leaves_with_no_way_out()
        sound_pods = {network.pod(node) for node, leaf in network.leaf.items() if leaf not in leaves}
        below: dict[str, list[str]] = defaultdict(list)
        for node in self.spans:
            if (leaf := network.leaf[node]) in leaves:
                below[leaf if network.pod(node) in sound_pods else network.pod(node)].append(node)
        return [
            Culprit(
                tuple(nodes), [r for node in nodes for r in self.against(node)], network.switch_above(nodes)
            )
            for nodes in below.values()
        ]

    def _leaves_with_no_way_out(self) -> set[str]:
        """Their nodes pass with each other, but fail with partners that do pass that far away."""
        network = self.network
        outward: dict[str, list[TrialResult]] = defaultdict(list)
        for node in self.spans:
            if node in self.passed and self.reach[network.leaf[node]] == SAME_LEAF:
                for result in self.against(node):
                    partner = partner_in(result, node)
                    if self.reach[network.leaf[partner]] >= network.distance(node, partner) > SAME_LEAF:
                        outward[network.leaf[node]].append(result)
        return {leaf for leaf, failures in outward.items() if self._shared_fault(failures)}

    def _shared_fault(self, failures: Iterable[TrialResult]) -> bool:
        """Whether two of these pairs have no node in common."""
        pairs = [set(result.trial.nodes) for result in failures if self._is_beyond_doubt(result)]
        return any(one.isdisjoint(other) for one, other in itertools.combinations(pairs, 2))

    def _is_beyond_doubt(self, failure: TrialResult) -> bool:
        if not was_only_slow(failure) or any(map(self.is_proven_bad, failure.trial.nodes)):
            return True
        return not self.noisy and (failure.busbw_gbps or 0) < _FAR_BELOW * min(self._passing_gbps, default=0)

    def _failures_across(self, group: Nodes) -> list[TrialResult]:
        """The group's pairs that cross its top switch, if all failed and no one node explains it."""
        members, span = set(group), self.spans[group[0]]

        def crosses(nodes: Nodes) -> bool:
            return members.issuperset(nodes) and self.network.span(nodes) == span

        failures = {r.trial: r for node in group for r in self.failures[node] if crosses(r.trial.nodes)}
        shared = self._shared_fault(failures.values()) and not any(map(crosses, self.passes))
        return list(failures.values()) if shared else []


def partner_in(result: TrialResult, node: str) -> str:
    one, other = result.trial.nodes
    return other if one == node else one


def was_only_slow(failure: TrialResult) -> bool:
    return failure.outcome == "completed"


def only_suspect(failures: Sequence[TrialResult]) -> str | None:
    """The one node that the ranks point at each time, if its group is still more than a pair without one node."""
    first, *others = ({hint.node for hint in failure.hints} for failure in failures)
    agreed = first.intersection(*others) & set(nodes := failures[0].trial.nodes)
    return agreed.pop() if len(agreed) == 1 and len(nodes) > 3 else None
