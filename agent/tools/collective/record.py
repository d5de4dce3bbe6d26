"""What a run has established so far."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from agent.config.hostlist import compress
from agent.reasons import NOT_TESTED
from agent.tools.collective.model import (
    PATHS,
    TESTS,
    Blame,
    NodeFacts,
    Options,
    Path,
    Scope,
    SwitchBlame,
    Test,
    TrialResult,
    Verdict,
)
from agent.tools.collective.topology import Topology
from checks import Finding


class Step(NamedTuple):
    scope: Scope
    test: Test
    path: Path


class Measure(NamedTuple):
    """A group's latest run."""

    result: TrialResult
    verdict: Verdict
    like_gbps: float | None
    published_gbps: float | None


class Issue(NamedTuple):
    finding: Finding
    nodes: frozenset[str]
    step: Step | None = None


class Record:
    def __init__(self, options: Options, topology: Topology, facts: Mapping[str, NodeFacts]) -> None:
        self.options, self.topology, self.facts = options, topology, facts
        self.rounds = 0
        self.measures: dict[tuple[Step, str], Measure] = {}  # by the group's name
        self.blames: list[Blame] = []
        self.switches: list[SwitchBlame] = []
        self.issues: list[Issue] = []
        self.notes: list[str] = []
        self.left_out: dict[tuple[Test, Path], set[str]] = defaultdict(set)
        silent = NodeFacts(error="it did not answer")
        self.could_not_start({n: error for n in topology.nodes if (error := facts.get(n, silent).error)})

    def leave_out(
        self, nodes: Iterable[str], tests: Iterable[Test] = TESTS, paths: Iterable[Path] = PATHS
    ) -> None:
        nodes, paths = set(nodes), list(paths)
        for test in tests:
            for path in paths:
                self.left_out[test, path] |= nodes

    def report(self, finding: Finding, nodes: Iterable[str], step: Step | None = None) -> None:
        self.issues.append(Issue(finding, frozenset(nodes), step))

    def could_not_start(self, causes: Mapping[str, str], step: Step | None = None) -> None:
        alike = defaultdict(list)
        for node, cause in causes.items():
            alike[cause].append(node)
        for cause, nodes in alike.items():
            self.report(NOT_TESTED("", f"{compress(nodes)} could not be tested: {cause}"), nodes, step)
        self.leave_out(causes)
