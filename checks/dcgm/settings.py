"""The keys of `[checks.dcgm]`."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from checks import BaseSettings

Parameter = Annotated[
    str,
    Meta(
        pattern=r"^[^;=\x00]+\.[^;=\x00]+=[^;\x00]*$", description="TEST.PARAMETER=VALUE, with no semicolon"
    ),
]


class Settings(BaseSettings, frozen=True):
    level: Literal[1, 2, 3, 4] = 3
    require_tests: tuple[Annotated[str, Meta(min_length=1)], ...] | None = None
    parameters: tuple[Parameter, ...] = ()
    slow_gpu_percent: Annotated[float, Meta(ge=0, lt=100)] = 10
    ignore_gpus: tuple[str, ...] = ()  # the node's list

    @property
    def comparison(self) -> str:
        """The parameter that has DCGM compare the GPUs' speed, unless the site sets its own or wants none."""
        own = any(re.search(r"(?i)\.gflops_tolerance_pcnt\s*=", parameter) for parameter in self.parameters)
        wanted = self.level >= 3 and self.slow_gpu_percent and not own
        return f"diagnostic.gflops_tolerance_pcnt={self.slow_gpu_percent / 100:g}" if wanted else ""

    @property
    def required_tests(self) -> tuple[str, ...]:
        if self.require_tests is not None:
            return self.require_tests
        return ("eud", "nvbandwidth") if self.level == 4 else ()
