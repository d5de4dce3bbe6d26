"""Finding the drives, and reading each one's SMART log in a child."""

from msgspec import Struct

from checks import Context, Outcome, Step
from checks.nvme.settings import Settings
from checks.readers.nvme.admin import CommandError, Refusal, opened
from checks.readers.nvme.controllers import Absent, Controller, find_configured, list_controllers
from checks.readers.nvme.pages import Identity, Smart

PRELOAD = ("ctypes",)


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
    outcomes = await context.survey(read_health, live, timeout=settings.probe_timeout_seconds)
    return Observation([Drive(each, outcomes.get(each.lease)) for each in controllers], absent)
