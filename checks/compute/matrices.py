"""The matrices that a rank multiplies, made with the standard library of Python 3.8 alone.

A product is C[j][i] = the dot product of row i of the left matrix and row j of the right one. Each matrix is
a short pattern, repeated on the GPU until it is full, so the host never holds or computes a whole one.
"""

from __future__ import annotations

import functools
import math
import operator
import random
import sys
from array import array
from typing import NamedTuple, Sequence  # noqa: UP035

VERSION = 1  # raise it with any change to the data, or nodes would seem to disagree during an upgrade
KNOWN = "integers"
# Each range's least and greatest exponent. No product, sum or difference of two leaves float32's normal numbers.
RANGES = {"unit": (-2, 0), "wide": (-16, 16), "tiny": (-32, -30), "large": (30, 32)}
# Each type's format in memory. BF16 is the upper half of a float32.
FORMATS = {"fp32": "f", "fp64": "d", "tf32": "f", "bf16": "bf16", "int8": "b"}
WIDTHS = {"f": 4, "d": 8, "bf16": 2, "b": 1, "i": 4}
# Primes, so that a block that lands at another power-of-two offset differs.
_LEFT_ROWS, _RIGHT_ROWS, _PERIODS = 31, 29, (65521, 65519)


class Patterns(NamedTuple):
    left: bytearray
    right: bytearray
    product: bytearray | None = None  # where the CPU can tell it


def data_sets(kind: str) -> list[str]:
    return [KNOWN, *(["bytes"] if kind == "int8" else RANGES)]


ROUNDS = 2  # so that the first types also run on a hot GPU
LOAD_STEPS = ROUNDS * sum(len(data_sets(kind)) for kind in FORMATS)


def encode(numbers: Sequence[float], form: str) -> bytearray:
    if form != "bf16":
        return bytearray(array(form, numbers))
    halves = memoryview(array("f", numbers)).cast("B").cast("H")
    return bytearray(halves[sys.byteorder == "little" :: 2].tobytes())


def decode(data: bytearray, form: str) -> Sequence[float]:
    if form != "bf16":
        return array(form, data)
    return array("f", array("I", (half << 16 for half in array("H", data))).tobytes())


@functools.lru_cache(maxsize=None)  # noqa: UP033
def known(kind: str, size: int, output: str, bias: int) -> Patterns:
    """Integers whose every partial sum is exact, in any order. `bias` is added to each element of the product."""
    left, right, columns = _integers(size, sparse=output == "bf16")
    product = bytearray()
    for column in columns:
        period = encode([each + bias for each in column], output)
        product += (period * (size // len(column) + 1))[: size * WIDTHS[output]]
    return Patterns(encode(left, FORMATS[kind]), encode(right, FORMATS[kind]), product)


@functools.lru_cache(maxsize=None)  # noqa: UP033
def _integers(size: int, sparse: bool) -> tuple[list[int], list[int], list[list[int]]]:
    # Of a generator's methods, only random() gives the same numbers in every version of Python.
    draw = random.Random(size).random

    def row(most: int) -> list[int]:
        return [int(draw() * (2 * most + 1)) - most for _ in range(size)]

    if sparse:  # BF16 holds integers only up to 256, so 128 terms of at most 2
        step = -(-size // 128)
        left = [[n * (k % step == i % step) for k, n in enumerate(row(1))] for i in range(_LEFT_ROWS)]
        right = [row(2) for _ in range(_RIGHT_ROWS)]
    else:
        most = min(127, math.isqrt((2**24 - 1) // size))
        left, right = ([row(most) for _ in range(rows)] for rows in (_LEFT_ROWS, _RIGHT_ROWS))
    columns = [[sum(map(operator.mul, one, other)) for one in left] for other in right]
    flat = [[number for each in rows for number in each] for rows in (left, right)]
    return flat[0], flat[1], columns


@functools.lru_cache(maxsize=None)  # noqa: UP033
def seeded(form: str, data_set: str, size: int) -> Patterns:
    """Numbers that use every bit of their format."""
    draw = random.Random(data_set).random

    def number() -> float:
        if form == "b":
            return int(draw() * 256) - 128
        least, greatest = RANGES[data_set]
        exponent = least + int(draw() * (greatest - least + 1))
        return math.copysign(math.ldexp(1 + draw(), exponent), draw() - 0.5)

    left, right = (encode([number() for _ in range(min(period, size * size))], form) for period in _PERIODS)
    return Patterns(left, right)
