"""Which rounds of a stage a burn-in of any length keeps, so that its files stay small."""

from collections.abc import Hashable

from agent.tools.burnin.figures import figures
from agent.tools.burnin.results import CheckRun, Dropped, by_round, seconds_taken, sightings

_SAMPLE = 16  # rounds at even distances, which show the trend
_MOST_TELLING = 16  # rounds that are kept for a finding of a new kind, and as many for a worst figure


def thin(stage: str, runs: list[CheckRun], dropped: Dropped) -> list[int]:
    """Moves rounds from `runs` to `dropped`, and gives their numbers. The stage's status stays the same."""
    rounds = by_round(runs)
    stride = 1
    while stride * _SAMPLE < max(rounds):
        stride *= 2
    kept = {number for number in rounds if (number - 1) % stride == 0} | _telling(rounds)
    gone = [number for number in rounds if number not in kept]
    runs[:] = [run for run in runs if run.round in kept]
    shown = sightings(runs)
    for number in gone:
        dropped.rounds += 1
        dropped.seconds += seconds_taken(stage, rounds[number])
        dropped.sightings.update(sightings(rounds[number]).keys() & shown.keys())
    return gone


def _telling(rounds: dict[int, list[CheckRun]]) -> set[int]:
    """The first and the last in which each check had each status, each finding's first, each figure's worst."""
    ends: dict[Hashable, tuple[int, int]] = {}
    news: dict[Hashable, int] = {}
    worst: dict[Hashable, tuple[float, int]] = {}
    for number, runs in rounds.items():
        for run in runs:
            key = run.result.name, run.result.status, run.proves_nothing
            ends[key] = ends.get(key, (number,))[0], number
        for kind in sightings(runs):
            news.setdefault(kind, number)
        for quantity, value in figures(runs).items():
            if quantity.better:
                rank = value if quantity.better == "higher" else -value, number
                worst[quantity] = min(worst.get(quantity, rank), rank)
    return {
        *(number for pair in ends.values() for number in pair),
        *list(dict.fromkeys(news.values()))[:_MOST_TELLING],
        *list(dict.fromkeys(number for _, number in worst.values()))[:_MOST_TELLING],
    }
