"""The record of one job of an acceptance, and what its result means for each of its nodes."""

from typing import Literal

from msgspec import Struct, structs

from agent.tools.accept.steps import Test
from agent.tools.burnin.groups import Group, GroupResult
from agent.tools.burnin.results import NodeResult
from agent.tools.collective.model import Conclusion
from checks import Finding
from checks.contract.findings import STATUSES

Result = NodeResult | Conclusion | GroupResult


class Options(Struct, frozen=True, kw_only=True):
    """What the command line says to the jobs."""

    settings: list[str] = []  # each KEY=VALUE for the collective
    topology: str | None = None
    config: str | None = None
    burnin: list[str] = []
    nvloom: list[str] = []
    nvloom_floor: float | None = None


class Job(Struct, kw_only=True):
    """It is stored before sbatch runs, and is all that the job is told."""

    schema: Literal[1] = 1
    number: int
    test: Test
    group: Group
    seconds: float = 0.0
    scopes: str = ""
    options: Options = Options()
    id: str | None = None  # Slurm's
    released: bool = False  # from the hold under which it is submitted
    ended: str = ""  # how, in Slurm's word; empty while it may still run
    last_words: str = ""  # of its log
    withdrawn: bool = False  # through no fault of its nodes, so what it left undone is due again
    dropped: dict[str, str] = {}  # nodes that Slurm took out while it ran, with the reason
    void_for: list[str] = []  # nodes that have since started again from their burn-in
    retried: list[str] = []  # nodes that it stops no longer


class Outcome(Struct, frozen=True):
    """A node of a finished job that neither passed nor is stopped must repeat it, without those that are."""

    finished: bool
    passed: frozenset[str] = frozenset()
    stopped: dict[str, str] = {}  # why
    at_fault: frozenset[str] = frozenset()  # those of them that failed themselves
    soaked_seconds: float = 0.0
    across: tuple[str, ...] = ()  # of a burn-in: the workloads in its node's config
    damage: str = ""  # why its result cannot be read


def stops(finding: Finding) -> bool:
    return finding.status in ("fail", "error")


def outcome_of(result: Result, nodes: list[str]) -> Outcome:
    if isinstance(result, NodeResult):
        own = {nodes[0]: [finding for stage in result.stages for finding in stage.findings]}
        # What failed before an interruption has still failed.
        finished = bool(result.finished_at and not result.stopped) or result.status == "fail"
        return structs.replace(_from_findings(finished, nodes, own, []), across=tuple(result.across))
    if isinstance(result, GroupResult):
        finished = bool(result.finished_at)
        return _from_findings(finished, nodes, result.by_node, result.findings, result.soaked_seconds)
    if result.run.stopped and not result.blamed:
        return Outcome(False)
    stopped = {blame.node: str(blame.finding) for blame in result.blames}
    at_fault = frozenset(stopped)
    for node in set() if result.run.stopped else set(nodes).difference(result.passed, stopped):
        causes = [finding for finding in result.findings if finding.subject == node]
        causes = causes or [finding for row in result.rows if node in row.nodes for finding in row.findings]
        stopped[node] = _worst(causes or result.findings)
    return Outcome(True, frozenset(result.passed), stopped, at_fault)


def _from_findings(
    finished: bool,
    nodes: list[str],
    own: dict[str, list[Finding]],
    shared: list[Finding],
    soaked: float = 0.0,
) -> Outcome:
    if not finished:
        return Outcome(False, soaked_seconds=soaked)
    stopped = {node: _worst(found) for node, found in own.items() if any(map(stops, found))}
    # Slow storage, say, fails a burn-in, but no repair of the node would help.
    at_fault = frozenset(
        node for node in stopped if any(f.status == "fail" and f.scope == "node" for f in own[node])
    )
    if any(map(stops, shared)):
        stopped = dict.fromkeys(nodes, _worst(shared)) | stopped
    return Outcome(True, frozenset(() if stopped else nodes), stopped, at_fault, soaked)


def _worst(findings: list[Finding]) -> str:
    return str(max(findings, key=lambda finding: STATUSES.index(finding.status), default="no verdict"))
