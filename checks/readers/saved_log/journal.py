"""Logs made of fields: journalctl's json, export and verbose forms, and dmesg --json."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

from checks import KernelRecord
from checks.readers.saved_log.lines import MAX_RECORD, tidy
from decoding import decode

JSON_START = re.compile(r'(?:data: )?(?:\[\s*)?\{\s*(?:"|$)|\[$')
VERBOSE_START = re.compile(r"\[s=[0-9a-f]+;i=[^\[\]]*\]$")
# A line of any of these forms, also behind a label from pdsh or grep, stray bytes or a small indent.
# The later lines of another program's message, which may be JSON too, are indented further.
ANY_FORM = re.compile(
    r"""(?:\S{1,255}:|(?:\\x[0-9a-f]{2})*)\s{0,12}(?:
        (?:data:\ )?\[?\{\ ?"(?:.*")?MESSAGE"\ ?:
      | "(?:MESSAGE|dmesg)"\ ?:
      | (?:_TRANSPORT|MESSAGE)=
    )""",
    re.VERBOSE,
)

_FIELD = re.compile(r"(?: {4})?([A-Z_][A-Z0-9_]*)=(.*)", re.DOTALL)
_MAX_FIELD = 1 << 26
MAX_LINE = 1 << 22
TOO_LONG = f"has a line of more than {MAX_LINE >> 20} MiB, so it is no kernel log"


def from_json(lines: Iterable[tuple[int, str]]) -> Iterator[KernelRecord]:
    """Documents of one line each, or indented ones that close in the first column."""
    pending: list[str] = []
    start = position = 0
    for number, line in lines:
        if not pending:
            if not line:
                continue
            start = number
        pending.append(line.removeprefix("data: "))
        if line in ("}", "]") or (len(pending) == 1 and line.endswith(("}", "]"))):
            for entry in _entries("\n".join(pending), start):
                position = max(start, position + 1)
                yield from _record(entry, position)
            pending.clear()
    if pending:
        raise ValueError(f"has JSON that starts on line {start} and is cut short")


def _entries(text: str, line: int) -> list[dict[str, Any]]:
    try:
        document = decode(text)
    except ValueError:
        raise ValueError(f"has broken JSON on line {line}") from None
    entries = document.get("dmesg", [document]) if isinstance(document, dict) else document
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and entry.keys() & {"MESSAGE", "__CURSOR", "msg"} for entry in entries
    ):
        raise ValueError(f"has JSON on line {line} that is from neither journalctl nor dmesg")
    return entries


def from_export(file: IO[bytes]) -> Iterator[KernelRecord]:
    """`KEY=value` lines; a value that holds a newline comes as its key, a length and the bytes."""
    entry: dict[str, str] = {}
    start = 1
    for number, line in enumerate(itertools.chain(iter(lambda: file.readline(MAX_LINE + 1), b""), [b""]), 1):
        if len(line) > MAX_LINE:
            raise ValueError(TOO_LONG)
        key, equals, value = line.rstrip().partition(b"=")
        if not key:
            yield from _record(entry, start)
            entry, start = {}, number + 1
            continue
        if not equals:
            size = int.from_bytes(file.read(8), "little")
            if size > _MAX_FIELD or len(value := file.read(size)) < size or file.read(1) != b"\n":
                raise ValueError(f"has a damaged journal field on line {number}")
        text = value.decode(errors="backslashreplace")
        entry[key.decode(errors="replace")] = tidy(text) if equals else text


def from_fields(lines: Iterable[tuple[int, str]]) -> Iterator[KernelRecord]:
    """The verbose form: a heading, then indented `KEY=value` lines."""
    entry: dict[str, str] = {}
    start, key = 1, ""
    for number, line in lines:
        if field := _FIELD.fullmatch(line):
            key = field[1]
            entry[key] = field[2]
        elif line.startswith(" ") and key in entry:
            if len(entry[key]) < MAX_RECORD:
                entry[key] += "\n" + line.lstrip()
        else:
            yield from _record(entry, start)
            entry, start = {}, number
    yield from _record(entry, start)


def _record(entry: Mapping[str, Any], line: int) -> Iterator[KernelRecord]:
    if "msg" in entry:
        priority = entry.get("pri")
        ours = entry.get("fac", "kern") == "kern" and not (isinstance(priority, int) and priority > 7)
        text, uptime = entry["msg"], _number(entry.get("time"))
    else:
        # journald sets _TRANSPORT itself, while any program can call itself "kernel".
        source = entry.get("_TRANSPORT", entry.get("SYSLOG_IDENTIFIER", "kernel"))
        ours = source == "kernel" and str(entry.get("SYSLOG_FACILITY", 0)) == "0"
        stamp = entry.get("_SOURCE_MONOTONIC_TIMESTAMP", entry.get("__MONOTONIC_TIMESTAMP"))
        text, uptime = entry.get("MESSAGE"), _number(stamp) / 1e6
    if isinstance(text, list) and all(isinstance(byte, int) and 0 <= byte < 256 for byte in text):
        text = bytes(text).decode(errors="backslashreplace")
    if ours and isinstance(text, str):
        yield KernelRecord(line, uptime, text[:MAX_RECORD])


def _number(value: object) -> float:
    return float(str(value)) if re.fullmatch(r"[0-9]{1,20}(?:\.[0-9]+)?", str(value)) else 0.0
