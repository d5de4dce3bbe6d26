"""The whole run: find the nodes and their topology, run round after round, and hand over the verdicts."""

import asyncio
import contextlib
import os
import re
import sys
import time
from collections.abc import Sequence

from msgspec import Struct, structs

from agent import display
from agent.clock import iso
from agent.config import hostlist, secrets
from agent.drain import slurm
from agent.engine.node import Node
from agent.errors import UsageError
from agent.tasks import cancel_on_hangup, in_thread
from agent.text import printable
from agent.tools.collective import paths, topology, views
from agent.tools.collective.conclusion import conclude
from agent.tools.collective.handover import hand_over
from agent.tools.collective.model import Conclusion, NodeFacts, Options, Path, Run, Trial, TrialResult
from agent.tools.collective.nodes import Nodes
from agent.tools.collective.outcome import Seen, result_of
from agent.tools.collective.planning import next_round
from agent.tools.collective.published import judged_size_mib
from agent.tools.collective.settings import Settings
from agent.tools.collective.steps import Srun, gpus_by_node
from agent.tools.collective.topology import Topology
from checks import counted
from checks.ranks.running import log_of

INTERRUPTED = "it was interrupted"
ALLOCATE = "salloc --nodes=N --exclusive --gpus-per-node=GPUS healthctl collective"
_QUIET_SECONDS = 15.0  # after which a round says what it is waiting for


class Order(Struct, frozen=True, kw_only=True):
    job: str
    nodes: list[str]  # none means all of the job's
    options: Options
    settings: Settings
    fits_size: bool  # whether the message may take a size at which the nodes have a published figure
    topology: Topology | None
    long_run: float
    drain: bool
    logs: str | None


class Rounds:
    def __init__(self, node: Node, order: Order) -> None:
        self._node, self._order = node, order
        self._facts: dict[str, NodeFacts] = {}
        self._results: list[TrialResult] = []
        self._libraries: dict[str, str] = {}  # by node
        self._stages: dict[str, str] = {}  # of the trials that are running, by name

    async def run(self) -> Conclusion:
        """Raises UsageError, having started no rank, if the job or the settings do not allow the test."""
        order, started = self._order, time.time()
        gpus = gpus_by_node(await self._slurm("scontrol", "--details", "show", "job", order.job), order.job)
        names = self._choose(list(gpus))
        srun = Srun(self._node.config.slurm, order.job, gpus)
        self._nodes = Nodes(srun, order.settings, beside_load=order.options.beside_load)
        described = order.topology or await self._slurms_topology()
        cancel_on_hangup()
        try:
            _say(f"starting on {counted(len(names), 'node')}: {hostlist.compress(names)}")
            self._facts = await self._nodes.gather_facts(names)
            paths.refuse_what_defeats(order.settings, order.options.paths or self._possible_paths())
            if order.fits_size and (size := judged_size_mib(self._facts.values())):
                self._nodes.settings = structs.replace(order.settings, message_mib=size)
            options = structs.replace(order.options, message_mib=self._nodes.settings.message_mib)
            layout = topology.arrange(names, self._facts, described)
            try:
                while trials := next_round(options, layout, self._facts, self._results):
                    self._results += await self._round(trials)
                stopped = ""
            except asyncio.CancelledError:
                stopped = INTERRUPTED
            run = Run(job=order.job, started_at=iso(started), finished_at=iso(time.time()), stopped=stopped)
            conclusion = conclude(options, layout, self._facts_with_libraries(), self._results, run)
            return conclusion if stopped else await hand_over(self._nodes, conclusion, drain=order.drain)
        finally:
            with contextlib.suppress(asyncio.CancelledError):  # a second interrupt ends the wait
                await self._nodes.close()

    async def _slurm(self, program: str, *arguments: str) -> str:
        table = self._node.config.slurm
        with contextlib.closing(self._node.children("collective", table.timeout_seconds + 1)) as children:
            return await slurm.run(children, table, program, *arguments)

    def _choose(self, allocated: list[str]) -> list[str]:
        job = self._order.job
        if outside := set(self._order.nodes) - set(allocated):
            raise UsageError(f"--nodes: job {job} does not have {hostlist.compress(outside)}")
        if len(names := self._order.nodes or allocated) < 2:
            raise UsageError(
                f"this needs two nodes or more, and has {counted(len(names), 'node')}. Run: {ALLOCATE}; "
                "or for one node: healthctl check all_reduce"
            )
        if (given := self._order.topology) and set(given.nodes).isdisjoint(names):
            raise UsageError(
                f"{given.source} names none of {hostlist.compress(names)}; use Slurm's node names"
            )
        return names

    async def _slurms_topology(self) -> Topology | None:
        try:
            return topology.parse(await self._slurm("scontrol", "show", "topology"))
        except UsageError as error:
            _say(f"going on without Slurm's topology: {error}")
            return None

    def _possible_paths(self) -> list[Path]:
        facts = self._facts.values()
        nvlink: list[Path] = ["nvlink"] if any(each.clique for each in facts) else []
        nics: list[Path] = ["nics", "rails"] if any(each.nics for each in facts) else []
        return nvlink + nics

    async def _round(self, trials: Sequence[Trial]) -> list[TrialResult]:
        _say(views.round_line(trials))
        tasks = [asyncio.create_task(self._trial(trial)) for trial in trials]
        try:
            while (await asyncio.wait(tasks, timeout=_QUIET_SECONDS))[1]:
                waiting = [f"{name} ({stage or 'starting'})" for name, stage in self._stages.items()]
                _say(f"  still running: {', '.join(waiting[:4])}" + (" and more" if waiting[4:] else ""))
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()

    async def _trial(self, trial: Trial) -> TrialResult:
        self._stages[trial.name] = ""
        seen = await self._nodes.run(
            trial, self._order.long_run, lambda at: self._stages.update({trial.name: at})
        )
        del self._stages[trial.name]
        self._libraries |= {
            rank.node: rank.report.library for rank in seen.attempt.ranks if rank.report.library
        }
        result = _without_secrets(result_of(seen, self._nodes.settings), self._order.settings)
        _say(f"  {views.result_line(result)}")
        if self._order.logs and result.outcome != "completed":
            try:
                await in_thread(_keep_logs, self._order.logs, self._order.job, seen)
            except OSError as error:
                display.complain(f"cannot keep the ranks' logs in {self._order.logs}: {error.strerror}")
        return result

    def _facts_with_libraries(self) -> dict[str, NodeFacts]:
        return {
            node: structs.replace(facts, versions=facts.versions | {"library": self._libraries[node]})
            if node in self._libraries
            else facts
            for node, facts in self._facts.items()
        }


def _without_secrets(result: TrialResult, settings: Settings) -> TrialResult:
    """A rank's last words can reach a drain reason."""
    if not (scrub := secrets.of_check(settings)):
        return result
    hints = tuple(structs.replace(hint, detail=scrub(hint.detail)) for hint in result.hints)
    return structs.replace(result, detail=scrub(result.detail), hints=hints)


def _keep_logs(root: str, job: str, seen: Seen) -> None:
    """One file for each node."""
    trial = seen.trial
    name = re.sub(r"[^\w.-]+", "_", f"{trial.test}-{trial.path}-{trial.name}")[:100]
    folder = f"{root}/job{job}-round{trial.round}-{name}"
    os.makedirs(folder, exist_ok=True)
    for rank in seen.attempt.ranks:
        with open(f"{folder}/{rank.node}.log", "ab") as file:
            file.write(log_of(rank))


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
