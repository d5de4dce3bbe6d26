"""The shared NVML reading, and the job behind each process that holds a GPU."""

import time

from msgspec import Struct

from checks import Context, Outcome, Step
from checks.gpu.settings import Settings
from checks.readers.jobs import job_of
from checks.readers.nvml import Gpus, last_gpus, observe_gpus
from checks.readers.nvml.use import processes_if_sound
from checks.rules.gpus import readable


class Observation(Struct):
    gpus: Gpus
    jobs: Outcome[dict[int, str]] | None = None  # by pid; looked up only once some job has finished
    finished: dict[str, float] = {}  # of those jobs, the uptime at which each ended


class Processes(Struct):
    pids: list[int]
    procfs: str


async def probe(context: Context, settings: Settings) -> Observation:
    gpus = await observe_gpus(context)
    pids = sorted({pid for gpu in readable(gpus) for pid in gpu.pids or ()})
    if not (pids and context.finished_jobs()):
        return Observation(gpus)
    # Apart from NVML's child, or a process stuck on its own memory would make a GPU look hung.
    jobs = await context.call(find_jobs, Processes(pids, context.paths.procfs), lease="gpu-jobs")
    finished = context.finished_jobs()
    return Observation(gpus, jobs, {j: finished[j] for j in (jobs.value or {}).values() if j in finished})


async def unchanged_by_job(context: Context, settings: Settings) -> bool:
    """Whether every GPU still answers, needs no recovery and has no process that would count as left over."""
    if (before := last_gpus(context)) is None:
        return False
    pids = await processes_if_sound(context, before) if (before := settings.select(before)) else []
    if not pids:
        return pids is not None
    jobs = await context.call(find_jobs, Processes(pids, context.paths.procfs), lease="gpu-jobs")
    finished, overdue = context.finished_jobs(), time.monotonic() - settings.leftover_grace_seconds
    left = [job for job in (jobs.value or {}).values() if job in finished and finished[job] <= overdue]
    return jobs.end == "done" and not left


def find_jobs(step: Step, processes: Processes) -> dict[int, str]:
    jobs: dict[int, str] = {}
    for pid in processes.pids:
        step(f"find the job of pid {pid}", jobs)
        if job := job_of(pid, processes.procfs):
            jobs[pid] = job
    return jobs
