"""Which jobs run on the node, from their prologs and epilogs, and from a look at its processes."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Awaitable, Callable

from agent.children.group import ChildGroup
from agent.config.schema import PROLOG
from agent.engine.node import Node
from agent.errors import SlurmError
from agent.events.kinds import FindingRaised, GateAnswered, JobEnded, JobFound, JobLeft, JobStarted
from agent.state import keys
from checks import ProbeError
from checks.readers.jobs import running_jobs

_MOST_RUNNING = 500
_MOST_ENDED = 64
_LOOK_SECONDS = 300.0
_LEAST_LOOK_SECONDS = 5.0  # between two looks, however many failures are raised
_STARTING_SECONDS = 60.0  # after its prolog, a job need not have a step yet


class RunningJobs:
    """`ask_slurm` lists the jobs allocated here."""

    def __init__(self, node: Node, ask_slurm: Callable[[ChildGroup], Awaitable[set[str]]]) -> None:
        self._node, self._ask_slurm = node, ask_slurm
        boot_id, stored = node.store.get(keys.RUNNING_JOBS, tuple[str, dict[str, float]]) or ("", {})
        self._running = stored if boot_id == node.clock.boot_id else {}  # to the uptime of its start
        self._lost_in_reboot = [job for job in stored if job not in self._running]
        self._may_miss_epilog = set(self._running)  # it may have run while we were down
        self._has_epilog = False
        self._ended: collections.deque[tuple[str, float]] = collections.deque(maxlen=_MOST_ENDED)
        self._look_now = asyncio.Event()
        node.events.subscribe(GateAnswered, self._on_answer)
        node.events.subscribe(JobEnded, self._on_epilog)
        node.events.subscribe(FindingRaised, self._on_finding)

    def running(self) -> list[str]:
        return list(self._running)

    def ended_since(self, uptime: float) -> list[str]:
        return [job for job, at in self._ended if at >= uptime and job not in self._running]

    async def watch(self) -> None:
        """Make up for a prolog or an epilog that is not installed, or that found no agent."""
        for job in self._lost_in_reboot:
            self._leave(job, "reboot")
        while True:
            self._look_now.clear()
            with contextlib.suppress(ProbeError, SlurmError):
                await self.look()
            await asyncio.sleep(_LEAST_LOOK_SECONDS)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._look_now.wait(), _LOOK_SECONDS)

    async def look(self) -> None:
        node, began = self._node, time.monotonic()
        children = node.children("jobs", 2 * node.config.slurm.timeout_seconds)
        outcome = await children.call(running_jobs, node.services.paths.procfs, lease="jobs")
        _, with_steps = outcome.result("/proc")
        # A job's step daemons can outlive its epilog.
        for job in sorted({*with_steps} - {*self._running, *node.services.finished_jobs}):
            self._enter(job)
            self._may_miss_epilog.add(job)
            node.events.publish(JobFound(job))
        unsure = {
            job
            for job, started in self._running.items()
            if job not in with_steps
            and (
                job in self._may_miss_epilog or (not self._has_epilog and began - started > _STARTING_SECONDS)
            )
        }
        if unsure:  # an allocation can be without a step, which only Slurm knows
            for job in unsure - await self._ask_slurm(children):
                if self._running.get(job, began) < began:
                    self._leave(job, "unseen")
            self._may_miss_epilog -= unsure

    def _on_answer(self, event: GateAnswered) -> None:
        if event.job and event.admits and event.gate == PROLOG and event.job not in self._running:
            self._enter(event.job)
            self._node.events.publish(JobStarted(event.job))

    def _on_epilog(self, event: JobEnded) -> None:
        if event.job:
            self._has_epilog = True
            if event.job in self._running:
                self._ended.append((event.job, time.monotonic()))
            self._leave(event.job, "epilog")

    def _on_finding(self, event: FindingRaised) -> None:
        if event.finding.status == "fail":
            self._look_now.set()

    def _enter(self, job: str) -> None:
        self._running[job] = int(time.monotonic())
        if len(self._running) > _MOST_RUNNING:
            del self._running[next(iter(self._running))]
        self._save()

    def _leave(self, job: str, how: str) -> None:
        self._running.pop(job, None)
        self._may_miss_epilog.discard(job)
        self._save()
        self._node.events.publish(JobLeft(job, how))

    def _save(self) -> None:
        value = (self._node.clock.boot_id, self._running) if self._running else None
        self._node.store.put(keys.RUNNING_JOBS, value, urgent=False)
