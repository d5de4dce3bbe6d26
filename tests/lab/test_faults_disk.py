"""The state on a disk that is full or read-only, and in a file that is damaged."""

import contextlib
import errno
import random
import shutil
import signal
import sqlite3
import subprocess

import pytest

from tests.lab.faults import act, ask_database, warnings, xid
from tests.node import eventually
from tests.share import Share

FALLEN = "DENY XID_ERROR[79]"


class Disk:
    def __init__(self, path):
        self.path = path
        path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m,mode=750", "disk", path], check=True)

    def remount(self, option):
        subprocess.run(["mount", "-o", f"remount,{option}", self.path], check=True)

    def fill(self):
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"):
            (self.path / "ballast").write_bytes(bytes(2 << 20))

    def empty(self):
        (self.path / "ballast").unlink()


@pytest.fixture
def disk(node):
    """A function that puts a small disk under a folder."""
    with contextlib.ExitStack() as mounts:

        def mount(path):
            mounts.callback(subprocess.run, ["umount", "--lazy", path], check=True)
            return Disk(path)

        yield mount


def failing(node):
    return [finding["subject"] for finding in node.report()["xid"]["findings"] if finding["status"] == "fail"]


def remember_a_fault(node):
    """The FIFO gives a record once, so only the state knows of it afterwards."""
    node.configure("[checks.xid]")
    node.serve().log_kernel(xid(0x18))
    assert node.gate().startswith(FALLEN)
    assert node.stop() == 0


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_the_agent_gates_from_memory_and_saves_once_the_disk_is_back(node, disk, trouble):
    state = disk(node.state_dir)
    remember_a_fault(node)
    state.fill() if trouble == "full" else state.remount("ro")
    assert node.healthctl("gate", "prolog", "--local").stdout.startswith(FALLEN)
    assert node.serve().gate().startswith(FALLEN)

    cleared = node.healthctl("clear", "xid", "--why", "reseated")
    assert (cleared.returncode, "a restart of the agent would undo this" in cleared.stderr) == (1, True)
    assert (node.gate(), warnings(node)) == ("ADMIT", ["STATE_UNSAVED"])
    node.log_kernel(xid(0x2A))
    assert node.gate(job=7).startswith(FALLEN)

    state.empty() if trouble == "full" else state.remount("rw")
    eventually(lambda: not warnings(node))
    node.stop(signal.SIGKILL)
    assert failing(node.serve()) == ["0000:2a:00.0"]
    assert ask_database(node, "SELECT name FROM history WHERE kind = 'operator' OR job = '7'") == [
        "clear",
        "prolog",
    ]


def test_a_disk_that_went_read_only_in_the_middle_of_a_write_still_gives_its_faults(node, disk):
    remember_a_fault(node)
    before = node.state_dir.rename(node.root / "before")
    state = disk(node.state_dir)
    with contextlib.closing(sqlite3.connect(before / "state.sqlite")) as writer:
        writer.execute("PRAGMA synchronous = OFF")  # so that the journal counts from its first byte
        writer.execute("DELETE FROM history")
        shutil.copytree(before, state.path, dirs_exist_ok=True)
    state.remount("ro")
    local = node.healthctl("gate", "prolog", "--local")
    assert (local.stdout.startswith(FALLEN), "cannot use the state" in local.stderr) == (True, True)
    assert (node.serve().gate()[: len(FALLEN)], warnings(node)) == (FALLEN, ["STATE_UNSAVED"])

    state.remount("rw")
    assert act(node, "silence", check="xid")["saved"]
    node.stop(signal.SIGKILL)
    assert (failing(node.serve()), warnings(node)) == (["0000:18:00.0"], [])


def test_a_first_start_with_no_room_for_state_or_leases_still_probes_and_gates(node, disk):
    for folder in (node.state_dir, node.socket.parent):
        disk(folder).fill()
    share = Share(node)
    node.configure(f"{share.table}[checks.xid]")
    assert (node.serve().gate("validate"), warnings(node)) == ("ADMIT", ["STATE_UNSAVED"])
    share.unmount()
    assert node.gate().startswith("DENY VAST_NOT_READY[NOT_MOUNTED]")
    assert [path.name for path in node.socket.parent.glob("*.grace/*")] == []


def test_a_fault_outlives_damage_to_the_file_under_a_running_agent(node):
    remember_a_fault(node)
    node.serve()
    file = node.state_dir / "state.sqlite"
    file.write_bytes(random.Random(9).randbytes(file.stat().st_size))
    assert act(node, "silence", check="xid")["saved"]
    node.stop(signal.SIGKILL)
    assert (failing(node.serve()), warnings(node)) == (["0000:18:00.0"], ["STATE_DAMAGED"])


@pytest.mark.parametrize("damage", [lambda sound: b"", lambda sound: sound.replace(b"0000:18", b"0000:19")])
def test_a_fault_outlives_damage_to_the_file_while_no_agent_runs(node, damage):
    remember_a_fault(node)
    file = node.state_dir / "state.sqlite"
    file.write_bytes(damage(file.read_bytes()))
    assert node.healthctl("gate", "prolog", "--local").stdout.startswith(FALLEN)
    assert (failing(node.serve()), warnings(node)) == (["0000:18:00.0"], ["STATE_DAMAGED"])
