"""The keys of `[checks.dcgm]`."""

from typing import Annotated, Literal

from msgspec import Meta

from checks import BaseSettings


class Settings(BaseSettings, frozen=True):
    level: Literal[1, 2, 3, 4] = 3
    require_tests: tuple[Annotated[str, Meta(min_length=1)], ...] | None = None
    parameters: tuple[Annotated[str, Meta(pattern=r"^[^;=\x00]+\.[^;=\x00]+=[^;\x00]*$")], ...] = ()

    @property
    def required_tests(self) -> tuple[str, ...]:
        if self.require_tests is not None:
            return self.require_tests
        return ("eud", "nvbandwidth") if self.level == 4 else ()
