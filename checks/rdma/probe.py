"""Choosing the RDMA devices to look at, and reading their ports in a child."""

import re
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct

from checks import BaseSettings, Context, Count, Outcome, Seconds
from checks.rdma.reasons import DROP_COUNTERS, ERROR_COUNTERS
from checks.readers.rdma import Device, Port, Query, bridge_marks, list_devices, read_ports, with_bridges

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


class Reading(Struct, frozen=True):
    device: Device
    outcome: Outcome[list[Port]] | None = None  # None for a device that is left out


class Observation(Struct, frozen=True):
    readings: list[Reading]


async def probe(context: Context, settings: Settings) -> Observation:
    context.watch_devices("infiniband")
    devices = list_devices(context.paths.sysfs)
    if settings.ports:
        listed = {device for device, _ in settings.listed()}
        chosen = [device for device in devices if device.name in listed]
    else:
        marks = await context.shared(bridge_marks) if devices else {}
        devices = with_bridges(devices, (address for address, marked in marks.items() if marked))
        chosen = [
            d for d in devices if not (d.virtual_function or d.management_bridge or settings.ignores(d.name))
        ]
    # Choose first: reading a restricted function's counters floods the kernel log.
    queries = {d.lease: Query(context.paths.sysfs, d.name, (*DROP_COUNTERS, *ERROR_COUNTERS)) for d in chosen}
    outcomes = (
        await context.survey(read_ports, queries, timeout=settings.probe_timeout_seconds) if queries else {}
    )
    return Observation([Reading(device, outcomes.get(device.lease)) for device in devices])
