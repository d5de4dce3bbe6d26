"""No gate admits on a state that it has not seen."""

import contextlib
import os
import sqlite3

import pytest

from agent.cli import hidden_state
from agent.cli.commands import _agent
from agent.errors import UsageError
from tests.node import eventually


def test_a_newer_state_file_is_obeyed_if_it_can_be_read_and_closes_the_gate_if_not(node):
    node.healthctl("pause", "--for", "1h")
    (node.state_dir / "facts.spare").unlink()
    for change, answer in (
        ("PRAGMA user_version = 99", "DENY MAINTENANCE[PAUSED]"),
        ("ALTER TABLE facts RENAME TO newer", "DENY CHECK_ERROR[STATE_UNREADABLE]"),
    ):
        with contextlib.closing(sqlite3.connect(node.state_dir / "state.sqlite")) as newer:
            newer.execute(change)
        assert node.healthctl("gate", "prolog", "--local").stdout.startswith(answer)


@pytest.mark.slow
def test_a_state_folder_that_is_mounted_late_is_taken_up_with_what_was_done_meanwhile(node):
    node.healthctl("pause", "--for", "1h", "--why", "stored")
    disk = node.state_dir.rename(node.root / "disk")
    node.serve().request("/v1/drill", "POST", body='{"seconds": 600}')
    node.state_dir.rename(node.root / "hidden")
    disk.rename(node.state_dir)
    node.write(
        "proc/self/mountinfo", f"1 0 8:1 / / rw - ext4 a rw\n2 1 8:2 / {node.state_dir} rw - ext4 b rw\n"
    )

    def holds():
        with contextlib.suppress(OSError):
            reasons = [finding["reason"] for finding in node.report()["agent"]["findings"]]
            return reasons == ["PAUSED", "DRILL"]

    assert node.gate().startswith("DENY")
    eventually(holds)


def test_an_ordinary_user_s_local_gate_does_not_answer_from_a_state_of_their_own(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text("")
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setattr(hidden_state, "SYSTEM_STATE", str(tmp_path))
    with pytest.raises(UsageError, match="cannot see the pauses and remembered faults"):
        _agent.run_without_agent(str(tmp_path / "config.toml"), None, state="read")
