"""The keys of `[checks.rdma]`."""

import re
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta

from checks import BaseSettings, Count, Seconds
from checks.rdma.reasons import ERROR_COUNTERS

_PORT = re.compile(r"([\w.-]+)(?:[:/]([0-9]+))?")


class Settings(BaseSettings, frozen=True):
    ports: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    expected_count: Count | None = None
    expected_rate_gbps: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    flap_count: Annotated[int, Meta(ge=1, le=100)] = 3
    flap_window_seconds: Seconds = 12 * 3600
    quiet_seconds: Seconds = 3600
    max_errors_per_hour: dict[str, Count] = {}
    probe_timeout_seconds: Seconds = 8
    virtual_functions: bool = False

    def __post_init__(self) -> None:
        for device, _ in self.listed():
            if self.ignores(device):
                raise ValueError(f"{device} is in ports, and ignore matches it too")
        for name in self.max_errors_per_hour.keys() - ERROR_COUNTERS.keys():
            raise ValueError(f"{name!r} in max_errors_per_hour is none of {', '.join(ERROR_COUNTERS)}")

    def listed(self) -> list[tuple[str, int | None]]:
        """Each of `ports` as a device and a port number, None meaning all of that device's."""
        listed = []
        for entry in self.ports:
            if not (match := _PORT.fullmatch(entry)):
                raise ValueError(f'{entry!r} in ports is not like "mlx5_0" or "mlx5_0:1"')
            listed.append((match[1], int(match[2]) if match[2] else None))
        return list(dict.fromkeys(listed))

    def ignores(self, device: str) -> bool:
        return any(fnmatchcase(device, pattern) for pattern in self.ignore)
