"""Identify Controller, the SMART log and the self-test log. Offsets are those of libnvme's types.h."""

import struct

from msgspec import Struct

IDENTIFY_BYTES = 4096
SMART_BYTES = 512
SELF_TEST_BYTES = 564
SELF_TEST_ENTRIES = 20

_ENTRY = struct.Struct("<BBBxQIQBB2x")
_UNUSED = 0xF


class Identity(Struct, frozen=True):
    """A temperature of 0 K is one that the drive does not report."""

    serial: str
    model: str
    firmware: str
    warning_kelvin: int = 0
    critical_kelvin: int = 0
    capacity_bytes: int = 0
    can_self_test: bool = False
    extended_test_minutes: int = 0
    one_test_per_subsystem: bool = False


class Smart(Struct, frozen=True):
    critical_warning: int = 0
    temperature_kelvin: int = 0
    available_spare: int = 0
    available_spare_threshold: int = 0
    percentage_used: int = 0
    endurance_group_warning: int = 0
    data_units_read: int = 0
    data_units_written: int = 0
    host_read_commands: int = 0
    host_write_commands: int = 0
    busy_minutes: int = 0
    power_cycles: int = 0
    power_on_hours: int = 0
    unsafe_shutdowns: int = 0
    media_errors: int = 0
    error_log_entries: int = 0
    warning_temperature_minutes: int = 0
    critical_temperature_minutes: int = 0
    sensors_kelvin: tuple[int, ...] = ()
    throttle_transitions: tuple[int, int] = (0, 0)  # light, heavy
    throttle_seconds: tuple[int, int] = (0, 0)


class SelfTestEntry(Struct, frozen=True):
    """The last four fields are None unless the drive marks them valid."""

    code: int
    result: int
    segment: int
    power_on_hours: int
    nsid: int | None
    failing_lba: int | None
    status_type: int | None
    status_code: int | None


class SelfTestLog(Struct, frozen=True):
    running: int  # the code of the test in progress, or 0
    percent: int  # means nothing unless one is running
    entries: tuple[SelfTestEntry, ...]  # newest first


def decode_identity(page: bytes) -> Identity:
    _require("Identify Controller", page, IDENTIFY_BYTES)
    return Identity(
        serial=_text(page[4:24]),
        model=_text(page[24:64]),
        firmware=_text(page[64:72]),
        warning_kelvin=_number(page, 266, 2),
        critical_kelvin=_number(page, 268, 2),
        capacity_bytes=_number(page, 280, 16),
        can_self_test=bool(page[256] & 0x10),
        extended_test_minutes=_number(page, 316, 2),
        one_test_per_subsystem=bool(page[318] & 1),
    )


def decode_smart(page: bytes) -> Smart:
    _require("The SMART log", page, SMART_BYTES)
    return Smart(
        critical_warning=page[0],
        temperature_kelvin=_number(page, 1, 2),
        available_spare=page[3],
        available_spare_threshold=page[4],
        percentage_used=page[5],
        endurance_group_warning=page[6],
        data_units_read=_number(page, 32, 16),
        data_units_written=_number(page, 48, 16),
        host_read_commands=_number(page, 64, 16),
        host_write_commands=_number(page, 80, 16),
        busy_minutes=_number(page, 96, 16),
        power_cycles=_number(page, 112, 16),
        power_on_hours=_number(page, 128, 16),
        unsafe_shutdowns=_number(page, 144, 16),
        media_errors=_number(page, 160, 16),
        error_log_entries=_number(page, 176, 16),
        warning_temperature_minutes=_number(page, 192, 4),
        critical_temperature_minutes=_number(page, 196, 4),
        sensors_kelvin=struct.unpack_from("<8H", page, 200),
        throttle_transitions=(_number(page, 216, 4), _number(page, 220, 4)),
        throttle_seconds=(_number(page, 224, 4), _number(page, 228, 4)),
    )


def decode_self_test_log(page: bytes) -> SelfTestLog:
    _require("The self-test log", page, SELF_TEST_BYTES)
    entries = []
    for head, segment, valid, hours, *details in _ENTRY.iter_unpack(page[4:]):
        code, result = divmod(head, 16)
        # Were code 0 not unused, a zeroed entry would be a pass. Some bridges pad the rest with garbage.
        if result == _UNUSED or code == 0:
            break
        marked = (value if valid >> bit & 1 else None for bit, value in enumerate(details))
        entries.append(SelfTestEntry(code, result, segment, hours, *marked))
    return SelfTestLog(page[0] & 0xF, page[1] & 0x7F, tuple(entries))


def _require(name: str, page: bytes, size: int) -> None:
    if len(page) != size:
        raise ValueError(f"{name} has {size} bytes, not {len(page)}")


def _number(page: bytes, offset: int, size: int) -> int:
    return int.from_bytes(page[offset : offset + size], "little")


def _text(field: bytes) -> str:
    return field.strip(b" \0").decode("ascii", "backslashreplace")
