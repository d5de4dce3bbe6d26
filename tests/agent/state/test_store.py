import asyncio
import contextlib
import random
import sqlite3
import time

import pytest

from agent.clock import Moment
from agent.state import backup, database, entries, evidence
from agent.state.entries import HistoryEntry, Query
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
    for writable in (False, True):
        store = Store(str(tmp_path), writable=writable)
        assert Overrides.read(store).pause == Term(Moment(9, 2, "b"), "root", "fan")
        assert asyncio.run(store.history(Query(job="7"))) == [
            HistoryEntry(5, "gate", "prolog", "deny", "X[Y]: z", "r", "7", "", "vast")
        ]
        assert (save(store, a=1), reasons(store)) == (writable, [])
    assert all(Store(str(tmp_path)).get(key) for key in ("a", "overrides"))


def as_format_1(folder, **facts):
    with contextlib.closing(sqlite3.connect(folder / database.FILE)) as old:
        old.executescript(f"{database._MIGRATIONS[0]} PRAGMA user_version = 1;")
        with old:
            old.executemany("INSERT INTO facts VALUES (?, ?)", facts.items())
    return folder / database.FILE


def test_a_fact_from_format_1_is_guarded_like_any_other(tmp_path):
    file = as_format_1(tmp_path, fault=b"[79]")
    assert reasons(Store(str(tmp_path), writable=True)) == []
    file.write_bytes(file.read_bytes().replace(b"[79]", b"[13]"))
    assert Store(str(tmp_path)).get("fault") == [79]


def test_a_damaged_file_of_format_1_is_kept_aside(tmp_path):
    file = as_format_1(tmp_path, fault=b"[79]", other=b"1", silence=b"2")
    file.write_bytes(file.read_bytes().replace(b"other", b"ot\xffer"))
    store = Store(str(tmp_path), writable=True)
    assert (store.get("fault"), store.get("silence"), reasons(store)) == ([79], 2, ["STATE_DAMAGED"])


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


FACTS = {"fault": [79, "0000:18:00.0"], "long": "x" * 5000, "pause": {"who": "root"}}


def damages(sound):
    chance = random.Random(9)
    yield from (b"", sound[:100], sound[:4096], bytes(len(sound)), chance.randbytes(len(sound)))
    yield from (sound.replace(b"[79,", b"[13,"), sound.replace(b"fault", b"vault"))
    yield sound[:63] + b"\x09" + sound[64:]  # the format's number
    yield sound[:4100] + b"\x01" + sound[4101:]  # the number of facts on their page
    used = [at for at, byte in enumerate(sound) if byte not in b"\0x"]
    for at in chance.sample(used, 60):
        yield sound[:at] + bytes([sound[at] ^ 1 << chance.randrange(8)]) + sound[at + 1 :]


@pytest.mark.parametrize("writable", [False, True])
def test_no_damage_to_the_file_loses_or_alters_a_fact(tmp_path, writable):
    save(Store(str(tmp_path), writable=True), **FACTS)
    for number, damaged in enumerate(damages((tmp_path / database.FILE).read_bytes())):
        (folder := tmp_path / str(number)).mkdir()
        (folder / database.FILE).write_bytes(damaged)
        (folder / backup.FILE).write_bytes((tmp_path / backup.FILE).read_bytes())
        stores = Store(str(folder), writable=writable), Store(str(folder))
        assert [{key: store.get(key) for key in FACTS} for store in stores] == [FACTS, FACTS], number


def test_a_sound_fact_outranks_an_old_spare_and_a_torn_spare_counts_for_nothing(tmp_path):
    file, copy = tmp_path / database.FILE, tmp_path / backup.FILE
    save(Store(str(tmp_path), writable=True), a="sound", b="new")
    file.write_bytes(file.read_bytes().replace(b"sound", b"round"))
    backup.write(str(tmp_path), {"a": b'"spare"', "b": b'"old"'})
    assert [Store(str(tmp_path)).get(key) for key in "ab"] == ["spare", "new"]
    copy.write_bytes(copy.read_bytes().replace(b"spare", b"spore"))
    assert [Store(str(tmp_path)).get(key) for key in "ab"] == [None, "new"]


def test_removing_the_file_starts_afresh(tmp_path):
    backup.write(str(tmp_path), {"a": b"1"})
    stores = [Store(str(tmp_path), writable=writable) for writable in (False, True, False)]
    assert [(store.get("a"), reasons(store)) for store in stores] == [(None, [])] * 3


def test_a_kill_after_the_damaged_file_was_set_aside_loses_no_fact(tmp_path):
    backup.write(str(tmp_path), {"fault": b"79"})
    (tmp_path / database.FILE).write_bytes(b"not a database")
    database.set_aside(str(tmp_path))
    assert [Store(str(tmp_path), writable=writable).get("fault") for writable in (False, True)] == [79, 79]
    (tmp_path / backup.FILE).unlink()
    assert Store(str(tmp_path)).get("fault") == 79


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
        store.append(HistoryEntry(time.time(), "status", "vast"))
        assert not await store.flush()
        assert (reasons(store), len(await store.history(Query()))) == (["STATE_UNSAVED"], 1)
        (tmp_path / "state").unlink()
        assert await store.flush()
        assert (reasons(store), len(await store.history(Query()))) == ([], 1)

    asyncio.run(scenario())
    assert Store(str(tmp_path / "state")).get("a") == 1


def test_history_is_bounded_in_size_and_age(tmp_path, monkeypatch):
    monkeypatch.setattr(entries, "ROWS", 5)
    with contextlib.closing(database.connect(str(tmp_path), create=True)) as connection:
        database.write(
            connection, {}, [HistoryEntry(1, "status", "ancient"), HistoryEntry(time.time(), "status", "new")]
        )
        assert [event.name for _, event in entries.read(connection, Query())] == ["new"]
        database.write(connection, {}, [HistoryEntry(time.time(), "status", str(n)) for n in range(9)])
        assert [event.name for _, event in entries.read(connection, Query())] == list("45678")


def test_evidence_keeps_the_newest_runs(tmp_path):
    paths = [evidence.keep(str(tmp_path), f"{n:03}", "../rank0.log", b"x") for n in range(30)]
    assert sorted(map(str, tmp_path.glob("*/*"))) == paths[-evidence.RUNS_KEPT :]


def test_a_jump_of_the_wall_clock_neither_stretches_nor_ends_a_silence():
    overrides = Overrides({"vast": Term(Moment(1000, 50, "b").later(60), "", "")})
    assert overrides.silenced("vast", Moment(9e9, 100, "b"))
    assert not overrides.silenced("vast", Moment(0, 111, "b"))
    assert overrides.silenced("vast", Moment(1050, 5, "next boot"))


def test_a_denial_waits_for_its_fault_to_be_written_and_for_nothing_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr("agent.state.store._SETTLE_SECONDS", 30)

    async def scenario():
        store = Store(str(tmp_path), writable=True)
        store.put("memory/xid", 79)
        await asyncio.sleep(0)  # its write has begun
        store.append(HistoryEntry(time.time(), "gate", "prolog"))
        monkeypatch.setattr(store, "_save", slow_save)
        await store.settle()
        return Store(str(tmp_path)).get("memory/xid"), list(later)

    def slow_save(facts, entries):
        time.sleep(0.5)
        later.append(entries)

    later = []
    assert asyncio.run(scenario()) == (79, [])
