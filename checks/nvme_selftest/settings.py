"""The keys of `[checks.nvme_selftest]`."""

from typing import Annotated, Literal

from msgspec import Meta

from checks import BaseSettings, Seconds
from checks.readers.nvme.controllers import require_lasting_names

_DEFAULT_WAIT_MINUTES = {"short": 10, "extended": 360}


class Settings(BaseSettings, frozen=True):
    devices: tuple[str, ...] = ()
    test_length: Literal["short", "extended"] = "short"
    max_wait_minutes: Annotated[float, Meta(gt=0, le=7 * 24 * 60)] | None = None
    poll_seconds: Annotated[float, Meta(gt=0, le=600)] = 5
    probe_timeout_seconds: Seconds = 10

    def __post_init__(self) -> None:
        require_lasting_names(self.devices)

    @property
    def wait_seconds(self) -> float:
        return 60 * (self.max_wait_minutes or _DEFAULT_WAIT_MINUTES[self.test_length])
