"""The keys of `[checks.nvme]`."""

from typing import Annotated

from msgspec import Meta

from checks import BaseSettings, Count, Seconds
from checks.readers.nvme.controllers import require_lasting_names

Wear = Annotated[int, Meta(ge=1, le=255)]  # a drive's count of percent stops at 255


class Settings(BaseSettings, frozen=True):
    devices: tuple[str, ...] = ()
    expected_count: Count | None = None
    warn_percentage_used: Wear = 100
    max_percentage_used: Wear | None = None
    max_new_media_errors: Count = 0
    reset_grace_seconds: Seconds = 120
    probe_timeout_seconds: Seconds = 8

    def __post_init__(self) -> None:
        require_lasting_names(self.devices)
        if self.devices and (self.expected_count or 0) > len(self.devices):
            raise ValueError(
                f"expected_count is {self.expected_count}, but devices lists {len(self.devices)}"
            )
