"""When to take a step: at once when the gate changes, and as seldom as possible otherwise."""

import asyncio
import contextlib
import logging
import random
import time

from agent.config.schema import PROLOG
from agent.drain.link import Link
from agent.engine.node import Node
from agent.errors import SlurmError
from agent.events.kinds import Change, GateAnswered, JobEnded
from agent.gates.gates import Gates
from agent.gates.notices import Notices
from agent.reasons import SLURM_UNREACHABLE
from agent.state.overrides import Overrides

log = logging.getLogger(__name__)

_STEADY_SECONDS = 3600.0  # finds a drain of ours that we never heard of, such as AGENT_DOWN
_WAITING_SECONDS = 60.0
_PROLOG_SECONDS = 45.0  # how long a denied prolog may take to drain the node
_WATCH_SECONDS = 0.25  # grace, silences and drills end with no event


class Follower:
    def __init__(self, node: Node, gates: Gates, link: Link, overrides: Overrides, notices: Notices) -> None:
        self._node, self._gates, self._link = node, gates, link
        self._overrides, self._notices = overrides, notices
        self._wake = asyncio.Event()
        self._due = 0.0
        self._pause = 1.0
        self._failing = False
        self._denied_until = 0.0
        self._said = ""
        node.events.subscribe(Change, lambda _: self._on_change())
        node.events.subscribe(GateAnswered, self._on_answer)
        node.events.subscribe(JobEnded, lambda _: self._on_job_ended())

    async def follow(self) -> None:
        seen = None
        while True:
            self._wake.clear()
            slurm, decision = self._node.config.slurm, self._gates.peek(PROLOG)
            if slurm.manage:
                self._link.observe(decision)
            gist = (
                [(o.finding.marker, o.waived) for o in decision.objections if o.waived != "grace"],
                self._link.open_for() >= slurm.undrain_after_seconds,
                slurm,
                self._node.config.agent.enforce,
            )
            if gist != seen and not self._failing:
                self._due, self._pause = 0.0, 1.0
            seen = gist
            if slurm.manage and time.monotonic() >= self._due:
                await self._step()
                continue
            restless = decision.objections or self._link.episode
            wait = _WATCH_SECONDS if restless else self._due - time.monotonic()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wake.wait(), wait if slurm.manage else None)

    async def _step(self) -> None:
        try:
            step = await self._link.step()
        except Exception as error:  # whatever it was, a node must not be left unmanaged
            cause = str(error) if isinstance(error, SlurmError) else repr(error)
            if not self._failing:
                self._notices.set(SLURM_UNREACHABLE, SLURM_UNREACHABLE("slurm", cause))
            self._failing, settled = True, False
        else:
            self._notices.set(SLURM_UNREACHABLE, None)
            self._failing = False
            settled = step.move == "leave" and not self._overrides.guarded
            would_drain = not self._node.config.agent.enforce and self._gates.peek(PROLOG).objections
            if would_drain and step.why != self._said:
                log.warning("slurm: %s", step.why)
            self._said = step.why
        wait = _STEADY_SECONDS if settled and time.monotonic() > self._denied_until else self._pause
        self._pause = min(2 * self._pause, _WAITING_SECONDS)
        self._due = time.monotonic() + wait * random.uniform(0.75, 1.25)

    def _on_change(self) -> None:
        if self._node.config.slurm.manage:
            self._wake.set()
        if self._link.episode:  # a closing too brief for the loop to see still restarts the wait
            self._link.observe(self._gates.peek(PROLOG))

    def _on_answer(self, event: GateAnswered) -> None:
        if event.job and not event.admits:
            self._denied_until = time.monotonic() + _PROLOG_SECONDS
            self._look_soon()

    def _on_job_ended(self) -> None:
        self._link.retry_validate()
        if self._link.episode:
            self._look_soon()

    def _look_soon(self) -> None:
        if not self._failing:
            self._due, self._pause = min(self._due, time.monotonic() + 1), 1.0
            self._wake.set()
