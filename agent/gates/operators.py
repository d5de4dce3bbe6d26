"""What an operator can do to a node. Each action is in history, with who and why, before it is confirmed."""

import asyncio
import math
import time

from msgspec import Struct, structs

from agent.config.schema import VALIDATE, Duration, Spec
from agent.config.tables import suggestion
from agent.engine import exclusive
from agent.engine.context import Run
from agent.engine.jobs import Jobs
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.errors import UsageError
from agent.events.kinds import OperatorActed
from agent.gates import silencing, verdicts
from agent.gates.gates import Gates
from agent.gates.grace import GraceFiles
from agent.gates.holds import Holds
from agent.gates.verdicts import COLLECTIVE
from agent.state import keys
from agent.state.overrides import Overrides, Term
from checks import Clear, ProbeError

NODE = "node"  # what `clear` calls the node's own record of drains
_PROBES_SECONDS = 60.0
_LOOK_FOR_JOBS_SECONDS = 3.0


class Action(Struct, frozen=True, forbid_unknown_fields=True):
    who: str = ""
    why: str = ""
    check: str = ""
    subject: str | None = None
    seconds: Duration = 0  # 0 ends a silence or a drill
    when_idle: bool = False
    asked_at: float | None = None  # an uptime, if the request may have waited
    reason: str | None = None


class Receipt(Struct):
    message: str
    saved: bool = True
    admits: bool = True


class Operators:
    def __init__(
        self,
        node: Node,
        monitor: Monitor,
        gates: Gates,
        holds: Holds,
        overrides: Overrides,
        grace: GraceFiles,
        jobs: Jobs,
    ) -> None:
        self._node, self._monitor, self._gates = node, monitor, gates
        self._holds, self._overrides, self._grace = holds, overrides, grace
        self._jobs = jobs
        self._resuming = asyncio.Lock()
        self._next_look_for_jobs = 0.0

    async def clear(self, action: Action) -> Receipt:
        if action.check == NODE and NODE not in self._monitor:
            return await self._clear_node(action)
        if action.check == COLLECTIVE and (
            COLLECTIVE not in self._monitor or verdicts.read(self._node.store)
        ):
            return await self._done("clear", action, verdicts.clear(self._node.store, action.subject))
        if action.check not in self._monitor and (lifted := self._lift(action)):
            return await self._done("clear", action, lifted.removeprefix("; "))
        spec = self._spec(action.check)
        return await (self._clear_verdict if spec.check.active else self._clear_memory)(spec, action)

    async def silence(self, action: Action) -> Receipt:
        spec, now = self._spec(action.check), self._node.clock.now()
        findings = self._monitor.latest(spec.name).result.findings
        target = silencing.target(spec, action.reason, action.subject, findings)
        if action.seconds:
            message = silencing.start(self._overrides, target, self._term(action), now, findings)
        else:
            message = silencing.stop(self._overrides, target, now)
        return await self._done("silence", action, message)

    async def drill(self, action: Action) -> Receipt:
        term = self._overrides.drill = self._term(action) if action.seconds else None
        effect = "denies" if self._node.config.agent.enforce else "would deny but for enforce = false"
        return await self._done(
            "drill", action, f"every gate {effect}, in a drill {term}" if term else "the drill is over"
        )

    async def pause(self, action: Action) -> Receipt:
        overrides = self._overrides
        if action.when_idle and not self._node.watchers.watching and (busy := await self._why_not_idle()):
            raise UsageError(f"nothing was done: {busy}, and only a running agent can wait for that to end")
        async with self._resuming:
            renewed = overrides.stops_probes
            waits = action.when_idle and not renewed
            overrides.pause, overrides.pause_when_idle = self._term(action), action.seconds if waits else 0
            message = f"pausing {overrides.pause.waiting()}" if waits else f"paused {overrides.pause}"
            receipt = await self._done("pause", action, message)
        if waits:
            while overrides.pause_when_idle:
                await self._begin_pause_if_idle()
                await asyncio.sleep(0.1)
            if overrides.pause is None:
                raise UsageError("the node was resumed before it became idle, so it is not paused")
            receipt = Receipt(f"paused {overrides.pause}", await self._node.store.flush())
        if not renewed:
            receipt.message += await self._stop_probes()
        if busy := await self._why_not_idle():
            receipt.message += f"; but {busy} (--when-idle waits for jobs to end)"
        return receipt

    async def _why_not_idle(self) -> str:
        children = self._node.children("pause", self._node.config.agent.budget_seconds)
        try:
            return await self._jobs.why_not_idle(children, Run(background=True))
        except ProbeError as error:
            return f"cannot tell whether a job is here: {error.finding.detail}"
        finally:
            children.close()

    async def _begin_pause_if_idle(self) -> None:
        overrides, waiting = self._overrides, self._overrides.pause
        if waiting is None or time.monotonic() < self._next_look_for_jobs:
            return
        self._next_look_for_jobs = time.monotonic() + _LOOK_FOR_JOBS_SECONDS
        if not await self._why_not_idle() and overrides.pause is waiting and overrides.pause_when_idle:
            until = self._node.clock.now().later(overrides.pause_when_idle)
            overrides.pause, overrides.pause_when_idle = structs.replace(waiting, until=until), 0
            await self._done("pause", Action(waiting.who, waiting.why), f"paused {overrides.pause}")

    async def _stop_probes(self) -> str:
        """Gives the end of a message if one will not stop."""
        leases = self._node.leases
        deadline = time.monotonic() + _PROBES_SECONDS
        await exclusive.preempt(leases, None, _PROBES_SECONDS)
        await self._monitor.wait_for_probes(
            [spec.name for spec in self._node.config.passive()], _PROBES_SECONDS
        )
        # Other processes' probes too, but not one with a long lease: that is a drive's self-test.
        while any(time.monotonic() < holder.deadline < deadline for holder in leases.holders()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if stuck := sorted({holder.note.check for holder in leases.stuck()}):
            return f"; but a probe of {', '.join(stuck)} is stuck and may hold its device"
        return ""

    async def resume(self, action: Action) -> Receipt:
        async with self._resuming:
            if self._overrides.pause is None:
                return Receipt("the node is not paused")
            for spec in self._node.config.checks.values():
                self._grace.forget(spec.key)  # the node was worked on, so it starts unverified
            self._monitor.void(self._node.config.checks)
            with self._holds.despite_pause():
                answer = await self._gates.ask(VALIDATE, act=True)
            self._overrides.pause, self._overrides.pause_when_idle = None, 0
            verdict = f"validate denies: {answer.reason}" if answer.reason else "validate admits"
            receipt = await self._done("resume", action, f"resumed; {verdict}")
        receipt.admits = answer.decision.admits
        return receipt

    async def follow_pause(self) -> None:
        """Begin a pause that waits for jobs to end, or end one whose time is up."""
        pause = self._overrides.pause
        if self._overrides.pause_when_idle:
            if not self._resuming.locked():
                await self._begin_pause_if_idle()
        elif pause and self._node.clock.now().has_passed(pause.until) and not self._resuming.locked():
            await self.resume(Action("healthctl", "its time is up"))

    async def _clear_node(self, action: Action) -> Receipt:
        """The drain controller hears of the action, and forgets the drains, reboots and a `validate` owed."""
        store = self._node.store
        of_checks = {key for spec in self._node.config.checks.values() for key in keys.of_check(spec.key)}
        for key in set(store.undecodable()) - of_checks:
            store.drop_undecodable(key)
        return await self._done("clear", action, "the node's record of drains and reboots is cleared")

    async def _clear_memory(self, spec: Spec, action: Action) -> Receipt:
        if why := self._holds.blocked_reason(spec):
            raise UsageError(f"nothing was cleared, since {spec.name} cannot look now: {why}")
        await self._node.watchers.take_in()
        if spec.check.reads_kernel_log and not self._monitor.latest(spec.name).record:
            # With no agent, the log up to the request has yet to be read.
            await self._monitor.run([spec.name], Run(self._node.config.agent.budget_seconds, urgent=True))
        clear = Clear(action.subject, action.asked_at or time.monotonic())
        before, lifted = self._monitor.latest(spec.name).record, self._lift(action)
        run = Run(2 * self._node.config.agent.budget_seconds)
        applied = await self._monitor.clear(spec.name, clear, run)
        after = self._monitor.latest(self._spec(spec.name).name).result  # a reload may have removed it
        if not applied:
            problem = f"nothing was cleared, since {spec.name} could not run: {after.headline}{lifted}"
            if lifted:
                await self._done("clear", action, problem)
            raise UsageError(problem)
        self._drop_undecodable(spec, action)
        message = f"cleared {spec.name} {action.subject}" if action.subject else f"cleared {spec.name}"
        if action.subject and before and before.result.signature == after.signature:
            message += ", which changed no finding"
        receipt = await self._done(
            "clear", action, f"{message}{lifted}; now {after.status}: {after.headline}"
        )
        receipt.admits = after.status != "fail"
        return receipt

    async def _clear_verdict(self, spec: Spec, action: Action) -> Receipt:
        failures = [f for f in self._monitor.latest(spec.name).result.findings if f.status == "fail"]
        if others := sorted({f.subject for f in failures if not Clear(action.subject).covers(f.subject)}):
            raise UsageError(
                f"nothing was cleared: the verdict also concerns {', '.join(others)}; leave out --subject"
            )
        record, asked_at = self._monitor.latest(spec.name).record, action.asked_at or math.inf
        if (
            failures
            and record
            and record.at.boot_id == self._node.clock.boot_id
            and record.at.uptime > asked_at
        ):
            raise UsageError(f"nothing was cleared: {spec.name} has failed since you asked: {failures[0]}")
        self._monitor.drop_verdict(spec.name)
        self._drop_undecodable(spec, action)
        return await self._done(
            "clear", action, f"dropped the last verdict of {spec.name}{self._lift(action)}"
        )

    def _lift(self, action: Action) -> str:
        """End the leases of the check's processes that will not die. Gives the end of a message."""
        notes = self._node.leases.lift(action.check) if action.subject is None else []
        return "".join(
            f"; no longer waiting for its process ({note.process() or 'unknown'})" for note in notes
        )

    def _drop_undecodable(self, spec: Spec, action: Action) -> None:
        if action.subject is None:  # else the fact may concern other subjects
            for key in keys.of_check(spec.key):
                self._node.store.drop_undecodable(key)

    def _spec(self, name: str) -> Spec:
        checks = self._node.config.checks
        if name not in checks:
            raise UsageError(f"{name} is not an enabled check; {suggestion(name, checks)}")
        return checks[name]

    def _term(self, action: Action) -> Term:
        return Term(self._node.clock.now().later(action.seconds), action.who, action.why)

    async def _done(self, name: str, action: Action, message: str) -> Receipt:
        self._overrides.save(self._node.store)
        text = message if action.why in message else f"{action.why}: {message}"
        self._node.events.publish(OperatorActed(name, action.check, action.who, text))
        return Receipt(message, await self._node.store.flush())
