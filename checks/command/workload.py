"""What a site's workload prints beside its verdict: figures that have floors, and a digest."""

import hashlib
import math
import re
from collections.abc import Iterable

from checks import Metric
from checks.command.nagios import Value

DIGEST = Metric(
    "command_digest",
    "48 bits of a hash of the digests that the command printed. Sound runs have the same.",
    title="digest",
    digest=True,
)

_DIGEST = re.compile(r'(?:(?<!\S)digest=|"digest" *: *"?)([^\s",;}]+)')


def lowest(values: Iterable[Value], label: str) -> Value | None:
    """Each rank may print the figure. None if any of them has no finite number."""
    printed = [value for value in values if value.label == label]
    if not all(math.isfinite(value.number) for value in printed):
        return None
    return min(printed, key=lambda value: value.number, default=None)


def digest(stdout: str) -> int | None:
    """Of all digests, in any order, since ranks print at once. A metric holds 48 bits exactly."""
    if not (printed := sorted(set(_DIGEST.findall(stdout)))):
        return None
    return int.from_bytes(hashlib.sha256(" ".join(printed).encode()).digest()[:6], "big")
