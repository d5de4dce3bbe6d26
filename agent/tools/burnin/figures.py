"""The figures of a stage's runs that can be compared, and how to write them for people."""

import functools
import statistics
from collections.abc import Callable, Iterable
from typing import NamedTuple

from agent.tools.burnin.plan import LOADS
from agent.tools.burnin.results import CheckRun
from checks import Metric
from checks.catalog import built_in, built_in_types

_WORST: dict[str, Callable[[list[float]], float]] = {"higher": min, "lower": max}
_NAMES_A_PART = ("drive", "namespace")


class Quantity(NamedTuple):
    """What is comparable between nodes."""

    check: str
    metric: str
    labels: tuple[tuple[str, str], ...]
    better: str | None

    @property
    def name(self) -> str:
        labels = ",".join(f"{key}={value}" for key, value in self.labels)
        return f"{self.check}:{self.metric}" + (f"{{{labels}}}" if labels else "")

    @property
    def title(self) -> str:
        metric = declared().get(self.metric)
        if not (metric and metric.title):
            return self.name
        return metric.title + (f" ({', '.join(value for _, value in self.labels)})" if self.labels else "")

    def show(self, value: float, *, unit: bool = True) -> str:
        metric = declared().get(self.metric)
        if not (metric and metric.unit):
            return f"{value:.7g}"
        name, size = metric.unit
        return rounded(value / size) + (f" {name}" if unit else "")


def figures(runs: Iterable[CheckRun]) -> dict[Quantity, float]:
    """The worst value over parts and rounds, or the median where it is not known which way is better."""
    values: dict[Quantity, list[float]] = {}
    for run in runs:
        for each in run.measurements:
            metric = declared().get(each.name)
            better = metric.better if metric else each.better
            if better or not (metric or run.result.type in LOADS):
                parts = (*_NAMES_A_PART, metric and metric.per)
                labels = tuple(sorted(item for item in each.labels.items() if item[0] not in parts))
                values.setdefault(Quantity(run.result.name, each.name, labels, better), []).append(each.value)
    return {q: _WORST[q.better](seen) if q.better else statistics.median(seen) for q, seen in values.items()}


@functools.cache
def declared() -> dict[str, Metric]:
    return {metric.name: metric for name in built_in_types() for metric in built_in(name).figures}


def rounded(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
