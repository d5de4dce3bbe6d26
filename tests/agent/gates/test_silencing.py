import json

import pytest

from agent.clock import Moment
from agent.engine.configuration import read_config
from agent.errors import UsageError
from agent.gates import silencing
from agent.state.overrides import Overrides, Term
from agent.state.silences import silenced
from tests.agent.record.scene import GPU0, GPU1, xid
from tests.node import eventually

NOW = Moment(0, 0, "boot")
FOUND = [xid(119), xid(119, GPU1), xid(48, GPU1)]


@pytest.fixture
def specs(node):
    node.configure('[checks.xid]\n[checks.gpu]\n[checks.site]\ntype = "command"\ncommand = ["true"]')
    return read_config(str(node.config)).checks


def silence(overrides, spec, reason=None, subject=None, seconds=60):
    target = silencing.target(spec, reason, subject, [])
    if not seconds:
        return silencing.stop(overrides, target, NOW)
    return silencing.start(overrides, target, Term(NOW.later(seconds), "root", ""), NOW, FOUND)


def hidden(overrides, after=0):
    return [f in silenced(overrides.silences_at(NOW.later(after)), "xid", FOUND) for f in FOUND]


@pytest.mark.parametrize(
    ("reason", "subject", "expected"),
    [
        (None, None, [True, True, True]),
        ("119", None, [True, True, False]),
        ("xid_error[119]", "00000009:06:00.0", [False, True, False]),
        ("Xid 119", "PCI:0008:06:00", [True, False, False]),
        (None, GPU1, [False, True, True]),
        ("11", None, [False, False, False]),
    ],
)
def test_a_silence_hides_only_what_it_names_and_only_for_its_time(specs, reason, subject, expected):
    overrides = Overrides()
    said = silence(overrides, specs["xid"], reason, subject)
    assert (hidden(overrides), hidden(overrides, after=60)) == (expected, [False] * 3)
    assert ("no finding matches" in said) == (not any(expected))
    assert bool(overrides.silences) == all(expected), "an older release must not take it for the whole check"


def test_one_silence_or_all_of_a_check_s_can_be_stopped(specs):
    overrides, spec = Overrides(), specs["xid"]
    for reason, subject in [("119", GPU0), ("119", GPU0), ("48", None)]:
        silence(overrides, spec, reason, subject)
    with pytest.raises(
        UsageError, match=r"no silence of its own; .* xid XID_ERROR\[119\] on 0008:06:00.0, xid X"
    ):
        silence(overrides, spec, "119", seconds=0)
    assert "still silenced" in silence(overrides, spec, "XID_ERROR[48]", seconds=0)
    assert hidden(overrides) == [True, False, False]
    assert (silence(overrides, spec, seconds=0), hidden(overrides)) == ("xid can deny again", [False] * 3)


def test_a_reason_that_the_check_cannot_give_is_refused(specs):
    with pytest.raises(UsageError, match="gpu has no reason lots; did you mean LOST"):
        silencing.target(specs["gpu"], "lots", None, [])
    for reason, subject in [("", None), ("XID_ERROR[LOST]", None), (None, " ")]:
        with pytest.raises(UsageError):
            silencing.target(specs["gpu"], reason, subject, [])
    assert silencing.target(specs["gpu"], "timeout", None, []).reason == "CHECK_ERROR[TIMEOUT]"
    assert silencing.target(specs["site"], "FAN[SLOW]", None, []).reason == "FAN[SLOW]"
    assert silencing.target(specs["site"], "slow", None, []).reason == "SLOW", (
        "its code is the script's to choose"
    )


@pytest.mark.slow
def test_silencing_one_xid_does_not_hide_the_next(node):
    node.configure("[checks.xid]")
    node.serve().log_kernel("NVRM: Xid (PCI:0008:06:00): 119, pid=1, name=python3, Timeout waiting for RPC")
    eventually(lambda: node.gate().startswith("DENY XID_ERROR[119]"))
    node.healthctl("silence", "xid", "--reason", "119", "--for", "1h", "--why", "known")
    assert (
        f"gate prolog: admit\n  despite XID_ERROR[119] on {GPU0}: it is silenced\n"
        in node.healthctl("status").stdout
    )
    assert "silenced: xid XID_ERROR[119]" in node.healthctl("doctor").stdout
    node.log_kernel("NVRM: Xid (PCI:0009:06:00): 48, pid=1, name=python3, An uncorrectable double bit error")
    assert node.gate().startswith("DENY XID_ERROR[48]")
    node.stop()
    (listed,) = json.loads(node.healthctl("silence", "--list", "--json").stdout)
    assert (listed["reason"], listed["why"]) == ("XID_ERROR[119]", "known")


def test_a_silence_outlasts_a_state_folder_that_is_mounted_late(specs):
    stored, meanwhile = Overrides(), Overrides()
    silence(stored, specs["xid"], "48")
    silence(stored, specs["xid"], "119", GPU0, seconds=600)
    silence(meanwhile, specs["xid"], "119", GPU0)
    silence(meanwhile, specs["xid"], "119", GPU1)
    stored.take_in(meanwhile)
    assert (hidden(stored), hidden(stored, after=60)) == ([True] * 3, [False] * 3)
