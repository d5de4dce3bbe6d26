"""The kinds of hang, and which of a group of hung processes stands out. `healthctl diagnose` shares this."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Literal

from checks import Diagnosis

Hang = Literal["stopped", "driver", "spinning", "waiting"]

WORDS: dict[Hang, str] = {
    "stopped": "stopped by a signal or a debugger",
    "driver": "stuck in the driver",
    "spinning": "spinning",
    "waiting": "waiting",
}


def classify(seen: Diagnosis) -> Hang:
    if seen.state in ("T", "t"):
        return "stopped"
    if seen.state == "D":
        return "driver"
    # On a crowded node a spinner gets only part of a CPU, but it is always ready to run.
    return "spinning" if seen.busy >= (0.1 if seen.state == "R" else 0.5) else "waiting"


def odd_one_out(traits: Sequence[Hashable]) -> int | None:
    """The index of the one that differs, if all the others, at least two, are alike."""
    counts = Counter(traits)
    if len(traits) < 3 or len(counts) != 2:
        return None
    return next((index for index, trait in enumerate(traits) if counts[trait] == 1), None)
