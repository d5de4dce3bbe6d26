"""Typed settings: the keys of a check's table in the config."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

# The upper bound keeps TOML's inf out of timers.
Seconds = Annotated[float, Meta(gt=0, le=366 * 86400)]
Count = Annotated[int, Meta(ge=0)]
Percent = Annotated[float, Meta(ge=0, le=100)]
# The groups of nodes on which an acceptance runs a workload.
Across = Literal["node", "rack", "pod", "all"]
# A refusal quotes the `description` of a pattern, never the pattern.
AbsolutePath = Annotated[str, Meta(pattern=r"^/[^\x00]*$", description="a path with no NUL character")]
PciAddress = Annotated[
    str,
    Meta(
        pattern=r"^[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.[0-7]\Z",
        description='a PCI address, such as "0000:3b:00.0"',
    ),
]


class BaseSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """Subclass with `frozen=True` and one field per key.

    Raise `ValueError` from `__post_init__`, naming the key, to refuse a value. A field called
    `probe_timeout_seconds` is checked to nest inside the check's timeout. In a built-in check, one called
    `ignore_gpus` is no key of its table: it is filled from `[agent]`.
    """


def require_pattern(key: str, pattern: str | None) -> None:
    """Refuse a setting that is not a regular expression."""
    try:
        re.compile(pattern or "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{key} is not a regular expression: {error}") from None
