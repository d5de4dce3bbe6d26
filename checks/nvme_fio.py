"""Read bandwidth and IOPS of the configured NVMe drives, measured by fio. It never writes."""

import asyncio
import errno
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from checks import (
    MISCONFIGURED,
    NO_RESULT,
    TIMEOUT,
    Active,
    BaseSettings,
    Case,
    Check,
    Code,
    Context,
    Finding,
    Judgement,
    Metric,
    Outcome,
    Paths,
    ProbeError,
    Summary,
    counted,
)
from checks.nvme.settings import Settings as NvmeSettings
from checks.readers import fio
from checks.readers.nvme.controllers import (
    Absent,
    Controller,
    block_device_of,
    list_controllers,
    require_lasting_names,
    resolve,
)

Floor = Annotated[float, Meta(gt=0, le=1e9)]

_SLACK_SECONDS = 75.0  # the driver resets a silent drive after 30 s, and only then fails the read
_SEQUENTIAL, _RANDOM = "sequential", "random"


class Settings(BaseSettings, frozen=True):
    devices: tuple[str, ...] = ()
    min_read_mb_per_second: Floor | None = None
    min_read_iops: Floor | None = None
    runtime_seconds: Annotated[float, Meta(ge=0.1, le=86400)] = 15
    random_jobs: Annotated[int, Meta(ge=1, le=256)] = 8

    def __post_init__(self) -> None:
        require_lasting_names(self.devices)


CODE = Code("NVME_FIO_FAILED")
READ_ERROR = CODE.reason(
    "READ_ERROR",
    "The drive failed a read.",
    action="Read the kernel log and run healthctl check nvme. Replace the drive if the errors are its own.",
    repair="replace",
)
DROPPED = CODE.reason(
    "DROPPED",
    "The drive went away, or the driver gave up on it, while it was being read.",
    action="Read the kernel log, then power-cycle the node and reseat or replace the drive.",
)
_SLOW_ACTION = (
    "Check the drive's PCIe link, temperature and firmware, and that nothing else is using it or the CPUs."
)
LOW_BANDWIDTH = CODE.reason(
    "LOW_BANDWIDTH", "Sequential reads are below min_read_mb_per_second.", action=_SLOW_ACTION
)
LOW_IOPS = CODE.reason("LOW_IOPS", "Random 4 KiB reads are below min_read_iops.", action=_SLOW_ACTION)
MISSING = CODE.reason(
    "MISSING",
    "A configured drive has no working controller, so it was not measured.",
    action="Run healthctl check nvme, which judges a missing drive, and compare devices with /dev/disk/by-path.",
    status="error",
)

BANDWIDTH = Metric(
    "nvme_fio_read_bytes_per_second",
    "Sequential read bandwidth in the last run.",
    better="higher",
    title="slowest drive's reads",
    unit=("MB/s", 1e6),
)
IOPS = Metric(
    "nvme_fio_reads_per_second",
    "Random 4 KiB reads in the last run.",
    better="higher",
    title="slowest drive's random reads",
    unit=("IOPS", 1),
)


class Drive(Struct):
    controller: Controller
    block_device: str
    runs: dict[str, Outcome[Any]] = {}  # by pattern, up to the first that went wrong
    gone: bool = False


class Observation(Struct):
    drives: list[Drive]
    absent: list[Absent] = []


def complete(settings: Settings, others: Mapping[str, Any]) -> Settings:
    listed = [
        device for other in others.values() if isinstance(other, NvmeSettings) for device in other.devices
    ]
    return structs.replace(settings, devices=settings.devices or tuple(listed))


def timeout_for(settings: Settings) -> float:
    return 2 * max(1, len(settings.devices)) * (settings.runtime_seconds + _SLACK_SECONDS) + 10


async def probe(context: Context, settings: Settings) -> Observation:
    if not settings.devices:
        raise ProbeError(
            MISCONFIGURED("", "set devices to the /dev/disk/by-path names of the drives to read")
        )
    seen = _find(context.paths, settings.devices)
    async with AsyncExitStack() as leases:
        # A self-test would slow a drive. All leases come first, since a later BUSY would drop a fault.
        for address in dict.fromkeys(drive.controller.address for drive in seen.drives):
            await leases.enter_async_context(context.lease(f"nvme-selftest:{address}"))
        # One at a time: drives that share a PCIe switch would slow each other.
        for done, drive in enumerate(seen.drives):
            address = drive.controller.address
            for half, pattern in enumerate((_SEQUENTIAL, _RANDOM)):
                if context.remaining() < settings.runtime_seconds:
                    return seen
                context.progress(f"{pattern} reads of {address}", (done + half / 2) / len(seen.drives))
                if not (outcome := await _read(context, settings, drive, pattern)):
                    drive.gone = True
                    break
                drive.runs[pattern] = outcome
                raw = (outcome.stdout + outcome.stderr).encode()
                await context.keep(f"{address}-{drive.block_device}-{pattern}.txt", raw)
                if outcome.exit_code != 0:
                    break
    return seen


async def _read(context: Context, settings: Settings, drive: Drive, pattern: str) -> Outcome[Any] | None:
    """None if the drive goes away, which fio may not notice."""
    command = _command(settings, pattern, f"{context.paths.devfs}/{drive.block_device}")
    reading = asyncio.ensure_future(
        context.execute(command, timeout=settings.runtime_seconds + _SLACK_SECONDS)
    )
    try:
        while True:
            await asyncio.wait([reading], timeout=1)
            alive = [each for each in list_controllers(context.paths.sysfs) if not each.dead]
            if not any(drive.block_device in each.namespaces for each in alive):
                return None
            if reading.done():
                return reading.result()
    finally:
        reading.cancel()


def _find(paths: Paths, devices: tuple[str, ...]) -> Observation:
    controllers = list_controllers(paths.sysfs)
    drives: dict[str, Drive] = {}
    absent = []
    for device in dict.fromkeys(devices):
        found = resolve(paths, device, controllers)
        if isinstance(found, Absent):
            absent.append(found)
        elif found.state != "live":
            absent.append(Absent(found.address, f"{device} cannot be read: {found} is {found.state}"))
        else:
            name = block_device_of(paths, device, found)
            drives[name] = Drive(found, name)
    return Observation(list(drives.values()), absent)


def _command(settings: Settings, pattern: str, path: str) -> list[str]:
    load = (
        ["--rw=read", "--bs=1M"]
        if pattern == _SEQUENTIAL
        else ["--rw=randread", "--bs=4k", "--norandommap", f"--numjobs={settings.random_jobs}"]
    )
    return [
        *fio.COMMAND,
        "--readonly",  # fio then opens the device read-only, and refuses any job that would write
        "--allow_file_create=0",
        "--ioengine=libaio",
        "--iodepth=32",
        "--time_based",
        f"--runtime={round(settings.runtime_seconds * 1000)}ms",
        f"--name={pattern}",
        "--filename=" + path.replace(":", r"\:"),
        *load,
    ]


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, seen = case.settings, case.observation
    for absent in seen.absent:
        yield MISSING(absent.subject, absent.detail)
    rates, iops = [], []
    for drive in seen.drives:
        controller, address = drive.controller, drive.controller.address
        labels = {"drive": address, "namespace": str(controller.namespaces.get(drive.block_device, ""))}
        sequential = _measurement(drive, _SEQUENTIAL)
        if isinstance(sequential, Finding):
            yield sequential
            continue
        rates.append(sequential.bw_bytes / 1e6)
        yield BANDWIDTH(sequential.bw_bytes, **labels)
        if (floor := settings.min_read_mb_per_second) and rates[-1] < floor:
            yield LOW_BANDWIDTH(address, f"{controller} reads {rates[-1]:.0f} MB/s, below {floor:.0f}")
        random = _measurement(drive, _RANDOM)
        if isinstance(random, Finding):
            yield random
            continue
        iops.append(random.iops)
        yield IOPS(random.iops, **labels)
        if (floor := settings.min_read_iops) and random.iops < floor:
            yield LOW_IOPS(address, f"{controller} gives {random.iops:.0f} IOPS, below {floor:.0f}")
    if iops:
        total = len(seen.drives) + len(seen.absent)
        yield Summary(
            f"read {len(iops)} of {counted(total, 'drive')}, "
            f"at {min(rates):.0f} MB/s and {min(iops):.0f} IOPS or more"
        )
        if unset := [k for k in ("min_read_mb_per_second", "min_read_iops") if not getattr(settings, k)]:
            yield Summary(f"no {' or '.join(unset)} is set")


def _measurement(drive: Drive, pattern: str) -> fio.Direction | Finding:
    controller, address = drive.controller, drive.controller.address
    if not (outcome := drive.runs.get(pattern)):
        if drive.gone:
            return DROPPED(address, f"{controller} went away during {pattern} reads")
        return TIMEOUT(address, f"no time was left for the {pattern} reads of {controller}")
    if outcome.end == "unstarted":
        return MISCONFIGURED(address, f"cannot run {outcome.error}; install fio")
    if outcome.end != "done":
        return outcome.failure(address)
    group = fio.parse(outcome.stdout)
    said = fio.complaint(outcome.stdout, outcome.stderr) or f"exit code {outcome.exit_code}"
    if group and group.error in fio.TRANSFER_ERRORS:
        return READ_ERROR(address, f"{controller} failed in {pattern} reads: {said}")
    if group and group.error in (errno.EACCES, errno.EPERM):
        return MISCONFIGURED(address, f"reading {controller} needs root: {said}")
    if outcome.exit_code or not group or group.error or not group.read.io_bytes:
        return NO_RESULT(address, f"fio measured no {pattern} reads of {controller}: {said}")
    return group.read


CHECK = Check(
    description="Read bandwidth and IOPS of the configured NVMe drives, measured by fio without writing.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    part="device",
    active=Active(timeout_for(Settings())),
    timeout_for=timeout_for,
    complete=complete,
    probe_settings=("devices", "runtime_seconds", "random_jobs"),
    figures=(BANDWIDTH, IOPS),
)
