"""Finding the drives, and reading each one's SMART log in a child."""

from typing import Annotated

from msgspec import Meta, Struct

from checks import BaseSettings, Context, Count, Outcome, Seconds, Step
from checks.readers.nvme.admin import CommandError, Refusal, opened
from checks.readers.nvme.controllers import (
    Absent,
    Controller,
    find_configured,
    list_controllers,
    require_lasting_names,
)
from checks.readers.nvme.pages import Identity, Smart

PRELOAD = ("ctypes",)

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


class Health(Struct, frozen=True, tag=True):
    identity: Identity
    smart: Smart


class Refused(Struct, frozen=True, tag=True):
    refusal: Refusal


class Drive(Struct, frozen=True):
    controller: Controller
    outcome: Outcome[Health | Refused] | None = None  # None where the controller is not live


class Observation(Struct, frozen=True):
    drives: list[Drive]
    absent: list[Absent] = []


def read_health(step: Step, device: str) -> Health | Refused:
    try:
        with opened(device, step) as admin:
            return Health(admin.identify(), admin.smart())
    except CommandError as error:
        return Refused(error.refusal)


async def probe(context: Context, settings: Settings) -> Observation:
    context.watch_devices("nvme")
    if settings.devices:
        controllers, absent = find_configured(context.paths, settings.devices)
    else:
        controllers, absent = [each for each in list_controllers(context.paths.sysfs) if each.local], []
    live = {each.lease: each.device(context.paths) for each in controllers if each.state == "live"}
    outcomes = await context.survey(read_health, live, timeout=settings.probe_timeout_seconds) if live else {}
    return Observation([Drive(each, outcomes.get(each.lease)) for each in controllers], absent)
