"""One rank of the all_reduce check. Like `checks.ranks.inside`, it keeps to Python 3.8."""

from __future__ import annotations

import time
from array import array
from typing import Any, Iterator, Protocol  # noqa: UP035

from checks.all_reduce.libnccl import Nccl
from checks.ranks.inside.member import Member, serve
from checks.ranks.inside.pytorch import TorchDevice

# The data repeats with a prime period, so a block that lands at another power-of-two offset differs.
PERIOD = 65521
PERIODS_PER_COPY = 16
COPIES_PER_STEP = 257  # just over a GiB


class Backend(Protocol):
    """Two float32 buffers on one device: `source`, and `result`, which receives the sum."""

    def open(self, rank: int, gpu: str, ranks: int) -> None: ...
    def invitation(self) -> bytes: ...
    def join(self, invitation: bytes, folder: str) -> None: ...
    def allocate(self, elements: int) -> None: ...
    def write_source(self, offset: int, data: bytearray) -> None: ...
    def read(self, buffer: str, offset: int, into: bytearray) -> None: ...
    def reset(self) -> None: ...
    def all_reduce(self) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Torch(TorchDevice):
    def __init__(self, backend: str, lifetime: int) -> None:
        import torch
        import torch.distributed as distributed

        if not (distributed.is_available() and getattr(distributed, f"is_{backend}_available", bool)()):
            raise ImportError(f"PyTorch {torch.__version__} was built without {backend}")
        super().__init__({"nccl": "cuda", "xccl": "xpu", "gloo": "cpu"}[backend])
        self.distributed, self.backend, self.lifetime = distributed, backend, lifetime
        self.version = f"PyTorch {torch.__version__} with {backend}"
        self.buffers: dict[str, Any] = {}
        self.work: Any = None

    def invitation(self) -> bytes:
        return b""

    def join(self, invitation: bytes, folder: str) -> None:
        import datetime
        import inspect

        join = self.distributed.init_process_group
        # Without device_id, NCCL is set up by the first collective and would fail in the wrong stage.
        eager = self.kind == "cuda" and "device_id" in inspect.signature(join).parameters
        join(
            self.backend,
            store=self.distributed.FileStore(f"{folder}/store", self.ranks),
            rank=self.rank,
            world_size=self.ranks,
            # PyTorch's watchdog must not end a hang before it is diagnosed.
            timeout=datetime.timedelta(seconds=self.lifetime),
            **({"device_id": self.device} if eager else {}),
        )

    def allocate(self, elements: int) -> None:
        for name in ("source", "result"):
            self.buffers[name] = self.torch.zeros(elements, dtype=self.torch.float32, device=self.device)

    def write_source(self, offset: int, data: bytearray) -> None:
        host = self.torch.frombuffer(data, dtype=self.torch.float32)
        self.buffers["source"][offset : offset + len(host)].copy_(host)

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        host = self.torch.frombuffer(into, dtype=self.torch.float32)
        host.copy_(self.buffers[buffer][offset : offset + len(host)])

    def reset(self) -> None:
        self.buffers["result"].copy_(self.buffers["source"])  # PyTorch reduces in place
        self.synchronize()

    def all_reduce(self) -> None:
        if self.work:
            self.work.wait()  # gloo would run two at once on the one buffer
        self.work = self.distributed.all_reduce(self.buffers["result"], async_op=True)

    def wait(self) -> None:
        self.work.wait()
        self.synchronize()

    def close(self) -> None:
        self.work = None
        self.distributed.destroy_process_group()


def share(rank: int, position: int) -> int:
    """What `rank` contributes at `position`. The shares of 128 ranks add up to less than 2**24."""
    return 4099 + 256 * rank + position % PERIOD


def blocks(ranks: range, elements: int) -> Iterator[tuple[int, bytearray]]:
    """The sum of these ranks' shares, as pieces of a few MiB with their offsets."""
    first = sum(share(rank, 0) for rank in ranks)
    block = bytearray(array("f", range(first, first + len(ranks) * PERIOD, len(ranks)))) * PERIODS_PER_COPY
    for offset in range(0, elements, len(block) // 4):
        left = 4 * (elements - offset)
        yield offset, block if left >= len(block) else block[:left]


class Rank(Member):
    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__(plan)
        self.elements = plan["message_mib"] << 18

    def load(self) -> Backend:
        backend: Torch | Nccl
        if self.plan["backend"] == "torch":
            backend = Torch(self.plan["torch_backend"], self.plan["lifetime"])
        else:
            backend = Nccl(self.plan["nccl_library"])
        self.report["library"] = backend.version
        return backend

    def pieces(self, ranks: range) -> Iterator[tuple[int, bytearray]]:
        """`blocks`, with a step for each GiB: going through a large message must not look like a stall."""
        for index, piece in enumerate(blocks(ranks, self.elements)):
            if index and index % COPIES_PER_STEP == 0:
                self.calling(f"copying, past {index // COPIES_PER_STEP} GiB")
            yield piece

    def compare(self, backend: Backend, buffer: str) -> dict[str, Any] | None:
        """The first element that differs, bit for bit, from what the buffer should hold."""
        summed = range(self.ranks) if buffer == "result" else range(self.rank, self.rank + 1)
        for offset, expected in self.pieces(summed):
            found = bytearray(len(expected))
            backend.read(buffer, offset, found)
            if found != expected:
                at = next(at for at, byte in enumerate(expected) if byte != found[at]) // 4
                right, wrong = (memoryview(data).cast("f")[at] for data in (expected, found))
                absent = [rank for rank in summed if right - wrong == share(rank, offset + at)]
                return {
                    "position": offset + at,
                    "found": format(wrong, ".9g"),
                    "expected": format(right, ".9g"),
                    "absent": absent[0] if absent else None,
                }
        return None

    def run(self) -> None:
        self.enter("import")
        backend = self.load()

        self.enter("device")
        backend.open(self.rank, self.plan["gpus"][self.rank], self.ranks)

        self.enter("process_group")
        invitation = self.meet(backend.invitation() if self.rank == 0 else b"")
        self.calling("joining")
        backend.join(invitation, self.plan["folder"])

        self.enter("tensor")
        backend.allocate(self.elements)
        for offset, block in self.pieces(range(self.rank, self.rank + 1)):
            backend.write_source(offset, block)
        if wrong := self.compare(backend, "source"):
            raise RuntimeError(
                "element {position} was written as {expected}, read as {found}".format(**wrong)
            )

        self.enter("pre_collective")
        backend.reset()
        self.meet()

        self.enter("collective")
        self.reduce(backend, "first", 1)  # also sets up the connections, so it counts as start-up
        self.report["seconds"] = self.reduce(backend, "timed", self.plan["iterations"])
        backend.reset()  # or an earlier sum would hide a wait that returns early
        self.reduce(backend, "verified", 1)

        self.enter("verification")
        self.verify(backend)

        self.enter("teardown")
        self.meet()
        self.calling("closing")
        backend.close()
        self.enter("exit")

    def reduce(self, backend: Backend, which: str, times: int) -> float:
        """The seconds that one all_reduce took."""
        self.calling(f"starting the {which} all_reduce")
        start = time.perf_counter()
        for _ in range(times):
            backend.all_reduce()
        self.calling(f"waiting for the {which} all_reduce")
        backend.wait()
        return (time.perf_counter() - start) / times

    def verify(self, backend: Backend) -> None:
        """A wrong sum is reported and not raised: which other ranks have one says whose fault it is."""
        self.report["first_read"] = self.compare(backend, "result")
        self.calling("waiting again")
        time.sleep(0.05)
        backend.wait()
        self.report["second_read"] = self.compare(backend, "result")
        if self.report["first_read"] or self.report["second_read"]:
            self.report["source"] = self.compare(backend, "source")


def main() -> None:
    serve(Rank)
