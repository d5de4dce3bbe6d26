"""Running a site's program for the events that it chose, one at a time, with the event on standard input."""

import asyncio
import collections
import os
import time
from collections.abc import Callable
from typing import Any

from agent.clock import iso
from agent.config.schema import PROLOG
from agent.engine.node import Node
from agent.events import kinds
from agent.gates.notices import Notices
from agent.reasons import NOTIFY_FAILED
from checks import Finding, ProbeError
from checks.contract.judging import encode
from checks.contract.programs import environment

_MOST_WAITING = 100
_PERIOD_SECONDS = 60.0
_OF_STATUS = {"fail": "failure", "warn": "warning", "error": "error"}
_OF_MOVE = {"undrain": "return", "resume": "return", "reboot": "reboot"}
_RARE = ("drain", "return", "reboot")  # these pass a queue of findings, and are the last to be dropped

Message = dict[str, Any]


class Notifier:
    def __init__(
        self,
        node: Node,
        notices: Notices,
        node_name: Callable[[], str],
        running_jobs: Callable[[], list[str]],
    ) -> None:
        self._node, self._notices = node, notices
        self._node_name, self._running_jobs = node_name, running_jobs
        self._waiting: list[Message] = []
        self._arrived = asyncio.Event()
        self._started: collections.deque[float] = collections.deque()
        self._dropped = 0
        self._told_of_drain = False
        node.events.subscribe(kinds.Event, self._on_event)

    async def run(self) -> None:
        while True:
            await self._arrived.wait()
            await self._await_turn()
            message = next((m for m in self._waiting if m["event"] in _RARE), self._waiting[0])
            self._waiting.remove(message)
            if not self._waiting:
                self._arrived.clear()
            message["dropped"], self._dropped = self._dropped, 0
            problem = await self._deliver(message)
            detail = f"[notify] command, for a {message['event']}: {problem}"
            self._notices.set(NOTIFY_FAILED, NOTIFY_FAILED("notify", detail) if problem else None)

    def _on_event(self, event: kinds.Event) -> None:
        match event:
            case kinds.FindingRaised(finding=finding):
                more = {"hardware": event.hardware, "waived": event.waived, "ended_jobs": event.ended_jobs}
                self._add(_OF_STATUS[finding.status], str(finding), event.check, finding, **more)
            case kinds.FindingGone(finding=finding):
                self._told_of_drain = False
                self._add("gone", str(finding), event.check, finding, hardware=event.hardware)
            case kinds.GateAnswered(admits=False, finding=Finding() as finding) if event.job:
                self._add("denial", str(finding), event.check, finding, jobs=[event.job])
                if event.gate == PROLOG:  # Slurm drains a node whose prolog fails
                    self._add_drain(str(finding), event.check)
            case kinds.JobStarted():
                self._told_of_drain = False
            case kinds.SlurmUpdated("drain"):
                self._add_drain(event.why, event.check)
            case kinds.SlurmUpdated(move) if move in _OF_MOVE:
                self._told_of_drain = move == "reboot"
                self._add(_OF_MOVE[move], event.why, event.check)
            case kinds.OperatorActed():
                self._add("operator", f"{event.action} by {event.who}: {event.text}", event.check)
            case kinds.ConfigAdopted():
                self._notices.set(NOTIFY_FAILED, None)

    def _add_drain(self, why: str, check: str) -> None:
        """The prolog and the agent may both drain the node, and the agent may then change the reason."""
        if not self._told_of_drain:
            self._told_of_drain = True
            self._add("drain", why, check)

    def _add(self, name: str, text: str, check: str, finding: Finding | None = None, **more: object) -> None:
        table = self._node.config.notify
        if not (table.command and name in table.events):
            return
        self._waiting.append(
            {
                "schema": 1,
                "event": name,
                "at": iso(time.time()),
                "node": self._node_name(),
                "text": f"{self._node_name()}: {text}",
                "check": check,
                "finding": finding,
                "hardware": False,
                "waived": "",
                "jobs": self._running_jobs(),
                "ended_jobs": [],
                **more,
            }
        )
        if (
            len(self._waiting) > _MOST_WAITING
        ):  # the first findings of a storm are the likeliest to be its cause
            self._waiting.remove(
                next((m for m in self._waiting[::-1] if m["event"] not in _RARE), self._waiting[0])
            )
            self._dropped += 1
        self._arrived.set()

    async def _await_turn(self) -> None:
        while len(self._started) >= self._node.config.notify.max_per_minute:
            free_at = self._started.popleft() + _PERIOD_SECONDS
            await asyncio.sleep(free_at - time.monotonic())
        self._started.append(time.monotonic())

    async def _deliver(self, message: Message) -> str:
        """What went wrong, or empty. Under the lease, a run that cannot be killed is not followed by another."""
        from checks.command.vetting import vet  # most nodes never need it

        table, env = self._node.config.notify, environment()
        if not table.command:  # a reload removed it
            return ""
        children = self._node.children("notify", table.timeout_seconds + 1)
        try:
            vetted = await children.call(vet, (table.command, env.get("PATH", os.defpath)), lease="notify")
            outcome = await children.execute(
                [vetted.result("notify"), *table.command[1:]],
                lease="notify",
                timeout=table.timeout_seconds,
                env=env,
                stdin=encode(message).decode() + "\n",
            )
        except ProbeError as error:
            return error.finding.detail
        finally:
            children.close()
        if outcome.end == "stuck":
            return "an earlier run is stuck"
        if outcome.end != "done":
            return outcome.error or f"it did not end in {table.timeout_seconds:g} s"
        # Its output may hold a webhook's address, which must not reach the report.
        return f"it exited with code {outcome.exit_code}" if outcome.exit_code else ""
