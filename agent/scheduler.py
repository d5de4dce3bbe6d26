"""When checks run unasked: passive ones on their interval and on events, active ones when the node is idle."""

import asyncio
import collections
import math
import os
import time
import zlib
from collections.abc import Collection

from agent import memory
from agent.context import Run
from agent.monitor import Monitor, Slot
from agent.tasks import Tasks

_STORM_RUNS, _STORM_SECONDS = 10, 2.0  # more runs than this for events, and they are spaced out
_ACTIVE_TICK_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 300.0, 6 * 3600.0


def next_due(interval: float, now: float, phase: float) -> float:
    """The next multiple of `interval` after `now`, shifted by this node's share of it."""
    return (math.floor(now / interval - phase) + 1 + phase) * interval


class Scheduler:
    def __init__(self, monitor: Monitor, tasks: Tasks) -> None:
        self._monitor, self._tasks = monitor, tasks
        # Nodes that boot together must not all probe the share together.
        self._phase = zlib.crc32(os.uname().nodename.encode()) / 2**32
        self._due: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._voided: set[str] = set()
        self._event_runs: collections.deque[float] = collections.deque(maxlen=_STORM_RUNS)
        self._not_before: dict[str, float] = {}
        self._failures: collections.Counter[str] = collections.Counter()
        self._loading = False
        self._active_timer: asyncio.TimerHandle | None = None
        monitor.on_void = self._on_void
        monitor.on_change.append(self._consider_active)

    def plan(self) -> None:
        """Run whatever has no current result, and take up the config's intervals."""
        slots = self._monitor.slots
        now = time.monotonic()
        self._due = {
            spec.name: now if slots[spec.name].covers < slots[spec.name].needs else self._next(spec.name, now)
            for spec in self._monitor.config.passive()
        }
        self._tick()

    def job_ended(self) -> None:
        self._not_before = {name: at for name, at in self._not_before.items() if self._failures[name]}
        names = [spec.name for spec in self._monitor.config.passive()]
        for name in names:
            self._monitor.void(name)  # the next job must not start on what was seen before this one ended
        self.start(names)

    def start(self, names: Collection[str], *, urgent: bool = False) -> None:
        monitor = self._monitor
        readers = {r for n in names if n in monitor.slots for r in monitor.slots[n].spec.check.readers}
        specs = [
            spec
            for spec in monitor.config.passive()
            if (spec.name in names or (not urgent and readers.intersection(spec.check.readers)))
            and not monitor.held_up(spec)
        ]
        if specs:
            run = Run(monitor.config.agent.budget_seconds, urgent=urgent, background=True)
            self._tasks.start(self._run([spec.name for spec in specs], run))

    async def _run(self, names: list[str], run: Run) -> None:
        await self._monitor.run(names, run)
        if not run.urgent:  # else a gate may be waiting
            memory.give_back()

    def _next(self, name: str, now: float) -> float:
        return next_due(self._monitor.config.checks[name].interval_seconds or math.inf, now, self._phase)

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        now = time.monotonic() + 0.002  # a timer can fire a clock tick early
        due = [name for name, at in self._due.items() if at <= now]
        self._due.update({name: self._next(name, now) for name in due})
        self.start(due)
        self._tasks.start(self._monitor.store.look_again())
        if self._due:
            self._timer = asyncio.get_running_loop().call_at(min(self._due.values()), self._tick)

    def _on_void(self, name: str) -> None:
        if not self._voided:
            runs = self._event_runs
            storm = len(runs) == _STORM_RUNS and time.monotonic() - runs[0] < 2 * _STORM_SECONDS
            # A gate does not wait for this: it renews a void result itself.
            delay = _STORM_SECONDS / _STORM_RUNS if storm else 0
            asyncio.get_running_loop().call_later(delay, self._run_voided)
        self._voided.add(name)

    def _run_voided(self) -> None:
        self._event_runs.append(time.monotonic())
        slots = self._monitor.slots
        names = [name for name in self._voided if name in slots and slots[name].covers < slots[name].needs]
        self._voided = set()
        self.start(names, urgent=True)

    def _consider_active(self) -> None:
        monitor = self._monitor
        active = [slot for slot in monitor.slots.values() if slot.spec.check.active]
        if self._active_timer:
            self._active_timer.cancel()
        if any(slot.spec.interval_seconds or slot.spec.name in self._not_before for slot in active):
            delay = min(_ACTIVE_TICK_SECONDS, *(slot.spec.interval_seconds or math.inf for slot in active))
            self._active_timer = asyncio.get_running_loop().call_later(delay, self._consider_active)
        for slot in active:
            assert slot.spec.check.active
            loads = slot.spec.check.active.needs_idle
            if not (loads and self._loading) and not monitor.overrides.pause and self._wanted(slot):
                self._loading |= loads
                self._not_before[slot.spec.name] = math.inf
                self._tasks.start(self._run_active(slot.spec.name, loads))

    def _wanted(self, slot: Slot) -> bool:
        monitor, spec, record = self._monitor, slot.spec, slot.record
        assert spec.check.active
        now = monitor.clock.now()
        if slot.flights or now.uptime < self._not_before.get(spec.name, 0):
            return False
        if monitor.store.get(f"checkpoint/{spec.key}") is not None:
            return True
        after = spec.check.active.at_boot_after
        for other in monitor.slots.values():
            healthy = other.record and other.record.result.status not in ("fail", "error")
            if other.spec.type in (after or ()) and not healthy:
                return False
        if after is not None and (record is None or record.at.boot_id != now.boot_id):
            return True
        if after is not None and record and record.result.status in ("fail", "error"):
            return now.since(record.at) >= min(_FIRST_RETRY_SECONDS, spec.interval_seconds or math.inf)
        return bool(
            spec.interval_seconds and (record is None or now.since(record.at) >= spec.interval_seconds)
        )

    async def _run_active(self, name: str, loads: bool) -> None:
        record = (await self._monitor.run([name], Run(background=True))).get(name)
        slot = self._monitor.slots.get(name)
        wait = min(_FIRST_RETRY_SECONDS, (slot and slot.spec.interval_seconds) or math.inf)
        if record and not record.busy:
            unwell = slot and slot.record and slot.record.result.status in ("fail", "error")
            self._failures[name] = self._failures[name] + 1 if unwell else 0
            wait = min(wait * 2 ** min(self._failures[name] - 1, 20), _LAST_RETRY_SECONDS) if unwell else 0
        if wait:
            self._not_before[name] = time.monotonic() + wait
        else:
            self._not_before.pop(name, None)
        self._loading &= not loads
        self._consider_active()
