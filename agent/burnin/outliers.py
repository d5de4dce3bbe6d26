"""Nodes whose measurements are far from the others'."""

import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from agent.burnin.plan import LOADS
from agent.burnin.results import StageResult
from agent.reasons import OUTLIER
from checks import Finding

_FEWEST_NODES = 3
# Beyond 3.5 standard deviations, as estimated from the median absolute deviation, which one bad node cannot move.
_DEVIATIONS = 3.5 * 1.4826
_RATES = {
    "all_reduce_bus_bandwidth_bytes_per_second": ("bus bandwidth", "GB/s", 1e9),
    "nvme_fio_read_bytes_per_second": ("slowest drive's reads", "MB/s", 1e6),
    "nvme_fio_reads_per_second": ("slowest drive's random reads", "IOPS", 1.0),
    "storage_bench_write_bytes_per_second": ("writes", "MB/s", 1e6),
    "storage_bench_read_bytes_per_second": ("reads", "MB/s", 1e6),
}
_NAMES_A_PART = ("drive", "namespace")


class Quantity(NamedTuple):
    """What is comparable between nodes."""

    check: str
    metric: str
    labels: tuple[tuple[str, str], ...]

    @property
    def name(self) -> str:
        labels = ",".join(f"{key}={value}" for key, value in self.labels)
        return f"{self.check}:{self.metric}" + (f"{{{labels}}}" if labels else "")


def figures(stage: StageResult) -> dict[Quantity, float]:
    """For our own loads a rate's lowest value over drives and rounds; for a site's, each gauge's median."""
    values: dict[Quantity, list[float]] = {}
    for run in stage.runs:
        for each in run.measurements:
            if each.name in _RATES or (stage.name not in LOADS and each.name != "command_exit_code"):
                labels = tuple(sorted(item for item in each.labels.items() if item[0] not in _NAMES_A_PART))
                values.setdefault(Quantity(run.result.name, each.name, labels), []).append(each.value)
    return {q: min(seen) if q.metric in _RATES else statistics.median(seen) for q, seen in values.items()}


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
            # Of a site's own figure we do not know which way is good.
            off = median - value if quantity.metric in _RATES else abs(median - value)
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
    what, unit, scale = _RATES.get(quantity.metric, (quantity.name, "", 1.0))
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
