"""Which Slurm jobs are on this node, so that a check that loads it stays out of their way."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from agent.children.group import ChildGroup
from agent.engine.context import Run
from agent.engine.node import Node
from agent.errors import SlurmError
from agent.events.kinds import GateAnswered, JobAnnounced, JobEnded
from agent.state import keys
from checks.readers.jobs import running_jobs

_REMEMBERED = 500
# Without an epilog or an answer from Slurm, how long a prolog alone says that its job is here.
_ANNOUNCED_SECONDS = 600


class Jobs:
    """What the prolog and the epilog have told us, by uptime. `ask_slurm` lists the jobs allocated here."""

    def __init__(self, node: Node, ask_slurm: Callable[[ChildGroup], Awaitable[set[str]]]) -> None:
        self._node, self._ask_slurm = node, ask_slurm
        self._announced: dict[str, float] = {}
        self._finished = node.services.finished_jobs
        stored = node.store.get(keys.FINISHED_JOBS, tuple[str, dict[str, float]])
        if stored and stored[0] == node.clock.boot_id:
            self._finished.update(stored[1])
        node.events.subscribe(JobAnnounced, self._on_announced)
        node.events.subscribe(GateAnswered, self._on_answered)
        node.events.subscribe(JobEnded, self._on_ended)

    async def why_not_idle(self, children: ChildGroup, run: Run) -> str:
        """Empty if no job is here but the one that asked for the run."""
        procfs = self._node.services.paths.procfs
        has_slurmd, running = (await children.call(running_jobs, procfs, lease="jobs")).result("/proc")
        recent = {job for job, at in self._announced.items() if time.monotonic() - at < _ANNOUNCED_SECONDS}
        # At a prolog Slurm is not asked: any job that it could name must pass its own prolog first.
        if has_slurmd and not run.at_prolog and not set(running) - {run.job, *self._finished}:
            try:
                recent = await self._ask_slurm(children)
            except SlurmError as error:
                if run.background:
                    return f"cannot tell whether a job is allocated here: {error}"
        others = sorted({*running, *recent} - {run.job, *self._finished})
        return f"job {', '.join(others[:5])} is on this node" if others else ""

    def _on_announced(self, event: JobAnnounced) -> None:
        _remember(self._announced, event.job)
        if self._finished.pop(event.job, None):  # a requeued job keeps its id
            self._save()

    def _on_answered(self, event: GateAnswered) -> None:
        if event.job and not event.admits:
            self._announced.pop(event.job, None)

    def _on_ended(self, event: JobEnded) -> None:
        if event.job:
            self._announced.pop(event.job, None)
            _remember(self._finished, event.job)
            # In a moment, so that the write does not compete with the probes that the next job waits for.
            self._save(within=0.1)

    def _save(self, within: float = 0.0) -> None:
        self._node.store.put(
            keys.FINISHED_JOBS, (self._node.clock.boot_id, self._finished), urgent=not within
        )
        if within:
            asyncio.get_running_loop().call_later(within, self._node.store.write_soon)


def _remember(jobs: dict[str, float], job: str) -> None:
    jobs.pop(job, None)
    jobs[job] = time.monotonic()
    if len(jobs) > _REMEMBERED:
        del jobs[next(iter(jobs))]
