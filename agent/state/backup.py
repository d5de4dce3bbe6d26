"""A second copy of the facts, so that damage to the state file does not make the node forget a fault.

It is neither synced nor renamed into place, which would delay a denial. A torn copy fails its checksum, and
is only missed if the state file is damaged at the same time.
"""

import contextlib
import os
import zlib

import msgspec

FILE = "facts.spare"


def write(folder: str, facts: dict[str, bytes]) -> None:
    body = msgspec.msgpack.encode(facts)
    with (
        contextlib.suppress(OSError),
        open(os.open(f"{folder}/{FILE}", os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file,
    ):
        file.write(_checksum(body) + body)
        file.truncate()


def read(folder: str) -> dict[str, bytes]:
    """Empty if it is missing or damaged."""
    with contextlib.suppress(OSError, msgspec.DecodeError), open(f"{folder}/{FILE}", "rb") as file:
        if file.read(4) == _checksum(body := file.read()):
            return msgspec.msgpack.decode(body, type=dict[str, bytes])
    return {}


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")
