"""The agent's side of `checks.Context`, and the run that a probe belongs to."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from msgspec import Struct, field

from agent.children import scope
from agent.children.brood import Brood
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock
from agent.config.schema import Spec
from agent.events import Events
from agent.results import new_run_id
from agent.state.store import Store
from agent.threads import in_thread
from checks import Digest, KernelLog, KernelRecord, Paths, Reader

T = TypeVar("T")


class Progress(Struct, frozen=True):
    check: str
    subject: str
    label: str
    fraction: float | None


class Services(Struct):
    """What all of a process's probes share."""

    paths: Paths
    clock: Clock
    launcher: Launcher
    leases: Leases
    events: Events
    store: Store
    evidence_folder: str = ""
    saved_log: Callable[[], Iterable[KernelRecord]] | None = None
    finished_jobs: dict[str, float] = {}
    readings: dict[Reader[Any], Any] = {}
    onlookers: list[Callable[[Progress], None]] = []


class Run(Struct):
    """Checks started together under one deadline."""

    budget: float | None = None  # None: each check has all of its own timeout
    job: str | None = None
    urgent: bool = False
    background: bool = False
    at_prolog: bool = False
    id: str = field(default_factory=new_run_id)
    started: float = field(default_factory=time.monotonic)
    specs: list[Spec] = []
    readings: dict[Reader[Any], "asyncio.Task[Any]"] = {}

    def deadline(self, timeout: float) -> float:
        own = time.monotonic() + timeout
        return own if self.budget is None else min(own, self.started + self.budget)


class ProbeContext(Brood):
    """Implements `checks.Context`."""

    def __init__(self, services: Services, run: Run, spec: Spec, deadline: float) -> None:
        launcher = Launcher(in_scope=True) if spec.check.active and scope.needed() else services.launcher
        super().__init__(launcher, services.leases, spec.name, run.job, deadline)
        self.services, self.run, self.spec = services, run, spec
        self.named = spec.named
        self.paths = services.paths
        self.urgent = run.urgent
        self._evidence_name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{run.id}"

    def close(self) -> None:
        super().close()
        if self._launcher.in_scope:
            self._launcher.close()

    async def shared(self, reader: Reader[T]) -> T:
        if reader not in self.run.readings:
            task = self.run.readings[reader] = asyncio.create_task(self._read(reader))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # all may have left
        value: T = await asyncio.shield(self.run.readings[reader])
        return value

    async def _read(self, reader: Reader[T]) -> T:
        # In a context of its own, so that it serves the others when the first to ask has gone.
        served = [spec for spec in self.run.specs if reader in spec.check.readers]
        deadline = min((self.run.deadline(spec.timeout_seconds) for spec in served), default=self.deadline)
        context = ProbeContext(self.services, self.run, self.spec, deadline)
        context.named = any(spec.named for spec in [self.spec, *served])
        try:
            value = self.services.readings[reader] = await reader(context)
        finally:
            context.close()
        return value

    def last(self, reader: Reader[T]) -> T | None:
        return self.services.readings.get(reader)

    async def kernel_log(self, digest: Callable[[], Digest[T]]) -> KernelLog[T]:
        if self.services.saved_log is None:
            return await self.services.events.kernel.read(self.name, digest)
        saved = digest()
        for record in self.services.saved_log():
            saved.add(record)
        return KernelLog(saved.summary(), saved=True)

    def watch_mount(self, path: str) -> None:
        if self.services.events.watching:
            self.services.events.mounts.watch(self.name, path)

    def watch_devices(self, subsystem: str) -> None:
        if self.services.events.watching:
            self.services.events.devices.watch(self.name, subsystem)

    def finished_jobs(self) -> Mapping[str, float]:
        return dict(self.services.finished_jobs)

    def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
        for onlooker in self.services.onlookers:
            onlooker(Progress(self.name, subject, label, fraction))

    def checkpoint(self, kind: type[T]) -> T | None:
        return self.services.store.get(f"checkpoint/{self.spec.key}", kind)

    async def save_checkpoint(self, value: object) -> None:
        self.services.store.put(f"checkpoint/{self.spec.key}", value)
        await self.services.store.flush()

    async def keep(self, filename: str, content: bytes) -> str:
        from agent.state import evidence  # shutil is slow to import, and few runs keep anything

        if not self.services.evidence_folder:
            return ""
        folder = f"{self.services.evidence_folder}/{self.name}"
        return await in_thread(evidence.keep, folder, self._evidence_name, filename, content)
