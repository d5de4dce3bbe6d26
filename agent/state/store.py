"""The state: read once, served from memory, and written behind the event loop's back."""

import asyncio
import collections
import contextlib
import fcntl
import os
import sqlite3
import time
from typing import Any, TypeVar, overload

import msgspec

from agent.errors import UsageError
from agent.reasons import STATE_DAMAGED, STATE_UNSAVED
from agent.state import database, spare
from agent.state.database import Event, Query
from agent.text import printable
from agent.threads import in_thread
from checks import Finding
from checks.contract.judging import encode

T = TypeVar("T")

_RETRY_SECONDS = 5.0
_PATIENCE_SECONDS = 5.0
_SETTLE_SECONDS = 0.05
_UNSAVED_EVENTS = 2000


class Store:
    """Without `writable`, changes stay in memory. Without a folder, so does everything."""

    def __init__(self, folder: str | None, *, writable: bool = False) -> None:
        self.folder, self.writable = folder, writable
        self.unreadable = ""  # why the stored state is unknown, which is not the same as empty
        self._facts: dict[str, bytes] = {}
        self._dirty: set[str] = set()
        self._writing: set[str] = set()
        self._events: collections.deque[Event] = collections.deque(maxlen=_UNSAVED_EVENTS)
        self._connection: sqlite3.Connection | None = None
        self._unsaved = ""
        self._aside: list[str] = []
        self._writer: asyncio.Task[None] | None = None
        self._turn = asyncio.Lock()
        if folder and writable:
            self._lock(folder)
        if folder:
            self._open(folder)

    @overload
    def get(self, key: str, kind: type[T]) -> T | None: ...
    @overload
    def get(self, key: str) -> Any: ...
    def get(self, key: str, kind: Any = Any) -> Any:
        try:
            return msgspec.json.decode(self._facts[key], type=kind)
        except (KeyError, msgspec.DecodeError, UnicodeDecodeError):
            return None

    def put(self, key: str, value: object) -> None:
        """None removes the key."""
        encoded = None if value is None else encode(value)
        if encoded == self._facts.get(key):
            return
        if encoded is None:
            del self._facts[key]
        else:
            self._facts[key] = encoded
        self._dirty.add(key)
        self._write_soon()

    def log(self, kind: str, name: str, text: str = "", **fields: Any) -> None:
        self._events.append(Event(time.time(), kind, name, text=printable(text)[:500], **fields))
        self._write_soon()

    async def flush(self, patience: float = _PATIENCE_SECONDS) -> bool:
        """Whether all changes so far are on disk."""
        if not self.writable:
            return False
        done, _ = await asyncio.wait([asyncio.create_task(self._write())], timeout=patience)
        return bool(done) and not self._unsaved

    async def settle(self) -> None:
        """Before a fault is told, give what was remembered of it a moment to reach the disk."""
        if not self._unsaved and any(
            key.startswith(("memory/", "verdict/")) for key in self._dirty | self._writing
        ):
            await self.flush(_SETTLE_SECONDS)

    async def history(self, query: Query) -> list[Event]:
        async with self._turn:
            stored = await in_thread(self._read_history, query)
            return [*stored, *filter(query.matches, self._events)][-query.limit :]

    def findings(self) -> list[Finding]:
        found = [STATE_DAMAGED(path, f"a damaged state file is kept as {path}") for path in self._aside[-1:]]
        if problem := self._unsaved or self.unreadable:
            found.append(STATE_UNSAVED(str(self.folder), f"cannot use the state in {self.folder}: {problem}"))
        return found

    async def look_again(self) -> None:
        """Notice that an operator has removed a damaged file."""
        if self._aside and self.folder:
            self._aside = await in_thread(database.kept_aside, self.folder)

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
        try:
            self._load(folder)
        except database.ERRORS as error:
            self.unreadable = str(error) or repr(error)
            self._disconnect()
            if not isinstance(error, database.NewerFormatError):
                with contextlib.suppress(*database.ERRORS):
                    database.read_facts_in_mid_write(folder, self._facts)
            self._facts = spare.read(folder) | self._facts
            if self.writable and database.is_damage(error):
                self._save({}, [], damaged=True)
        if self.writable:
            self._aside = database.kept_aside(folder)
        else:
            self._disconnect()
            # Only whoever can drop a checkpoint may resume from it.
            self._facts = {k: v for k, v in self._facts.items() if not k.startswith("checkpoint/")}

    def _load(self, folder: str) -> None:
        existed = True
        try:
            os.stat(f"{folder}/{database.FILE}")
        except FileNotFoundError:
            existed = False
        if not existed and database.kept_aside(folder):
            self._facts = spare.read(folder)  # whoever set the file aside did not get to write a new one
        if not (existed or self.writable):
            return
        self._connection = database.connect(folder, create=self.writable)
        if self._facts:  # the spare copy's
            database.write(self._connection, self._facts, [])
        database.read_facts(self._connection, self._facts)
        if existed and not self._facts and spare.read(folder):
            raise sqlite3.DatabaseError("it has been emptied")  # to SQLite, that is a new file
        if self.writable or self._facts:
            database.verify(self._connection, history=self.writable)
        if self.writable:
            spare.write(folder, self._facts)

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def _write_soon(self) -> None:
        if self.writable and (self._writer is None or self._writer.done()):
            self._writer = asyncio.create_task(self._write_until_saved())

    async def _write_until_saved(self) -> None:
        while self._dirty or self._events:
            await self._write()
            if self._unsaved:
                await asyncio.sleep(_RETRY_SECONDS)

    async def _write(self) -> None:
        async with self._turn:
            if not (self._dirty or self._events):
                return
            facts, events = {key: self._facts.get(key) for key in self._dirty}, list(self._events)
            self._writing, self._dirty = self._dirty, set()
            self._events.clear()
            await in_thread(self._save, facts, events)
            self._writing = set()
            if self._unsaved:
                self._dirty.update(facts)
                self._events = collections.deque([*events, *self._events], maxlen=_UNSAVED_EVENTS)

    def _save(self, facts: dict[str, bytes | None], events: list[Event], damaged: bool = False) -> None:
        assert self.folder
        try:
            if damaged:
                database.set_aside(self.folder)
                self._aside = database.kept_aside(self.folder)
            if self._connection is None or not os.path.exists(f"{self.folder}/{database.FILE}"):
                self._disconnect()
                self._connection = database.connect(self.folder, create=True)
                facts = {**self._facts.copy(), **facts}  # the file may be a new one
            database.write(self._connection, facts, events)
            self._unsaved = self.unreadable = ""
            if facts:
                spare.write(self.folder, self._facts.copy())
        except database.ERRORS as error:
            self._unsaved = str(error) or repr(error)
            self._disconnect()
            if database.is_damage(error) and not damaged:
                self._save(facts, events, damaged=True)

    def _read_history(self, query: Query) -> list[Event]:
        if not self.folder:
            return []
        try:
            with contextlib.closing(database.connect(self.folder, create=False)) as connection:
                return database.read_history(connection, query)
        except database.ERRORS:
            return []  # `findings` says what is wrong with the file
