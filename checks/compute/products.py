"""Multiplying again and again in one data type, and comparing every product."""

from __future__ import annotations

import hashlib
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable  # noqa: UP035

from checks.compute import matrices
from checks.compute.device import Device

_PIECE = 1 << 22  # bytes


class Multiplier:
    """`tally` is one entry of the rank's report; `tell` sends that report."""

    def __init__(self, device: Device, kind: str, size: int, tell: Callable[[], None]) -> None:
        self._device, self._kind, self._size, self._tell = device, kind, size, tell
        self._form, self._bias = device.select(kind)
        self._width = matrices.WIDTHS[self._form]
        self._length = self._width * size * size

    def prepare(self) -> None:
        """Do what is slow the first time, and prove that the device's comparison sees a single bit."""
        device = self._device
        for data_set in matrices.data_sets(self._kind):
            self._load(data_set)
        self._multiply()
        one = matrices.encode([1 + self._bias], self._form)
        for buffer in ("product", "reference"):
            self._fill(buffer, one, self._length)
        false_alarm = device.differs()
        one[0] ^= 1
        device.write("product", self._length - self._width, one)
        if false_alarm or not device.differs():
            what = "finds a difference between equal matrices" if false_alarm else "misses a changed bit"
            raise RuntimeError(f"the device's comparison of {self._kind} products {what}")

    def run(self, data_set: str, until: float, tally: dict[str, Any]) -> None:
        expected = self._load(data_set)
        self._multiply()
        tally["products"] += 1
        if expected:
            self._fill("reference", expected, self._length)
            # The host checks this one, so that the device is not its own only judge.
            if element := self._first_difference(expected):
                self._note(tally, element)
            self._repeat(until, tally, expected)
            return
        self._device.copy("reference", 0, "product", self._length)
        with ThreadPoolExecutor(1) as beside:  # hashing takes as long as hundreds of products
            hashed = beside.submit(hashlib.sha256, self._device.to_host("product", self._length))
            seconds = self._repeat(until, tally, None)
        tally["tflops"] = 2 * self._size**3 / statistics.median(seconds) / 1e12
        digest = hashed.result().hexdigest()[:16]
        if tally.setdefault("digest", digest) != digest:
            self._note(tally, None)

    def _repeat(self, until: float, tally: dict[str, Any], expected: bytearray | None) -> list[float]:
        """The seconds that each product took."""
        seconds: list[float] = []
        while not seconds or time.monotonic() < until:
            seconds.append(self._multiply())
            tally["products"] += 1
            if self._device.differs():
                self._note(tally, None if tally["wrong"] else self._first_difference(expected))
        return seconds

    def _note(self, tally: dict[str, Any], element: dict[str, Any] | None) -> None:
        tally["wrong"] += 1
        if tally["wrong"] == 1:
            tally["first"] = element
            self._tell()  # now, in case the GPU hangs next

    def _multiply(self) -> float:
        self._device.wipe()
        return self._device.timed(self._device.multiply)

    def _load(self, data_set: str) -> bytearray | None:
        """Fill the inputs. Gives the product's pattern, if it is known."""
        form = matrices.FORMATS[self._kind]
        if data_set == matrices.KNOWN:
            patterns = matrices.known(self._kind, self._size, self._form, self._bias)
        else:
            patterns = matrices.seeded(form, data_set, self._size)
        self._fill("left", patterns.left, matrices.WIDTHS[form] * self._size**2)
        self._fill("right", patterns.right, matrices.WIDTHS[form] * self._size**2)
        return patterns.product

    def _fill(self, buffer: str, pattern: bytearray, length: int) -> None:
        self._device.write(buffer, 0, pattern[:length])
        filled = len(pattern)
        while filled < length:
            self._device.copy(buffer, filled, buffer, min(filled, length - filled))
            filled *= 2

    def _first_difference(self, expected: bytearray | None) -> dict[str, Any] | None:
        """Between the product and a known pattern, or else the reference, as the host reads them."""
        step = len(expected) if expected else _PIECE
        for offset in range(0, self._length, step):
            found = bytearray(min(step, self._length - offset))
            self._device.read("product", offset, found)
            right = expected[: len(found)] if expected else bytearray(len(found))
            if not expected:
                self._device.read("reference", offset, right)
            if found == right:
                continue
            numbers, right_numbers = (matrices.decode(data, self._form) for data in (found, right))
            for at, number in enumerate(numbers):
                if number != right_numbers[at]:  # by value, since zero may have either sign
                    return {
                        "position": offset // self._width + at,
                        "found": format(number - self._bias, ".17g"),
                        "expected": format(right_numbers[at] - self._bias, ".17g"),
                    }
        return None
