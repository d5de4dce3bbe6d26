"""The state file's format. Every call here blocks."""

import contextlib
import os
import sqlite3
import time
import zlib
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from agent.state import entries
from agent.state.entries import HistoryEntry

FILE = "state.sqlite"
_LOCK_SECONDS = 2.0

# Each makes the next format of the one before.
_MIGRATIONS = (
    """
    CREATE TABLE facts (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
    CREATE TABLE history (
        id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL, name TEXT NOT NULL, status TEXT NOT NULL,
        text TEXT NOT NULL, run_id TEXT NOT NULL, job TEXT, who TEXT NOT NULL, "check" TEXT NOT NULL
    );
    """,
    # SQLite does not notice damage inside a value.
    """
    ALTER TABLE facts ADD COLUMN checksum INTEGER;
    UPDATE facts SET checksum = checksum_of(CAST(key AS BLOB), CAST(value AS BLOB));
    """,
)
VERSION = len(_MIGRATIONS)
_BOOTED_AT = time.time() - time.monotonic()  # by the wall clock as we found it
# Damage can also give a complaint that is not UTF-8, or a record too long to allocate.
ERRORS = (sqlite3.Error, OSError, UnicodeDecodeError, MemoryError)
_DAMAGE = ("no such", "table ", "duplicate column", "unsupported file format", "Could not decode")


class NewerFormatError(sqlite3.OperationalError):
    pass


def is_damage(error: Exception) -> bool:
    """As opposed to a disk that is full, read-only or busy."""
    if isinstance(error, sqlite3.OperationalError):
        return str(error).startswith(_DAMAGE)
    return isinstance(error, sqlite3.DatabaseError | UnicodeDecodeError | MemoryError)


def connect(folder: str, *, create: bool) -> sqlite3.Connection:
    if create:
        os.makedirs(folder, 0o750, exist_ok=True)
    # A reader too asks for rw, to roll back what a killed writer left. SQLite falls back to read-only.
    uri = f"file:{quote(folder)}/{FILE}?mode={'rwc' if create else 'rw'}"
    connection = sqlite3.connect(uri, uri=True, timeout=_LOCK_SECONDS, check_same_thread=False)
    try:
        connection.execute("PRAGMA cache_size = 32")
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > VERSION:
            raise NewerFormatError(f"it has format {version}, and this healthctl reads up to {VERSION}")
        if version < VERSION and create:
            connection.create_function("checksum_of", 2, _checksum)
            steps = "".join(_MIGRATIONS[max(version, 0) :])
            connection.executescript(f"BEGIN; {steps} PRAGMA user_version = {VERSION}; COMMIT;")
    except BaseException:
        connection.close()
        raise
    return connection


def read_facts(connection: sqlite3.Connection, into: dict[str, bytes]) -> None:
    """Row by row, so that whatever is sound is kept."""
    version = connection.execute("PRAGMA user_version").fetchone()[0]
    stored = "NULL" if version == 1 else "checksum"
    # Keys come as bytes, because one that sqlite3 cannot decode would end the reading.
    query = f"SELECT typeof(key), CAST(key AS BLOB), CAST(value AS BLOB), {stored} FROM facts"
    sound = True
    for kind, key, value, checksum in connection.execute(query) if version else ():
        readable = kind == "text" and _is_utf8(key) and value is not None
        if readable and checksum in (None, _checksum(key, value)):
            into[key.decode()] = value
        else:
            sound = False
    if not sound:
        raise sqlite3.DatabaseError("a fact is damaged")


def read_facts_in_mid_write(folder: str, into: dict[str, bytes]) -> None:
    """A writer that froze keeps its lock, and a disk that went read-only cannot roll back its journal."""
    uri = f"file:{quote(folder)}/{FILE}?mode=ro&immutable=1"
    with contextlib.closing(sqlite3.connect(uri, uri=True)) as connection:
        read_facts(connection, into)


def verify(connection: sqlite3.Connection, *, history: bool) -> None:
    extent = 1 if history else "facts"  # every table up to the first error, or that one table
    if (answer := connection.execute(f"PRAGMA quick_check({extent})").fetchone()[0]) != "ok":
        raise sqlite3.DatabaseError(answer)


def write(
    connection: sqlite3.Connection, facts: Mapping[str, bytes | None], events: Iterable[HistoryEntry]
) -> None:
    with connection:
        for key, value in facts.items():
            if value is None:
                connection.execute("DELETE FROM facts WHERE key = ?", (key,))
            else:
                row = (key, value, _checksum(key.encode(), value))
                connection.execute("REPLACE INTO facts VALUES (?, ?, ?)", row)
        entries.write(connection, events, min(time.time(), _BOOTED_AT + time.monotonic()))


def set_aside(folder: str) -> None:
    aside = f"{folder}/{FILE}.damaged-{time.strftime('%Y%m%dT%H%M%S')}-{os.getpid()}"
    os.rename(f"{folder}/{FILE}", aside)
    with contextlib.suppress(FileNotFoundError):
        os.rename(f"{folder}/{FILE}-journal", f"{aside}-journal")


def kept_aside(folder: str) -> list[str]:
    try:
        return sorted(f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(f"{FILE}.damaged"))
    except OSError:
        return []


def _checksum(key: bytes | None, value: bytes | None) -> int:
    """Takes a damaged row too, so that an upgrade gets past it."""
    return zlib.crc32(value or b"", zlib.crc32(key or b""))


def _is_utf8(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text
