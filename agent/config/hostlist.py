"""Slurm's host lists, such as `gpu[001-072],rack[1-2]n[01,03]`."""

import itertools
import re
from collections.abc import Iterable

from agent.errors import UsageError

MAX_HOSTS = 100_000
MAX_NAME = 255

_IPV6 = re.compile(r"\[[0-9a-fA-F.]*:[0-9a-fA-F:.]*\](:\d{1,5})?", re.ASCII)
_ITEM = re.compile(r"(?:[\w.:-]|\[[^\[\]]*\])+", re.ASCII)
_PATTERN = re.compile(r"(?:[\w.:*?-]|\[[^\[\]]*\])+", re.ASCII)
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?", re.ASCII)
_NUMBERED = re.compile(r"(.*?)(\d+)([^\d\]]*)", re.ASCII)


def expand(text: str, *, wildcards: bool = False) -> list[str]:
    """Each name once, in the order written. With `wildcards`, a name may hold `*` and `?`."""
    items = _PATTERN if wildcards else _ITEM
    if stray := items.sub("", text).replace(",", "").strip():
        what = "an unmatched bracket" if stray[0] in "[]" else f"the character {stray[0]!r}"
        raise UsageError(f"the host list {_short(text)} has {what}; write it like gpu[001-072],login1")
    names: list[str] = []
    for item in items.findall(text):
        pieces = [item] if _IPV6.fullmatch(item) else re.split(r"\[(.*?)\]", item, flags=re.DOTALL)
        choices, count, length = [], 1, 0
        for at, piece in enumerate(pieces):  # each is counted before the next is spelt out
            choices.append(_numbers(piece, item) if at % 2 else [piece])
            count, length = count * len(choices[-1]), length + max(map(len, choices[-1]))
            _require_few(len(names) + count, item)
            if length > MAX_NAME:
                raise UsageError(f"{_short(item)} gives a name of more than {MAX_NAME} characters")
        names += map("".join, itertools.product(*choices))
    return list(dict.fromkeys(names))


def compress(names: Iterable[str]) -> str:
    """The host list of these names, folded on the last number of each."""
    families: dict[tuple[str, str], list[str]] = {}
    items = []
    for name in dict.fromkeys(names):
        if "[" not in name and (parts := _NUMBERED.fullmatch(name)) and len(parts[2]) <= 18:
            families.setdefault((parts[1], parts[3]), []).append(parts[2])
        else:
            items.append(name)
    for (before, after), numbers in families.items():
        items.append(before + (f"[{_ranges(numbers)}]" if len(numbers) > 1 else numbers[0]) + after)
    return ",".join(sorted(items))


def _numbers(ranges: str, item: str) -> list[str]:
    numbers: list[str] = []
    for written in ranges.split(","):
        found = _RANGE.fullmatch(written.strip())
        if not found or int(found[1]) > int(found[2] or found[1]):
            raise UsageError(
                f"in {_short(item)}, {_short(written)!r} is not a number or a rising range such as 001-072"
            )
        first, last = int(found[1]), int(found[2] or found[1])
        _require_few(len(numbers) + last - first + 1, item)
        numbers += (str(number).zfill(len(found[1])) for number in range(first, last + 1))
    return numbers


def _require_few(count: int, item: str) -> None:
    if count > MAX_HOSTS:
        raise UsageError(f"{_short(item)} makes the host list longer than {MAX_HOSTS} names")


def _short(text: str) -> str:
    return text if len(text) <= 100 else f"{text[:100]}..."


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda number: (len(number), number)):
        if runs and number == str(int(runs[-1][1]) + 1).zfill(len(runs[-1][0])):
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)
