import asyncio
import os
import threading

from hypothesis import given
from hypothesis import strategies as st

from agent.engine.watchers.kernel_log import KernelLogs, parse


class Texts:
    def __init__(self):
        self.count, self.last = 0, []

    def add(self, record):
        if record.text == "poison":
            raise ValueError
        self.count += 1
        self.last = [*self.last[-4:], record.text]
        return record.text != "noise"

    def summary(self):
        return self.count, self.last


def test_records_reach_every_check_and_only_the_kernel_s_own_count(node):
    async def scenario():
        voided = []
        logs = KernelLogs(str(node.kmsg), voided.append)
        node.log_kernel("one\\x0atwo")
        node.log_kernel("forged", priority=12)
        assert (await logs.read("a", Texts)).summary == (1, ["one\ntwo"])
        assert (await logs.read("b", Texts)).summary == (1, ["one\ntwo"])
        node.log_kernel("noise")
        await logs.take_in()
        assert voided == []
        node.sequence += 5
        node.log_kernel("poison")
        await logs.take_in()
        assert sorted(voided) == ["a", "b"]
        assert (await logs.read("a", Texts)).lost >= 6

    asyncio.run(scenario())


def test_a_storm_that_never_ends_does_not_stall_the_reader(node):
    stop = threading.Event()

    def storm():
        with open(node.kmsg, "wb", 0) as log:
            while not stop.is_set():
                log.write(b"4,1,1,-;noise\n" * 200)

    async def scenario():
        logs = KernelLogs(str(node.kmsg), lambda name: None)
        node.log_kernel("first")
        writer = threading.Thread(target=storm)
        writer.start()
        counts = [(await logs.read("a", Texts)).summary[0] for _ in range(20)]
        stop.set()
        while writer.is_alive():
            await logs.take_in()
        return counts

    assert asyncio.run(scenario())[0] >= 1


def test_an_unreadable_log_is_said_and_tried_again(tmp_path):
    async def scenario():
        logs = KernelLogs(str(tmp_path / "kmsg"), lambda name: None)
        assert "No such file" in (await logs.read("a", Texts)).error
        os.mkfifo(tmp_path / "kmsg")
        assert not (await logs.read("a", Texts)).error

    asyncio.run(scenario())


@given(st.text(), st.integers(0, 2**63 - 1))
def test_any_text_comes_back_as_the_kernel_was_given_it(text, sequence):
    escaped = "".join(chr(b) if 32 <= b < 127 and b != 92 else f"\\x{b:02x}" for b in text.encode())
    assert parse(f"3,{sequence},1500000,-,caller=T1;{escaped}".encode()) == ((sequence, 1.5, text), False)


@given(st.binary())
def test_a_continuation_line_is_no_record(line):
    assert parse(b" " + line) is None
