"""The latest result of every check, and the probes in flight that concurrent requests share."""

import asyncio
import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from agent import load, results, runner
from agent.burnin import lease as burn_in
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock, Moment
from agent.config.schema import Config, Spec
from agent.context import ProbeContext, Run, Services
from agent.events import Events
from agent.jobs import Jobs
from agent.results import Record
from agent.runner import Examination
from agent.state.overrides import Overrides
from agent.state.standing import Standings
from agent.state.store import Store
from checks import BUSY, Case, Clear, Finding, Reason
from checks.contract.judging import plain

log = logging.getLogger(__name__)

# A second probe may start, so that an event need not wait for one that began before it.
_MAX_FLIGHTS = 2
_LOG_LEVELS = {"fail": logging.ERROR, "error": logging.ERROR, "warn": logging.WARNING}


class Slot(Struct):
    """One check. A result counts only if its probe started after the last event: `covers >= needs`."""

    spec: Spec
    needs: int
    covers: int = -1
    record: Record | None = None
    changed: int = 0  # orders the checks by when their findings last changed, so a cause comes first
    flights: dict[int, "asyncio.Task[Record]"] = {}
    clears: list[Clear] = []


class Monitor:
    """A `live` monitor is the agent's: it watches for events. Any other serves one command."""

    def __init__(self, config: Config, store: Store, launcher: Launcher, *, live: bool, gating: bool) -> None:
        self.config, self.store = config, store
        paths, runtime = config.paths.for_checks(), config.paths.runtime
        self.clock = Clock(paths.procfs)
        self.services = Services(
            paths,
            self.clock,
            launcher,
            Leases(f"{runtime}/leases"),
            Events(paths, self.void if live else None),
            store,
            f"{store.folder}/evidence" if store.folder else "",
        )
        socket_name = config.paths.socket.rpartition("/")[2]
        self.standings = Standings(f"{runtime}/{socket_name}.grace", self.clock.boot_id, writable=gating)
        self.overrides = Overrides.load(store)
        self.jobs = Jobs(self.services)
        self.slots: dict[str, Slot] = {}
        self.notices: dict[str, Finding] = {}
        self.despite_pause = False  # for whoever holds the maintenance lease, or is ending it
        self.last_run_id = ""
        self.revision = 0  # moves whenever a record does
        self.on_void: Callable[[str], None] = lambda name: None
        self.on_change: list[Callable[[], None]] = []
        self._closed = False
        self._ticks = itertools.count()
        self.configure(config)

    def configure(self, config: Config) -> None:
        """A check whose spec is unchanged keeps its result and its probes."""
        self.config = config
        before, self.slots = self.slots, {}
        for name, spec in config.checks.items():
            old = before.get(name)
            if old and old.spec == spec:
                self.slots[name] = before.pop(name)
                continue
            slot = self.slots[name] = Slot(spec, next(self._ticks))
            if spec.check.active:
                stored = self.store.get(f"verdict/{spec.key}", Record)
                slot.record = stored and results.rated_anew(spec, stored)
            elif old and old.spec.key == spec.key:
                slot.record = old.record
        for name, slot in before.items():
            self.services.events.forget(name)
            for flight in slot.flights.values():
                flight.cancel()
        self.changed()

    def changed(self) -> None:
        self.revision += 1
        for listener in self.on_change:
            listener()

    def notice(self, reason: Reason, finding: Finding | None) -> None:
        """Raise a warning about the agent itself, or with None withdraw it."""
        if finding is None:
            self.notices.pop(reason.name, None)
        elif finding != self.notices.get(reason.name):
            self.notices[reason.name] = finding
            log.warning("%s", finding)
            self.store.log("agent", reason.name.lower(), str(finding), status=finding.status)

    def void(self, name: str) -> None:
        if (slot := self.slots.get(name)) and not slot.spec.check.active:
            slot.needs = next(self._ticks)
            self.on_void(name)

    def holds(self, now: Moment) -> list[Finding]:
        """What closes every gate, whatever the checks say."""
        burning = burn_in.held_by_another(self.services.leases)
        return [*self.overrides.holds(now), *([burn_in.denial(burning)] if burning else [])]

    def held_up(self, spec: Spec) -> str:
        """Why this check may not probe now; its result does not go stale meanwhile."""
        if self.overrides.pause and not self.despite_pause:
            return f"the node is paused {self.overrides.pause}"
        if burning := burn_in.held_by_another(self.services.leases):
            return burn_in.denial(burning).detail
        holder = self.services.leases.holder(f"suspended:{spec.type}")
        if holder and (not holder.stuck or load.may_still_run(self.services.leases)):
            return f"{holder.note.check} is running"
        return ""

    async def run(self, names: Iterable[str], run: Run) -> dict[str, Record]:
        """Run these checks, or join their probes. One that gives nothing within the budget is left out."""
        slots = [self.slots[name] for name in names if name in self.slots]
        run.specs += [slot.spec for slot in slots]
        waits = {s.spec.name: asyncio.create_task(self._obtain(s.spec.name, s.needs, run)) for s in slots}
        try:
            if waits:
                # A probe of this run ends at the deadline; the margin lets its result land.
                left = None if run.budget is None else run.started + run.budget + 0.03 - time.monotonic()
                await asyncio.wait(waits.values(), timeout=left)
            return {name: record for name, wait in waits.items() if wait.done() and (record := wait.result())}
        finally:
            for wait in waits.values():
                wait.cancel()

    async def run_once(self, spec: Spec, run: Run) -> Record:
        """Run a check that is not ours to keep: it leaves no result, memory or watch behind."""
        record, _ = await self._examine(spec, run, lambda: ())
        if spec.name not in self.slots:
            self.services.events.forget(spec.name)
            if not record.busy:  # else it belongs to the run that has the resource
                self.store.put(f"checkpoint/{spec.key}", None)
        return record

    def adopt(self, key: str, settings: Any, record: Record, run: Run) -> None:
        """Take a burn-in's verdict as our own, if we have that active check with the same settings."""
        for slot in self.slots.values():
            if slot.spec.check.active and (slot.spec.key, plain(slot.spec.settings)) == (key, settings):
                self._land(slot, next(self._ticks), record, None, run)

    def close(self) -> None:
        """Kill every child, as the last thing before the loop ends: a probe cut short is no result."""
        self._closed = True
        self.services.launcher.close()

    async def _obtain(self, name: str, needs: int, run: Run) -> Record | None:
        while slot := self.slots.get(name):
            flight = next((flight for tick, flight in slot.flights.items() if tick >= needs), None)
            # A plugin's child is handed its memory at the start, so a second would undo the first's.
            if flight is None and len(slot.flights) >= (1 if slot.spec.plugin else _MAX_FLIGHTS):
                await asyncio.wait(slot.flights.values(), return_when=asyncio.FIRST_COMPLETED)
                continue
            flight = flight or self._take_off(slot, run)
            await asyncio.wait([flight])  # which, unlike awaiting it, does not pass our cancellation on
            if not flight.cancelled():  # as it is by a reload
                return flight.result()
        return None

    def _take_off(self, slot: Slot, run: Run) -> "asyncio.Task[Record]":
        tick, clears = next(self._ticks), list(slot.clears)

        async def fly() -> Record:
            record, memory = await self._examine(
                slot.spec, run, lambda: [c for c in clears if c in slot.clears]
            )
            if tick > slot.covers and not (record.busy or self._closed):
                if record.case and (memory is not None or record.result.status != "error"):
                    slot.clears = [clear for clear in slot.clears if clear not in record.case.clears]
                self._land(slot, tick, record, memory, run)
            return record

        flight = slot.flights[tick] = asyncio.create_task(fly())
        flight.add_done_callback(lambda _: slot.flights.pop(tick))
        return flight

    async def _examine(
        self, spec: Spec, run: Run, clears: Callable[[], Sequence[Clear]]
    ) -> tuple[Record, Any]:
        def frame(observation: Any) -> Case[Any, Any, Any]:
            now, memory = self.clock.now(), self.store.get(f"memory/{spec.key}")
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
        context = ProbeContext(self.services, run, spec, run.deadline(spec.timeout_seconds))
        if why := self.held_up(spec):
            examination = Examination.of(BUSY("", why))
        elif spec.check.active and spec.check.active.needs_idle:
            examination = await load.alone(
                context,
                lambda: self.jobs.in_the_way(context, self.config.slurm),
                lambda: self._examine_after_suspended(spec, context, frame),
            )
        else:
            examination = await runner.examine(spec, context, frame)
        record = results.record(
            spec, examination.verdict, self.clock.now(), time.monotonic() - started, run.id
        )
        # Judged before `severity`, which must not turn "did not run" into a stored pass.
        record.busy = any(finding.marker == "CHECK_ERROR[BUSY]" for finding in examination.verdict.findings)
        record.case = examination.case
        return record, examination.verdict.memory

    async def _examine_after_suspended(
        self, spec: Spec, context: ProbeContext, frame: runner.Framer
    ) -> Examination:
        suspends = spec.check.active.suspends if spec.check.active else ()
        async with contextlib.AsyncExitStack() as leases:
            for kind in suspends:  # as leases, so that a command's own run suspends the agent's probes too
                await leases.enter_async_context(context.lease(f"suspended:{kind}"))
            flights = [
                f for slot in self.slots.values() if slot.spec.type in suspends for f in slot.flights.values()
            ]
            if flights:
                await asyncio.wait(flights)
            return await runner.examine(spec, context, frame)

    def _land(self, slot: Slot, tick: int, record: Record, memory: Any, run: Run) -> None:
        spec, result, before = slot.spec, record.result, slot.record
        if memory is not None:
            self.store.put(f"memory/{spec.key}", memory)
        if spec.check.active:
            self.store.put(f"checkpoint/{spec.key}", None)
            if before and before.result.status == "fail" and result.status in ("error", "skip"):
                log.warning("%s keeps its failure: %s run=%s", spec.name, result.headline, run.id)
                return  # only a run that tested the hardware can lift a failure
            self.store.put(f"verdict/{spec.key}", record)
        slot.record, slot.covers = record, tick
        self.last_run_id = run.id
        if spec.check.active and result.status == "skip":
            self.standings.forget(spec.key)  # else `required` would be met, by way of grace
        else:
            self.standings.note(spec.key, result.findings, record.at)
        if before is None or before.result.signature != result.signature:
            slot.changed = next(self._ticks)
            self._tell(spec, result, run)
        self.changed()

    def _tell(self, spec: Spec, result: results.Result, run: Run) -> None:
        job = f" job={run.job}" if run.job else ""
        level = _LOG_LEVELS.get(result.status, logging.INFO)
        log.log(level, "%s %s: %s run=%s%s", spec.name, result.status, result.headline, run.id, job)
        if self.store.get(f"status/{spec.key}") != result.signature:  # a restart is no change
            self.store.put(f"status/{spec.key}", result.signature)
            self.store.log(
                "status",
                spec.name,
                result.headline,
                status=result.status,
                run_id=run.id,
                job=run.job,
                check=spec.name,
            )
