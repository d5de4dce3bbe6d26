"""Nodes whose measurements are far from the others'."""

import statistics
from collections.abc import Iterator, Mapping

from agent.reasons import OUTLIER
from agent.tools.burnin.figures import Quantity, figures
from agent.tools.burnin.results import StageResult
from checks import Finding

_FEWEST_NODES = 3
# Beyond 3.5 standard deviations, as estimated from the median absolute deviation, which one bad node cannot move.
_DEVIATIONS = 3.5 * 1.4826


def find(stages: Mapping[str, StageResult], tolerance: float) -> Iterator[tuple[str, Finding]]:
    """Compare one stage, given by node. `tolerance` is the least deviation that counts, as a fraction."""
    by_quantity: dict[Quantity, dict[str, float]] = {}
    for node, stage in stages.items():
        for quantity, value in figures(stage.runs).items():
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
    change = f"{abs(value / median - 1):.0%} " if median else ""
    return (
        f"{quantity.title}: {quantity.show(value)}, {change}{'below' if value < median else 'above'} "
        f"the median of {nodes} nodes, {quantity.show(median, unit=False)}"
    )
