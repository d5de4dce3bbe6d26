"""Running the stages in this process, one load at a time, under the burn-in's lease."""

import asyncio
import contextlib
import itertools
import math
import os
import time
from collections.abc import AsyncIterator

from msgspec import Struct, structs

from agent.children.leases import Holder, Note
from agent.clock import iso
from agent.engine import exclusive, on_demand, results
from agent.engine.context import Run
from agent.engine.jobs import Jobs
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.errors import UsageError
from agent.events.kinds import Progress
from agent.gates import burnin_lease
from agent.state import keys
from agent.state.overrides import Overrides
from agent.state.store import Store
from agent.tasks import cancel_on_hangup, in_thread
from agent.text import span
from agent.tools import client
from agent.tools.burnin import inventory
from agent.tools.burnin.drift import Drift
from agent.tools.burnin.folder import Folder
from agent.tools.burnin.plan import AFTER, BEFORE, Stage, across_nodes
from agent.tools.burnin.progress import ProgressDisplay, say
from agent.tools.burnin.results import CheckRun, Dropped, Inventory, NodeResult, conclude, sightings
from agent.tools.burnin.thinning import thin
from checks import ProbeError
from checks.contract.findings import worst
from checks.contract.judging import plain

INTERRUPTED = "it was interrupted"
_UNFINISHED = "the burn-in was killed, or is still running"
_STOPPING_SECONDS = 30.0  # DCGM takes up to 25 s to end a diagnostic
_SPARE_SECONDS = 300.0  # for each stage, before the lease of a frozen burn-in lapses
_SHORTEST_ROUND_SECONDS = 1.0  # with --for, so that a check that ends at once does not spin
_SAVING_SECONDS = 60.0  # between saves after the first round, unless there is a new finding


class Order(Struct, frozen=True):
    stages: list[Stage]
    rounds: int
    node: str
    job: str | None
    output: str
    config_file: str | None
    seconds: float | None = None  # for which rounds keep starting; `rounds` is then 1
    stop_on_failure: bool = False


class Ending(Struct, frozen=True):
    result: NodeResult
    folder: str
    unsaved: str


class BurnIn:
    def __init__(
        self, node: Node, monitor: Monitor, jobs: Jobs, order: Order, progress: ProgressDisplay
    ) -> None:
        self._node, self._monitor, self._jobs = node, monitor, jobs
        self._order, self._progress = order, progress
        self._stages = [stage for stage in order.stages if stage.runs]
        self._runs: dict[str, list[CheckRun]] = {stage.name: [] for stage in order.stages}
        self._dropped = {stage.name: Dropped() for stage in order.stages}
        self._drift = Drift(of_speed=bool(order.seconds or order.stop_on_failure))
        self._inventory = Inventory()
        self._rounds_due, self._time_is_up = order.rounds, not order.seconds
        self._id, self._started = results.new_run_id(), time.time()
        self._saved_at = -math.inf
        self._stuck: set[str] = set()  # loads that are waited for no longer
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(self._started))
        self._folder = Folder(os.path.join(order.output, f"{order.node}-{stamp}-{self._id}"))
        self._paused = Overrides.read(node.store).pause is not None
        node.events.subscribe(Progress, progress.update)

    async def run(self) -> Ending:
        """Raises UsageError, having run nothing, if the node is not free or the folder cannot be made."""
        # Before the lease too: even a moment under it could turn a job's prolog away and drain the node.
        if why := await self._obstacle():
            raise UsageError(f"a burn-in needs an idle node, but {why}")
        cancel_on_hangup()
        async with self._lease():
            await self._folder.create()
            try:
                stopped = await self._rounds()
            except asyncio.CancelledError:
                stopped = INTERRUPTED
            result = self._result(stopped, iso(time.time()))
            await self._folder.save(result)
            with contextlib.suppress(asyncio.CancelledError):  # a second interrupt ends the wait
                await self._wait_for_loads()
        return Ending(result, self._folder.path, self._folder.problem)

    @contextlib.asynccontextmanager
    async def _lease(self) -> AsyncIterator[None]:
        order, now = self._order, time.monotonic()
        longest = sum(_SPARE_SECONDS + sum(s.timeout_seconds for s in stage.specs) for stage in self._stages)
        deadline = now + _SPARE_SECONDS + order.rounds * longest + (order.seconds or 0)
        taken = self._node.leases.try_take(burnin_lease.RESOURCE, Note("burn-in", order.job, now), deadline)
        if isinstance(taken, Holder):
            raise UsageError(f"a burn-in needs an idle node, but {burnin_lease.denial(taken.note).detail}")
        try:
            taken.note(os.getpid(), "")
            await self._tell_agent()
            yield
        finally:
            taken.release()
            await self._tell_agent()

    async def _tell_agent(self, verdicts: dict[str, object] | None = None) -> None:
        """The agent respects the lease even if this call fails, but is then slower to run its checks again."""
        with contextlib.suppress(UsageError):
            await in_thread(client.post, self._order.config_file, "/v1/burnin", plain(verdicts))

    async def _rounds(self) -> str:
        """Why it stopped early; empty if it did not."""
        await self._folder.save(self._result(_UNFINISHED))
        await exclusive.preempt(self._node.leases, None, _STOPPING_SECONDS)
        self._inventory = await inventory.take(self._node)  # now, since a load may cost the node a part
        order, end = self._order, time.monotonic() + (self._order.seconds or 0)
        for number in itertools.count(1):
            self._rounds_due, began = max(order.rounds, number), time.monotonic()
            if why := await self._round(number):
                return why
            if order.seconds:
                await asyncio.sleep(min(began + _SHORTEST_ROUND_SECONDS, end) - time.monotonic())
            if number >= order.rounds and time.monotonic() >= end:
                break
        self._time_is_up = True
        return ""

    async def _round(self, number: int) -> str:
        stopped = ""
        for stage in self._stages:
            if stopped and stage.name != AFTER:  # which may find the Xid that explains the failure
                continue
            if why := await self._obstacle():
                return why
            runs = self._runs[stage.name]
            known = sightings(runs).keys()
            with self._progress.showing(stage, number):
                await self._run_stage(stage, number)
            ran = conclude(stage, [run for run in runs if run.round == number], 1, "")
            self._progress.finished(ran)
            if self._order.seconds:
                for dropped in thin(stage.name, runs, self._dropped[stage.name]):
                    await self._folder.discard(stage.name, dropped)
            if (
                number == 1
                or sightings(runs).keys() - known
                or time.monotonic() > self._saved_at + _SAVING_SECONDS
            ):
                await self._folder.save(self._result(_UNFINISHED))
                self._saved_at = time.monotonic()
            if self._order.stop_on_failure and ran.status in ("fail", "error") and not stopped:
                how = "failed" if ran.status == "fail" else "gave no verdict"
                stopped = f"it stopped when {stage.name} {how} in round {number}"
                if stage.name == BEFORE:
                    break
        return stopped

    async def _run_stage(self, stage: Stage, number: int) -> None:
        monitor, job, runs = self._monitor, self._order.job, self._runs[stage.name]
        raw = self._folder.raw(stage.name, number)
        if not stage.specs[0].check.active:
            run = Run(job=job, evidence_folder=raw)
            report = await on_demand.check(self._node, monitor, stage.specs, run, named=False)
            runs += [CheckRun(number, result) for result in report.checks]
            for spec in stage.specs:
                if record := monitor.latest(spec.name).record:
                    await self._folder.keep(raw, record)
            return
        for spec in stage.specs:
            await self._wait_for_loads()
            # Or this round would take up the last one's self-test, and report it again.
            self._node.store.put(keys.CHECKPOINT + spec.key, None)
            record = await monitor.run_once(spec, Run(job=job, evidence_folder=raw, id=self._id))
            earlier = worst(run.result.status for run in runs if run.result.name == spec.name)
            runs.append(self._drift.run_of(number, record))
            await self._folder.keep(raw, record)
            # A good round must not reopen the gate that a bad one closed.
            if not record.busy and worst([earlier, record.result.status]) == record.result.status:
                await self._tell_agent({spec.key: (spec.settings, structs.replace(record, case=None))})

    async def _obstacle(self) -> str:
        config = self._node.config
        pause, was_paused = Overrides.read(Store(config.paths.state_dir)).pause, self._paused
        self._paused = pause is not None
        if pause and not was_paused:
            return f"the node was paused {pause}"
        if not self._stages:
            return ""
        children = self._node.children("burn-in", config.slurm.timeout_seconds + config.agent.budget_seconds)
        try:
            return await self._jobs.why_not_idle(children, Run(job=self._order.job))
        except ProbeError as error:
            return f"jobs cannot be looked for: {error.finding.detail}"
        finally:
            children.close()

    async def _wait_for_loads(self) -> None:
        """A load that was stopped has been killed, but its GPU or drive is free only once it is gone."""
        leases, deadline = self._node.leases, time.monotonic() + _STOPPING_SECONDS
        loads = {spec.name for stage in self._stages for spec in stage.specs if spec.check.active}
        while (
            left := {holder.note.check for holder in leases.holders() if holder.stuck} & loads - self._stuck
        ):
            if time.monotonic() > deadline:
                self._stuck |= left
                say(f"a process of {', '.join(sorted(left))} will not end")
            await asyncio.sleep(0.1)

    def _result(self, stopped: str, finished_at: str | None = None) -> NodeResult:
        order = self._order
        short_of = "" if self._time_is_up else span(order.seconds or 0)
        stages = [
            conclude(
                stage, self._runs[stage.name], self._rounds_due, stopped, self._dropped[stage.name], short_of
            )
            for stage in order.stages
        ]
        found = [run.result for stage in stages for run in stage.runs]
        unjudged = [
            stage.name
            for stage in stages
            if not any(run.result.status in ("pass", "warn", "fail") for run in stage.runs)
        ]
        return NodeResult(
            node=order.node,
            run_id=self._id,
            job=order.job,
            started_at=iso(self._started),
            started=self._started,
            finished_at=finished_at,
            stopped=stopped if finished_at else "",
            rounds=self._rounds_due,
            for_seconds=order.seconds,
            inventory=self._inventory,
            across=[spec.name for spec in across_nodes(self._node.config)],
            status=worst(stage.status for stage in stages),
            stages=stages,
            not_covered=sorted({*results.report(found, self._id).not_covered, *unjudged} - {AFTER}),
        )
