"""One rank of the all_reduce check, or of a test across nodes. It keeps to Python 3.8."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any, Protocol

from checks.all_reduce.data import Chunks, Sums
from checks.all_reduce.libnccl import Nccl
from checks.all_reduce.libtorch import Torch
from checks.ranks.inside.member import Member, serve

_GIB = 1 << 28  # elements
_MOST_SENDERS = 16  # that a rank names for wrong data
_LOAD_SECONDS = (0.2, 5.0)  # the least and the most between two verifications of a long run


class Backend(Protocol):
    """Two float32 buffers on one device: `source`, and `result`, which receives the outcome."""

    def open(self, rank: int, gpu: str, ranks: int) -> None: ...
    def invitation(self) -> bytes: ...
    def join(self, invitation: bytes, rank: int, ranks: int) -> None: ...
    def allocate(self, elements: int) -> None: ...
    def write_source(self, offset: int, data: bytearray) -> None: ...
    def read(self, buffer: str, offset: int, into: bytearray) -> None: ...
    def reset(self) -> None: ...
    def all_reduce(self) -> None: ...
    def all_to_all(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Rank(Member):
    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__(plan)
        self.test = plan.get("test", "all_reduce")
        kind = Sums if self.test == "all_reduce" else Chunks
        self.data = kind(self.rank, self.ranks, plan["message_mib"] << 18)

    def load(self) -> Backend:
        backend = Torch(self.plan) if self.plan["backend"] == "torch" else Nccl(self.plan["nccl_library"])
        self.report["library"] = backend.version
        return backend

    def pieces(self, buffer: str) -> Iterator[tuple[int, bytearray]]:
        """The buffer's blocks, with a step for each GiB: going through a large one must not look like a stall."""
        past = 0
        for offset, block in self.data.blocks(buffer):
            if offset // _GIB > past:
                past = offset // _GIB
                self.calling(f"copying, past {past} GiB")
            yield offset, block

    def compare(self, backend: Backend, buffer: str, *, steps: bool = True) -> dict[str, Any] | None:
        """The first element that differs, bit for bit, from what the buffer should hold."""
        first, senders = None, set()
        for offset, expected in self.pieces(buffer) if steps else self.data.blocks(buffer):
            found = bytearray(len(expected))
            backend.read(buffer, offset, found)
            if found != expected:
                first = first or self.mismatch(buffer, offset, expected, found)
                if (sender := self.data.sender(buffer, offset)) is not None:
                    senders.add(sender)
        return first and {**first, "senders": sorted(senders)[:_MOST_SENDERS]}

    def mismatch(self, buffer: str, offset: int, expected: bytearray, found: bytearray) -> dict[str, Any]:
        at = next(at for at, byte in enumerate(expected) if byte != found[at]) // 4
        right, wrong = (memoryview(data).cast("f")[at] for data in (expected, found))
        return {
            "position": offset + at,
            "found": format(wrong, ".9g"),
            "expected": format(right, ".9g"),
            "absent": self.data.absent(buffer, offset + at, right - wrong),
        }

    def run(self) -> None:
        self.enter("import")
        backend = self.load()

        self.enter("device")
        backend.open(self.local_rank, self.plan["gpus"][self.local_rank], self.local_ranks)

        self.enter("process_group")
        communicator = f"rail {self.local_rank}" if self.plan.get("rails") else "all"
        invitations = self.meet({communicator: backend.invitation().hex()} if self.rank == 0 else {})
        self.calling("joining")
        backend.join(bytes.fromhex(invitations[communicator]), self.rank, self.ranks)

        self.enter("tensor")
        backend.allocate(self.data.elements)
        for offset, block in self.pieces("source"):
            backend.write_source(offset, block)
        if wrong := self.compare(backend, "source"):
            raise RuntimeError(
                "element {position} was written as {expected}, read as {found}".format(**wrong)
            )

        self.enter("pre_collective")
        backend.reset()
        self.meet()

        self.enter("collective")
        self.timed(backend, "first", 1)  # also sets up the connections, so it counts as start-up
        self.report["seconds"] = self.timed(backend, "timed", self.plan["iterations"])
        if not (self.plan.get("seconds") and self.keep_going(backend)):
            backend.reset()  # or an earlier result would hide a wait that returns early
            self.timed(backend, "verified", 1)

        self.enter("verification")
        self.verify(backend)

        self.enter("teardown")
        self.meet()
        self.calling("closing")
        backend.close()
        self.enter("exit")

    def timed(self, backend: Backend, which: str, times: int) -> float:
        """The seconds that one collective took."""
        self.calling(f"starting the {which} {self.test}")
        start = time.perf_counter()
        self.start(backend, times)
        self.calling(f"waiting for the {which} {self.test}")
        backend.wait()
        return (time.perf_counter() - start) / times

    def start(self, backend: Backend, times: int) -> None:
        for _ in range(times):
            getattr(backend, self.test)()

    def keep_going(self, backend: Backend) -> bool:
        """Load and verify by turns, until the time is up. True if some rank found wrong data."""
        self.calling(f"keeping up the {self.test}")
        end, batches = time.monotonic() + self.plan["seconds"], 1
        while batches:
            began = time.monotonic()
            for _ in range(batches):
                self.start(backend, self.plan["iterations"])
                backend.wait()
            loaded = time.monotonic()
            backend.reset()
            self.start(backend, 1)
            backend.wait()
            self.report["first_read"] = self.compare(backend, "result", steps=False)
            notes = {"wrong": ""} if self.report["first_read"] else {}
            # All must run the same number of collectives, so one rank's clock decides.
            if self.rank == self.local_rank == 0:
                now, (least, most) = time.monotonic(), _LOAD_SECONDS
                wanted = batches * min(max(now - loaded, least), most) / (loaded - began)
                notes["batches"] = str(max(1, round(wanted)) if now < end else 0)
            agreed = self.exchange(notes)
            if "wrong" in agreed:
                return True
            batches = int(agreed["batches"])
        return False

    def verify(self, backend: Backend) -> None:
        """Wrong data is reported and not raised: which other ranks have some says whose fault it is."""
        wrong = self.compare(backend, "result")
        self.report["first_read"] = self.report.get("first_read") or wrong
        self.calling("waiting again")
        time.sleep(0.05)
        backend.wait()
        self.report["second_read"] = self.compare(backend, "result")
        if self.report["first_read"] or self.report["second_read"]:
            self.report["source"] = self.compare(backend, "source")


def main() -> None:
    serve(Rank)
