"""When checks run unasked: passive ones on their interval and on events, active ones when the node is idle."""

import asyncio
import collections
import math
import os
import time
import zlib
from collections.abc import Callable, Collection

from agent.clock import Moment
from agent.config.schema import Spec
from agent.engine import heap
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Record
from agent.events.kinds import Change, ConfigAdopted, JobEnded, Voided
from agent.state import keys
from agent.tasks import Tasks

_STORM_RUNS, _STORM_SECONDS = 10, 2.0  # more runs than this for events, and they are spaced out
_ACTIVE_TICK_SECONDS = 5.0
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 300.0, 6 * 3600.0


def next_due(interval: float, now: float, phase: float) -> float:
    """The next multiple of `interval` after `now`, shifted by this node's share of it."""
    return (math.floor(now / interval - phase) + 1 + phase) * interval


def wait_for_turn(interval: float, last: float, phase: float) -> float:
    """The seconds from an active check's last run to this node's next turn, by the wall clock that all share."""
    return next_due(interval, last + interval / 10, phase) - last  # a run just before a turn stands for it


class CheckTimers:
    """`blocked_reason` says why a check may not run now, and `paused` whether an operator has paused the node."""

    def __init__(
        self,
        node: Node,
        monitor: Monitor,
        tasks: Tasks,
        blocked_reason: Callable[[Spec], str],
        paused: Callable[[], bool],
    ) -> None:
        self._node, self._monitor, self._tasks = node, monitor, tasks
        self._blocked_reason, self._paused = blocked_reason, paused
        # Nodes that boot together must not all probe the share together.
        self._phase = zlib.crc32(os.uname().nodename.encode()) / 2**32
        self._due: dict[str, float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._voided: set[str] = set()
        self._event_runs: collections.deque[float] = collections.deque(maxlen=_STORM_RUNS)
        self._not_before: dict[str, float] = {}
        self._first_seen: dict[str, Moment] = {}
        self._failures: collections.Counter[str] = collections.Counter()
        self._load_is_running = False
        self._active_timer: asyncio.TimerHandle | None = None
        node.events.subscribe(Voided, self._on_voided)
        node.events.subscribe(Change, lambda _: self._consider_active())
        node.events.subscribe(ConfigAdopted, lambda _: self._plan())
        node.events.subscribe(JobEnded, lambda _: self._on_job_ended())

    def _plan(self) -> None:
        """Run whatever has no current result, and take up the config's intervals."""
        now = time.monotonic()
        self._due = {
            spec.name: now if self._monitor.latest(spec.name).void else self._next(spec.name, now)
            for spec in self._node.config.passive()
        }
        self._tick()

    def _on_job_ended(self) -> None:
        self._not_before = {name: at for name, at in self._not_before.items() if self._failures[name]}
        # The monitor has heard of it first. The next prolog joins these probes, so nothing else runs with them.
        names = [s.name for s in self._node.config.passive() if self._monitor.latest(s.name).void]
        names = [name for name in names if not self._blocked_reason(self._node.config.checks[name])]
        run = Run(self._node.config.agent.budget_seconds, background=True, max_age=math.inf)
        self._tasks.start(self._monitor.run(names, run))

    def _start(self, names: Collection[str], *, urgent: bool = False) -> None:
        """Unless it is urgent, checks that share a reader with these run too, so that it is read once."""
        config = self._node.config
        readers = {r for name in names if name in config.checks for r in config.checks[name].check.readers}
        specs = [
            spec
            for spec in config.passive()
            if (spec.name in names or (not urgent and readers.intersection(spec.check.readers)))
            and not self._blocked_reason(spec)
        ]
        if specs:
            run = Run(config.agent.budget_seconds, urgent=urgent, background=True)
            self._tasks.start(self._run([spec.name for spec in specs], run))

    async def _run(self, names: list[str], run: Run) -> None:
        await self._monitor.run(names, run)
        if not run.urgent:  # else a gate may be waiting
            heap.give_back()

    def _next(self, name: str, now: float) -> float:
        return next_due(self._node.config.checks[name].interval_seconds or math.inf, now, self._phase)

    def _tick(self) -> None:
        if self._timer:
            self._timer.cancel()
        now = time.monotonic() + 0.002  # a timer can fire a clock tick early
        due = [name for name, at in self._due.items() if at <= now]
        self._due.update({name: self._next(name, now) for name in due})
        self._start(due)
        self._tasks.start(self._node.store.look_again())
        if self._due:
            self._timer = asyncio.get_running_loop().call_at(min(self._due.values()), self._tick)

    def _on_voided(self, event: Voided) -> None:
        if not self._voided:
            runs = self._event_runs
            storm = len(runs) == _STORM_RUNS and time.monotonic() - runs[0] < 2 * _STORM_SECONDS
            # A gate does not wait for this: it renews a void result itself.
            delay = _STORM_SECONDS / _STORM_RUNS if storm else 0
            asyncio.get_running_loop().call_later(delay, self._run_voided)
        self._voided.add(event.check)

    def _run_voided(self) -> None:
        self._event_runs.append(time.monotonic())
        names = [name for name in self._voided if name in self._monitor and self._monitor.latest(name).void]
        self._voided = set()
        self._start(names, urgent=True)

    def _consider_active(self) -> None:
        active = [spec for spec in self._node.config.checks.values() if spec.check.active]
        if self._active_timer:
            self._active_timer.cancel()
        if any(spec.interval_seconds or spec.name in self._not_before for spec in active):
            delay = min(_ACTIVE_TICK_SECONDS, *(spec.interval_seconds or math.inf for spec in active))
            self._active_timer = asyncio.get_running_loop().call_later(delay, self._consider_active)
        for spec in active:
            assert spec.check.active
            is_load = spec.check.active.needs_idle
            if not (is_load and self._load_is_running) and not self._paused() and self._is_due(spec):
                self._load_is_running |= is_load
                self._not_before[spec.name] = math.inf
                self._tasks.start(self._run_active(spec.name, is_load))

    def _is_due(self, spec: Spec) -> bool:
        assert spec.check.active
        latest, now = self._monitor.latest(spec.name), self._node.clock.now()
        record = latest.record
        if latest.probing or now.uptime < self._not_before.get(spec.name, 0):
            return False
        if self._node.store.get(keys.CHECKPOINT + spec.key) is not None:
            return True
        after = spec.check.active.at_boot_after
        for other in self._monitor.all_latest():
            if other.spec.type in (after or ()) and (other.record is None or _is_unwell(other.record)):
                return False
        if after is not None and (record is None or record.at.boot_id != now.boot_id):
            return True
        if after is not None and record and _is_unwell(record):
            return now.since(record.at) >= min(_FIRST_RETRY_SECONDS, spec.interval_seconds or math.inf)
        if not spec.interval_seconds:
            return False
        if record:
            return now.since(record.at) >= wait_for_turn(spec.interval_seconds, record.at.wall, self._phase)
        if spec.required or not spec.check.active.opt_in:
            return True
        # Nothing waits for this verdict, so a new config need not load the whole fleet at once.
        known = self._first_seen.setdefault(spec.name, now)
        return now.since(known) >= next_due(spec.interval_seconds, known.wall, self._phase) - known.wall

    async def _run_active(self, name: str, is_load: bool) -> None:
        record = (await self._monitor.run([name], Run(background=True))).get(name)
        latest = self._monitor.latest(name) if name in self._monitor else None
        wait = min(_FIRST_RETRY_SECONDS, (latest and latest.spec.interval_seconds) or math.inf)
        if record and not record.busy:
            unwell = latest and latest.record and _is_unwell(latest.record)
            self._failures[name] = self._failures[name] + 1 if unwell else 0
            wait = min(wait * 2 ** min(self._failures[name] - 1, 20), _LAST_RETRY_SECONDS) if unwell else 0
        if wait:
            self._not_before[name] = time.monotonic() + wait
        else:
            self._not_before.pop(name, None)
        if is_load:
            self._load_is_running = False
        self._consider_active()


def _is_unwell(record: Record) -> bool:
    return record.result.status in ("fail", "error")
