"""Slowdowns that are seen once, or that come and go. condition.py judges those that last."""

from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field

from checks import Case, Finding
from checks.gpu import reasons
from checks.gpu.settings import Settings
from checks.readers.nvml import Gpu
from checks.rules.gpus import blame
from checks.rules.timers import Counters, Spells

# Bits of nvmlClocksEventReasons. 0x8 alone is left out, since it also shows during a change of clocks.
HARDWARE = {0x40: "hardware_thermal", 0x80: "power_brake"}
SOFTWARE = {0x20: "software_thermal"}
_SHORTEST_WINDOW_SECONDS = 600  # as in gpud's hw-slowdown component
_NOTABLE_SHARE = 0.01  # of the time since boot


class Slowdowns(Struct):
    counters: Counters = field(default_factory=Counters)
    hardware: Spells = field(default_factory=Spells)
    software: Spells = field(default_factory=Spells)


def faults(case: Case[Settings, Any, Any], gpus: list[Gpu], memory: Slowdowns) -> Iterator[Finding]:
    lasting = case.settings.lasting_seconds
    window = max(_SHORTEST_WINDOW_SECONDS, 5 * lasting)
    totals = {f"{cause} {gpu.address}": ns for gpu in gpus for cause, ns in gpu.slowed_nanoseconds.items()}
    growth = memory.counters.growth(case, totals)

    def advance(spells: Spells, causes: dict[int, str]) -> dict[str, list[float]]:
        counted = {
            gpu.address: max(growth.get(f"{cause} {gpu.address}", 0) for cause in causes.values()) / 1e9
            for gpu in gpus
        }
        return spells.advance(case, [gpu.address for gpu in gpus if _active(gpu, causes)], counted, window)

    hardware, software = advance(memory.hardware, HARDWARE), advance(memory.software, SOFTWARE)
    for gpu in gpus:
        spells = hardware.get(gpu.address, [])
        repeated = f"has been held back by heat or the power brake {_tally(spells, window)}"
        if len(spells) > 1 and sum(spells) >= lasting:
            yield blame(reasons.SLOWDOWN, gpu, repeated)
        elif causes := _active(gpu, HARDWARE):
            yield blame(reasons.SLOWED, gpu, f"is held back by {causes}")
        elif len(spells) > 1:
            yield blame(reasons.SLOWED, gpu, repeated)
        elif what := _unseen(gpu, growth, lasting):
            yield blame(reasons.SLOWED, gpu, what)
        spells = software.get(gpu.address, [])
        if len(spells) > 1 and sum(spells) >= lasting:
            yield blame(reasons.HOT, gpu, f"has been slowed for its temperature {_tally(spells, window)}")


def _active(gpu: Gpu, causes: dict[int, str]) -> str:
    return ", ".join(
        cause.replace("_", " ") for bit, cause in causes.items() if (gpu.clock_events or 0) & bit
    )


def _tally(spells: list[float], window: float) -> str:
    return f"{len(spells)} times in {window / 60:.0f} min, for about {sum(spells):.0f} s in all"


def _unseen(gpu: Gpu, growth: dict[str, int], lasting: float) -> str:
    """What only the driver's counters show: since the last look or, with none, since the driver loaded."""
    for cause in HARDWARE.values():
        words, key = cause.replace("_", " "), f"{cause} {gpu.address}"
        total = gpu.slowed_nanoseconds.get(cause, 0) / 1e9
        if growth.get(key):
            return f"was held back by {words} for {growth[key] / 1e9:.1f} s since the last look"
        if key not in growth and total >= max(lasting, _NOTABLE_SHARE * gpu.uptime):
            return f"has been held back by {words} for {total:.0f} s since the driver loaded"
    return ""
