"""What one SMART log says, on its own."""

from collections.abc import Iterator

from checks import Finding, Reason, counted
from checks.nvme import reasons
from checks.nvme.metrics import celsius
from checks.nvme.probe import Health
from checks.nvme.settings import Settings
from checks.readers.nvme.controllers import Controller
from checks.readers.nvme.pages import Smart

_SPARE, _TEMPERATURE, _RELIABILITY = 0x01, 0x02, 0x04
_PLAIN_BITS = (
    (0x08, reasons.READ_ONLY, "has made its media read-only"),
    (0x10, reasons.BACKUP_FAILED, "has lost its power-loss protection"),
    (0x20, reasons.PMR_READ_ONLY, "has made its persistent memory region read-only"),
)
_UNNAMED_BITS = 0xC0

_Faults = Iterator[tuple[Reason, str]]


def judge_log(settings: Settings, controller: Controller, health: Health) -> Iterator[Finding]:
    for reason, what in (*_warnings(health.smart), *_wear(settings, health.smart), *_heat(health)):
        yield reason(controller.address, f"{controller} {what}")


def _warnings(smart: Smart) -> _Faults:
    bits = smart.critical_warning
    for bit, reason, what in _PLAIN_BITS:
        if bits & bit:
            yield reason, f"{what} (critical warning {bits:#04x})"
    # Strictly below: working drives report 0 of 0 and 100 of 100. Failed ones can leave the bit clear.
    spare_low = bits & _SPARE or smart.available_spare < smart.available_spare_threshold
    if spare_low:
        what = (
            f"has {smart.available_spare}% spare, against its threshold of {smart.available_spare_threshold}%"
        )
        yield reasons.SPARE_LOW, f"{what} (critical warning {bits:#04x})"
    if bits & _RELIABILITY:
        errors = counted(smart.media_errors, "media error")
        figures = f"{smart.percentage_used}% of its endurance used and {errors}"
        if smart.percentage_used >= 100 and not (spare_low or smart.media_errors or bits & 0x38):
            yield reasons.WORN_OUT, f"reports itself worn out, with {figures}"
        else:
            yield reasons.RELIABILITY_DEGRADED, f"reports degraded reliability, with {figures}"
    if bits & _UNNAMED_BITS:
        yield reasons.UNKNOWN_WARNING, f"sets the unknown critical warning {bits & _UNNAMED_BITS:#04x}"


def _wear(settings: Settings, smart: Smart) -> _Faults:
    used = f"has used {smart.percentage_used}% of its endurance"
    if settings.max_percentage_used and smart.percentage_used > settings.max_percentage_used:
        yield reasons.WEAR_LIMIT, f"{used}; the limit is {settings.max_percentage_used}%"
    elif smart.percentage_used >= settings.warn_percentage_used and not smart.critical_warning & _RELIABILITY:
        yield reasons.WORN, used


def _heat(health: Health) -> _Faults:
    # The limits are for the composite alone: a single sensor can run far above it.
    identity, kelvin = health.identity, health.smart.temperature_kelvin
    alarm = health.smart.critical_warning & _TEMPERATURE
    at = f"at {celsius(kelvin)} C" if kelvin else "at a temperature that it does not report"
    if 0 < identity.critical_kelvin <= kelvin:
        yield reasons.OVERHEATED, f"is {at}; its critical limit is {celsius(identity.critical_kelvin)} C"
    elif 0 < identity.warning_kelvin <= kelvin and not alarm:
        yield reasons.HOT, f"is {at}; its warning limit is {celsius(identity.warning_kelvin)} C"
    if alarm:
        yield reasons.TEMPERATURE_ALARM, f"raises its temperature alarm {at}"
