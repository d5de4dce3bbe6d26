"""When a node's parts were swapped, as the inventories of its runs show."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec import structs

from agent.tools.burnin.results import Inventory
from checks.readers.labels import Label


class Sighting(NamedTuple):
    started: float
    started_at: str
    inventory: Inventory


class Swap(NamedTuple):
    """It happened some time before the run that first saw the new part."""

    before: float
    what: str


def find(sightings: Iterable[Sighting]) -> list[Swap]:
    """Of one node. A part that is missing or silent is remembered, and does not count as swapped."""
    known: list[Label] = []
    swaps = []
    for started, started_at, inventory in sorted(sightings, key=lambda each: each.started):
        pairs = [
            pair
            for kind in dict.fromkeys(part.kind for part in inventory.parts)
            for pair in _replacements(
                *([p for p in parts if p.kind == kind] for parts in (known, inventory.parts))
            )
        ]
        if pairs:
            changes = ", ".join(f"{_place(new)} ({_name(old)} to {_name(new)})" for old, new in pairs)
            swaps.append(Swap(started, f"swapped before {started_at}: {changes}"))
        known = [part for part in known if all(part is not old for old, _ in pairs)]
        for part in filter(_identities, inventory.parts):
            old = next((old for old in known if _same(old, part)), part)
            known = [each for each in known if each is not old]
            known.append(structs.replace(part, serial=part.serial or old.serial, uuid=part.uuid or old.uuid))
    return swaps


def voids(swaps: Sequence[Swap], started: float) -> str:
    """Why a result from that time is void; empty if it is not."""
    return "a part was swapped since" if any(swap.before > started for swap in swaps) else ""


def _replacements(known: list[Label], now: list[Label]) -> list[tuple[Label, Label]]:
    """Among parts of one kind: each that has gone, with the new one that stands for it."""
    lost = [old for old in known if not any(_same(old, part) for part in now)]
    new = [part for part in now if _identities(part) and not any(_same(old, part) for old in known)]
    pairs = [(old, part) for old in lost for part in new if old.address == part.address]
    if not pairs:  # firmware can renumber the bus, and a new tray can have other addresses
        places = {old.address for old in known}
        all_new = lost == known and places.isdisjoint(part.address for part in now)
        pairs = list(zip(lost, (part for part in new if all_new or part.address in places), strict=False))
    return [(old, part) for old, part in pairs if _same(old, part) is False]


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
