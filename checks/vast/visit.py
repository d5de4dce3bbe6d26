"""Everything that touches the mount, and so can block for ever. It runs in a child."""

import contextlib
import errno
import fcntl
import mmap
import os
import pwd
import zlib

from msgspec import Struct

from checks import MISCONFIGURED, Paths, ProbeError, Step
from checks.readers.mounts import Mount, MountTableError, mount_holding, read_table
from checks.vast.peers import Peers, count
from checks.vast.settings import Settings, identify

# A hang at one of these is no fault of the storage.
LOCAL_STAGES = ("", "user lookup", "mount table", "peer count")

_BLOCK = 4096
_FOLDER = os.O_PATH | os.O_DIRECTORY  # triggers an automount, and needs no right to list the folder


class Failure(Struct):
    stage: str
    errno: str
    text: str
    local: bool = False  # a folder above the mount point stood in the way


class Visit(Struct):
    """What was seen, as far as the visit got."""

    point: str  # the path with its symlinks resolved
    mount: Mount | None = None
    table_error: str = ""
    user: str = ""
    free: int | None = None
    size: int | None = None
    elsewhere: dict[str, str] = {}  # paths that lead off the mount, and where to
    wrote: bool = False
    failure: Failure | None = None
    replaced: bool = False
    peers: Peers | None = None


def visit(step: Step, given: tuple[Settings, Paths]) -> Visit:
    settings, paths = given
    seen = Visit(settings.point)
    try:
        _Visitor(step, settings, paths, seen).go()
    except MountTableError as error:
        seen.table_error = str(error)
    return seen


def count_peers(step: Step, given: tuple[Mount, Paths]) -> Peers:
    step("peer count")
    return count(given[0], given[1].procfs, given[1].sysfs)


class _Visitor:
    def __init__(self, step: Step, settings: Settings, paths: Paths, seen: Visit) -> None:
        self._report, self.settings, self.paths, self.seen = step, settings, paths, seen
        self.stage = ""

    def step(self, stage: str) -> None:
        self.stage = stage
        self._report(stage, self.seen)

    def go(self) -> None:
        settings, seen = self.settings, self.seen
        seen.mount = self.holding(seen.point)
        root = None
        try:
            self.become_user()
            self.step("open")
            root = os.open(settings.point, _FOLDER)
            seen.point = os.readlink(f"/proc/self/fd/{root}")
            seen.mount = self.holding(seen.point)
            if identify(settings, seen.point, seen.mount):
                return
            # Opened again, since the first may have come before the mount that the table showed.
            root = os.open(settings.point, _FOLDER)
            if self.holding(seen.point) == seen.mount:
                self.use(root)
        except OSError as error:
            name = errno.errorcode.get(error.errno or 0, "")
            local = root is None and not os.access(os.path.dirname(settings.point), os.X_OK)
            seen.failure = Failure(self.stage, name, str(error.strerror), local)
        if root is not None:
            before, after = seen.mount, self.holding(seen.point)
            seen.replaced = not (before and after and (before.id, before.device) == (after.id, after.device))
            if not (seen.replaced or seen.failure) and seen.free is None:
                seen.replaced = True  # it changed and changed back
        if seen.mount and not identify(settings, seen.point, seen.mount):
            # Last, since connections close when idle and the calls above have reopened one.
            self.step("peer count")
            seen.peers = count(seen.mount, self.paths.procfs, self.paths.sysfs)

    def holding(self, path: str) -> Mount | None:
        self.step("mount table")
        return mount_holding(read_table(self.paths.procfs), path)

    def become_user(self) -> None:
        """With root squash, root fails where a job would not; without it, root passes where a job would fail."""
        self.seen.user = "root" if os.geteuid() == 0 else f"uid {os.geteuid()}"
        if self.settings.probe_user is not None:
            self.step("user lookup")
            self.seen.user = become(self.settings.probe_user, self.seen.point)

    def use(self, root: int) -> None:
        settings, seen = self.settings, self.seen
        self.measure(root)
        self.step("stat")
        device = os.fstat(root).st_dev
        for path in settings.require_paths_on_mount:
            self.reach(settings.below(path), device)
        if settings.probe_subdir is None:
            return
        ancestor, missing = self.reach(settings.below(settings.probe_subdir), device)
        assert seen.mount
        if seen.elsewhere or seen.mount.read_only:
            return
        for name in missing:
            self.step("mkdir")
            with contextlib.suppress(FileExistsError):  # another node was quicker
                os.mkdir(name, dir_fd=ancestor)
            ancestor = os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=ancestor)
        if os.fstat(ancestor).st_dev != device:
            seen.elsewhere[settings.below(settings.probe_subdir)] = "another mount"
            return
        if settings.probe_subdir != ".":
            self.measure(ancestor)  # a quota can be the folder's own
        self.write(ancestor)

    def measure(self, folder: int) -> None:
        self.step("statvfs")  # unlike stat, never answered from the cache
        found = os.statvfs(folder)
        self.seen.free, self.seen.size = found.f_bavail * found.f_frsize, found.f_blocks * found.f_frsize

    def reach(self, path: str, device: int) -> tuple[int, list[str]]:
        """Open the deepest part of `path` that exists, and name the rest. Notes it if it is off the mount."""
        self.step("path lookup")
        existing = os.path.realpath(path)
        missing: list[str] = []
        while True:
            try:
                descriptor = _open_any(existing)
                break
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                existing, name = os.path.split(existing)
                missing.insert(0, name)
        if os.fstat(descriptor).st_dev != device:
            other = mount_holding(read_table(self.paths.procfs), existing)
            self.seen.elsewhere[path] = f"{other.point} ({other.fstype})" if other else existing
        return descriptor, missing

    def write(self, folder: int) -> None:
        self.step("create")
        name, file = self.create(folder)
        try:
            self.write_and_read(file)
        except OSError:
            with contextlib.suppress(OSError):
                os.close(file)
            with contextlib.suppress(OSError):
                os.unlink(name, dir_fd=folder)
            raise
        self.step("delete")
        os.unlink(name, dir_fd=folder)
        self.seen.wrote = True

    def create(self, folder: int) -> tuple[str, int]:
        """The name is the same each time, so a leftover is found without listing a folder that all nodes share."""
        owner = zlib.crc32(f"{os.geteuid()} {self.settings.point}".encode(errors="replace"))
        name = f".healthctl-probe.{os.uname().nodename}.{owner:08x}"
        try:
            return name, create_new(name, folder)
        except FileExistsError:
            try:
                os.unlink(name, dir_fd=folder)
            except OSError:  # someone else's file by our name must not fail the node
                name += f".{os.urandom(4).hex()}"
            return name, create_new(name, folder)

    def write_and_read(self, file: int) -> None:
        # Direct I/O, so that the read comes from the server and a hang can be killed.
        with contextlib.suppress(OSError):
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        sent, back = mmap.mmap(-1, _BLOCK), mmap.mmap(-1, _BLOCK)  # aligned, as direct I/O wants
        sent.write(os.urandom(_BLOCK))
        self.step("write")
        if os.pwrite(file, sent, 0) != _BLOCK:
            raise OSError(errno.ENOSPC, "the write was cut short")
        self.step("fsync")
        os.fsync(file)
        self.step("read back")
        os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        if os.preadv(file, [back], 0) != _BLOCK or back[:] != sent[:]:
            raise OSError(errno.EIO, "the data differs from what was written")
        self.step("close")
        os.close(file)


def become(user: str | int, subject: str) -> str:
    """Take on a user's identity for good, and give the name."""
    try:
        entry = pwd.getpwuid(int(user)) if str(user).isdecimal() else pwd.getpwnam(str(user))
        if entry.pw_uid != os.geteuid():
            os.initgroups(entry.pw_name, entry.pw_gid)
            os.setgid(entry.pw_gid)
            os.setuid(entry.pw_uid)
    except (KeyError, OverflowError):
        raise ProbeError(MISCONFIGURED(subject, f"probe_user {user} is not a known user")) from None
    except OSError:
        raise ProbeError(MISCONFIGURED(subject, f"only root can probe as {user}")) from None
    return entry.pw_name


def _open_any(path: str) -> int:
    try:
        return os.open(path, _FOLDER)
    except NotADirectoryError:
        return os.open(path, os.O_PATH)


def create_new(name: str, folder: int) -> int:
    try:
        return os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    except PermissionError as refusal:
        # In a sticky folder a squashed root creates the file, then fs.protected_regular refuses O_CREAT
        # on what is now another user's. Opening it without that flag works.
        try:
            file = os.open(name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        except OSError:
            raise refusal from None
        found = os.fstat(file)
        if found.st_size or found.st_nlink != 1:
            raise
        return file
