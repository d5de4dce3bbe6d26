"""The state: read once, served from memory, and written in a thread."""

import asyncio
import collections
import contextlib
import fcntl
import os
import sqlite3
import time
from typing import Any, TypeVar, overload

from msgspec import structs

from agent.errors import UsageError
from agent.reasons import STATE_DAMAGED, STATE_UNSAVED
from agent.state import backup, database, keys
from agent.state.entries import HistoryEntry, Place, Query
from agent.state.entries import read as read_entries
from agent.tasks import in_thread
from checks import Finding
from checks.contract.judging import encode
from decoding import decode

T = TypeVar("T")

_RETRY_SECONDS = 5.0
_PATIENCE_SECONDS = 5.0
_SETTLE_SECONDS = 0.05
_BETWEEN_WRITES_SECONDS = 0.005  # so that a gate that waited for one write answers before the next
_UNSAVED_ENTRIES = 2000
_ROUTINE_SECONDS = 5.0  # what is not urgent waits this long for another write to take it along


class Store:
    """Without `writable`, changes stay in memory. Without a folder, so does everything."""

    def __init__(self, folder: str | None, *, writable: bool = False) -> None:
        self.folder, self.writable = folder, writable
        self.unreadable = ""  # why the stored state is unknown, which is not the same as empty
        self.unknown = ""  # why the file holds facts that this process does not have
        self.replaced = False  # another folder, with a state of its own, has been mounted in its place
        self._folder_id: tuple[int, int] | None = None
        self._facts: dict[str, bytes] = {}
        self._dirty: set[str] = set()
        self._writing: set[str] = set()
        self._entries: collections.deque[HistoryEntry] = collections.deque(maxlen=_UNSAVED_ENTRIES)
        self._connection: sqlite3.Connection | None = None
        self._unsaved = ""
        self._aside: list[str] = []
        self._writer: asyncio.Task[None] | None = None
        self._later: asyncio.TimerHandle | None = None
        self._turn = asyncio.Lock()
        if folder and writable:
            self._lock(folder)
        if folder:
            self._open(folder)
        copies = (key for key in self._facts if key.startswith(keys.UNDECODABLE))
        self._undecodable = {key.removeprefix(keys.UNDECODABLE) for key in copies}

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str) -> Any: ...
    def get(self, key: str, kind: Any = Any) -> Any:
        """None if the fact is absent. If it cannot be decoded, also None, and `undecodable` then lists it."""
        if (stored := self._facts.get(key)) is None:
            return None
        try:
            value = decode(stored, kind)
        except ValueError:
            self._keep_copy(key, stored)
            return None
        if kind is not Any and self._facts.get(keys.UNDECODABLE + key) == stored:
            self._discard_copy(key)  # another version could not read it, and we can
        return value

    def changed(self, key: str) -> bool:
        """Whether the fact differs from what is on disk."""
        return key in self._dirty

    def undecodable(self) -> list[str]:
        """The keys of facts that could not be decoded. A copy of each is kept until it is dropped."""
        return sorted(self._undecodable)

    def _discard_copy(self, key: str) -> None:
        if key in self._undecodable:
            self._undecodable.remove(key)
            del self._facts[keys.UNDECODABLE + key]
            self._dirty.add(keys.UNDECODABLE + key)

    def drop_undecodable(self, key: str) -> None:
        """Discard the copy, and the fact too unless it has been written anew."""
        if key in self._undecodable and self._facts.get(key) == self._facts[keys.UNDECODABLE + key]:
            self.put(key, None)
        self._discard_copy(key)

    def _keep_copy(self, key: str, stored: bytes) -> None:
        """It is saved with the next write, so never later than a new value that replaces the fact."""
        if key not in self._undecodable:
            self._undecodable.add(key)
            self._facts[keys.UNDECODABLE + key] = stored
            self._dirty.add(keys.UNDECODABLE + key)

    def put(self, key: str, value: object, *, urgent: bool = True) -> None:
        """None removes the key."""
        encoded = None if value is None else encode(value)
        if encoded == self._facts.get(key):
            return
        if encoded is None:
            del self._facts[key]
        else:
            self._facts[key] = encoded
        self._dirty.add(key)
        self.write_soon(urgent)

    def append(self, entry: HistoryEntry) -> None:
        if not entry.routine or len(self._entries) < _UNSAVED_ENTRIES // 2:
            self._entries.append(entry)
        self.write_soon(not entry.routine)

    async def flush(self, patience: float = _PATIENCE_SECONDS) -> bool:
        """Whether all changes so far are on disk."""
        if not self.writable:
            return False
        done, _ = await asyncio.wait([asyncio.create_task(self._write())], timeout=patience)
        return bool(done) and not self._unsaved

    async def settle(self) -> None:
        """Wait a moment for a remembered fault to reach the disk, before a gate or a report shows it."""

        def has_fault(changed: set[str]) -> bool:
            return any(key.startswith((keys.MEMORY, keys.VERDICT)) for key in changed)

        async def write_fault() -> None:
            async with self._turn:
                # The write that was in progress may have had it. What came since can wait.
                if has_fault(self._dirty):
                    await self._write_in_turn()

        if self.writable and not self._unsaved and has_fault(self._dirty | self._writing):
            await asyncio.wait([asyncio.create_task(write_fault())], timeout=_SETTLE_SECONDS)

    async def history(self, query: Query) -> list[HistoryEntry]:
        return (await self.history_page(query))[0]

    async def history_page(self, query: Query) -> tuple[list[HistoryEntry], Place | None]:
        """The newest entries that match, and the `before` that gives older ones, if there are any."""
        async with self._turn:
            stored = await in_thread(self._read_history, structs.replace(query, limit=query.limit + 1))
            unsaved = [] if query.before else [entry for entry in self._entries if query.matches(entry)]
        left_out = stored[: max(0, len(stored) + len(unsaved) - query.limit)]
        older = (left_out[-1][0][0], left_out[-1][0][1] + 1) if left_out else None
        return [*(entry for _, entry in stored), *unsaved][-query.limit :], older

    def findings(self) -> list[Finding]:
        found = [STATE_DAMAGED(path, f"a damaged state file is kept as {path}") for path in self._aside[-1:]]
        if problem := self._unsaved or self.unreadable:
            found.append(STATE_UNSAVED(str(self.folder), f"cannot use the state in {self.folder}: {problem}"))
        return found

    async def look_again(self) -> None:
        """Notice that the folder has been replaced, or that an operator has removed a damaged file."""
        if self.writable:
            async with self._turn:
                await in_thread(self.notice_replacement)
        if self._aside and self.folder:
            self._aside = await in_thread(database.kept_aside, self.folder)

    def notice_replacement(self) -> None:
        """Blocks. A new folder that has no state yet simply gets ours, with the next write."""
        assert self.folder
        if _identity(self.folder) != self._folder_id and os.path.exists(f"{self.folder}/{database.FILE}"):
            self.replaced = True
            self.unknown = (
                "it was mounted after the agent had started, and the agent is restarting to read it"
            )

    def hand_over(self, successor: "Store") -> None:
        """Give it the facts that it lacks, which were learnt before its folder was mounted."""
        for key, value in self._facts.items():
            if key not in successor._facts:
                successor._facts[key] = value
                successor._dirty.add(key)
        successor._entries.extend(self._entries)

    def _lock(self, folder: str) -> None:
        try:
            os.makedirs(folder, 0o750, exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY)  # kept for as long as we live
        except OSError:
            return  # opening the file says why
        for _ in range(30):  # a command that found no agent may be writing
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                time.sleep(0.1)
            except OSError:
                return  # a file system without locks
        raise UsageError(f"another healthctl agent is using {folder}")

    def _open(self, folder: str) -> None:
        self._folder_id = _identity(folder)
        try:
            self._load(folder)
        except database.ERRORS as error:
            self.unreadable = str(error) or repr(error)
            self._disconnect()
            try:
                database.read_facts_in_mid_write(folder, self._facts)
            except database.ERRORS:
                if isinstance(error, database.NewerFormatError):
                    self.unknown = f"{error}; go back to that version, or move {database.FILE} away"
            self._facts = backup.read(folder) | self._facts
            if self.writable and database.is_damage(error):
                self._save({}, [], damaged=True)
        if self.writable:
            self._aside = database.kept_aside(folder)
        else:
            self._disconnect()
            # Only whoever can drop a checkpoint may resume from it.
            self._facts = {k: v for k, v in self._facts.items() if not k.startswith(keys.CHECKPOINT)}

    def _load(self, folder: str) -> None:
        existed = True
        try:
            os.stat(f"{folder}/{database.FILE}")
        except FileNotFoundError:
            existed = False
        if not existed and database.kept_aside(folder):
            self._facts = backup.read(folder)  # whoever set the file aside did not get to write a new one
        if not (existed or self.writable):
            return
        self._connection = database.connect(folder, create=self.writable)
        if self._facts:  # from the backup
            database.write(self._connection, self._facts, [])
        database.read_facts(self._connection, self._facts)
        if existed and not self._facts and backup.read(folder):
            raise sqlite3.DatabaseError("it has been emptied")  # to SQLite, that is a new file
        if self.writable or self._facts:
            database.verify(self._connection, history=self.writable)
        if self.writable:
            backup.write(folder, self._facts)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def write_soon(self, urgent: bool = True) -> None:
        if not urgent:
            if self.writable and not self._later:
                self._later = asyncio.get_running_loop().call_later(_ROUTINE_SECONDS, self.write_soon)
            return
        if self._later:
            self._later.cancel()
            self._later = None
        if self.writable and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._write_until_saved())

    async def _write_until_saved(self) -> None:
        while self._dirty or self._entries:
            await self._write()
            if self._dirty or self._entries:
                await asyncio.sleep(_RETRY_SECONDS if self._unsaved else _BETWEEN_WRITES_SECONDS)

    async def _write(self) -> None:
        async with self._turn:
            await self._write_in_turn()

    async def _write_in_turn(self) -> None:
        if not (self._dirty or self._entries):
            return
        facts, entries = {key: self._facts.get(key) for key in self._dirty}, list(self._entries)
        self._writing, self._dirty = self._dirty, set()
        self._entries.clear()
        await in_thread(self._save, facts, entries)
        self._writing = set()
        if self._unsaved:
            self._dirty.update(facts)
            self._entries = collections.deque([*entries, *self._entries], maxlen=_UNSAVED_ENTRIES)

    def _save(
        self, facts: dict[str, bytes | None], entries: list[HistoryEntry], damaged: bool = False
    ) -> None:
        assert self.folder
        self.notice_replacement()
        if self.replaced:
            self._unsaved = self.unknown
            return
        try:
            if damaged:
                database.set_aside(self.folder)
                self._aside = database.kept_aside(self.folder)
            if self._connection is None or not os.path.exists(f"{self.folder}/{database.FILE}"):
                self._disconnect()
                os.makedirs(self.folder, 0o750, exist_ok=True)
                self._folder_id = _identity(self.folder)
                self._connection = database.connect(self.folder, create=True)
                facts = {**self._facts.copy(), **facts}  # the file may be a new one
            database.write(self._connection, facts, entries)
            self._unsaved = self.unreadable = self.unknown = ""
            if facts:
                backup.write(self.folder, self._facts.copy())
        except database.ERRORS as error:
            self._unsaved = str(error) or repr(error)
            self._disconnect()
            if database.is_damage(error) and not damaged:
                self._save(facts, entries, damaged=True)

    def _read_history(self, query: Query) -> list[tuple[Place, HistoryEntry]]:
        if not self.folder:
            return []
        try:
            with contextlib.closing(database.connect(self.folder, create=False)) as connection:
                return read_entries(connection, query)
        except database.ERRORS:
            return []  # `findings` says what is wrong with the file


def _identity(folder: str) -> tuple[int, int] | None:
    try:
        found = os.stat(folder)
    except OSError:
        return None
    return found.st_dev, found.st_ino
