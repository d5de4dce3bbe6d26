"""What an operator can do to a node. Each action is in history, with who and why, before it is confirmed."""

import asyncio
import time

from msgspec import Struct

from agent.config.schema import VALIDATE, Duration, Spec
from agent.config.tables import suggestion
from agent.engine import exclusive
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.errors import UsageError
from agent.events.kinds import OperatorActed
from agent.gates.gates import Gates
from agent.gates.grace import GraceFiles
from agent.gates.holds import Holds
from agent.state import keys
from agent.state.overrides import Overrides, Term
from checks import Clear

NODE = "node"  # what `clear` calls the node's own record of drains
_PROBES_SECONDS = 60.0


class Action(Struct, frozen=True, forbid_unknown_fields=True):
    who: str = ""
    why: str = ""
    check: str = ""
    subject: str | None = None
    seconds: Duration = 0  # 0 ends a silence or a drill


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
    ) -> None:
        self._node, self._monitor, self._gates = node, monitor, gates
        self._holds, self._overrides, self._grace = holds, overrides, grace
        self._resuming = asyncio.Lock()

    async def clear(self, action: Action) -> Receipt:
        if action.check == NODE and NODE not in self._monitor:
            return await self._clear_node(action)
        spec = self._spec(action.check)
        return await (self._clear_verdict if spec.check.active else self._clear_memory)(spec, action)

    async def silence(self, action: Action) -> Receipt:
        self._spec(action.check)
        overrides, now = self._overrides, self._node.clock.now()
        overrides.silences = {n: t for n, t in overrides.silences.items() if overrides.silenced(n, now)}
        if not action.seconds:
            overrides.silences.pop(action.check, None)
            return await self._done("silence", action, f"{action.check} can deny again")
        term = overrides.silences[action.check] = self._term(action)
        return await self._done("silence", action, f"{action.check} is silenced {term}")

    async def drill(self, action: Action) -> Receipt:
        term = self._overrides.drill = self._term(action) if action.seconds else None
        return await self._done(
            "drill", action, f"every gate denies, in a drill {term}" if term else "the drill is over"
        )

    async def pause(self, action: Action) -> Receipt:
        leases = self._node.leases
        async with self._resuming:
            renewed = self._overrides.pause is not None
            term = self._overrides.pause = self._term(action)
            receipt = await self._done("pause", action, f"paused {term}")
        if renewed:
            return receipt
        deadline = time.monotonic() + _PROBES_SECONDS
        await exclusive.preempt(leases, None, _PROBES_SECONDS)
        await self._monitor.wait_for_probes(
            [spec.name for spec in self._node.config.passive()], _PROBES_SECONDS
        )
        # Other processes' probes too, but not one with a long lease: that is a drive's self-test.
        while any(time.monotonic() < holder.deadline < deadline for holder in leases.holders()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if stuck := sorted({holder.note.check for holder in leases.stuck()}):
            receipt.message += f"; but a probe of {', '.join(stuck)} is stuck and may hold its device"
        return receipt

    async def resume(self, action: Action) -> Receipt:
        async with self._resuming:
            if self._overrides.pause is None:
                return Receipt("the node is not paused")
            for spec in self._node.config.checks.values():
                self._grace.forget(spec.key)  # the node was worked on, so it starts unverified
            self._monitor.void(self._node.config.checks)
            with self._holds.despite_pause():
                answer = await self._gates.ask(VALIDATE, act=True)
            self._overrides.pause = None
            verdict = f"validate denies: {answer.reason}" if answer.reason else "validate admits"
            receipt = await self._done("resume", action, f"resumed; {verdict}")
        receipt.admits = answer.decision.admits
        return receipt

    async def end_overdue_pause(self) -> None:
        pause = self._overrides.pause
        if pause and self._node.clock.now().has_passed(pause.until) and not self._resuming.locked():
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
        before = self._monitor.latest(spec.name).record
        run = Run(2 * self._node.config.agent.budget_seconds)
        applied = await self._monitor.clear(spec.name, Clear(action.subject), run)
        after = self._monitor.latest(self._spec(spec.name).name).result  # a reload may have removed it
        if not applied:
            raise UsageError(f"nothing was cleared, since {spec.name} could not run: {after.headline}")
        self._drop_undecodable(spec, action)
        message = f"cleared {spec.name} {action.subject}" if action.subject else f"cleared {spec.name}"
        if action.subject and before and before.result.signature == after.signature:
            message += ", which changed no finding"
        receipt = await self._done("clear", action, f"{message}; now {after.status}: {after.headline}")
        receipt.admits = after.status != "fail"
        return receipt

    async def _clear_verdict(self, spec: Spec, action: Action) -> Receipt:
        failures = [f for f in self._monitor.latest(spec.name).result.findings if f.status == "fail"]
        if others := sorted({f.subject for f in failures if not Clear(action.subject).covers(f.subject)}):
            raise UsageError(
                f"nothing was cleared: the verdict also concerns {', '.join(others)}; leave out --subject"
            )
        self._monitor.drop_verdict(spec.name)
        self._drop_undecodable(spec, action)
        return await self._done("clear", action, f"dropped the last verdict of {spec.name}")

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
