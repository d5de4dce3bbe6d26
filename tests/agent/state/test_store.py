import asyncio
import contextlib
import sqlite3
import time

from agent.clock import Moment
from agent.state import database, evidence
from agent.state.database import Event, Query
from agent.state.overrides import Overrides, Term
from agent.state.store import Store


def save(store, **facts):
    async def scenario():
        for key, value in facts.items():
            store.put(key, value)
        return await store.flush()

    return asyncio.run(scenario())


def reasons(store):
    return [finding.reason for finding in store.findings()]


def test_a_file_that_a_frozen_writer_has_locked_is_still_read(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_LOCK_SECONDS", 0.01)
    with contextlib.closing(database.connect(str(tmp_path), create=True)) as frozen:
        database.write(frozen, {"fault": b"79"}, [])
        frozen.execute("BEGIN EXCLUSIVE")
        reader, writer = Store(str(tmp_path)), Store(str(tmp_path), writable=True)
    assert (reader.get("fault"), writer.get("fault")) == (79, 79)
    assert save(writer, other=1)


def test_format_1_opens_whole(tmp_path):
    """The file as format 1 has it, spelt out so that a change to the code cannot change it too."""
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as old:
        old.executescript("""
            CREATE TABLE facts (key TEXT PRIMARY KEY, value BLOB NOT NULL) WITHOUT ROWID;
            CREATE TABLE history (id INTEGER PRIMARY KEY, at REAL NOT NULL, kind TEXT NOT NULL,
                name TEXT NOT NULL, status TEXT NOT NULL, text TEXT NOT NULL, run_id TEXT NOT NULL, job TEXT,
                who TEXT NOT NULL, "check" TEXT NOT NULL);
            INSERT INTO facts VALUES ('overrides',
                '{"pause": {"until": {"wall": 9, "uptime": 2, "boot_id": "b"}, "who": "root", "why": "fan"}}');
            INSERT INTO history VALUES (1, 5, 'gate', 'prolog', 'deny', 'X[Y]: z', 'r', '7', '', 'vast');
            PRAGMA user_version = 1;
        """)
    store = Store(str(tmp_path), writable=True)
    assert Overrides.load(store).pause == Term(Moment(9, 2, "b"), "root", "fan")
    assert asyncio.run(store.history(Query(job="7"))) == [
        Event(5, "gate", "prolog", "deny", "X[Y]: z", "r", "7", "", "vast")
    ]


def test_a_damaged_file_is_kept_aside_and_said(tmp_path):
    (tmp_path / "state.sqlite").write_bytes(b"not a database" * 100)
    assert reasons(Store(str(tmp_path))) == ["STATE_UNSAVED"]
    store = Store(str(tmp_path), writable=True)
    assert reasons(store) == ["STATE_DAMAGED"]
    assert save(store, a=1)
    (aside,) = tmp_path.glob("*.damaged*")
    assert aside.read_bytes() == b"not a database" * 100
    aside.unlink()
    asyncio.run(store.look_again())
    assert reasons(store) == []


def test_damage_under_a_running_agent_loses_nothing_that_it_remembers(tmp_path):
    async def scenario():
        store = Store(str(tmp_path), writable=True)
        store.put("a", 1)
        await store.flush()
        (tmp_path / "state.sqlite").write_bytes(b"x" * 20000)
        store.put("b", 2)
        assert await store.flush()
        assert reasons(store) == ["STATE_DAMAGED"]

    asyncio.run(scenario())
    assert [Store(str(tmp_path)).get(key) for key in "ab"] == [1, 2]


def test_a_newer_format_is_left_untouched(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "state.sqlite")) as newer:
        newer.execute("PRAGMA user_version = 99")
    before = (tmp_path / "state.sqlite").read_bytes()
    store = Store(str(tmp_path), writable=True)
    assert not save(store, a=1)
    assert (store.get("a"), (tmp_path / "state.sqlite").read_bytes()) == (1, before)
    assert "format 99" in store.findings()[0].detail


def test_what_cannot_be_written_is_served_from_memory_and_saved_later(tmp_path):
    (tmp_path / "state").write_text("a file is in the way")

    async def scenario():
        store = Store(str(tmp_path / "state"), writable=True)
        store.put("a", 1)
        store.log("status", "vast")
        assert not await store.flush()
        assert (reasons(store), len(await store.history(Query()))) == (["STATE_UNSAVED"], 1)
        (tmp_path / "state").unlink()
        assert await store.flush()
        assert (reasons(store), len(await store.history(Query()))) == ([], 1)

    asyncio.run(scenario())
    assert Store(str(tmp_path / "state")).get("a") == 1


def test_history_is_bounded_in_size_and_age(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "HISTORY_ROWS", 5)
    with contextlib.closing(database.connect(str(tmp_path), create=True)) as connection:
        database.write(connection, {}, [Event(1, "status", "ancient"), Event(time.time(), "status", "new")])
        assert [event.name for event in database.read_history(connection, Query())] == ["new"]
        database.write(connection, {}, [Event(time.time(), "status", str(n)) for n in range(9)])
        assert [event.name for event in database.read_history(connection, Query())] == list("45678")


def test_evidence_keeps_the_newest_runs(tmp_path):
    paths = [evidence.keep(str(tmp_path), f"{n:03}", "../rank0.log", b"x") for n in range(30)]
    assert sorted(map(str, tmp_path.glob("*/*"))) == paths[-evidence.RUNS_KEPT :]


def test_a_jump_of_the_wall_clock_neither_stretches_nor_ends_a_silence():
    overrides = Overrides({"vast": Term(Moment(1000, 50, "b").later(60), "", "")})
    assert overrides.silenced("vast", Moment(9e9, 100, "b"))
    assert not overrides.silenced("vast", Moment(0, 111, "b"))
    assert overrides.silenced("vast", Moment(1050, 5, "next boot"))
