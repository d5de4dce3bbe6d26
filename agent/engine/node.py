"""What all the parts of one healthctl process share."""

import time
from collections.abc import Callable, Iterable

from agent.children.group import ChildGroup
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock
from agent.config.schema import Config
from agent.engine.context import Services
from agent.engine.watchers import Watchers
from agent.events.kinds import ConfigAdopted, Voided
from agent.events.stream import Stream
from agent.state.store import Store
from checks import KernelRecord

SavedLog = Callable[[], Iterable[KernelRecord]]


class Node:
    """With `watch`, as in the agent, a kernel record, a mount or a device can void a result."""

    def __init__(
        self,
        config: Config,
        store: Store,
        launcher: Launcher,
        *,
        watch: bool,
        saved_log: SavedLog | None = None,
    ) -> None:
        paths = config.paths.for_checks()
        self._config, self.store = config, store
        self.clock, self.events = Clock(paths.procfs), Stream()
        self.leases = Leases(f"{config.paths.runtime}/leases")
        self.watchers = Watchers(paths, (lambda name: self.events.publish(Voided(name))) if watch else None)
        evidence = f"{store.folder}/evidence" if store.folder else ""
        self.services = Services(
            paths, self.clock, launcher, self.leases, self.watchers, self.events, store, evidence, saved_log
        )

    @property
    def config(self) -> Config:
        return self._config

    def adopt(self, config: Config) -> None:
        self._config = config
        self.events.publish(ConfigAdopted())

    def children(self, name: str, seconds: float) -> ChildGroup:
        """For work that belongs to no check."""
        return ChildGroup(self.services.launcher, self.leases, name, None, time.monotonic() + seconds)
