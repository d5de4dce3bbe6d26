"""Telling a job of the failure under it, or of why its prolog turned it away.

The job's AdminComment is also how its nodes know what has been said already. Slurm cannot add to a comment in
one step, so each node reads, writes and reads again.
"""

import asyncio
import contextlib
import logging
import math
import random
import re
from collections.abc import Callable

from msgspec import Struct, field

from agent.children.group import ChildGroup
from agent.config.schema import PROLOG, SlurmTable
from agent.drain import jobs
from agent.engine.node import Node
from agent.errors import SlurmError
from agent.events.kinds import FindingRaised, GateAnswered, JobHit
from agent.gates.brief import brief
from agent.tasks import Tasks
from agent.text import one_line
from checks import Finding

log = logging.getLogger(__name__)

_OURS = re.compile(r"healthctl: (\S+?)(?: turned the job away)?: (\w+\[\w+\])")
_MOST_LINES, _MOST_OF_A_NODE, _MOST_OF_A_REASON = 8, 2, 3
_MOST_BYTES = 160
_MOST_WAITING = 200
_DENIAL_SECONDS = 3.0  # how long a denial waits. Once the prolog has failed, there is no srun to tell
_SHARED_SECONDS = 5.0  # over which the nodes in a shared outage spread their first question
_TURN_SECONDS = 0.2
_VERIFY_SECONDS = 1.0
_RETRY_SECONDS = (5.0, 30.0, 120.0)
_WRITES = 4


class _Message(Struct):
    job: str
    node: str
    finding: Finding
    denied: bool
    sent: bool = False
    tried: asyncio.Event = field(default_factory=asyncio.Event)

    def __str__(self) -> str:
        what = " turned the job away" if self.denied else ""
        return f"healthctl: {self.node}{what}: {one_line(str(brief(self.finding)))[:_MOST_BYTES]}"


def is_news(comment: str, node: str, finding: Finding) -> bool:
    """What many nodes have at once is said by the first few, or by the first alone if it is not a node's own."""
    said = _OURS.findall(comment)
    alike = _MOST_OF_A_REASON if finding.scope == "node" else 1
    return (
        (node, finding.marker) not in said
        and len(said) < _MOST_LINES
        and sum(other == node for other, _ in said) < _MOST_OF_A_NODE
        and sum(marker == finding.marker for _, marker in said) < alike
    )


def turn(size: int) -> float:
    """Seconds to wait. About one of a job's nodes gets no wait, and each further step has twice as many."""
    return _TURN_SECONDS * math.log2(random.randint(1, max(1, size)))


class Teller:
    """`table` gives `[slurm]`, with the node's name filled in."""

    def __init__(self, node: Node, table: Callable[[], SlurmTable]) -> None:
        self._node, self._table = node, table
        self._tasks = Tasks()
        self._waiting: dict[tuple[str, str], _Message] = {}
        self._writing = asyncio.Lock()

    def follow(self, *, failures: bool) -> None:
        self._node.events.subscribe(GateAnswered, self._on_answer)
        if failures:
            self._node.events.subscribe(FindingRaised, lambda event: self._on_failure(event, event.jobs))
            self._node.events.subscribe(JobHit, lambda event: self._on_failure(event, [event.job]))

    async def settle(self, job: str | None) -> None:
        """Wait a moment for a denied job to be told why. For any other job, this returns at once."""
        if denials := [m for m in self._waiting.values() if m.job == job and m.denied]:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(denials[-1].tried.wait(), _DENIAL_SECONDS)

    def stop(self) -> None:
        self._tasks.cancel()

    def _on_answer(self, event: GateAnswered) -> None:
        if event.job and event.gate == PROLOG and event.finding and not event.admits:
            self._start(event.job, event.finding, denied=True)

    def _on_failure(self, event: FindingRaised | JobHit, hit: list[str]) -> None:
        # Grace is for jobs yet to start. Any other waiver says that the site does not believe the finding.
        if event.finding.status == "fail" and event.waived in ("", "grace"):
            for job in hit:
                self._start(job, event.finding, denied=False)

    def _start(self, job: str, finding: Finding, *, denied: bool) -> None:
        config, key = self._node.config, (job, finding.marker)
        wanted = config.slurm.manage and config.agent.enforce and job.isdecimal()
        if wanted and key not in self._waiting and len(self._waiting) < _MOST_WAITING:
            message = self._waiting[key] = _Message(job, self._table().node_name(), finding, denied)
            self._tasks.start(self._keep_trying(message)).add_done_callback(lambda _: self._waiting.pop(key))

    async def _keep_trying(self, message: _Message) -> None:
        if message.finding.scope != "node" and not message.denied:
            await asyncio.sleep(random.uniform(0, _SHARED_SECONDS))
        for wait in (*_RETRY_SECONDS, None):
            try:
                await self._tell(message)
                return
            except SlurmError as error:
                if wait is None or "already" in str(error):  # finished, or completing
                    log.warning("job %s was not told of %s: %s", message.job, message.finding.marker, error)
                    return
            finally:
                message.tried.set()
            await asyncio.sleep(wait * random.uniform(0.5, 1.5))

    async def _tell(self, message: _Message) -> None:
        for _ in range(_WRITES):
            async with self._writing:
                job = await self._unaware_job(message)
                if job and (wait := turn(job.size)):
                    await asyncio.sleep(wait)
                    job = await self._unaware_job(message)
                if not job:
                    return
                await self._write(job, message)
            message.tried.set()
            if job.size == 1:
                return
            # Another node may have read the comment before we wrote, and written after.
            await asyncio.sleep(_VERIFY_SECONDS * random.uniform(1, 2))

    async def _write(self, job: jobs.Job, message: _Message) -> None:
        comment = "; ".join(filter(None, [job.admin_comment, str(message)]))
        await jobs.set_admin_comment(self._children(), self._table(), job, comment)
        if not message.sent:
            message.sent = True
            log.info("told job %s of %s", job.id, message.finding.marker)
            with contextlib.suppress(SlurmError):  # a job that waits in the queue has nobody listening
                await jobs.notify(self._children(), self._table(), job, str(message))

    async def _unaware_job(self, message: _Message) -> jobs.Job | None:
        for job in await jobs.read(self._children(), self._table(), message.job):
            if (
                job.id == message.job
                and not job.has_ended
                and is_news(job.admin_comment, message.node, message.finding)
            ):
                return job
        return None

    def _children(self) -> ChildGroup:
        return self._node.children("slurm", self._node.config.slurm.timeout_seconds + 1)
