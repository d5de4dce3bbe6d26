"""The kernel's records in a log that someone saved: dmesg, the journal, syslog or /dev/kmsg.

A record's `sequence` is its line in the file, and its `uptime` is 0 where the file does not say.
"""

import contextlib
import importlib
import io
import itertools
import re
import sys
from collections.abc import Iterator
from typing import IO, Any

from checks import KernelRecord
from checks.readers.saved_log import journal, lines
from decoding import encoding_of

__all__ = ["SavedLogError", "read"]

_HEAD = 4096
_PIECE = 1 << 20
_MAX_HOLE = 1 << 28
_COMPRESSORS = {b"\x1f\x8b": "gzip", b"\xfd7zXZ\x00": "lzma", b"BZh": "bz2"}
_UNSUPPORTED = {
    b"\x28\xb5\x2f\xfd": "is compressed with zstd; pipe it in with zstdcat",
    b"PK\x03\x04": "is a zip archive; unpack it first",
    b"LPKSHHRH": "is a binary journal; pipe in the output of journalctl --file",
}
_HOLE = re.compile(rb"\0{4,}")  # as a crash or a truncation leaves in a log
_CONTROL = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f]")


class SavedLogError(Exception):
    """The file cannot be read as a log."""


def read(path: str) -> Iterator[KernelRecord]:
    """The records that the kernel itself logged, in order. `-` is standard input."""
    name = "standard input" if path == "-" else path
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            yield from _records(file)
    except OSError as error:
        raise SavedLogError(f"cannot read {name}: {error.strerror or error}") from None
    except ValueError as error:
        raise SavedLogError(f"{name} {error}") from None


class _Stream(io.RawIOBase):
    """A file, pipe or decompressor whose first bytes can be looked at and still be read."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self.head = self._unread = self._read(_HEAD)

    def _read(self, size: int) -> bytes:
        try:
            return self._source.read(size)
        except OSError:
            raise
        except Exception as error:  # each decompressor has exceptions of its own
            raise ValueError(f"is damaged: {error}") from None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._read(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)


def _records(file: IO[bytes]) -> Iterator[KernelRecord]:
    stream = _Stream(file)
    for magic, module in _COMPRESSORS.items():
        if stream.head.startswith(magic):
            stream = _Stream(importlib.import_module(module).open(io.BufferedReader(stream)))
            break
    for magic, problem in _UNSUPPORTED.items():
        if stream.head.startswith(magic):
            raise ValueError(problem)
    if stream.head[257:262] == b"ustar":
        raise ValueError("is a tar archive; unpack it first")
    if stream.head.startswith(b"__CURSOR=") and b"\n" in stream.head:
        return journal.from_export(io.BufferedReader(stream))

    # journalctl's own remarks, such as "-- No entries --", are no part of any form.
    numbered = (pair for pair in enumerate(_text_lines(stream), 1) if not pair[1].startswith("-- "))
    if not (first := next((pair for pair in numbered if pair[1]), None)):
        raise ValueError("holds no log lines")
    rest = itertools.chain([first], numbered)
    if journal.JSON_START.match(first[1]):
        return journal.from_json(rest)
    if journal.VERBOSE_START.search(first[1]) or first[1].startswith("__CURSOR="):
        return journal.from_fields(rest)
    return lines.parse(_without_fields(rest))


def _without_fields(numbered: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Read as lines, the journal's fields would hide every fault, and the log would pass."""
    for number, line in numbered:
        if journal.ANY_FORM.match(line):
            raise ValueError(
                f"has the fields of journalctl or dmesg --json on line {number}, after other text; "
                "remove the prompt, banner, label or indent before them"
            )
        yield number, line


def _text_lines(stream: _Stream) -> Iterator[str]:
    encoding = encoding_of(_HOLE.sub(b"", stream.head))
    sample = lines.NOISE.sub("", stream.head.decode("latin-1"))  # as UTF-16, any bytes look like text
    if len(_CONTROL.findall(sample)) > max(4, len(sample) // 20):
        raise ValueError("is not a text file")
    # Where lines end in LF, a CR is part of a message and must not start a record.
    newline = "\r" if "\r" in sample and "\n" not in sample else "\n"
    text = io.TextIOWrapper(io.BufferedReader(stream), encoding, "backslashreplace", newline)
    length = hole = 0
    while piece := text.readline(_PIECE):
        nuls = piece.count("\0")
        length, hole = length + len(piece) - nuls, hole + nuls
        if length > journal.MAX_LINE:
            raise ValueError(journal.TOO_LONG)
        if hole > _MAX_HOLE:
            raise ValueError(
                f"has a line with more than {_MAX_HOLE >> 20} MiB of NUL bytes; remove them with tr"
            )
        if piece.endswith(newline):
            length = hole = 0
        yield lines.tidy(piece) if nuls < len(piece) else ""
