"""Nodes whose measurements are far from the others'."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from agent.reasons import OUTLIER
from agent.tools.burnin.plan import LOADS
from agent.tools.burnin.results import StageResult
from checks import Finding, Metric
from checks.catalog import built_in, built_in_types

_FEWEST_NODES = 3
# Beyond 3.5 standard deviations, as estimated from the median absolute deviation, which one bad node cannot move.
_DEVIATIONS = 3.5 * 1.4826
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


def figures(stage: StageResult) -> dict[Quantity, float]:
    """The worst value over parts and rounds, or the median where it is not known which way is better."""
    values: dict[Quantity, list[float]] = {}
    for run in stage.runs:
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


def find(stages: Mapping[str, StageResult], tolerance: float) -> Iterator[tuple[str, Finding]]:
    """Compare one stage, given by node. `tolerance` is the least deviation that counts, as a fraction."""
    by_quantity: dict[Quantity, dict[str, float]] = {}
    for node, stage in stages.items():
        for quantity, value in figures(stage).items():
            by_quantity.setdefault(quantity, {})[node] = value
    for quantity, values in by_quantity.items():
        if len(values) < _FEWEST_NODES:
            continue
        median = statistics.median(values.values())
        spread = statistics.median(abs(value - median) for value in values.values())
        for node, value in values.items():
            worse_by = {"higher": median - value, "lower": value - median}
            off = worse_by[quantity.better] if quantity.better else abs(median - value)
            if off > max(tolerance * abs(median), _DEVIATIONS * spread):
                yield node, OUTLIER(quantity.name, _describe(quantity, value, median, len(values)))
    # A node that has lost all its GPUs finds that the GPU stages do not apply to it.
    needing = sum(stage.required for stage in stages.values())
    for node, stage in stages.items():
        if not stage.required and needing > len(stages) / 2:
            yield (
                node,
                OUTLIER(
                    stage.name, f"{needing} of {len(stages)} nodes have this stage; here {stage.summary}"
                ),
            )


def _describe(quantity: Quantity, value: float, median: float, nodes: int) -> str:
    metric = declared().get(quantity.metric)
    what = (metric and metric.title) or quantity.name
    if metric and metric.per and quantity.labels:
        what += f" ({', '.join(value for _, value in quantity.labels)})"
    unit, scale = (metric and metric.unit) or ("", 1.0)
    shown, usual = (
        f"{number / scale:.7g}" if not unit else _round(number / scale) for number in (value, median)
    )
    change = f"{abs(value / median - 1):.0%} " if median else ""
    return (
        f"{what}: {shown}{f' {unit}' if unit else ''}, {change}{'below' if value < median else 'above'} "
        f"the median of {nodes} nodes, {usual}"
    )


def _round(number: float) -> str:
    return f"{number:.0f}" if number >= 100 else f"{number:.3g}"
