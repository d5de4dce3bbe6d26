"""What changes from round to round of a long run: a digest, or a part's speed."""

import math
import statistics
from collections.abc import Iterable

from msgspec import structs

from agent.engine.results import Record
from agent.reasons import DIGEST_CHANGED, SLOWED
from agent.tools.burnin.figures import Quantity, declared
from agent.tools.burnin.results import CheckRun, Measurement
from checks import Finding

# As in compute, which fails a GPU that is this far behind twice in a row. One slow round can be noise.
_DROP = 0.15
_FIRST_ROUNDS = 5  # whose median is the usual speed


def measurements_of(record: Record) -> list[Measurement]:
    return [
        Measurement(sample.metric.name, sample.labels, sample.value, sample.metric.better)
        for sample in record.samples
        if sample.metric.kind == "gauge" and math.isfinite(sample.value)
    ]


class Drift:
    def __init__(self, *, of_speed: bool = True) -> None:
        self._of_speed = of_speed
        self._digests: dict[Quantity, tuple[int, float]] = {}  # the first, with its round
        self._usual: dict[Quantity, list[float]] = {}
        self._slow_since: dict[Quantity, int] = {}

    def run_of(self, number: int, record: Record) -> CheckRun:
        """A check's run in round `number`. It fails if it differs from the earlier ones."""
        result, measured = record.result, measurements_of(record)
        if changes := self.see(number, result.name, measured):
            result = structs.replace(result, status="fail", findings=[*changes, *result.findings])
        return CheckRun(number, result, measured)

    def see(self, number: int, check: str, measurements: Iterable[Measurement]) -> list[Finding]:
        """Compare what a check measured in round `number` with its earlier rounds, part by part."""
        found = []
        for each in measurements:
            series = Quantity(check, each.name, tuple(sorted(each.labels.items())), each.better)
            if (metric := declared().get(each.name)) and metric.digest:
                found.append(self._digest(number, series, each.value))
            elif each.better and self._of_speed:
                found.append(self._speed(number, series, each.value))
        return [finding for finding in found if finding]

    def _digest(self, number: int, series: Quantity, value: float) -> Finding | None:
        first_round, first = self._digests.setdefault(series, (number, value))
        if value == first:
            return None
        detail = f"{series.title} is {int(value):012x}, but was {int(first):012x} in round {first_round}"
        return DIGEST_CHANGED(series.name, detail)

    def _speed(self, number: int, series: Quantity, value: float) -> Finding | None:
        early = self._usual.setdefault(series, [])
        usual = statistics.median(early or [value])
        worse_by = usual - value if series.better == "higher" else value - usual
        if not usual or worse_by <= _DROP * abs(usual):
            self._slow_since.pop(series, None)
            if len(early) < _FIRST_ROUNDS:
                early.append(value)
            return None
        if (since := self._slow_since.setdefault(series, number)) == number:
            return None
        return SLOWED(
            series.name,
            f"{series.title}: {series.show(value)}, {worse_by / abs(usual):.0%} worse than "
            f"the first rounds' {series.show(usual, unit=False)}, and slow since round {since}",
        )
