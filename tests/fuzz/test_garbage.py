"""JSON that the fuzzer's inputs are too short or too tame to reach."""

import pytest

from agent.children.child import RunningChild
from agent.children.protocol import Work
from agent.errors import UsageError
from agent.gates.grace import Grace, GraceFiles
from tests.fuzz.targets import own_formats

DEEP = b'{"x":' + b"[" * 100_000


def test_endless_nesting_on_a_childs_channel_is_a_crash():
    child = RunningChild(None, Work())
    child._take_messages(DEEP + b"\n")
    assert child.outcome().end == "crashed"


def test_endless_nesting_verifies_nothing(tmp_path):
    (tmp_path / "xid").write_bytes(b'["boot",' + DEEP)
    assert GraceFiles(str(tmp_path), "boot", writable=False).of("xid") == Grace()


def test_endless_nesting_in_a_note_leaves_the_lease_taken():
    assert own_formats.holder_with_note(DEEP, 5).note.check == ""


@pytest.mark.parametrize("body", [DEEP, b"5", b'"an error"'], ids=["nested", "number", "string"])
def test_a_reply_that_is_no_object_is_not_the_agents(body):
    with pytest.raises(UsageError, match="broke off"):
        own_formats.exchange("POST /v1/run", b"HTTP/1.0 200 OK\r\n\r\n" + body)
