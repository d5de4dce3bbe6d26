"""The fuzzer's targets as seeded tests, and what it has found."""

import asyncio
import contextlib
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.state import database, entries
from agent.state.store import Store
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_every_seed_has_its_targets_property(name):
    target, seeds = TARGETS[name]
    assert seeds
    for seed in seeds:
        target(seed)


@pytest.mark.parametrize("name", TARGETS)
@settings(max_examples=25)
@given(st.data(), st.integers(0, 8), st.binary(max_size=8))
def test_no_parser_breaks_on_a_damaged_seed(name, data, cut, filler):
    """CI does not fuzz, so this also notices a target that has fallen behind its parser."""
    target, seeds = TARGETS[name]
    seed = data.draw(st.sampled_from(seeds))
    at = data.draw(st.integers(0, len(seed)))
    target(seed[:at] + filler + seed[at + cut :])


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [
        pytest.param(b"CREATE TABLE facts", b"CREATE TA\xfb\xfbE facts", id="a schema that is not UTF-8"),
        pytest.param(b"pause{}", b"pa\xfbse{}", id="a key that is not UTF-8"),
        pytest.param(b"\x04\x17\x10", b"\x04\x00\x1a", id="a key that is NULL"),
        pytest.param(b"\x04\x17\x10", b"\x04\x1b\x00", id="a value that is NULL"),
    ],
)
def test_a_damaged_state_file_stops_neither_a_local_gate_nor_the_agent(tmp_path, sound, damaged):
    with contextlib.closing(database.connect(str(tmp_path), create=True)) as connection:
        database.write(connection, {"pause": b"{}"}, [])
    file = tmp_path / database.FILE
    assert sound in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(sound, damaged))

    reader = Store(str(tmp_path))
    assert (bool(reader.unreadable), asyncio.run(reader.history(entries.Query()))) == (True, [])
    assert [finding.reason for finding in Store(str(tmp_path), writable=True).findings()] == ["STATE_DAMAGED"]


def test_a_record_that_claims_gigabytes_is_damage(tmp_path):
    shutil.copy(Path(__file__).with_name("endless-record.sqlite"), tmp_path / database.FILE)
    assert Store(str(tmp_path)).unreadable
    assert [finding.reason for finding in Store(str(tmp_path), writable=True).findings()] == ["STATE_DAMAGED"]
