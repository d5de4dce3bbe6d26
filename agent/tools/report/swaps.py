"""When a node's parts were swapped, as the inventories of its burn-ins show."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent.tools.burnin.results import NodeResult
from checks.readers.labels import Label


class Swap(NamedTuple):
    """It happened some time before the burn-in that first saw the new part."""

    before: float
    what: str


def find(results: Sequence[NodeResult]) -> list[Swap]:
    """From one node's results, the oldest first. A part that is missing or silent is remembered, not swapped."""
    known: list[Label] = []
    swaps = []
    for result in results:
        seen = [part for part in result.inventory.parts if _identities(part)]
        absent = [old for old in known if not any(_same(old, part) for part in seen)]
        new = [part for part in seen if not any(_same(old, part) for old in known)]
        pairs = list(_replacements(known, absent, new))
        if pairs:
            changes = ", ".join(f"{_place(old)} ({_name(old)} to {_name(part)})" for old, part in pairs)
            swaps.append(Swap(result.started, f"swapped before {result.started_at}: {changes}"))
        gone = [old for old, _ in pairs]
        known = [*(old for old in absent if old not in gone), *seen]
    return swaps


def since(swaps: Sequence[Swap], started: float) -> Swap | None:
    """The swap that makes a result from that time void."""
    return next((swap for swap in swaps if swap.before > started), None)


def _replacements(known: list[Label], absent: list[Label], new: list[Label]) -> Iterator[tuple[Label, Label]]:
    for kind in dict.fromkeys(part.kind for part in new):
        had, lost, gained = ([part for part in parts if part.kind == kind] for parts in (known, absent, new))
        pairs = [(old, part) for old in lost for part in gained if old.address == part.address]
        if not pairs and lost == had:  # a new tray can have other addresses
            pairs = list(zip(lost, gained, strict=False))
        yield from ((old, part) for old, part in pairs if _same(old, part) is False)


def _identities(part: Label) -> dict[str, str]:
    """The most telling first. The GPUs of a board share a serial, and an operator can set a card's GUID."""
    order = ("uuid", "serial") if part.kind == "GPU" else ("serial", "uuid")
    return {key: value for key in order if (value := getattr(part, key)).strip("0:")}


def _same(one: Label, other: Label) -> bool | None:
    """None if they cannot be compared, as when one gave only its serial and the other only its GUID."""
    ours, theirs = _identities(one), _identities(other)
    shared = [key for key in ours if key in theirs and one.kind == other.kind]
    return ours[shared[0]] == theirs[shared[0]] if shared else None


def _place(part: Label) -> str:
    return f"{part.kind} {part.address}".strip()


def _name(part: Label) -> str:
    return part.serial or part.uuid
