"""A Nagios plugin's output: a status line, more text, and performance data after a `|`."""

import math
import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from checks import Metric, Sample

MAX_VALUES = 100
_MAX_LABEL = 100

SECONDS = Metric("command_value_seconds", "A time in the command's performance data.")
BYTES = Metric("command_value_bytes", "A size in the command's performance data.")
RATIO = Metric("command_value_ratio", "A percentage in the command's performance data, over 100.")
OTHER = Metric("command_value", "Any other number in the command's performance data, in its own unit.")

_UNITS: dict[str, tuple[Metric, float]] = {
    "%": (RATIO, 0.01),
    **{f"{prefix}s": (SECONDS, 1000**-power) for power, prefix in enumerate(["", "m", "u", "n"])},
    "µs": (SECONDS, 1e-6),
    "B": (BYTES, 1),
    "kB": (BYTES, 1024),
    # The standard plugins write MB and mean MiB.
    **{f"{prefix}{i}B": (BYTES, 1024**power) for power, prefix in enumerate("KMGTP", 1) for i in ("", "i")},
}
_ITEM = re.compile(r"(?:'((?:[^'\n]|''){1,500})'|([^\s'=]+))=(\S*)|\S+")
# Some plugins follow the locale, and write a decimal comma.
_NUMBER = re.compile(r"([-+]?(?:[0-9]+(?:[.,][0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?)([^0-9;.,]{0,16})")


class Value(Struct, frozen=True):
    label: str
    number: float
    unit: str = ""


def parse(stdout: str) -> tuple[str, list[Value]]:
    """The status line and the performance data. A value that is malformed or undetermined is NaN."""
    first, _, rest = stdout.strip().partition("\n")
    message, _, data = first.partition("|")
    values = []
    for item in _ITEM.finditer(f"{data} {rest.partition('|')[2]}"):
        if item[3] is None:
            continue
        label = item[2] or item[1].replace("''", "'")
        if number := _NUMBER.fullmatch(item[3].partition(";")[0][:64]):
            values.append(Value(label, float(number[1].replace(",", ".")), number[2]))
        else:
            values.append(Value(label, math.nan))
    return message.strip()[:1000], values


def gauges(values: Iterable[Value]) -> Iterator[Sample]:
    """The first `MAX_VALUES` labels, in base units."""
    seen: set[str] = set()
    for value in values:
        label = value.label[:_MAX_LABEL]
        metric, scale = _UNITS.get(value.unit, (OTHER, 1))
        if label in seen or not math.isfinite(scaled := value.number * scale):
            continue
        seen.add(label)
        yield OTHER(scaled, label=label, unit=value.unit) if metric is OTHER else metric(scaled, label=label)
        if len(seen) == MAX_VALUES:
            return
