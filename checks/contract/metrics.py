"""A check's own Prometheus series."""

import re
from typing import Literal

from msgspec import Struct

_NAME = re.compile(r"[a-z_][a-z0-9_]*")


class Metric(Struct, frozen=True, omit_defaults=True):
    """Declared once; calling it gives a sample. The agent adds `healthctl_` and the `check` label."""

    name: str
    help: str
    kind: Literal["gauge", "counter"] = "gauge"
    better: Literal["higher", "lower"] | None = None  # a burn-in then marks only the nodes that are worse
    title: str = ""  # for a report, such as "bus bandwidth"
    unit: tuple[str, float] | None = None  # for a report, with its size in base units: ("GB/s", 1e9)
    per: str = ""  # the label that names a part of the node, such as "gpu"; a report compares across it
    digest: bool = False  # a hash, which a report expects to be equal wherever the other labels are

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name) or self.name.endswith("_total") != (self.kind == "counter"):
            raise ValueError(f"metric {self.name!r}: use snake case, and end counters alone in _total")

    def __call__(self, value: float, /, **labels: str) -> "Sample":
        return Sample(self, float(value), labels)


class Sample(Struct, frozen=True):
    metric: Metric
    value: float
    labels: dict[str, str]
