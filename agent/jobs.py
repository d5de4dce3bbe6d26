"""Which Slurm jobs are on this node, so that a check that loads it stays out of their way."""

import os
import re
import time
from collections.abc import Callable

from agent.config.schema import SlurmTable
from agent.context import ProbeContext, Services
from agent.slurm import commands
from checks import Step

_KEY = "jobs"
_REMEMBERED = 500
# Without an epilog or an answer from Slurm, how long a prolog alone says that its job is here.
_ANNOUNCED_SECONDS = 600
_STEP_DAEMON = re.compile(rb"slurmstepd: \[(\d+)\.")


class Jobs:
    """What the prolog and the epilog have told us, by uptime."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self.on_finish: Callable[[], None] = lambda: None
        self._announced: dict[str, float] = {}
        stored = services.store.get(_KEY, tuple[str, dict[str, float]])
        if stored and stored[0] == services.clock.boot_id:
            services.finished_jobs.update(stored[1])

    def announce(self, job: str) -> None:
        _remember(self._announced, job)
        if self._services.finished_jobs.pop(job, None):  # a requeued job keeps its id
            self._save()

    def withdraw(self, job: str) -> None:
        self._announced.pop(job, None)

    def finish(self, job: str) -> None:
        self.withdraw(job)
        _remember(self._services.finished_jobs, job)
        self._save()
        self.on_finish()

    async def in_the_way(self, context: ProbeContext, slurm: SlurmTable) -> str:
        """Why the node is not idle; empty if no job is here but the one that asked."""
        run = context.run
        has_slurmd, running = (await context.call(_scan, context.paths.procfs, lease="jobs")).result("/proc")
        recent = {job for job, at in self._announced.items() if time.monotonic() - at < _ANNOUNCED_SECONDS}
        # At a prolog Slurm is not asked: any job that it could name must pass its own prolog first.
        if has_slurmd and not run.at_prolog:
            try:
                recent = await commands.jobs_here(context, slurm)
            except commands.SlurmError as error:
                if run.background:
                    return f"cannot tell whether a job is allocated here: {error}"
        others = sorted({*running, *recent} - {run.job, *context.finished_jobs()})
        return f"job {', '.join(others[:5])} is on this node" if others else ""

    def _save(self) -> None:
        self._services.store.put(_KEY, (self._services.clock.boot_id, self._services.finished_jobs))


def _remember(jobs: dict[str, float], job: str) -> None:
    jobs.pop(job, None)
    jobs[job] = round(time.monotonic(), 1)
    if len(jobs) > _REMEMBERED:
        del jobs[next(iter(jobs))]


def _scan(step: Step, procfs: str) -> tuple[bool, list[str]]:
    """Whether slurmd runs, and the jobs that have a step daemon."""
    step("process list")
    has_slurmd, jobs = False, []
    for pid in filter(str.isdigit, os.listdir(procfs)):
        try:
            with open(f"{procfs}/{pid}/comm", "rb") as file:
                name = file.read().strip()
            has_slurmd |= name == b"slurmd"
            if name == b"slurmstepd":  # reading the command line of just anyone could block
                with open(f"{procfs}/{pid}/cmdline", "rb") as file:
                    jobs += [job.decode() for job in _STEP_DAEMON.findall(file.read())[:1]]
        except OSError:
            continue
    return has_slurmd, jobs
