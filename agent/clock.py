"""Time that survives a restart of the agent, a reboot and a wall clock that jumps."""

import time

from msgspec import Struct


class Moment(Struct, frozen=True):
    wall: float
    uptime: float
    boot_id: str

    def since(self, earlier: "Moment") -> float:
        """Within one boot, by the clock that cannot jump."""
        if self.boot_id == earlier.boot_id:
            return self.uptime - earlier.uptime
        return max(self.wall - earlier.wall, self.uptime)

    def later(self, seconds: float) -> "Moment":
        return Moment(self.wall + seconds, self.uptime + seconds, self.boot_id)

    def has_passed(self, moment: "Moment") -> bool:
        return self.uptime >= moment.uptime if self.boot_id == moment.boot_id else self.wall >= moment.wall


class Clock:
    def __init__(self, procfs: str) -> None:
        self.boot_id = _boot_id(procfs) or _boot_id("/proc")

    def now(self) -> Moment:
        return Moment(time.time(), time.monotonic(), self.boot_id)


def iso(wall: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(wall))


def _boot_id(procfs: str) -> str:
    try:
        with open(f"{procfs}/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        return ""
