"""Changes to the mounts that checks rest on."""

import asyncio
import os
import select
from collections.abc import Callable

from checks.readers.mounts import Mount, MountTableError, mount_holding, read_table

_MAX_PATHS = 256


class MountWatcher:
    def __init__(self, procfs: str, void: Callable[[str], None]) -> None:
        self._procfs, self._void = procfs, void
        self._watched: dict[str, dict[str, Mount | None]] = {}
        self._epoll: select.epoll | None = None
        self._compared: bytes | None = None  # a table that every watched path is known to agree with

    def watch(self, name: str, path: str) -> None:
        paths = self._watched.setdefault(name, {})
        if path not in paths and len(paths) < _MAX_PATHS:
            self._epoll = self._epoll or self._listen()
            self._compared = None
            paths[path] = _holding(self._table(), path)

    def forget(self, name: str) -> None:
        self._watched.pop(name, None)

    def take_in(self) -> None:
        # A table that cannot signal is compared on every request.
        if (self._epoll and not self._epoll.poll(0)) or not self._watched:
            return
        if (table := self._table()) == self._compared:
            return
        self._compared = table
        for name, before in self._watched.items():
            now = {path: _holding(table, path) for path in before}
            if now != before:
                before.update(now)
                self._void(name)

    def _listen(self) -> select.epoll | None:
        # mountinfo is always readable, so the loop's own level-triggered poll would spin on it.
        try:
            table = os.open(f"{self._procfs}/self/mountinfo", os.O_RDONLY)
        except OSError:
            return None
        epoll = select.epoll()
        try:
            epoll.register(table, select.EPOLLIN | select.EPOLLPRI | select.EPOLLET)
        except OSError:
            os.close(table)
            return None
        asyncio.get_running_loop().add_reader(epoll, self.take_in)
        return epoll

    def _table(self) -> bytes:
        try:
            return read_table(self._procfs)
        except MountTableError:
            return b""


def _holding(table: bytes, path: str) -> Mount | None:
    try:
        return mount_holding(table, path)
    except MountTableError:
        return None
