"""Whether a trial was slow: against like groups, the site's floor and the published figures."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from agent.tools.collective.model import NodeFacts, Options, TrialResult, Verdict
from agent.tools.collective.published import published_gbps

# A group is slow below these shares.
_OF_PUBLISHED = 0.85
OF_LIKE = 0.8
OF_LIKE_IF_NOISY = 0.25

_STEADY_MIB = 64
_LIKE_SIZE = 0.8


class _Kind(NamedTuple):
    models: frozenset[str]
    gpus: int
    nodes: int


def is_noisy(options: Options) -> bool:
    """CPU ranks and small messages mostly measure what else the hosts are doing."""
    return options.backend == "gloo" or options.message_mib < _STEADY_MIB


def gbps_text(gbps: float) -> str:
    return f"{gbps:.0f}" if gbps >= 100 else f"{gbps:.3g}"


class Yardstick:
    """The figures of one test, path and scope. A verdict can change as more of them come in."""

    def __init__(self, options: Options, facts: Mapping[str, NodeFacts], floor: float | None) -> None:
        self.options, self.facts, self.floor = options, facts, floor or 0
        self.noisy = is_noisy(options)
        self._kinds: dict[tuple[str, ...], _Kind] = {}
        self._measured: dict[tuple[str, int], TrialResult] = {}  # every pair, and the last run of each group
        self._like: dict[_Kind, float] = {}

    def add(self, results: Iterable[TrialResult]) -> None:
        for result in results:
            if result.outcome == "completed" and result.busbw_gbps is not None:
                trial = result.trial
                self._measured[trial.name, trial.round if trial.scope == "search" else 0] = result
        kinds: dict[_Kind, list[TrialResult]] = {}
        for result in self._measured.values():
            kinds.setdefault(self._kind(result), []).append(result)
        self._like = {}
        for kind in kinds:
            alike = [each for other, found in kinds.items() if _alike(kind, other) for each in found]
            figures = sorted(gbps for each in _each_node_once(alike) for gbps in self._figures(each))
            if len(figures) > 1 or len({frozenset(each.trial.nodes) for each in alike}) > 1:
                # The upper quartile holds though most groups are slow.
                self._like[kind] = figures[math.ceil(0.75 * (len(figures) - 1))]

    def verdict(self, result: TrialResult) -> Verdict:
        if result.outcome != "completed":
            return result.outcome
        return "slow" if self.shortfall(result) else "pass"

    def shortfall(self, result: TrialResult) -> str:
        """What the bandwidth falls short of; empty if nothing."""
        if (gbps := result.busbw_gbps) is None:
            return ""
        if self.below_floor(result):
            return f"below min_busbw_gbps = {self.floor:g}"
        like = self.like(result)
        if like and gbps < like * (OF_LIKE_IF_NOISY if self.noisy else OF_LIKE):
            return f"{gbps / like:.0%} of the {gbps_text(like)} that like groups reach"
        published = self.published(result)
        if published and gbps < published * _OF_PUBLISHED:
            return f"{gbps / published:.0%} of the published {gbps_text(published)}"
        return ""

    def below_floor(self, result: TrialResult) -> bool:
        gbps = result.busbw_gbps
        return result.trial.scope != "search" and gbps is not None and gbps < self.floor

    def published(self, result: TrialResult) -> float | None:
        """A search compares pairs only with each other: it asks which node is slower, not whether all are."""
        trial = result.trial
        if trial.scope == "search" or self.noisy or self.options.beside_load:
            return None
        nodes = [self.facts[node] for node in trial.nodes]
        return published_gbps(trial.test, trial.path, nodes, self.options.message_mib)

    def like(self, result: TrialResult) -> float | None:
        """What groups of this hardware and size reach; None if no other was measured."""
        return self._like.get(self._kind(result))

    def _figures(self, result: TrialResult) -> Iterable[float]:
        """Each rail counts as a group, so that one which is slow on all nodes stands out."""
        return result.rail_gbps.values() if result.rail_gbps and not self.noisy else [result.busbw_gbps or 0]

    def _kind(self, result: TrialResult) -> _Kind:
        nodes = result.trial.nodes
        if nodes not in self._kinds:
            gpus = [self.facts[node].gpus for node in nodes]
            models = frozenset(each[0].model for each in gpus if each)
            self._kinds[nodes] = _Kind(models, max(map(len, gpus)), len(nodes))
        return self._kinds[nodes]


def _each_node_once(results: Iterable[TrialResult]) -> Iterator[TrialResult]:
    """A search runs slow nodes again and again, which must not make their figures the usual ones."""
    counted: set[str] = set()
    for result in sorted(results, key=lambda result: result.busbw_gbps or 0, reverse=True):
        if counted.isdisjoint(result.trial.nodes):
            counted.update(result.trial.nodes)
            yield result


def _alike(one: _Kind, other: _Kind) -> bool:
    fewer, more = sorted((one.nodes, other.nodes))
    return (one.models, one.gpus) == (other.models, other.gpus) and fewer >= _LIKE_SIZE * more
