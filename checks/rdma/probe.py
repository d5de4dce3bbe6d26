"""Choosing the RDMA devices to look at, and reading their ports in a child."""

from msgspec import Struct

from checks import Context, Outcome
from checks.rdma.reasons import DROP_COUNTERS, ERROR_COUNTERS
from checks.rdma.settings import Settings
from checks.readers.rdma import (
    Access,
    Device,
    Port,
    Query,
    bridge_marks,
    list_devices,
    read_access,
    read_ports,
    unasked,
    with_bridges,
)


class Reading(Struct, frozen=True):
    device: Device
    outcome: Outcome[list[Port]] | None = None  # None for a device that is left out
    access: Access | None = None


class Observation(Struct, frozen=True):
    readings: list[Reading]


async def probe(context: Context, settings: Settings) -> Observation:
    context.watch_devices("infiniband")
    devices = list_devices(context.paths.sysfs)
    if settings.ports:
        listed = {device for device, _ in settings.listed()}
        chosen = [device for device in devices if device.name in listed]
    else:
        marks = context.last(bridge_marks) or {}
        if unasked(devices, marks):
            marks = await context.shared(bridge_marks)
        devices = with_bridges(devices, (address for address, marked in marks.items() if marked))
        chosen = [d for d in devices if d.carries_data and not settings.ignores(d.name)]
        chosen = [d for d in chosen if settings.virtual_functions or not d.virtual_function]
    # Choose first: reading a restricted function's counters floods the kernel log.
    queries = {d.lease: Query(context.paths.sysfs, d.name, (*DROP_COUNTERS, *ERROR_COUNTERS)) for d in chosen}
    outcomes = await context.survey(read_ports, queries, timeout=settings.probe_timeout_seconds)
    access = read_access(context.paths, (device for device in chosen if device.carries_data))
    return Observation([Reading(d, outcomes.get(d.lease), access.get(d.name)) for d in devices])
