"""Keeping the folder's record of the jobs and Slurm's queue in step, whenever either side is cut off."""

import asyncio
import time
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeVar

from agent.config.hostlist import compress
from agent.errors import SlurmError, UsageError
from agent.reasons import DRAINED, QUEUED
from agent.tasks import in_thread
from agent.text import DRAIN_PREFIX, span
from agent.tools.accept.folder import LOG_FILE, Folder, last_line
from agent.tools.accept.jobs import Job, Options, Outcome
from agent.tools.accept.planning import Work, is_broken_off
from agent.tools.accept.queue import Listed, Queue
from agent.tools.burnin.progress import say
from checks import Finding

P = ParamSpec("P")
T = TypeVar("T")

_FOLDER_SECONDS = 120.0
# By default Slurm sends KILL after 30 s, and gives up on a process 60 s later.
_CANCEL_SECONDS = 180.0
_NODES_SECONDS = 20.0  # between two listings of the nodes while a job waits


async def on_disk(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """The folder may lie on the very share that is being tested."""
    try:
        return await asyncio.wait_for(in_thread(function, *args, **kwargs), _FOLDER_SECONDS)
    except asyncio.TimeoutError:
        raise UsageError(f"the acceptance's folder gave no answer in {_FOLDER_SECONDS:.0f} s") from None


class Tracker:
    def __init__(
        self, folder: Folder, queue: Queue, acceptance_id: str, wait: float, *, drains: bool
    ) -> None:
        self.jobs: list[Job] = []
        self.outcomes: dict[int, Outcome] = {}
        # Left out for the rest of this run, so that a node that comes and goes cannot keep it going for ever.
        self._aside: dict[str, Finding] = {}
        self.strays: list[Listed] = []  # jobs that bear our name, and should be gone
        self._folder, self._queue, self._wait, self._drains = folder, queue, wait, drains
        self._prefix = f"accept-{acceptance_id}-"
        self._out: dict[str, str] = {}  # Slurm's reason for each node that is drained or down
        self._nodes_seen = -_NODES_SECONDS
        self._since: dict[int, tuple[str, float]] = {}  # each job's state, and when we first saw it

    @property
    def live(self) -> list[Job]:
        return [job for job in self.jobs if not job.ended]

    @property
    def unavailable(self) -> dict[str, Finding]:
        return self._aside | self._drained()

    async def load(self) -> None:
        self.jobs = await on_disk(self._folder.jobs)
        for job in self.jobs:
            if job.ended:
                await self._read_result(job)

    async def save(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            await on_disk(self._folder.save_job, job)

    async def look_at_nodes(self) -> None:
        states = await self._queue.nodes()
        self._out = {node: state.reason for node, state in states.items() if state.is_out}
        self._nodes_seen = time.monotonic()

    async def submit(self, work: Work, options: Options) -> None:
        job = Job(
            number=self.jobs[-1].number + 1 if self.jobs else 1,
            test=work.step.test,
            group=work.group,
            seconds=work.seconds,
            scopes=work.step.scopes,
            options=options,
        )
        self.jobs.append(job)
        self._aside |= self._drained()
        await self.save([job])
        try:
            job.id = await self._queue.submit(job, self._name(job), self._folder.of(job))
        except SlurmError as error:
            raise SlurmError(f"{job.test} on {compress(job.group.nodes)}: {error}") from None
        await self.save([job])
        say(f"{self._title(job)}: submitted")

    async def poll(self, *, release: bool = True) -> None:
        listed = await self._queue.listed(self._prefix)
        by_name: dict[str, list[Listed]] = {}
        for each in listed:
            by_name.setdefault(each.name, []).append(each)
        seen = {
            job.number: next(
                (each for each in by_name.get(self._name(job), ()) if job.id in (None, each.id)), None
            )
            for job in self.live
        }
        ended = any(not each or each.ended for each in seen.values())
        waiting = any(each and each.state == "PENDING" for each in seen.values())
        if ended or (waiting and time.monotonic() > self._nodes_seen + _NODES_SECONDS):
            await self.look_at_nodes()
        for job in self.live:
            await self._follow(job, seen[job.number])
        wanted = {job.id for job in self.live if not job.withdrawn}
        self.strays = [each for each in listed if not each.ended and each.id not in wanted]
        if cancel := [each.id for each in self.strays if each.state != "COMPLETING"]:
            await self._queue.cancel(cancel)
        held = [job for job in self.live if job.id and not (job.released or job.withdrawn)]
        if held and release:
            await self._release(held, seen)

    async def withdraw(self, job: Job, why: str) -> None:
        """The next poll cancels it. It stays live until Slurm shows that it is gone."""
        job.withdrawn = True
        self._since.pop(job.number, None)
        await self.save([job])
        say(f"{self._title(job)}: cancelling it, since {why}")

    async def _release(self, jobs: list[Job], seen: dict[int, Listed | None]) -> None:
        # One that is no longer held was released just before an earlier run was killed.
        states = [each for job in jobs if (each := seen[job.number])]
        if ids := [each.id for each in states if each.state == "PENDING"]:
            await self._queue.release(ids)
        for job in jobs:
            job.released = True
        await self.save(jobs)

    async def _follow(self, job: Job, seen: Listed | None) -> None:
        state, now = seen.state if seen else "", time.monotonic()
        first_look = self._since.get(job.number, ("?",))[0] != state
        if first_look:
            self._since[job.number] = state, now
        waited = now - self._since[job.number][1]
        if seen and not job.id:
            job.id = seen.id
            await self.save([job])
            say(f"{self._title(job)}: found in the queue")
        if not seen:
            # slurmctld may yet get to a request that timed out. If it does later still, that job is a stray.
            if job.id or not first_look:
                job.withdrawn |= not job.id
                await self._end(job, "GONE")
        elif seen.ended:
            await self._end(job, state)
        elif job.withdrawn or state == "COMPLETING":
            # An epilog that tests the nodes can take longer than a cancel does.
            if waited > (_CANCEL_SECONDS if job.withdrawn else max(_CANCEL_SECONDS, self._wait)):
                self._set_aside(job, f"job {job.id} has been {state} for {span(waited)}, and will not end")
                await self._end(job, state)
        elif state == "PENDING" and (out := self._out.keys() & set(job.group.nodes)):
            self._aside |= self._drained()
            await self.withdraw(job, f"{compress(out)} is drained or down")
        elif state != "RUNNING" and waited > self._wait:
            why = f"job {job.id} was {state} for {span(waited)} ({seen.reason})"
            self._set_aside(job, why)
            await self.withdraw(job, why)

    def _drained(self) -> dict[str, Finding]:
        action = (
            "Remove the cause. If the node stays out, run scontrol update NodeName={} State=RESUME. "
            "Then run the same healthctl accept command again."
        )
        return {
            node: DRAINED(node, f"Slurm has {node} drained or down: {why}", action=action.format(node))
            for node, why in self._out.items()
        }

    def _set_aside(self, job: Job, why: str) -> None:
        action = (
            "See what squeue and sinfo show for the node, then run the same healthctl accept command again. "
            "--wait gives a job longer, and --sbatch a reservation."
        )
        for node in job.group.nodes:
            self._aside.setdefault(node, QUEUED(node, f"{job.test} got no turn: {why}", action=action))

    async def _end(self, job: Job, state: str) -> None:
        outcome = await self._read_result(job)
        for node in sorted(outcome.at_fault) if outcome and self._drains else ():
            await self._drain(node, job)
        job.ended = state
        if not (outcome and outcome.finished):
            job.last_words = await on_disk(last_line, self._folder.of(job) / LOG_FILE)
        out = {node: self._out[node] for node in job.group.nodes if node in self._out}
        if not job.withdrawn and is_broken_off(job, outcome, out):
            job.withdrawn, job.dropped = True, out if outcome else {}
            self._aside |= self._drained()
        await self.save([job])
        if job.id:
            say(f"{self._title(job)}: {_verdict(job, outcome)}")

    async def _drain(self, node: str, job: Job) -> None:
        # Someone else's reason stays. The agent would lift one of its own.
        if node not in job.void_for and self._out.get(node, DRAIN_PREFIX).startswith(DRAIN_PREFIX):
            try:
                await self._queue.drain(node, f"acceptance failed: {job.test} in {self._folder.path}")
            except SlurmError as error:
                say(f"{node} failed, but could not be drained: {error}")

    async def _read_result(self, job: Job) -> Outcome | None:
        if outcome := await on_disk(self._folder.outcome, job):
            self.outcomes[job.number] = outcome
        return outcome

    def _name(self, job: Job) -> str:
        return f"{self._prefix}{job.number}"

    def _title(self, job: Job) -> str:
        known = f", job {job.id}" if job.id else ""
        return f"[{job.test.phase}] {job.test.name} on {compress(job.group.nodes)}{known}"


def _verdict(job: Job, outcome: Outcome | None) -> str:
    if not (outcome and outcome.finished):
        return f"ended as {job.ended}, with no verdict"
    by_cause: dict[str, list[str]] = {}
    for node, why in outcome.stopped.items():
        by_cause.setdefault(why, []).append(node)
    return "; ".join(f"stops {compress(nodes)}: {why}" for why, nodes in by_cause.items()) or "passed"
