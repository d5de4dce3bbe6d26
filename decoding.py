"""Bytes to text, and JSON or TOML to data, for the agent and the checks alike.

It is in neither package, because a command that only asks the agent must not import the checks.
"""

import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte order mark. The function serves any text, not just JSON."""
    return json.detect_encoding(start)


def text_of(data: bytes) -> str:
    """Raises UnicodeDecodeError, which is a ValueError."""
    return data.decode(encoding_of(data))


def decode(
    data: bytes | str, kind: "Any" = None, *, syntax: "Literal['json', 'json+', 'toml']" = "json"
) -> "Any":
    """`data` as plain data, or as the type `kind`. Raises ValueError, whatever is wrong with it.

    `json+` is JSON that other text may follow, as in a tool's output.
    """
    try:
        if kind is None:
            return _parse(data, syntax)
        import msgspec

        try:
            if syntax == "json":
                return msgspec.json.decode(data, type=kind)
            return msgspec.convert(_parse(data, syntax), kind)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _parse(data: bytes | str, syntax: str) -> "Any":
    text = text_of(data) if isinstance(data, bytes) else data
    if syntax == "toml":
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return tomllib.loads(text)
    decoder = json.JSONDecoder(strict=False)  # tools print control characters inside strings
    return decoder.raw_decode(text)[0] if syntax == "json+" else decoder.decode(text)
