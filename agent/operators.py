"""What an operator can do to a node. Each action is in history, with who and why, before it is confirmed."""

import asyncio
import logging
import time

from msgspec import Struct

from agent import load
from agent.config.schema import Duration
from agent.config.tables import suggestion
from agent.context import Run
from agent.errors import UsageError
from agent.gates import Gates
from agent.monitor import Slot
from agent.state.overrides import NODE_RECORD, Term
from agent.text import printable
from checks import Clear

log = logging.getLogger(__name__)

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
    def __init__(self, gates: Gates) -> None:
        self._gates, self._monitor = gates, gates.monitor
        self._resuming = asyncio.Lock()

    async def clear(self, action: Action) -> Receipt:
        monitor = self._monitor
        if action.check == NODE and NODE not in monitor.slots:
            monitor.overrides.repeat_offender = ""
            monitor.store.put(NODE_RECORD, None)
            return await self._done("clear", action, "the node's record of drains and reboots is cleared")
        slot = self._slot(action.check)
        what = f"{action.check} {action.subject}" if action.subject else action.check
        if slot.spec.check.active:
            return await self._clear_verdict(slot, action)
        if why := monitor.held_up(slot.spec):
            raise UsageError(f"nothing was cleared, since {action.check} cannot look now: {why}")
        before = slot.record.result if slot.record else None
        clear = Clear(action.subject)
        slot.clears.append(clear)
        monitor.void(action.check)
        await monitor.run([action.check], Run(2 * monitor.config.agent.budget_seconds))
        if clear in slot.clears or not slot.record:
            slot.clears = [other for other in slot.clears if other != clear]
            cause = slot.record.result.headline if slot.record else "no result"
            raise UsageError(f"nothing was cleared, since {action.check} could not run: {cause}")
        after = slot.record.result
        message = f"cleared {what}"
        if action.subject and before and before.signature == after.signature:
            message = f"cleared {what}, which changed no finding"
        receipt = await self._done("clear", action, f"{message}; now {after.status}: {after.headline}")
        receipt.admits = after.status != "fail"
        return receipt

    async def silence(self, action: Action) -> Receipt:
        self._slot(action.check)
        overrides, now = self._monitor.overrides, self._monitor.clock.now()
        overrides.silences = {n: t for n, t in overrides.silences.items() if overrides.silenced(n, now)}
        if not action.seconds:
            overrides.silences.pop(action.check, None)
            return await self._done("silence", action, f"{action.check} can deny again")
        term = overrides.silences[action.check] = self._term(action)
        return await self._done("silence", action, f"{action.check} is silenced {term}")

    async def drill(self, action: Action) -> Receipt:
        term = self._monitor.overrides.drill = self._term(action) if action.seconds else None
        return await self._done(
            "drill", action, f"every gate denies, in a drill {term}" if term else "the drill is over"
        )

    async def pause(self, action: Action) -> Receipt:
        monitor, leases = self._monitor, self._monitor.services.leases
        async with self._resuming:
            renewed = monitor.overrides.pause is not None
            term = monitor.overrides.pause = self._term(action)
            receipt = await self._done("pause", action, f"paused {term}")
        if renewed:
            return receipt
        deadline = time.monotonic() + _PROBES_SECONDS
        await load.make_way(leases, None, _PROBES_SECONDS)
        passive = [
            f for slot in monitor.slots.values() if not slot.spec.check.active for f in slot.flights.values()
        ]
        if passive:
            await asyncio.wait(passive, timeout=_PROBES_SECONDS)
        # Other processes' probes too. A long lease is a self-test, which is the drive's own affair.
        while any(time.monotonic() < holder.deadline < deadline for holder in leases.holders()):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        if stuck := sorted({holder.note.check for holder in leases.stuck()}):
            receipt.message += f"; but a probe of {', '.join(stuck)} is stuck and may hold its device"
        return receipt

    async def resume(self, action: Action) -> Receipt:
        monitor = self._monitor
        async with self._resuming:
            if monitor.overrides.pause is None:
                return Receipt("the node is not paused")
            for name, slot in monitor.slots.items():
                monitor.standings.forget(slot.spec.key)  # the node was worked on, so it starts unverified
                monitor.void(name)
            monitor.despite_pause = True
            try:
                answer = await self._gates.ask("validate", act=True)
            finally:
                monitor.despite_pause = False
            monitor.overrides.pause = None
            verdict = f"validate denies: {answer.reason}" if answer.reason else "validate admits"
            receipt = await self._done("resume", action, f"resumed; {verdict}")
        receipt.admits = answer.decision.admits
        return receipt

    async def end_overdue_pause(self) -> None:
        pause = self._monitor.overrides.pause
        if pause and self._monitor.clock.now().has_passed(pause.until) and not self._resuming.locked():
            await self.resume(Action("healthctl", "its time is up"))

    async def _clear_verdict(self, slot: Slot, action: Action) -> Receipt:
        result = slot.record.result if slot.record else None
        failures = [f for f in result.findings if f.status == "fail"] if result else []
        if others := sorted({f.subject for f in failures if not Clear(action.subject).covers(f.subject)}):
            raise UsageError(
                f"nothing was cleared: the verdict also concerns {', '.join(others)}; leave out --subject"
            )
        slot.record = None
        for kind in ("verdict", "memory", "status"):
            self._monitor.store.put(f"{kind}/{slot.spec.key}", None)
        return await self._done("clear", action, f"dropped the last verdict of {action.check}")

    def _slot(self, name: str) -> Slot:
        slots = self._monitor.slots
        if name not in slots:
            raise UsageError(f"{name} is not an enabled check; {suggestion(name, slots)}")
        return slots[name]

    def _term(self, action: Action) -> Term:
        return Term(self._monitor.clock.now().later(action.seconds), action.who, action.why)

    async def _done(self, name: str, action: Action, message: str) -> Receipt:
        monitor = self._monitor
        monitor.overrides.save(monitor.store)
        text = message if action.why in message else f"{action.why}: {message}"
        monitor.store.log("operator", name, text, who=printable(action.who), check=action.check)
        log.info("%s by %s: %s", name, action.who, text)
        monitor.changed()
        return Receipt(message, await monitor.store.flush())
