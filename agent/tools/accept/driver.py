"""Submitting each step when the one before has ended, until no node can get further."""

import asyncio
import time
from pathlib import Path

from msgspec import Struct

from agent.children.group import ChildGroup, run_alone
from agent.config.hostlist import compress
from agent.config.schema import Config
from agent.errors import SlurmError, UsageError
from agent.text import span
from agent.tools.accept import planning, steps
from agent.tools.accept.folder import Folder
from agent.tools.accept.jobs import Options
from agent.tools.accept.planning import History, Plan
from agent.tools.accept.queue import Queue
from agent.tools.accept.tracking import Tracker, on_disk
from agent.tools.burnin.groups import Acceptance, Group
from agent.tools.burnin.progress import say
from agent.tools.collective import topology
from checks import counted

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 30.0
_SBATCH_TRIES = 3
_YEARS = 10 * 366 * 86400.0  # each of Slurm's commands has a timeout of its own


class Order(Struct, frozen=True, kw_only=True):
    nodes: list[str]
    folder: Path
    soak_seconds: float
    burnin_seconds: float = 0.0
    skip: list[str] = []
    wait: float = 3600.0
    sbatch: list[str] = []
    rerun: list[str] = []
    retry: bool = False
    cancel: bool = False
    drain: bool = False
    options: Options = Options()


def accept(config: Config, order: Order) -> None:
    """Block until no node can get further. However it ends, the jobs and the folder are left fit to resume."""
    folder = Folder(order.folder)

    async def work(children: ChildGroup) -> None:
        queue = Queue(children, config.slurm, order.sbatch)
        if not (resuming := await on_disk(folder.exists)) and order.cancel:
            raise UsageError(f"{folder.path} has no acceptance to cancel")
        groups = [] if resuming else await _find_groups(queue, order)
        await on_disk(folder.lock)
        driver = Driver(folder, await on_disk(folder.open, order.nodes, groups), queue, config, order)
        if order.cancel:
            await driver.cancel()
            return
        say(f"{'resuming' if resuming else 'starting'} the acceptance in {folder.path}")
        try:
            await driver.run()
        except (asyncio.CancelledError, KeyboardInterrupt, UsageError, OSError):
            if running := [job.id for job in driver.tracker.live if job.id]:
                say(
                    f"left in Slurm: {counted(len(running), 'job')}. The same command resumes; --cancel ends them"
                )
            raise

    run_alone("accept", _YEARS, work)


async def _find_groups(queue: Queue, order: Order) -> list[Group]:
    """Raises UsageError, before anything is stored, for a node that Slurm does not have."""
    known = await queue.nodes()
    if unknown := [node for node in order.nodes if node not in known]:
        raise UsageError(f"Slurm has no node {compress(unknown)} in any partition")
    if order.options.topology:
        described = await on_disk(topology.read, Path(order.options.topology))
    else:
        described = topology.parse(await queue.topology())
    arranged = topology.arrange(order.nodes, {}, described)
    for kind, group in arranged.partial():
        say(f"{kind} {group.name} is partial: the list has {len(group.nodes)} of its {group.size} nodes")
    return steps.groups_of(arranged, order.nodes)


class Driver:
    def __init__(
        self, folder: Folder, acceptance: Acceptance, queue: Queue, config: Config, order: Order
    ) -> None:
        self._folder, self._acceptance, self._order = folder, acceptance, order
        self.tracker = Tracker(folder, queue, acceptance.id, order.wait, drains=order.drain)
        self._steps = steps.plan(acceptance.groups, config, order.burnin_seconds, order.soak_seconds)
        # Those of earlier runs stay, or a forgotten --config would waive a workload.
        acceptance.tests = list(dict.fromkeys([*acceptance.tests, *(s.test.name for s in self._steps[1:])]))
        self._refusals = 0
        self._published: Plan | None = None

    async def run(self) -> None:
        """Raises SlurmError if sbatch keeps refusing, or the controller is away for longer than `wait`."""
        await self.tracker.load()
        await self._take_repeats()
        tests = [str(step.test) for step in self._steps if step.test.phase not in self._order.skip]
        say(f"the tests are {', '.join(tests) or 'all skipped'}")
        if all(step.test.phase != "workloads" for step in self._steps):
            say("there are no workloads, since no check in the config has the key across")
        answered, changed, before = time.monotonic(), time.monotonic(), None
        complaint = ""
        while True:
            try:
                if await self._advance():
                    await on_disk(self._folder.note_rerunning, [])
                    return
                answered, complaint = time.monotonic(), ""
            except SlurmError as error:
                if self._refusals >= _SBATCH_TRIES or time.monotonic() > answered + self._order.wait:
                    raise
                if not complaint:
                    say(f"{error}; trying again")
                complaint = str(error)
            # Short jobs are followed closely, and a long soak costs the controller next to nothing.
            if before != (state := (len(self.tracker.jobs), len(self.tracker.live))):
                before, changed = state, time.monotonic()
            await asyncio.sleep(min(_SHORTEST_PAUSE + (time.monotonic() - changed) / 10, _LONGEST_PAUSE))

    async def cancel(self) -> None:
        """Returns only once Slurm shows no job of this acceptance.

        It plans nothing, since --cancel is typed without the options of the run.
        """
        tracker = self.tracker
        await tracker.load()
        await tracker.poll(release=False)  # a job that has ended by itself keeps its verdict
        for job in tracker.live:
            await tracker.withdraw(job, "--cancel asks for it")
        await tracker.poll()
        while tracker.live:
            await asyncio.sleep(min(1, _LONGEST_PAUSE))
            await tracker.poll()
        await tracker.poll()
        if tracker.strays:
            left = ", ".join(f"job {each.id} is still {each.state}" for each in tracker.strays)
            raise UsageError(f"{left}; look at its nodes with squeue, then run --cancel again")
        say("Slurm has no job of this acceptance left")

    async def _publish(self) -> Plan:
        """Store why each node is not through, so that a report is true at any time."""
        acceptance, skip = self._acceptance, self._order.skip
        history = History(self.tracker.jobs, self.tracker.outcomes)
        plan = planning.plan(self._steps, skip, history, self.tracker.unavailable)
        if plan != self._published:
            notes = {
                node: [
                    *plan.notes.get(node, ()),
                    *planning.left_out(self._steps, skip, acceptance.tests, history, node),
                ]
                for node in acceptance.nodes
            }
            acceptance.notes = {node: found for node, found in notes.items() if found}
            await on_disk(self._folder.save, acceptance)
            self._published = plan
        return plan

    async def _advance(self) -> bool:
        """Whether all is done."""
        tracker = self.tracker
        await tracker.poll()
        plan = await self._publish()
        if any(not job.id for job in tracker.live):  # first learn what became of the last sbatch
            return False
        if plan.work or not tracker.live:
            await tracker.look_at_nodes()
            plan = await self._publish()
        if plan.work:
            step = plan.work[0].step
            nodes = counted(sum(len(work.group.nodes) for work in plan.work), "node")
            seconds = plan.work[0].seconds
            length = f" for {span(seconds)}" if step.test.program == "soak" and seconds else ""
            say(f"[{step.test.phase}] {step.test.name} on {nodes}{length}")
        for work in plan.work:
            self._refusals += 1
            await tracker.submit(work, self._order.options)
            self._refusals = 0
        return not tracker.live

    async def _take_repeats(self) -> None:
        order, tracker = self._order, self.tracker
        begun = await on_disk(self._folder.rerunning)
        await tracker.save(planning.rerun(tracker.jobs, set(order.rerun).difference(begun)))
        if order.retry:
            await tracker.save(planning.retry(tracker.jobs, tracker.outcomes))
        await on_disk(self._folder.note_rerunning, sorted({*order.rerun, *begun}))
        await self._publish()
