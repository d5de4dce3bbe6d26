"""SIGKILL at random moments, HEALTHCTL_KILLS times, while faults are logged and cleared."""

import contextlib
import http.client
import random
import signal
import threading

import psutil
import pytest

from tests.lab.faults import KILLS, act, ask_database, warnings, xid
from tests.node import eventually
from tests.share import Share

pytestmark = pytest.mark.full

BUSES = (0x18, 0x2A, 0x3A, 0x5D)
BROKEN_OFF = (OSError, http.client.HTTPException, KeyError, ValueError)


class Ring:
    """A kernel log that every new agent reads from its start, as it does /dev/kmsg."""

    def __init__(self, node):
        self.file, self.sequence = node.kmsg, 0
        self.file.unlink()
        self.file.touch()
        self.expendable = 0  # the bytes that came before the last confirmed write of the state

    def log(self, text):
        with self.file.open("a") as file:
            file.write(f"3,{self.sequence},{self.sequence * 1000},-;{text}\n")
        self.sequence += 1

    def wrap(self):
        self.file.write_bytes(self.file.read_bytes()[self.expendable :])
        self.expendable = 0


class Operator:
    """Logs faults and clears them, and knows what the agent must say afterwards."""

    def __init__(self, node, chance):
        self.node, self.chance = node, chance
        self.ring, self.share = Ring(node), Share(node)
        self.faults, self.confirmed = set(), []
        self.unconfirmed = None  # the GPU whose clear was under way at the kill: either outcome is right
        self.mounted = True

    def step(self):
        bus = self.chance.choice(BUSES)
        gpu = f"0000:{bus:02x}:00.0"
        if self.chance.random() < 0.1 or not self.mounted:
            self.mounted = not self.mounted
            (self.share.mount if self.mounted else self.share.unmount)()
        elif self.chance.random() < 0.6 - 0.25 * len(self.faults):
            self.ring.log(xid(bus))
            self.faults.add(gpu)
        elif self.faults:
            self.clear(self.chance.choice(sorted(self.faults)))
        self.check_gate()

    def clear(self, gpu):
        self.unconfirmed, why = gpu, f"repair {len(self.confirmed)}."
        if act(self.node, "clear", check="xid", subject=gpu, why=why)["saved"]:
            self.unconfirmed = None
            self.faults.remove(gpu)
            self.confirmed.append(why)
            self.ring.expendable = self.ring.file.stat().st_size
        else:
            self.clear(gpu)

    def check_gate(self):
        answer = self.node.gate()
        assert (answer == "ADMIT") == (self.mounted and not self.faults), (answer, self.faults)

    def check_recovery(self):
        findings = self.node.report()["xid"]["findings"]
        failing = {finding["subject"] for finding in findings if finding["status"] == "fail"}
        assert failing - {self.unconfirmed} == self.faults - {self.unconfirmed}
        self.faults, self.unconfirmed = failing, None
        self.check_gate()
        assert warnings(self.node) == []


@pytest.mark.timeout(400 + 20 * KILLS)
def test_no_fault_is_lost_and_no_clear_is_undone(node):
    chance = random.Random(9)
    operator = Operator(node, chance)
    node.configure(f"{operator.share.table}[checks.xid]")
    seen, mid_clear, mid_write = [], 0, 0
    for kill in range(KILLS):
        if kill % 5 == 0:  # while it opens the state and has yet to give its first results
            node.start()
            eventually(lambda: node.state_dir.exists() and "is listening" in node.log())
            killer = threading.Timer(chance.uniform(0, 0.02), node.agent.kill)
            killer.start()
        else:
            node.serve()
            operator.check_recovery()
            seen += psutil.Process(node.agent.pid).children(recursive=True)
            operator.step()
            killer = threading.Timer(chance.uniform(0, 0.1), node.agent.kill)
            killer.start()
            with contextlib.suppress(*BROKEN_OFF):
                while True:
                    operator.step()
            mid_clear += operator.unconfirmed is not None
        killer.join()
        assert (node.stop(), "Traceback" in node.log()) == (-signal.SIGKILL, False), node.log()
        mid_write += (node.state_dir / "state.sqlite-journal").exists()
        if chance.random() < 0.5:
            operator.ring.wrap()

    node.serve()
    operator.check_recovery()
    history = "\n".join(ask_database(node, "SELECT text FROM history WHERE kind = 'operator'"))
    assert operator.confirmed
    assert [why for why in operator.confirmed if why not in history] == []
    assert ask_database(node, "PRAGMA integrity_check") == ["ok"]
    eventually(lambda: not any(process.is_running() for process in seen))
    print(
        f"{KILLS} kills, {mid_clear} in a clear, {mid_write} left a journal; {len(operator.confirmed)} clears"
    )
