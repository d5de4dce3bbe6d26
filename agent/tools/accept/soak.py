"""Rounds of compute and all-to-all at the same time, with the passive checks between them."""

import asyncio
import itertools
import time
from collections.abc import Callable

from msgspec import structs

from agent.config.hostlist import compress
from agent.reasons import ALONE, NO_VERDICT
from agent.text import span
from agent.tools.accept.allocation import Allocation, Answers, Task
from agent.tools.accept.jobs import stops
from agent.tools.accept.verdict import Verdict
from agent.tools.burnin.drift import Drift
from agent.tools.burnin.groups import Figure
from agent.tools.burnin.progress import say
from agent.tools.burnin.results import Measurement, StageResult
from agent.tools.collective.model import Conclusion
from agent.tools.report import collectives, digests
from checks import Finding, counted
from checks.compute.reasons import SLOW

_SHORTEST_ROUND, _LONGEST_ROUND = 5.0, 600.0
_FEWEST_ROUNDS = 2  # or no digest could be seen to change
_SPARE_SECONDS = 1200.0  # for a round's start, and the search for a node that broke the all-to-all


class Soak:
    """Judges the rounds. It does no I/O."""

    def __init__(self, nodes: list[str]) -> None:
        self.verdict = Verdict()
        self._nodes = nodes
        self._drifts = {node: Drift() for node in nodes}
        self._network = Drift()
        self._lowest: dict[str, float] = {}

    @property
    def stopped(self) -> bool:
        return any(map(stops, self.verdict.every_finding))

    def see(
        self, number: int, compute: Answers, network: Conclusion | Finding | None, passive: Answers
    ) -> None:
        by_node = {
            node: self._on_node(number, node, compute) + passive.findings[node] for node in self._nodes
        }
        stages = {
            node: StageResult("compute", "pass", True, True, 0.0, "", [], runs)
            for node, runs in compute.runs.items()
            if not any(map(stops, compute.findings[node]))  # a node that failed has no vote
        }
        for node, finding in digests.find(stages):
            by_node[node].append(structs.replace(finding, status="fail"))
        unplaced = self._across(number, network, by_node) if network else []
        self.verdict.add({node: _dated(found, number) for node, found in by_node.items()}, self._nodes)
        if not self.stopped:  # a node that broke takes the all-to-all with it
            self.verdict.add_shared(_dated(unplaced, number))
        self.verdict.figures = [
            Figure("length", number, "rounds"),
            *(Figure(name, value, "GB/s") for name, value in self._lowest.items()),
        ]

    def _on_node(self, number: int, node: str, compute: Answers) -> list[Finding]:
        # With the all-to-all on the same GPUs, compute can only guess at their speed. Drift judges that.
        found = [f for f in compute.findings[node] if (f.reason, f.status) != (SLOW.name, "warn")]
        for run in compute.runs.get(node, ()):
            found += self._drifts[node].see(number, run.result.name, run.measurements)
            if run.result.status == "skip":
                found.append(NO_VERDICT(node, f"{run.result.name} skipped itself: {run.result.summary}"))
            elif not (run.measurements or any(map(stops, found))):  # a site may rate an error lower
                found.append(NO_VERDICT(node, f"{run.result.name} computed nothing"))
        return found

    def _across(
        self, number: int, network: Conclusion | Finding, by_node: dict[str, list[Finding]]
    ) -> list[Finding]:
        """Adds what names a node to `by_node`, and gives the rest."""
        if isinstance(network, Finding):
            return [network]
        for node, facts in network.nodes.items():  # a GPU may have been swapped before a --retry
            self.verdict.inventories.setdefault(node, collectives.inventory(facts))
        blamed = [blame.finding for blame in network.blames]
        for blame in network.blames:
            by_node[blame.node].append(blame.finding)
        # Its warnings are about speed, which Drift judges here.
        rest = [finding for finding in network.findings if stops(finding) and finding not in blamed]
        if network.passed and network.unproven:  # as when only their ranks could not start
            for node in network.unproven:
                by_node[node] += rest
            rest = []
        for figure in (figure for row in network.rows for figure in row.figures):
            if (rate := figure.busbw_gbps) and not blamed:
                name = f"lowest all-to-all ({figure.path})"
                self._lowest[name] = min(rate, self._lowest.get(name, rate))
                measured = Measurement("busbw_gbps", {"path": figure.path}, rate, "higher")
                rest += self._network.see(number, "all_to_all", [measured])
        return rest


async def run(allocation: Allocation, save: Callable[[Verdict], None]) -> Verdict:
    job, nodes = allocation.job, allocation.nodes
    soak, began = Soak(nodes), time.monotonic()
    verdict, paths = soak.verdict, ["default"]
    seconds = min(max(job.seconds / 4, _SHORTEST_ROUND), _LONGEST_ROUND)
    if len(nodes) == 1:
        verdict.add({nodes[0]: [ALONE(nodes[0], f"{nodes[0]} was soaked with no all-to-all")]}, nodes)
    for number in itertools.count(1):
        compute, network = await asyncio.gather(
            allocation.on_each_node(
                Task(job.id, seconds), f"round-{number}-compute", seconds + _SPARE_SECONDS
            ),
            _all_to_all(allocation, paths[number % len(paths)], seconds),
        )
        passive = await allocation.on_each_node(Task(job.id), f"round-{number}-passive", _SPARE_SECONDS)
        soak.see(number, compute, network, passive)
        elapsed = time.monotonic() - began
        if soak.stopped:
            named = compress(node for node, found in verdict.by_node.items() if any(map(stops, found)))
            verdict.summary = f"stopped in round {number}, after {span(elapsed)}" + (
                named and f", by {named}"
            )
            break
        # Left to itself, NCCL keeps a rack's traffic on NVLink, and the NICs would rest.
        if isinstance(network, Conclusion) and all(facts.nics for facts in network.nodes.values()):
            paths = ["nics", "default"]
        verdict.summary = f"{counted(number, 'round')} in {span(elapsed)}"
        say(f"round {number} passed, after {span(elapsed)}")
        if elapsed >= job.seconds and number >= _FEWEST_ROUNDS:
            verdict.soaked_seconds = elapsed + 1  # so that rounding leaves nothing owed
            break
        # Only a soak that ends well completes the time.
        verdict.soaked_seconds = min(elapsed, job.seconds * 0.99)
        save(verdict)
    return verdict


async def _all_to_all(allocation: Allocation, path: str, seconds: float) -> Conclusion | Finding | None:
    if len(allocation.nodes) == 1:
        return None
    return await allocation.collective(
        *(
            "--tests=all_to_all",
            "--scopes=whole",
            f"--paths={path}",
            f"--for={seconds:.0f}s",
            "--beside-load",
        ),
        timeout=seconds + _SPARE_SECONDS,
    )


def _dated(findings: list[Finding], number: int) -> list[Finding]:
    return [structs.replace(finding, detail=f"in round {number}, {finding.detail}") for finding in findings]
