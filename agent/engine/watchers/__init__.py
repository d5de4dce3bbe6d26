"""What voids a result at once: a kernel log record, a change of mounts, a device coming or going."""

from collections.abc import Callable

from agent.engine.watchers.devices import DeviceWatcher
from agent.engine.watchers.kernel_log import KernelLogs
from agent.engine.watchers.mounts import MountWatcher
from checks import Paths


class Watchers:
    """Each source is opened when a check first asks for it. Without `void`, nothing is watched."""

    def __init__(self, paths: Paths, void: Callable[[str], None] | None) -> None:
        self.watching = void is not None
        void = void or (lambda name: None)
        self.mounts = MountWatcher(paths.procfs, void)
        self.devices = DeviceWatcher(void)
        self.kernel = KernelLogs(paths.kmsg, void)

    async def take_in(self) -> None:
        """Act on all that has happened up to now."""
        self.mounts.take_in()
        self.devices.take_in()
        await self.kernel.take_in()

    def forget(self, name: str) -> None:
        for source in (self.mounts, self.devices, self.kernel):
            source.forget(name)
