"""A check whose memory has another shape than what an earlier version stored."""

import pytest
from msgspec import Struct

from checks import BaseSettings, Check, Clear, Code, Remember, Summary
from checks.testing import Bench

CODE = Code("PART")
BROKEN = CODE.reason("BROKEN", "It broke.", action="Replace it.")


class Memory(Struct):
    broken: dict[str, int] = {}


async def probe(context, settings) -> list[str]:
    return []


def judge(case):
    broken = case.memory.broken | dict.fromkeys(case.observation, 1)
    yield Remember(Memory(broken))
    yield from (BROKEN(part, f"{part} broke") for part in broken)
    yield Summary("looked")


def bench(stored, **more):
    check = Check(
        description="", settings=BaseSettings, codes=(CODE,), probe=probe, judge=judge, memory=Memory, **more
    )
    made = Bench(check)
    made.memory = stored
    return made


def found(verdict):
    return [(finding.status, finding.reason, finding.subject) for finding in verdict.findings]


@pytest.mark.parametrize("stored", [{"broken": ["a"]}, ["a"], "not JSON"])
def test_memory_that_does_not_fit_is_an_error_and_is_kept_until_a_clear(stored):
    node = bench(stored)
    assert found(node.judge(["b"])) == [("fail", "BROKEN", "b"), ("error", "STATE_UNREADABLE", "memory")]
    assert node.judge([], clears=[Clear("b")]).status == "error"
    assert node.memory == stored
    assert node.judge([], clears=[Clear()]).status == "pass"
    assert node.judge([]).status == "pass"


@pytest.mark.parametrize("field", ["broken", "bad"])
def test_a_check_migrates_a_field_that_changed_its_type_or_its_name(field):
    node = bench({field: ["a"]}, migrate=lambda old: Memory(dict.fromkeys(old[field], 1)))
    assert found(node.judge([])) == [("fail", "BROKEN", "a")]
    assert node.memory == {"broken": {"a": 1}}


def test_a_migration_that_raises_loses_nothing():
    node = bench({"broken": ["a"]}, migrate=lambda old: old["other"])
    assert found(node.judge([])) == [("error", "STATE_UNREADABLE", "memory")]
    assert node.memory == {"broken": ["a"]}


def test_a_field_that_a_check_has_given_up_is_reported_once():
    node = bench({"bad": ["a"]})
    assert found(node.judge([])) == [("warn", "STATE_UNREADABLE", "memory")]
    assert node.judge([]).status == "pass"
