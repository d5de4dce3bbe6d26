"""The agent's side of `checks.Context`, and the run that a probe belongs to."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from msgspec import Struct, field

from agent.children import scope
from agent.children.allowance import Allowance
from agent.children.group import ChildGroup
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock
from agent.config.schema import Spec
from agent.engine.results import new_run_id
from agent.engine.watchers import Watchers
from agent.events.kinds import Progress
from agent.events.stream import Stream
from agent.state import keys
from agent.state.store import Store
from agent.tasks import in_thread
from checks import BUSY, Digest, KernelLog, KernelRecord, Paths, ProbeError, Reader

T = TypeVar("T")


class Reading(Struct):
    """One call of a shared reader."""

    context: "ProbeContext"
    task: "asyncio.Task[Any]"


class Services(Struct):
    """What all of a process's probes share."""

    paths: Paths
    clock: Clock
    launcher: Launcher
    leases: Leases
    watchers: Watchers
    events: Stream
    store: Store
    evidence_folder: str = ""
    saved_log: Callable[[], Iterable[KernelRecord]] | None = None
    finished_jobs: dict[str, float] = {}
    readings: dict[Reader[Any], Any] = {}
    being_read: dict[Reader[Any], Reading] = {}  # the newest call of each reader, until it ends


class Run(Struct):
    """Checks started together under one deadline."""

    budget: float | None = None  # None: each check has all of its own timeout
    job: str | None = None
    urgent: bool = False
    background: bool = False
    at_prolog: bool = False
    evidence_folder: str = ""  # instead of the one in the state folder
    id: str = field(default_factory=new_run_id)
    started: float = field(default_factory=time.monotonic)
    specs: list[Spec] = []
    readings: dict[Reader[Any], Reading] = {}
    max_age: float = 0.0  # a younger result that is void only since a job ended may stand after a quick look

    @property
    def deadline(self) -> float:
        return math.inf if self.budget is None else self.started + self.budget


class ProbeContext(ChildGroup):
    """Implements `checks.Context`."""

    def __init__(self, services: Services, run: Run, spec: Spec, time_allowed: Allowance | float) -> None:
        launcher = Launcher(in_scope=True) if spec.check.active and scope.needed() else services.launcher
        super().__init__(launcher, services.leases, spec.name, run.job, time_allowed)
        self.hands_off = False  # the node is paused, so no reader may touch its hardware
        self.services, self.run, self.spec = services, run, spec
        self.named = spec.named
        self.paths = services.paths
        self.urgent = run.urgent
        self.evidence_folder = run.evidence_folder or services.evidence_folder
        self._evidence_name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{run.id}"

    def close(self) -> None:
        super().close()
        if self._launcher.in_scope:
            self._launcher.close()

    def remaining(self) -> float:
        """A load plans its work to end within the caller's limit. Any other probe is just stopped there."""
        if not self.spec.check.active:
            return super().remaining()
        return max(0.0, min(super().remaining(), self.allowance.limit_cutoff - time.monotonic()))

    async def shared(self, reader: Reader[T]) -> T:
        if self.hands_off:
            raise ProbeError(BUSY("", "the node is paused"))
        if reader not in self.run.readings:
            # One that still waits for its turn has read nothing yet, so it is fresh enough for any run.
            queued = self.services.being_read.get(reader)
            joins = queued and queued.context.allowance.is_waiting and not queued.context.has_started
            self.run.readings[reader] = queued if queued and joins else self._start_reading(reader)
        reading = self.run.readings[reader]
        self.allowance.follow(reading.context.allowance)
        value: T = await asyncio.shield(reading.task)
        return value

    def _start_reading(self, reader: Reader[Any]) -> Reading:
        """In a context of its own, so that it outlives the check that asked first."""
        services = self.services
        served = [spec for spec in self.run.specs if reader in spec.check.readers]
        seconds = min((spec.timeout_seconds for spec in served), default=self.spec.timeout_seconds)
        allowance = Allowance(time.monotonic() + seconds, self.allowance.limit, self.allowance.slack)
        context = ProbeContext(services, self.run, self.spec, allowance)
        context.named = any(spec.named for spec in [self.spec, *served])

        async def read() -> Any:
            try:
                value = services.readings[reader] = await reader(context)
            finally:
                context.close()
                if services.being_read.get(reader) is reading:
                    del services.being_read[reader]
            return value

        reading = services.being_read[reader] = Reading(context, asyncio.create_task(read()))
        # Fetch the exception, since every waiter may have been cancelled.
        reading.task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return reading

    def last(self, reader: Reader[T]) -> T | None:
        return self.services.readings.get(reader)

    async def kernel_log(self, digest: Callable[[], Digest[T]]) -> KernelLog[T]:
        if self.services.saved_log is None:
            return await self.services.watchers.kernel.read(self.name, digest)
        saved = digest()
        for record in self.services.saved_log():
            saved.add(record)
        return KernelLog(saved.summary(), saved=True)

    def watch_mount(self, path: str) -> None:
        if self.services.watchers.watching:
            self.services.watchers.mounts.watch(self.name, path)

    def watch_devices(self, subsystem: str) -> None:
        if self.services.watchers.watching:
            self.services.watchers.devices.watch(self.name, subsystem)

    def finished_jobs(self) -> Mapping[str, float]:
        return dict(self.services.finished_jobs)

    def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
        self.services.events.publish(Progress(self.name, subject, label, fraction))

    def checkpoint(self, kind: type[T]) -> T | None:
        return self.services.store.get(keys.CHECKPOINT + self.spec.key, kind)

    async def save_checkpoint(self, value: object) -> None:
        self.services.store.put(keys.CHECKPOINT + self.spec.key, value)
        await self.services.store.flush()

    async def keep(self, filename: str, content: bytes) -> str:
        from agent.state import evidence  # shutil is slow to import, and few runs keep anything

        if not self.evidence_folder:
            return ""
        folder = f"{self.evidence_folder}/{self.name}"
        return await in_thread(evidence.keep, folder, self._evidence_name, filename, content)
