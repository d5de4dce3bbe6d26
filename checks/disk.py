"""Local file systems: free space, free inodes and read-only remounts."""

import errno
import os
from typing import Annotated

from msgspec import Meta, Struct

from checks import (
    NO_RESULT,
    AbsolutePath,
    BaseSettings,
    Case,
    Check,
    Code,
    Context,
    Judgement,
    Metric,
    Outcome,
    Paths,
    Percent,
    ProbeError,
    Remember,
    Step,
    Summary,
)
from checks.contract.wording import size
from checks.readers.filesystems import can_shut_down, has_shut_down
from checks.readers.mounts import Mount, mount_holding, read_table

GIB = 1 << 30


class Settings(BaseSettings, frozen=True):
    paths: Annotated[tuple[AbsolutePath, ...], Meta(min_length=1)] | None = None  # None: the root
    warn_free_percent: Percent = 5
    min_free_percent: Percent = 1
    min_free_gib: Annotated[float, Meta(ge=0)] = 0
    min_free_inodes_percent: Percent = 1

    @property
    def watched_paths(self) -> tuple[str, ...]:
        """For the kernel check."""
        return self.paths or ()


CODE = Code("DISK_UNHEALTHY")
MISSING = CODE.reason(
    "MISSING", "A configured path cannot be reached.", action="Mount or repair it, or correct paths."
)
NO_SPACE = CODE.reason("NO_SPACE", "Free space is below the minimum.", action="Free space; du -x finds it.")
LOW_SPACE = CODE.reason(
    "LOW_SPACE", "Free space is below warn_free_percent.", action="Free space soon.", status="warn"
)
NO_INODES = CODE.reason(
    "NO_INODES", "Free inodes are below the minimum.", action="Remove small files; du -x --inodes finds them."
)
READ_ONLY = CODE.reason(
    "READ_ONLY",
    "The file system is read-only, as the kernel makes it after an error.",
    action="Look for the cause in dmesg, check the file system, then mount it read-write.",
)
SHUT_DOWN = CODE.reason(
    "SHUT_DOWN",
    "The file system has shut down after an error, and refuses all I/O.",
    action="Look for the cause in dmesg, then unmount the file system, repair it and mount it again.",
)

FREE = Metric("disk_free_bytes", "Space that an ordinary user can still take.")
SIZE = Metric("disk_size_bytes", "Size of the file system.")
FREE_INODES = Metric("disk_free_inodes", "Inodes that an ordinary user can still take.")


class Usage(Struct):
    error: str = ""
    mount: Mount | None = None
    free: int = 0
    size: int = 0
    free_inodes: int = 0
    inodes: int = 0
    aborted: bool = False
    shut_down: bool = False


class Memory(Struct):
    writable_in_boot: str = ""


def measure(step: Step, place: tuple[str, Paths]) -> Usage:
    """Runs in a child, since a dying disk can block any of this."""
    path, paths = place
    step("statvfs")
    try:
        found = os.statvfs(path)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EPERM, errno.ENOMEM):  # our lack, not the disk's
            raise ProbeError(NO_RESULT(path, f"cannot look at {path}: {error.strerror}")) from None
        return Usage(error=str(error.strerror))
    mount = mount_holding(read_table(paths.procfs), os.path.realpath(path))
    step("getxattr")
    if can_shut_down(mount) and has_shut_down(path):
        return Usage(mount=mount, shut_down=True)
    if mount and mount.fstype == "ext4" and _has_aborted(step, path, mount, paths.sysfs):
        return Usage(mount=mount, aborted=True)
    block = found.f_frsize
    return Usage("", mount, found.f_bavail * block, found.f_blocks * block, found.f_favail, found.f_files)


def _has_aborted(step: Step, path: str, mount: Mount, sysfs: str) -> bool:
    """On some kernels ext4 refuses writes after an error, while the table and statvfs still say rw."""
    device = os.path.basename(os.path.realpath(f"{sysfs}/dev/block/{mount.device}"))
    try:
        with open(f"{sysfs}/fs/ext4/{device}/errors_count") as errors:
            if int(errors.read()) and not mount.read_only:
                step("create")  # the count lasts until fsck, so only a write tells
                folder = path if os.path.isdir(path) else os.path.dirname(os.path.realpath(path))
                os.close(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o600))
    except OSError as error:
        return error.errno == errno.EROFS
    return False


async def probe(context: Context, settings: Settings) -> dict[str, Outcome[Usage]]:
    paths = [os.path.normpath(path) for path in settings.paths or ["/"]]
    for path in paths:
        context.watch_mount(path)
    outcomes = await context.survey(measure, {f"disk:{path}": (path, context.paths) for path in paths})
    return {lease.removeprefix("disk:"): outcome for lease, outcome in outcomes.items()}


def judge(case: Case[Settings, dict[str, Outcome[Usage]], Memory]) -> Judgement:
    for path, outcome in case.observation.items():
        usage = outcome.value
        if outcome.end != "done" or usage is None:
            yield outcome.failure(path)
        elif usage.error:
            yield MISSING(path, f"{path}: {usage.error}")
        elif usage.mount and usage.shut_down:
            yield SHUT_DOWN(path, f"{path} ({usage.mount.fstype} on {usage.mount.source}) has shut down")
        elif usage.mount and (usage.mount.read_only or usage.aborted):
            yield from _judge_read_only(case, path, usage.mount)
        else:
            yield Remember(Memory(writable_in_boot=case.boot_id))
            yield from _judge_usage(case.settings, path, usage)


def _judge_read_only(
    case: Case[Settings, dict[str, Outcome[Usage]], Memory], path: str, mount: Mount
) -> Judgement:
    # Some images have a read-only root by design. Nobody asked about it, so it must not drain them.
    by_kernel = "ro" not in mount.options
    if case.settings.paths or by_kernel or case.memory.writable_in_boot == case.boot_id:
        yield READ_ONLY(path, f"{path} ({mount.fstype} on {mount.source}) is read-only")
    else:
        yield READ_ONLY(path, f"{path} is read-only, and was not seen writable in this boot", status="warn")


def _judge_usage(settings: Settings, path: str, usage: Usage) -> Judgement:
    yield FREE(usage.free, path=path)
    yield SIZE(usage.size, path=path)
    # A file system with no fixed size, or no fixed number of inodes, reports 0.
    percent = 100 * usage.free / usage.size if usage.size else 100
    space = f"{path} has {size(usage.free)} free ({percent:.1f}%)"
    if percent < settings.min_free_percent or (usage.size and usage.free < settings.min_free_gib * GIB):
        yield NO_SPACE(path, space)
    elif percent < settings.warn_free_percent:
        yield LOW_SPACE(path, space)
    else:
        yield Summary(space)
    if usage.inodes:
        yield FREE_INODES(usage.free_inodes, path=path)
        if 100 * usage.free_inodes / usage.inodes < settings.min_free_inodes_percent:
            yield NO_INODES(path, f"{path} has {usage.free_inodes} of {usage.inodes} inodes free")


CHECK = Check(
    description="Free space, free inodes and read-only remounts of local file systems.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    autodetect=True,
    probe_settings=("paths",),
)
