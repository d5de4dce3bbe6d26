"""What each rank sends, and what it must get. Like rank.py, this keeps to Python 3.8."""

from __future__ import annotations

from array import array
from collections.abc import Iterator

# The data repeats with a prime period, so a block that lands at another power-of-two offset differs.
PERIOD = 65521
_BLOCK = 16 * PERIOD  # elements in one copy
_EXACT = 1 << 24  # float32 holds every whole number up to this
_FEW_RANKS = 128


class Sums:
    """An all_reduce. Every sum is exact, in whatever order it is made."""

    def __init__(self, rank: int, ranks: int, elements: int) -> None:
        self.rank, self.ranks, self.elements = rank, ranks, elements
        # Among many ranks, half of what one may add depends on its number, and half on the position.
        self._half = _EXACT // ranks // 2
        self._period = PERIOD if ranks <= _FEW_RANKS else _prime_up_to(self._half)

    def share(self, rank: int, position: int) -> int:
        """What `rank` contributes at `position`."""
        own = 4099 + 256 * rank if self.ranks <= _FEW_RANKS else 1 + rank % self._half
        return own + position % self._period

    def blocks(self, buffer: str) -> Iterator[tuple[int, bytearray]]:
        """What the buffer should hold, as pieces of a few MiB with their offsets."""
        summed = self._summed(buffer)
        first, step = sum(self.share(rank, 0) for rank in summed), len(summed)
        period = bytearray(array("f", range(first, first + step * self._period, step)))
        block = period * (_BLOCK // self._period)
        for offset in range(0, self.elements, len(block) // 4):
            left = 4 * (self.elements - offset)
            yield offset, block if left >= len(block) else block[:left]

    def absent(self, buffer: str, position: int, lack: float) -> int | None:
        """The one rank whose share is what an element lacks."""
        ranks = [rank for rank in self._summed(buffer) if lack == self.share(rank, position)]
        return ranks[0] if len(ranks) == 1 else None

    def sender(self, buffer: str, position: int) -> int | None:
        return None

    def _summed(self, buffer: str) -> range:
        return range(self.ranks) if buffer == "result" else range(self.rank, self.rank + 1)


class Chunks:
    """An all_to_all. A chunk counts up from a number that depends on its sender and its receiver."""

    def __init__(self, rank: int, ranks: int, elements: int) -> None:
        self.rank, self.ranks = rank, ranks
        self._chunk = elements // ranks // 4 * 4  # a multiple of 16 bytes, as in nccl-tests
        self.elements = self._chunk * ranks
        self._numbers = bytearray(array("f", range(1, PERIOD + 1))) * (_BLOCK // PERIOD + 1)

    def blocks(self, buffer: str) -> Iterator[tuple[int, bytearray]]:
        for peer in range(self.ranks):
            sender, receiver = (peer, self.rank) if buffer == "result" else (self.rank, peer)
            first = (257 * sender + 4099 * receiver) % PERIOD
            for offset in range(0, self._chunk, _BLOCK):
                last = first + min(_BLOCK, self._chunk - offset)
                yield peer * self._chunk + offset, self._numbers[4 * first : 4 * last]

    def absent(self, buffer: str, position: int, lack: float) -> int | None:
        return None

    def sender(self, buffer: str, position: int) -> int | None:
        return position // self._chunk if buffer == "result" else None


def _prime_up_to(limit: int) -> int:
    return next(n for n in range(limit, 1, -1) if all(n % factor for factor in range(2, int(n**0.5) + 1)))
