"""The whole SMART log as Prometheus series, in base units."""

from collections.abc import Iterator

from checks import Metric, Sample
from checks.readers.nvme.controllers import Controller
from checks.readers.nvme.pages import Identity, Smart

_DATA_UNIT_BYTES = 512_000


def _counter(name: str, text: str) -> Metric:
    return Metric(f"nvme_{name}_total", text, "counter")


DRIVES = Metric("nvme_drives", "Controllers that the check found.")
INFO = Metric("nvme_info", "The drive at this address.")
LIVE = Metric("nvme_live", "Whether the driver has the controller in service.")
CAPACITY = Metric("nvme_capacity_bytes", "Total capacity, where the drive reports it.")
WARNING = Metric("nvme_critical_warning", "The critical warning bits; 0 when healthy.")
GROUP_WARNING = Metric("nvme_endurance_group_warning", "The critical warning bits of all endurance groups.")
SPARE = Metric("nvme_available_spare_ratio", "Spare blocks left.")
SPARE_THRESHOLD = Metric("nvme_available_spare_threshold_ratio", "The drive's own floor for spare blocks.")
USED = Metric("nvme_endurance_used_ratio", "Rated endurance used; it stops at 2.55.")
TEMPERATURE = Metric("nvme_temperature_celsius", "The composite temperature, and each sensor's.")
LIMIT = Metric("nvme_temperature_limit_celsius", "The drive's own limits for the composite temperature.")
OVER_LIMIT = _counter("over_temperature_seconds", "Time spent above each temperature limit.")
THROTTLES = _counter("throttle_transitions", "Times that the drive began to throttle for heat.")
THROTTLED = _counter("throttle_seconds", "Time spent throttled for heat.")
READ = _counter("read_bytes", "Data read by the host.")
WRITTEN = _counter("written_bytes", "Data written by the host.")
READS = _counter("read_commands", "Read commands completed.")
WRITES = _counter("write_commands", "Write commands completed.")
BUSY = _counter("busy_seconds", "Time with I/O outstanding.")
POWER_CYCLES = _counter("power_cycles", "Power cycles.")
POWER_ON = _counter("power_on_seconds", "Time powered on.")
UNSAFE_SHUTDOWNS = _counter("unsafe_shutdowns", "Power losses without notice.")
MEDIA_ERRORS = _counter("media_errors", "Unrecovered data integrity errors.")
ERROR_ENTRIES = _counter(
    "error_log_entries", "Entries ever made in the error log, refused commands included."
)


def celsius(kelvin: int) -> int:
    return kelvin - 273  # as drives and their tools round it


def of_controller(controller: Controller) -> Iterator[Sample]:
    yield LIVE(controller.state == "live", drive=controller.address)
    yield INFO(
        1,
        drive=controller.address,
        device=controller.name,
        serial=controller.serial,
        model=controller.model,
        firmware=controller.firmware,
    )


def of_log(drive: str, identity: Identity, smart: Smart) -> Iterator[Sample]:
    for metric, value in (
        (WARNING, smart.critical_warning),
        (GROUP_WARNING, smart.endurance_group_warning),
        (SPARE, smart.available_spare / 100),
        (SPARE_THRESHOLD, smart.available_spare_threshold / 100),
        (USED, smart.percentage_used / 100),
        (READ, smart.data_units_read * _DATA_UNIT_BYTES),
        (WRITTEN, smart.data_units_written * _DATA_UNIT_BYTES),
        (READS, smart.host_read_commands),
        (WRITES, smart.host_write_commands),
        (BUSY, smart.busy_minutes * 60),
        (POWER_CYCLES, smart.power_cycles),
        (POWER_ON, smart.power_on_hours * 3600),
        (UNSAFE_SHUTDOWNS, smart.unsafe_shutdowns),
        (MEDIA_ERRORS, smart.media_errors),
        (ERROR_ENTRIES, smart.error_log_entries),
    ):
        yield metric(value, drive=drive)
    if identity.capacity_bytes:
        yield CAPACITY(identity.capacity_bytes, drive=drive)
    for sensor, kelvin in (("composite", smart.temperature_kelvin), *enumerate(smart.sensors_kelvin, 1)):
        if kelvin:
            yield TEMPERATURE(celsius(kelvin), drive=drive, sensor=str(sensor))
    for limit, kelvin, minutes in (
        ("warning", identity.warning_kelvin, smart.warning_temperature_minutes),
        ("critical", identity.critical_kelvin, smart.critical_temperature_minutes),
    ):
        if kelvin:
            yield LIMIT(celsius(kelvin), drive=drive, limit=limit)
        yield OVER_LIMIT(minutes * 60, drive=drive, limit=limit)
    for index, level in enumerate(("light", "heavy")):
        yield THROTTLES(smart.throttle_transitions[index], drive=drive, level=level)
        yield THROTTLED(smart.throttle_seconds[index], drive=drive, level=level)
