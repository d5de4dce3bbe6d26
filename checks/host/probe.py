"""Reading the host. What can block (the process table, NSS, systemd, a driver) goes in a child each."""

import os
from collections.abc import Awaitable
from typing import Any, TypeVar

from msgspec import Struct

from checks import Context, Outcome, Step
from checks.host.settings import Settings
from checks.readers import host
from checks.readers.filesystems import can_shut_down, has_shut_down
from checks.readers.interfaces import Interface, own_states, read_interfaces
from checks.readers.mounts import Mount, MountTableError, mount_holding, read_table
from checks.readers.nvme.controllers import list_controllers
from checks.readers.rdma import list_devices
from checks.readers.sysfs import attribute

T = TypeVar("T")

_TIME_ERROR = 5  # adjtimex's answer for a clock that is not synchronised
_TIMEX_BYTES = 512  # more than any struct timex; all zero asks without setting


class Firmware(Struct, frozen=True):
    device: str
    model: str
    version: str


class Scan(Struct, frozen=True):
    """A part is None if it was not asked for, or not reached."""

    arrays: list[host.Array] | None = None
    blocked: list[host.Blocked] | None = None


class Observation(Struct, frozen=True):
    cpus: int | None = None
    memory_bytes: int | None = None
    kernel: str = ""
    bios: str = ""
    modules: dict[str, str | None] = {}  # to the version; None if not loaded
    firmware: list[Firmware] = []
    mounts: dict[str, Mount | None] = {}  # the mount that holds each required path
    mounts_error: str = ""
    units: Outcome[Any] | None = None
    unknown_users: Outcome[list[str]] | None = None
    clock_synced: Outcome[bool] | None = None
    scan: Outcome[Scan] | None = None
    gpu_memory_bytes: int = 0  # which the kernel manages too, and memory_bytes leaves out
    interface_states: dict[str, str] | None = None
    interfaces: Outcome[dict[str, Interface]] | None = None  # the required ones
    shut_down: Outcome[list[str]] | None = None  # among the required mounts


def scan(step: Step, request: tuple[str, bool, bool]) -> Scan:
    procfs, raid, processes = request
    step("mdstat")
    arrays = host.read_arrays(procfs) if raid else None
    step("the process table", Scan(arrays))
    return Scan(arrays, host.blocked_processes(procfs) if processes else None)


def find_shut_down(step: Step, points: list[str]) -> list[str]:
    found: list[str] = []
    for point in points:
        step(point, found)
        if has_shut_down(point):
            found.append(point)
    return found


def find_unknown_users(step: Step, users: list[str]) -> list[str]:
    import pwd

    unknown = []
    for user in users:
        step(f"the lookup of {user}")
        try:
            pwd.getpwnam(user)
        except KeyError:
            unknown.append(user)
    return unknown


def read_clock_synced(step: Step, _: None) -> bool:
    import ctypes

    step("adjtimex")
    state: int = ctypes.CDLL(None, use_errno=True).adjtimex(ctypes.create_string_buffer(_TIMEX_BYTES))
    if state < 0:
        raise OSError(f"adjtimex: {os.strerror(ctypes.get_errno())}")
    return state != _TIME_ERROR


async def unchanged_by_job(context: Context, settings: Settings) -> bool:
    """A job that fills the memory can get a service killed. All else here is beyond its reach, or takes time."""
    return not settings.units


async def probe(context: Context, settings: Settings) -> Observation:
    import asyncio  # not at the top, where the fork server would load it too

    paths, timeout = context.paths, settings.probe_timeout_seconds
    mounts, mounts_error = _mounts(context, settings)
    show = ["systemctl", "show", "--property=LoadState,ActiveState,SubState", "--", *settings.units]
    request = (paths.procfs, settings.raid, settings.blocked_processes)
    names = [each.name for each in settings.required_interfaces()]
    points = [mount.point for mount in mounts.values() if mount and can_shut_down(mount)]
    memory, gpu_memory = host.memory_sizes(paths.procfs, paths.sysfs)
    units, users, clock, scanned, interfaces, shut_down = await asyncio.gather(
        _maybe(context.execute(show, lease="host:systemd", timeout=timeout) if settings.units else None),
        _maybe(
            context.call(find_unknown_users, list(settings.users), lease="host:users", timeout=timeout)
            if settings.users
            else None
        ),
        _maybe(context.call(read_clock_synced, None, timeout=timeout) if settings.clock_sync else None),
        _maybe(context.call(scan, request, lease="host:scan", timeout=timeout) if any(request[1:]) else None),
        _maybe(
            context.call(read_interfaces, (paths.sysfs, names), lease="host:net", timeout=timeout)
            if names
            else None
        ),
        _maybe(
            context.call(find_shut_down, points, lease="host:mounts", timeout=timeout) if points else None
        ),
    )
    return Observation(
        cpus=host.online_cpus(paths.sysfs),
        memory_bytes=memory,
        kernel=attribute(f"{paths.procfs}/sys/kernel/osrelease"),
        bios=attribute(f"{paths.sysfs}/class/dmi/id/bios_version"),
        modules={
            m: host.module_version(paths.sysfs, m) for m in (*settings.modules, *settings.driver_versions)
        },
        firmware=_firmware(paths.sysfs) if settings.firmware_versions else [],
        mounts=mounts,
        mounts_error=mounts_error,
        units=units,
        unknown_users=users,
        clock_synced=clock,
        scan=scanned,
        gpu_memory_bytes=gpu_memory,
        interface_states=own_states(paths.sysfs),
        interfaces=interfaces,
        shut_down=shut_down,
    )


async def _maybe(child: Awaitable[T] | None) -> T | None:
    return await child if child else None


def _mounts(context: Context, settings: Settings) -> tuple[dict[str, Mount | None], str]:
    paths = [mount.path for mount in settings.required_mounts()]
    for path in paths:
        context.watch_mount(path)
    try:
        table = read_table(context.paths.procfs) if paths else b""
        return {path: mount_holding(table, path) for path in paths}, ""
    except MountTableError as error:
        return {}, str(error)


def _firmware(sysfs: str) -> list[Firmware]:
    return [
        *(Firmware(card.name, card.board, card.firmware) for card in list_devices(sysfs)),
        *(Firmware(drive.name, drive.model, drive.firmware) for drive in list_controllers(sysfs)),
    ]
