"""The latest result of every check, and the probes in flight that concurrent requests share."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from agent.children.allowance import Allowance
from agent.children.group import ChildGroup
from agent.config.schema import Spec
from agent.engine import exclusive, results, runner
from agent.engine.context import ProbeContext, Run
from agent.engine.node import Node
from agent.engine.results import Latest, Record
from agent.engine.runner import CaseBuilder, Examination
from agent.events.kinds import ConfigAdopted, JobEnded, ResultStored, Voided
from agent.state import keys
from checks import BUSY, Case, Clear
from checks.contract.judging import plain

log = logging.getLogger(__name__)

# A second probe may start, so that an event need not wait for one that began before it.
_MAX_IN_FLIGHT = 2


class _Slot(Struct):
    """One check. Probes and events are numbered in one sequence, which tells what came first."""

    spec: Spec
    required_seq: int  # of the last event; only a probe that started later gives a result that counts
    result_seq: int = -1  # of the probe that gave `record`
    record: Record | None = None
    job_seq: int = -1  # of the last job's end, if a job can change what the check looks at
    looked_seq: int = -1  # of the last quick look that found nothing changed
    doubted_seq: int = -1  # of the last event that voided another check of the same hardware
    change_seq: int = 0
    in_flight: dict[int, "asyncio.Task[Record]"] = {}
    looks: set[int] = set()  # those in flight that may end after a quick look
    clears: list[Clear] = []

    def latest(self) -> Latest:
        by_event = self.result_seq < self.required_seq
        by_job = max(self.result_seq, self.looked_seq) < self.job_seq
        return Latest(
            self.spec,
            self.record,
            by_event or by_job,
            self.change_seq,
            bool(self.in_flight),
            by_job and not by_event,
        )


class Monitor:
    """Two functions say why a check may not run now, and why a load may not; each is empty if it may.

    While `hands_off`, a check that may still run gets no reading of the hardware.
    """

    def __init__(
        self,
        node: Node,
        blocked_reason: Callable[[Spec], str],
        why_not_idle: Callable[[ChildGroup, Run], Awaitable[str]],
        hands_off: Callable[[], bool] = lambda: False,
    ) -> None:
        self._node, self._store = node, node.store
        self._blocked_reason, self._why_not_idle = blocked_reason, why_not_idle
        self._hands_off = hands_off
        self._slots: dict[str, _Slot] = {}
        self._sequence = itertools.count()
        self._last_run_id = ""
        self._closed = False
        self._configure()
        node.events.subscribe(ConfigAdopted, lambda _: self._configure())
        node.events.subscribe(Voided, self._on_voided)
        node.events.subscribe(JobEnded, lambda _: self._on_job_ended())

    def __contains__(self, name: str) -> bool:
        return name in self._slots

    def latest(self, name: str) -> Latest:
        return self._slots[name].latest()

    def all_latest(self) -> list[Latest]:
        return [slot.latest() for slot in self._slots.values()]

    @property
    def last_run_id(self) -> str:
        return self._last_run_id

    def void(self, names: Iterable[str]) -> None:
        for name in names:
            self._node.events.publish(Voided(name))

    async def run(self, names: Iterable[str], run: Run) -> dict[str, Record]:
        """Run these checks, or join their probes. One that gives nothing within the budget is left out."""
        slots = [self._slots[name] for name in names if name in self._slots]
        run.specs += [slot.spec for slot in slots]
        waits = {
            s.spec.name: asyncio.create_task(self._obtain(s.spec.name, max(s.required_seq, s.job_seq), run))
            for s in slots
        }
        try:
            if waits:
                # The margin is for storing the result of a probe that ends at the deadline.
                left = None if run.budget is None else run.deadline + 0.03 - time.monotonic()
                await asyncio.wait(waits.values(), timeout=left)
            return {name: record for name, wait in waits.items() if wait.done() and (record := wait.result())}
        finally:
            for wait in waits.values():
                wait.cancel()

    async def run_once(self, spec: Spec, run: Run) -> Record:
        """Run a check and keep nothing of it: no result, memory or watch."""
        record, memory = await self._examine(spec, run, lambda: ())
        record.memory = memory
        if spec.name not in self._slots:
            self._node.watchers.forget(spec.name)
            if not record.busy:  # else the checkpoint belongs to the run that has the resource
                self._store.put(keys.CHECKPOINT + spec.key, None)
        return record

    async def wait_for_probes(self, names: Collection[str], timeout: float | None) -> None:
        """Wait for those of these checks' probes that are in flight now."""
        probes = [probe for n in names if n in self._slots for probe in self._slots[n].in_flight.values()]
        if probes:
            await asyncio.wait(probes, timeout=timeout)

    async def clear(self, name: str, clear: Clear, run: Run) -> bool:
        """Run a passive check, handing `clear` to its judge. False if the judge did not get to apply it."""
        slot = self._slots[name]
        slot.clears.append(clear)
        self.void([name])
        await self.run([name], run)
        applied = clear not in slot.clears and slot.record is not None
        slot.clears = [other for other in slot.clears if other != clear]
        return applied

    def drop_verdict(self, name: str) -> None:
        """Forget all about an active check's runs."""
        slot = self._slots[name]
        slot.record = None
        for kind in (keys.VERDICT, keys.MEMORY, keys.STATUS):
            self._store.put(kind + slot.spec.key, None)

    def adopt(self, key: str, settings: Any, record: Record, run: Run) -> None:
        """Take a burn-in's verdict as our own, if we have that active check with the same settings."""
        for slot in self._slots.values():
            if slot.spec.check.active and (slot.spec.key, plain(slot.spec.settings)) == (key, settings):
                verdict = structs.replace(record, memory=None)
                self._store_result(slot, next(self._sequence), verdict, record.memory, run)

    def close(self) -> None:
        """Kill every child, as the last thing before the loop ends: a probe cut short is no result."""
        self._closed = True
        self._node.services.launcher.close()

    def _configure(self) -> None:
        """A check whose spec is unchanged keeps its result and its probes."""
        before, self._slots = self._slots, {}
        for name, spec in self._node.config.checks.items():
            old = before.get(name)
            if old and old.spec == spec:
                self._slots[name] = before.pop(name)
                continue
            slot = self._slots[name] = _Slot(spec, next(self._sequence))
            if spec.check.active:
                stored = self._store.get(keys.VERDICT + spec.key, Record)
                slot.record = stored and results.rated_anew(spec, stored)
            elif old and old.spec.key == spec.key:
                slot.record = old.record
        for name, slot in before.items():
            self._node.watchers.forget(name)
            for probe in slot.in_flight.values():
                probe.cancel()

    def _on_voided(self, event: Voided) -> None:
        if (slot := self._slots.get(event.check)) and not slot.spec.check.active:
            slot.required_seq = next(self._sequence)
            for other in self._slots.values():
                if set(other.spec.check.readers) & set(slot.spec.check.readers):
                    other.doubted_seq = slot.required_seq

    def _on_job_ended(self) -> None:
        """The next job must not start on a result that this one may have outdated."""
        seq = next(self._sequence)
        for slot in self._slots.values():
            if slot.spec.check.active:
                continue
            if slot.result_seq < slot.doubted_seq:  # after an Xid, say, the GPUs' memory needs a new look too
                slot.required_seq = max(slot.required_seq, slot.doubted_seq)
            if slot.spec.check.after_job:
                slot.job_seq = seq

    async def _obtain(self, name: str, required_seq: int, run: Run) -> Record | None:
        while slot := self._slots.get(name):
            may_look = self._may_look(slot, run)
            fresh = [seq for seq in slot.in_flight if seq >= required_seq]
            probe = next((slot.in_flight[seq] for seq in fresh if may_look or seq not in slot.looks), None)
            # A plugin's child is handed its memory at the start, so a second would undo the first's.
            if probe is None and len(slot.in_flight) >= (1 if slot.spec.plugin else _MAX_IN_FLIGHT):
                await asyncio.wait(slot.in_flight.values(), return_when=asyncio.FIRST_COMPLETED)
                run = structs.replace(run, readings={})  # those are older than the probe that starts now
                continue
            probe = probe or self._start_probe(slot, run, may_look)
            await asyncio.wait([probe])  # unlike awaiting it, this does not cancel it if we are cancelled
            if not probe.cancelled():  # a reload cancels it
                return probe.result()
        return None

    def _may_look(self, slot: _Slot, run: Run) -> bool:
        """Whether a quick look can do instead of a probe."""
        record = slot.record
        return bool(
            slot.spec.check.unchanged_by_job
            and record
            and record.result.status not in ("fail", "error")
            and slot.result_seq >= slot.required_seq
            and self._node.clock.now().since(record.at) < run.max_age
            and not self._blocked_reason(slot.spec)
        )

    def _start_probe(self, slot: _Slot, run: Run, look_first: bool) -> "asyncio.Task[Record]":
        seq, clears = next(self._sequence), list(slot.clears)

        async def probe_and_store() -> Record:
            if look_first:
                if await runner.is_unchanged(slot.spec, self._context(slot.spec, run)) and slot.record:
                    slot.looked_seq = max(slot.looked_seq, seq)
                    return slot.record
                slot.looks.discard(seq)
            record, memory = await self._examine(
                slot.spec, run, lambda: [c for c in clears if c in slot.clears]
            )
            has_verdict = not record.busy or any(f.status in ("warn", "fail") for f in record.result.findings)
            if seq > slot.result_seq and has_verdict and not self._closed:
                if record.case and (memory is not None or record.result.status != "error"):
                    slot.clears = [clear for clear in slot.clears if clear not in record.case.clears]
                self._store_result(slot, seq, record, memory, run)
            return record

        def forget(_: object) -> None:
            del slot.in_flight[seq]
            slot.looks.discard(seq)

        if look_first:
            slot.looks.add(seq)
        probe = slot.in_flight[seq] = asyncio.create_task(probe_and_store())
        probe.add_done_callback(forget)
        return probe

    async def _examine(
        self, spec: Spec, run: Run, clears: Callable[[], Sequence[Clear]]
    ) -> tuple[Record, Any]:
        clock = self._node.clock

        def build_case(observation: Any) -> Case[Any, Any, Any]:
            now, memory = clock.now(), self._store.get(keys.MEMORY + spec.key)
            return Case(
                spec.settings,
                observation,
                memory,
                now.wall,
                now.uptime,
                now.boot_id,
                spec.named,
                tuple(clears()),
                spec.severity,
            )

        started = time.monotonic()
        context = self._context(spec, run)
        if why := self._blocked_reason(spec):
            examination = Examination.of(BUSY("", why))
        elif spec.check.active and spec.check.active.needs_idle:
            examination = await exclusive.run_when_idle(
                context,
                lambda: self._why_not_idle(context, run),
                lambda: self._suspend_others_and_examine(spec, context, build_case),
            )
        else:
            examination = await _probe_and_judge(spec, context, build_case)
        record = results.record(spec, examination.verdict, clock.now(), time.monotonic() - started, run.id)
        # Judged before `severity`, which must not turn "did not run" into a stored pass.
        record.busy = any(finding.marker == "CHECK_ERROR[BUSY]" for finding in examination.verdict.findings)
        record.case = examination.case
        return record, examination.verdict.memory

    def _context(self, spec: Spec, run: Run) -> ProbeContext:
        """In the agent a passive probe outlasts a caller that stops waiting, since the next needs its result."""
        node, seconds = self._node, spec.timeout_seconds
        if spec.check.active:
            limit, slack = min(run.deadline, time.monotonic() + seconds), 0.0
        else:
            limit = math.inf if node.watchers.watching and spec.name in self._slots else run.deadline
            slack = max(0.0, node.config.agent.budget_seconds - seconds)
        context = ProbeContext(node.services, run, spec, Allowance(time.monotonic() + seconds, limit, slack))
        context.hands_off = self._hands_off()
        return context

    async def _suspend_others_and_examine(
        self, spec: Spec, context: ProbeContext, build_case: CaseBuilder
    ) -> Examination:
        suspends = spec.check.active.suspends if spec.check.active else ()
        async with contextlib.AsyncExitStack() as leases:
            for kind in suspends:  # as leases, so that a command's own run suspends the agent's probes too
                await leases.enter_async_context(context.lease(exclusive.suspension(kind)))
            await self.wait_for_probes(
                [n for n, slot in self._slots.items() if slot.spec.type in suspends], None
            )
            return await _probe_and_judge(spec, context, build_case)

    def _store_result(self, slot: _Slot, seq: int, record: Record, memory: Any, run: Run) -> None:
        spec, result, before = slot.spec, record.result, slot.record
        if memory is not None:
            self._store.put(keys.MEMORY + spec.key, memory)
        if spec.check.active:
            if not record.busy:  # else the checkpoint belongs to the run that has the resource
                self._store.put(keys.CHECKPOINT + spec.key, None)
            if before and before.result.status == "fail" and result.status in ("error", "skip"):
                log.warning("%s keeps its failure: %s run=%s", spec.name, result.headline, run.id)
                return  # only a run that tested the hardware can lift a failure
        if record.busy or (spec.check.active and any(f.status == "error" for f in result.findings)):
            record = results.with_earlier_faults(record, before)
            result = record.result
        if spec.check.active:
            self._store.put(keys.VERDICT + spec.key, record)
            if result.status not in ("error", "skip"):
                self._store.drop_undecodable(keys.VERDICT + spec.key)
        slot.record, slot.result_seq, self._last_run_id = record, seq, run.id
        if differs := before is None or before.result.signature != result.signature:
            slot.change_seq = next(self._sequence)
        self._node.events.publish(
            ResultStored(
                check=spec.name,
                key=spec.key,
                active=spec.check.active is not None,
                status=result.status,
                findings=result.findings,
                headline=result.headline,
                signature=result.signature,
                differs=differs,
                at=record.at,
                run_id=run.id,
                job=run.job,
            )
        )


async def _probe_and_judge(spec: Spec, context: ProbeContext, build_case: CaseBuilder) -> Examination:
    if not spec.plugin:
        return await runner.examine(spec, context, build_case)
    from agent.engine import plugins  # slow to import, and most nodes have none

    return await plugins.examine(spec, context, build_case)
