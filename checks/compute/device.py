"""What a rank asks of cuBLAS or PyTorch."""

from __future__ import annotations

from typing import Callable, Protocol  # noqa: UP035

BUFFERS = ("left", "right", "product", "reference")
WIDEST = 8  # bytes of an element


class LackingError(Exception):
    """This GPU, or the library, does not have the data type."""


class Device(Protocol):
    """Four buffers on one device, each for a square matrix of any type, and a fifth on the host."""

    version: str

    def open(self, rank: int, gpu: str, ranks: int) -> None: ...

    def model(self) -> str:
        """Devices give the same bits only if this is the same."""

    def allocate(self, size: int) -> None: ...

    def select(self, kind: str) -> tuple[str, int]:
        """Multiply in this type from now on. Gives the product's format, and a number added to each element."""

    def wipe(self) -> None:
        """Overwrite the product, so that the last one cannot stand in for the next."""

    def multiply(self) -> None: ...

    def differs(self) -> bool:
        """Whether any element of the product differs from the reference's. The device itself compares."""

    def write(self, buffer: str, offset: int, data: bytearray) -> None: ...
    def read(self, buffer: str, offset: int, into: bytearray) -> None: ...
    def copy(self, to: str, offset: int, source: str, length: int) -> None: ...

    def to_host(self, buffer: str, length: int) -> memoryview:
        """Copy to the host's buffer, which the next such copy overwrites."""

    def from_host(self, buffer: str, length: int) -> None: ...

    def timed(self, work: Callable[[], object]) -> float:
        """The seconds that the device took for `work`, by its own clock."""

    def close(self) -> None: ...
