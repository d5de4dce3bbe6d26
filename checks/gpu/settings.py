"""The keys of `[checks.gpu]`."""

from typing import Annotated, Literal

from msgspec import Meta

from checks import Count, Seconds
from checks.rules.gpus import GpuSettings


class Settings(GpuSettings, frozen=True):
    expected_count: Count | None = None
    expected_pcie_width: Literal[1, 2, 4, 8, 16] | None = None
    max_temperature_celsius: Annotated[int, Meta(ge=1, le=150)] | None = None
    max_pcie_replays_per_minute: Count = 60
    hung_seconds: Seconds = 60
    lasting_seconds: Seconds = 120
    leftover_grace_seconds: Annotated[float, Meta(ge=0, le=86400)] = 60
