"""Following /dev/kmsg, or a FIFO or file of its records, into each check's digest."""

import asyncio
import collections
import contextlib
import fcntl
import logging
import os
import re
import stat
import sys
import termios
import time
from collections.abc import Callable
from typing import Any

from checks import Digest, KernelLog, KernelRecord

log = logging.getLogger(__name__)

_RECORD = re.compile(rb"(\d{1,9}),(\d{1,19}),(\d{1,19}),[^;]*;(.*)")
_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")
_SLICE_SECONDS = 0.002  # of reading, before requests get their turn
_MAX_LINE = 1 << 16


def parse(line: bytes) -> tuple[KernelRecord, bool] | None:
    """A line's record, and whether a program injected it; None for any other line."""
    if not (match := _RECORD.match(line)):
        return None
    text = match[4]
    if b"\\" in text:
        text = _ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), text)
    injected = int(match[1]) >= 8  # user space cannot write facility 0
    return KernelRecord(int(match[2]), int(match[3]) / 1e6, text.decode(errors="replace")), injected


def _feed(digest: Digest[Any], record: KernelRecord, injected: bool) -> bool:
    """An injected record goes only to a digest that has a method for it."""
    if not injected:
        return digest.add(record)
    return hasattr(digest, "add_injected") and bool(digest.add_injected(record))


class KernelLogs:
    def __init__(self, path: str, void: Callable[[str], None]) -> None:
        self._path, self._void = path, void
        self._followers: dict[str, _Follower] = {}
        self._fifo: _Follower | None = None

    async def read(self, name: str, new_digest: Callable[[], Digest[Any]]) -> KernelLog[Any]:
        follower = self._followers.get(name)
        if follower and follower.error:
            self.forget(name)
            follower = None
        if follower is None:
            try:
                follower = self._fifo or _Follower(self._path, self._void)
            except OSError as error:
                return KernelLog(new_digest().summary(), error=f"cannot read {self._path}: {error.strerror}")
            # Each check reads the device from its start, but a FIFO has only one reader.
            self._fifo = follower if follower.is_fifo else None
            self._followers[name] = follower
            follower.subscribe(name, new_digest())
        digest = follower.digests[name]
        await follower.catch_up()
        follower.announced.add(name)
        return KernelLog(digest.summary(), follower.error, follower.lost, follower.first_sequence)

    async def take_in(self) -> None:
        for follower in set(self._followers.values()):
            await follower.catch_up()

    def forget(self, name: str) -> None:
        if follower := self._followers.pop(name, None):
            del follower.digests[name]
            follower.announced.discard(name)
            if not follower.is_fifo:
                follower.close()


class _Follower:
    def __init__(self, path: str, void: Callable[[str], None]) -> None:
        self._path, self._void = path, void
        self._mode = os.stat(path).st_mode
        self.is_fifo = stat.S_ISFIFO(self._mode)
        # Being a writer too, we see no end of file between a FIFO's writers.
        self._descriptor = os.open(path, (os.O_RDWR if self.is_fifo else os.O_RDONLY) | os.O_NONBLOCK)
        self.digests: dict[str, Digest[Any]] = {}
        self.announced: set[str] = set()  # those with a result that a record could void
        self.error = ""
        self.lost = self.first_sequence = self._bytes = 0
        self._next_sequence: int | None = None
        self._partial_line = b""
        self._backlog: collections.deque[tuple[KernelRecord, bool]] = collections.deque(
            maxlen=4096 if self.is_fifo else 0
        )
        with contextlib.suppress(PermissionError):  # a plain file cannot be polled
            asyncio.get_running_loop().add_reader(self._descriptor, self._read_slice)

    def subscribe(self, name: str, digest: Digest[Any]) -> None:
        self.digests[name] = digest
        for record, injected in self._backlog:
            _feed(digest, record, injected)

    async def catch_up(self) -> None:
        """Read all that was logged before this call, even if a storm never lets us reach the end."""
        if self._read_slice():
            return
        with contextlib.ExitStack() as cleanup:
            reached = self._mark(cleanup)
            while not (reached() or self._read_slice()):  # noqa: ASYNC110
                await asyncio.sleep(0)

    def close(self) -> None:
        if self._descriptor >= 0:
            asyncio.get_running_loop().remove_reader(self._descriptor)
            os.close(self._descriptor)
            self._descriptor = -1

    def _mark(self, cleanup: contextlib.ExitStack) -> Callable[[], bool]:
        """A test of whether reading has passed what is now the end."""
        if not stat.S_ISCHR(self._mode):
            pending = int.from_bytes(fcntl.ioctl(self._descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)
            end = self._bytes + pending
            return lambda: self._bytes >= end
        # The device does not say where its end is, but a second reader put there sees the next record.
        tail = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)
        cleanup.callback(os.close, tail)
        os.lseek(tail, 0, os.SEEK_END)
        following: list[int] = []

        def reached() -> bool:
            with contextlib.suppress(OSError):
                if not following and (parsed := parse(os.read(tail, 8192))):
                    following.append(parsed[0].sequence)
            return bool(following) and (self._next_sequence or 0) >= following[0]

        return reached

    def _read_slice(self) -> bool:
        """Read for a moment; True if that reached the end."""
        changed: set[str] = set()
        stop = time.monotonic() + _SLICE_SECONDS
        drained = self._descriptor < 0
        while not drained and time.monotonic() < stop:
            try:
                data = os.read(self._descriptor, 8192)
            except BrokenPipeError:
                continue  # overwritten records; the gap in the sequence counts them
            except BlockingIOError:
                data = b""
            except OSError as error:
                self.error, data = f"cannot read {self._path}: {error.strerror}", b""
                changed.update(self.digests)
                self.close()
            drained = not data
            self._bytes += len(data)
            *lines, rest = (self._partial_line + data).split(b"\n")
            self._partial_line = rest[:_MAX_LINE]
            for line in lines:
                self._take(line, changed)
        for name in changed & self.announced:
            self._void(name)
        return drained

    def _take(self, line: bytes, changed: set[str]) -> None:
        if not (parsed := parse(line)):
            return
        sequence = parsed[0].sequence
        if self._next_sequence is None:
            self.first_sequence = sequence
        elif sequence > self._next_sequence:
            self.lost += sequence - self._next_sequence
            changed.update(self.digests)
        self._next_sequence = sequence + 1
        self._backlog.append(parsed)
        for name, digest in self.digests.items():
            try:
                if _feed(digest, *parsed):
                    changed.add(name)
            except Exception as error:  # one odd record must not blind the check to the rest
                if not self.lost:
                    log.error("%s could not take in kernel record %d: %r", name, sequence, error)
                self.lost += 1
                changed.add(name)
