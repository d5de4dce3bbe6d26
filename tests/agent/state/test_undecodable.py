"""Stored facts that this version cannot decode."""

import contextlib
import json

import pytest

from agent.state import database
from agent.state.store import Store
from tests.plugins import Puppet

TERM = {"until": {"wall": 9e9, "uptime": 0, "boot_id": "earlier"}, "who": "root", "why": "fan"}
UNREADABLE = "DENY CHECK_ERROR[STATE_UNREADABLE]"


def store(node, facts):
    with contextlib.closing(database.connect(str(node.state_dir), create=True)) as connection:
        database.write(connection, {key: json.dumps(value).encode() for key, value in facts.items()}, [])


@pytest.mark.slow
def test_a_pause_that_cannot_be_read_denies_until_it_is_cleared(node):
    node.configure(Puppet(node, "p").table)
    store(node, {"overrides": {"pause": TERM | {"who": 5}, "repeat_offender": "drained 3 times"}})
    node.serve()
    node.request("/v1/drill", "POST")  # which writes the overrides anew
    node.reboot()
    reasons = [finding["reason"] for finding in node.serve().report()["agent"]["findings"]]
    assert reasons == ["DRAINS", "STATE_UNREADABLE"]
    assert node.healthctl("clear", "node", "--why", "looked at").returncode == 0
    assert node.gate() == "ADMIT"
    node.stop()
    assert Store(str(node.state_dir)).undecodable() == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        ("load_puppet", "verdict/load_puppet.p", {"result": "fail"}),
        ("puppet", "memory/puppet.p", {"latched": [1]}),
    ],
)
def test_a_checks_fact_that_cannot_be_read_denies_until_that_check_is_cleared(node, kind, key, value):
    node.configure(Puppet(node, "p", kind).table)
    store(node, {key: value})
    assert node.serve().gate().startswith(UNREADABLE)
    assert node.healthctl("clear", "p", "--why", "looked at").returncode == 0
    assert node.gate() == "ADMIT"


def test_a_version_that_can_read_the_fact_drops_the_copy(node):
    store(node, {"jobs": [1], "undecodable/jobs": [1]})
    opened = Store(str(node.state_dir))
    assert (opened.get("jobs", dict), opened.undecodable()) == (None, ["jobs"])
    assert (opened.get("jobs", list[int]), opened.undecodable()) == ([1], [])
