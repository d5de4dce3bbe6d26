"""For a judge's memory: conditions that count only once they have lasted, added up or come fast."""

from collections.abc import Collection, Mapping
from typing import Any

from msgspec import Struct, field

from checks import Case

_REACH_SECONDS = 30.0  # the most that one look says about the time before or after it
_MAX_SPELLS = 200
_STORM_SHOWN_SECONDS = 600


class Timers(Struct):
    """Since when, in this boot, each condition has been seen at every look."""

    boot_id: str = ""
    since: dict[str, float] = {}

    def advance(self, case: Case[Any, Any, Any], conditions: Mapping[str, float]) -> dict[str, float]:
        """How long each has lasted. `conditions` are those that hold now, with the seconds known already."""
        before = self.since if self.boot_id == case.boot_id else {}
        self.boot_id = case.boot_id if conditions else ""
        self.since = {name: before.get(name, case.uptime - known) for name, known in conditions.items()}
        return {name: case.uptime - since for name, since in self.since.items()}


class Counters(Struct):
    """Counters as they were at the last look in this boot."""

    boot_id: str = ""
    last: dict[str, int] = {}

    def growth(self, case: Case[Any, Any, Any], values: Mapping[str, int]) -> dict[str, int]:
        """Of each that was read before. One that has started again has not grown."""
        before = self.last if self.boot_id == case.boot_id else {}
        self.last = before | dict(values)
        self.boot_id = case.boot_id if self.last else ""
        return {name: max(0, value - before[name]) for name, value in values.items() if name in before}


class Spells(Struct):
    """The recent spells of a condition that comes and goes, by subject. Empty while there are none."""

    boot_id: str = ""
    looked_at: float = 0.0
    held: list[str] = []  # at that look
    spells: dict[str, list[tuple[float, float]]] = {}  # when each was last seen, and its length

    def advance(
        self, case: Case[Any, Any, Any], held: Collection[str], counted: Mapping[str, float], window: float
    ) -> dict[str, list[float]]:
        """Each spell's seconds within `window`. `counted` are those since the last look, by a counter."""
        if self.boot_id != case.boot_id:
            self.held, self.spells = [], {}
        now, oldest = case.uptime, case.uptime - window
        gap = max(0.0, now - self.looked_at) if self.spells else None
        found = {}
        for subject in sorted({*held, *counted, *self.spells}):
            spells = [] if case.cleared(subject) else self.spells.get(subject, [])
            was, still = subject in self.held and bool(spells), subject in held
            if exact := counted.get(subject):
                seconds = min(exact, gap or _REACH_SECONDS)
            else:  # a change is taken to have come halfway between two looks
                seconds = (gap or 0) if was and still else min((gap or 0) / 2, _REACH_SECONDS)
            if was:
                spells = [*spells[:-1], (now, spells[-1][1] + seconds)]
            elif still or exact:
                spells = [*spells, (now, seconds)]
            if recent := [(end, min(length, end - oldest)) for end, length in spells if end > oldest]:
                found[subject] = recent[-_MAX_SPELLS:]
        self.spells, self.held = found, sorted(held)
        self.boot_id, self.looked_at = (case.boot_id, now) if found else ("", 0.0)
        return {subject: [length for _, length in spells] for subject, spells in found.items()}


class Storms(Struct):
    """Counters of errors that are harmless unless they come fast. A total says nothing: it may be old."""

    counters: Counters = field(default_factory=Counters)
    minutes: dict[str, tuple[float, int]] = {}  # by subject: when its minute began, and the errors in it
    storms: dict[str, tuple[float, int]] = {}  # likewise, of its last minute above the limit

    def advance(self, case: Case[Any, Any, Any], values: Mapping[str, int], limit: int) -> dict[str, int]:
        """By subject, the errors of a recent minute that had more than `limit`."""
        if self.counters.boot_id != case.boot_id:
            self.minutes, self.storms = {}, {}
        self.minutes = _younger(case, self.minutes, 60)
        for subject, errors in self.counters.growth(case, values).items():
            if errors:
                start, before = self.minutes.get(subject, (case.uptime, 0))
                self.minutes[subject] = start, before + errors
                if before + errors > limit:
                    self.storms[subject] = self.minutes[subject]
        self.storms = _younger(case, self.storms, _STORM_SHOWN_SECONDS)
        return {subject: errors for subject, (_, errors) in self.storms.items()}


def _younger(
    case: Case[Any, Any, Any], counts: Mapping[str, tuple[float, int]], seconds: float
) -> dict[str, tuple[float, int]]:
    return {
        subject: count
        for subject, count in counts.items()
        if case.uptime - count[0] < seconds and not case.cleared(subject)
    }
