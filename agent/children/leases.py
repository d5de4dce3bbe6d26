"""One lease per resource, honoured by every healthctl process on the node.

A lease is a lock on an open file, which the probe's child inherits: it lasts exactly as long as the child
does, whatever becomes of the agent. The lock's length is the holder's deadline in milliseconds of uptime,
so one system call tells both whether a resource is taken and whether its holder is overdue.

A daemon that the child started has the lock too, but is no holder: an overdue lease that only daemons keep is
ended by removing its file.
"""

import asyncio
import collections
import contextlib
import fcntl
import functools
import os
import re
import struct
import time
import zlib
from collections.abc import Collection

import msgspec
from msgspec import Struct

from agent.children import sessions
from checks import Diagnosis
from checks.readers.processes import inspect
from decoding import decode

_FLOCK = struct.Struct("hhqqi4x")
_UNSAFE = re.compile(r"[^A-Za-z0-9]")
_NOTE_BYTES = 1024
_POLL_SECONDS = 0.05
_DYING_SECONDS = 1.0
_NEVER = 1 << 62


class Note(Struct):
    """Who holds a lease. It is written into the lease's file, for a process that finds the lease taken."""

    check: str = ""
    job: str | None = None
    since: float = 0.0
    pid: int | None = None
    step: str = ""
    earlier_pids: list[int] = []  # of a probe with several children, any of which may be the stuck one
    owner: int | None = None  # the healthctl process, until it leaves the lease to its children

    def process(self) -> Diagnosis | None:
        return sessions.survivor([pid for pid in (self.pid, *self.earlier_pids) if pid])

    def has_ended(self) -> bool:
        """Whether its children and its healthctl are all known to be gone."""
        return bool(self.pid or self.earlier_pids) and not (
            (self.owner and inspect(self.owner)) or self.process()
        )


class Holder(Struct, frozen=True):
    note: Note
    deadline: float

    @property
    def stuck(self) -> bool:
        return time.monotonic() > self.deadline


class Lease:
    def __init__(self, descriptor: int, note: Note) -> None:
        self.descriptor = descriptor
        self._note = note
        note.owner = os.getpid()
        self.note(None, "")

    def note(self, pid: int | None, step: str) -> None:
        if self._note.pid and self._note.pid not in (pid, *self._note.earlier_pids):
            self._note.earlier_pids = [self._note.pid, *self._note.earlier_pids[:31]]
        self._note.pid, self._note.step = pid, step[:100]
        with contextlib.suppress(OSError):  # with a full disk the lock still works
            os.pwrite(self.descriptor, msgspec.json.encode(self._note).ljust(_NOTE_BYTES), 0)

    def release(self) -> None:
        """Free the resource, though a child may share the descriptor."""
        self._close_from(0)

    def abandon(self, *, overdue: bool = True) -> None:
        """Leave the lease to any child that still lives. Unless it is `overdue` now, its deadline holds."""
        self._note.owner = None
        self.note(self._note.pid, self._note.step)
        self._close_from(int(time.monotonic() * 1000) if overdue else _NEVER)

    def _close_from(self, start: int) -> None:
        if self.descriptor >= 0:
            _lock(self.descriptor, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, start, 0)
            os.close(self.descriptor)
            self.descriptor = -1


class Leases:
    """Taking one raises OSError if the runtime folder cannot be used."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._suspects: set[str] | None = None
        self._queues: dict[str, collections.deque[object]] = {}

    def try_take(self, resource: str, note: Note, deadline: float) -> Lease | Holder:
        path = self._path(resource)
        while True:
            try:
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            except FileNotFoundError:
                os.makedirs(self.folder, 0o700, exist_ok=True)
                descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                _lock(descriptor, fcntl.F_OFD_SETLK, fcntl.F_WRLCK, 0, int(deadline * 1000))
                return Lease(descriptor, note)
            except BlockingIOError:
                holder = _true_holder(descriptor, path)
                os.close(descriptor)
                if holder:
                    self.suspect(resource)
                    return holder
            except OSError:
                os.close(descriptor)
                raise

    def has_queue(self, resources: Collection[str]) -> bool:
        return not self._queues.keys().isdisjoint(resources)

    async def wait(self, resources: Collection[str], *, until: float) -> None:
        """Wait for holders that are within their deadline, or were killed a moment ago, up to `until`.

        This process's probes get their turns in the order in which they came.
        """
        ticket = object()
        for resource in resources:
            self._queues.setdefault(resource, collections.deque()).append(ticket)

        def must_wait(resource: str) -> bool:
            if self._queues[resource][0] is not ticket:
                return True
            holder = self.holder(resource)
            return holder is not None and time.monotonic() < holder.deadline + _DYING_SECONDS

        try:
            began = time.monotonic()
            while any(map(must_wait, resources)) and (now := time.monotonic()) < until:  # noqa: ASYNC110
                await asyncio.sleep(min(0.002 + (now - began) / 10, _POLL_SECONDS, until - now))
        finally:
            for resource in resources:
                self._queues[resource].remove(ticket)
                if not self._queues[resource]:
                    del self._queues[resource]

    def lift(self, check: str) -> list[Note]:
        """End the overdue leases of this check, though their processes live. Gives one note for each process."""
        lifted = {}
        for path in self._all():
            if (holder := _holder_of(path)) and holder.stuck and holder.note.check == check:
                with contextlib.suppress(OSError):
                    os.unlink(path)
                    lifted[holder.note.pid] = holder.note
        return list(lifted.values())

    def holder(self, resource: str) -> Holder | None:
        return _holder_of(self._path(resource))

    def holders(self) -> list[Holder]:
        return [holder for path in self._all() if (holder := _holder_of(path))]

    def suspect(self, resource: str) -> None:
        """Have `stuck` look at this lease for as long as it is held."""
        if self._suspects is not None:
            self._suspects.add(self._path(resource))

    def stuck(self) -> list[Holder]:
        """The overdue holders, one per process. Costs nothing while there are none."""
        paths = self._all() if self._suspects is None else self._suspects
        held = {path: holder for path in paths if (holder := _holder_of(path))}
        self._suspects = set(held)
        return list({(h.note.check, h.note.pid): h for h in held.values() if h.stuck}.values())

    def _all(self) -> list[str]:
        try:
            return [entry.path for entry in os.scandir(self.folder)]
        except OSError:
            return []

    def _path(self, resource: str) -> str:
        return f"{self.folder}/{_file_name(resource)}"


@functools.lru_cache(1024)
def _file_name(resource: str) -> str:
    return f"{_UNSAFE.sub('_', resource[:80])}-{zlib.crc32(resource.encode(errors='replace')):08x}"


def _lock(descriptor: int, command: int, kind: int, start: int, length: int) -> tuple[int, ...]:
    return _FLOCK.unpack(fcntl.fcntl(descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, start, length, 0)))


def _holder(descriptor: int) -> Holder | None:
    kind, _, _, length, _ = _lock(descriptor, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, 0, 1)
    if kind == fcntl.F_UNLCK:
        return None
    try:
        note = decode(os.pread(descriptor, _NOTE_BYTES, 0), Note)
    except ValueError:
        note = Note(since=time.monotonic())
    return Holder(note, length / 1000)


def _holder_of(path: str) -> Holder | None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        return _true_holder(descriptor, path)
    finally:
        os.close(descriptor)


def _true_holder(descriptor: int, path: str) -> Holder | None:
    holder = _holder(descriptor)
    if not (holder and holder.stuck and holder.note.has_ended()):
        return holder
    try:
        # Under a second kind of lock, or two of us could each remove a file, the second time a new one.
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _holder(descriptor) == holder and os.fstat(descriptor).st_nlink:
            os.unlink(path)
    except OSError:
        return holder
    return None
