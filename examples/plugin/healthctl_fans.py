"""The node's fans, from hwmon: each one that has ever turned must still turn."""

import os
from pathlib import Path

from msgspec import Struct

from checks import (
    NO_RESULT,
    BaseSettings,
    Case,
    Check,
    Code,
    Context,
    Count,
    Judgement,
    Metric,
    Outcome,
    Remember,
    Skip,
    Step,
    Summary,
)


class Settings(BaseSettings, frozen=True):
    min_rpm: Count = 500


CODE = Code("FAN_UNHEALTHY")
SLOW = CODE.reason("SLOW", "A fan turns more slowly than min_rpm.", action="Replace the fan.")
MISSING = CODE.reason(
    "MISSING", "A fan that turned before is gone.", action="Reseat it, or run healthctl clear fans."
)

SPEED = Metric("fan_speed_rpm", "The fan's speed.")

Speeds = dict[str, int | None]  # by fan; None where the sensor gave no reading


class Memory(Struct):
    turned: list[str] = []


def read_fans(step: Step, sysfs: str) -> Speeds:
    """Runs in a child, since a sensor's bus can hang."""
    speeds: Speeds = {}
    for sensor in sorted(Path(sysfs).glob("class/hwmon/*/fan*_input")):
        # The device's name lasts; the number in hwmon3 does not.
        device = os.path.basename(os.path.realpath(sensor.parent / "device"))
        fan = f"{device}/{sensor.name.removesuffix('_input')}"
        step(f"reading {fan}")
        try:
            speeds[fan] = int(sensor.read_text())
        except (OSError, ValueError):
            speeds[fan] = None
    return speeds


async def probe(context: Context, settings: Settings) -> Outcome[Speeds]:
    context.watch_devices("hwmon")
    return await context.call(read_fans, context.paths.sysfs, lease="hwmon")


def judge(case: Case[Settings, Outcome[Speeds], Memory]) -> Judgement:
    speeds = case.observation.result("the fans")  # a hang or a crash ends here, as an error
    # An empty header reads 0 for ever, and is no fault.
    turned = {fan for fan in case.memory.turned if not case.cleared(fan)}
    turned |= {fan for fan, rpm in speeds.items() if rpm}
    yield Remember(Memory(sorted(turned)))
    for fan in sorted(turned):
        if fan not in speeds:
            yield MISSING(fan, f"{fan} turned before, and is gone")
        elif (rpm := speeds[fan]) is None:
            yield NO_RESULT(fan, f"the speed of {fan} cannot be read")
        else:
            yield SPEED(rpm, fan=fan)
            if rpm < case.settings.min_rpm:
                yield SLOW(fan, f"{fan} turns at {rpm} rpm; expected at least {case.settings.min_rpm}")
    yield Summary(f"fans watched: {len(turned)}") if turned else Skip("hwmon shows no fan that turns")


CHECK = Check(
    description="Fans that hwmon shows: none has stopped or gone.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    probe_settings=(),  # min_rpm is the judge's, so a replay can answer for another value
)
