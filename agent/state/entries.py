"""History's entries, and their two tables in the state file. Every call with a connection blocks.

Routine entries, such as a job's start, have a table of their own, so that they push no fault out. That table
and the column `more` came after format 2, and leave it readable and writable by a version that knows neither.
"""

import heapq
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct, structs

from checks import Finding, Status

DAYS = 400
ROWS = 50_000
ROUTINE_ROWS = 100_000

KINDS = ("status", "finding", "gate", "slurm", "drain", "operator", "agent", "job")
_COLUMNS = ("at", "kind", "name", "status", "text", "run_id", "job", "who", "check")
_NAMES = ", ".join(f'"{name}"' for name in _COLUMNS)
_VALUES = "?, " * len(_COLUMNS) + "?"

# An entry's place: the id of the last row of `history` up to it, then its id in `routine`, or 0.
Place = tuple[int, int]


class About(Struct, frozen=True):
    """The finding that an entry is about. Its detail is in the entry's text."""

    status: Status
    code: str
    reason: str
    subject: str
    scope: str
    hardware: bool = False  # it blames a part of this node
    serial: str = ""

    @classmethod
    def of(cls, finding: Finding, hardware: bool = False, serial: str = "") -> "About":
        f = finding
        return cls(f.status, f.code, f.reason, f.subject[:200], f.scope, hardware, serial)


class HistoryEntry(Struct, frozen=True):
    """A line of history. `name` is the check, the gate or the action, by `kind`."""

    at: float
    kind: str  # one of KINDS
    name: str
    status: str = ""
    text: str = ""
    run_id: str = ""
    job: str | None = None
    who: str = ""
    check: str = ""
    finding: About | None = None
    jobs: tuple[str, ...] = ()  # that were running
    ended_jobs: tuple[str, ...] = ()  # that had ended since the check last looked
    routine: bool = False


class _More(Struct, omit_defaults=True):
    finding: About | None = None
    jobs: tuple[str, ...] = ()
    ended_jobs: tuple[str, ...] = ()


class Query(Struct, frozen=True):
    """Routine entries are left out, unless `job` or the kind `job` is asked for."""

    check: str | None = None
    since: float = 0.0
    job: str | None = None
    limit: int = 200
    kinds: tuple[str, ...] = ()
    before: Place | None = None

    @property
    def with_routine(self) -> bool:
        return self.job is not None or "job" in self.kinds

    def matches(self, entry: HistoryEntry) -> bool:
        return (
            entry.at >= self.since
            and self.check in (None, entry.check)
            and self.job in (None, entry.job, *entry.jobs, *entry.ended_jobs)
            and entry.kind in (self.kinds or [entry.kind])
            and (self.with_routine or not entry.routine)
        )


def write(connection: sqlite3.Connection, entries: Iterable[HistoryEntry], now: float) -> None:
    """Within the caller's transaction. What is too old by `now`, or too many, is dropped."""
    if not _is_extended(connection):
        if not connection.in_transaction:
            connection.execute("BEGIN")
        connection.execute("ALTER TABLE history ADD COLUMN more TEXT")
        connection.execute(f"CREATE TABLE routine (id INTEGER PRIMARY KEY, {_NAMES}, more TEXT, follows)")
    for entry in entries:
        more = msgspec.json.encode(_More(entry.finding, entry.jobs, entry.ended_jobs)).decode()
        row = (*structs.astuple(entry)[: len(_COLUMNS)], None if more == "{}" else more)
        if entry.routine:
            last = "(SELECT coalesce(max(id), 0) FROM history)"
            connection.execute(
                f"INSERT INTO routine ({_NAMES}, more, follows) VALUES ({_VALUES}, {last})", row
            )
        else:
            connection.execute(f"INSERT INTO history ({_NAMES}, more) VALUES ({_VALUES})", row)
    for table, rows in (("history", ROWS), ("routine", ROUTINE_ROWS)):
        connection.execute(f"DELETE FROM {table} WHERE id <= (SELECT max(id) FROM {table}) - ?", (rows,))
        # Only the oldest few rows are tried for age: that is cheap, and a clock that is wrong takes little.
        connection.execute(
            f"DELETE FROM {table} WHERE id < (SELECT min(id) FROM {table}) + 10 AND at < ?",
            (now - DAYS * 86400,),
        )


def read(connection: sqlite3.Connection, query: Query) -> list[tuple[Place, HistoryEntry]]:
    """The newest that match, oldest first."""
    extended = _is_extended(connection)
    tables = [_newest_first(connection, query, "history", "id, 0", "more" if extended else "NULL")]
    if extended and query.with_routine:
        tables.append(_newest_first(connection, query, "routine", "follows, id", "more"))
    merged = heapq.merge(*tables, key=lambda placed: placed[0], reverse=True)
    return list(itertools.islice(merged, query.limit))[::-1]


def _newest_first(
    connection: sqlite3.Connection, query: Query, table: str, place: str, more: str
) -> Iterator[tuple[Place, HistoryEntry]]:
    """SQL passes over most rows quickly, and `Query.matches` has the last word."""
    major, minor = query.before or (None, None)
    rows = connection.execute(
        f"SELECT {place}, {more}, {_NAMES} FROM {table} WHERE at >= :since "
        "AND (:check IS NULL OR \"check\" = :check) AND (:kinds = '' OR instr(:kinds, kind)) "
        f"AND (:job IS NULL OR job = :job OR instr({more}, :job)) "
        f"AND (:major IS NULL OR ({place}) < (:major, :minor)) ORDER BY id DESC",
        structs.asdict(query) | {"kinds": " ".join(query.kinds), "major": major, "minor": minor},
    )
    for major, minor, stored, *columns in rows:
        fields = dict(zip(_COLUMNS, columns, strict=True)) | _decode_more(stored)
        if query.matches(entry := HistoryEntry(**fields, routine=table == "routine")):
            yield (major, minor), entry


def _decode_more(stored: Any) -> dict[str, Any]:
    try:
        return structs.asdict(msgspec.json.decode(stored or "{}", type=_More))
    except (msgspec.DecodeError, TypeError):  # damage here should not cost the rest of the row
        return {}


def _is_extended(connection: sqlite3.Connection) -> bool:
    return bool(connection.execute("PRAGMA table_info(routine)").fetchall())
