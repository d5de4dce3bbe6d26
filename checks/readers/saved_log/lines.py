"""Logs made of lines: a header that says when and who, then the message.

The header is read once, from the left. What follows it is the message, however much of it looks like
another header: a job can get a file name of its choice into the kernel's report of a segfault.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from checks import KernelRecord

MAX_RECORD = 8192
# dmesg and journalctl indent the later lines of a message by the width of the header.
_CONTINUATION_INDENT = 8
# Colours, the NULs that a crash leaves in a file, and the marks of files that were joined.
NOISE = re.compile("\x1b\\[[0-9;?]*[A-Za-z]|[\x00\x1e\ufeff]")

_KMSG = re.compile(r"([0-9]{1,4}),[0-9]{1,20},([0-9]{1,20})(?:,[^;]*)?;(.*)")
_KMSG_ESCAPE = re.compile(rb"\\x([0-9a-f]{2})")

_LEVEL = "(?:emerg|emergency|alert|crit|critical|err|error|warn|warning|notice|info|debug)"
_FACILITY = "kern|user|mail|daemon|auth|syslog|lpr|news|uucp|cron|authpriv|ftp|local[0-7]"
# [   12.345678], [Sun Feb 23 16:24:18 2025], [  +0.000844], [Feb23 16:24], and the caller, [ T1946].
_BRACKET = r"\[(?:[^\[\]]{0,40}[0-9][.:][0-9][^\[\]]{0,40}|[ ]*[TC][0-9]+)\]:?"
_CLOCK = r"[0-9]{1,2}:[0-9]{2}:[0-9]{2}(?P<fraction>[.,][0-9]+)?(?:Z|[+-][0-9]{2}:?[0-9]{2})?"
# Not any word in capitals, since a message can start with EDAC or XFS.
_ZONE = r"[A-Z]{1,4}T|UTC|MSK|WIB|WITA|[AP]M|[+-]?[0-9]{2,4}"
# A header may follow a date in any language, or a label from grep, pdsh or kubectl. Past its first word,
# neither holds [, ( or =.
_HEADER = re.compile(
    rf"""(?P<label>(?:(?!{_BRACKET})\[[^\s\[\]]{{1,200}}\])?[^\[(=]{{0,200}}?)(?:
        <(?P<priority>[0-9]{{1,3}})>
      | \b(?P<facility>{_FACILITY})\ *:\ *{_LEVEL}\ *:\ *
      | (?P<bracket>(?={_BRACKET}))
      | (?P<cut>^[0-9]{{1,9}}\.[0-9]{{6}}\]\ ?)
      | (?:(?<!\S)|(?<=[0-9]T)){_CLOCK}(?:\ (?:{_ZONE})(?=\ )){{0,2}}:?\s+(?:\|\ )?
      | (?P<epoch>^[0-9]{{10}}\.[0-9]{{6}}\ )
      | (?P<tag>(?<!\S)(?=kernel:))
    )""",
    re.VERBOSE,
)
# In a log with no headers, these show that the message has begun. A task's or a file's name may follow.
_MESSAGE = re.compile(
    r"NVRM: |[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]: |INFO: task |SIGBUS to |MCE: Killing |[0-9]s! | '"
)
# With no header behind it, a label is known by its form alone: quote marks, a line's or a task's number, or
# a numbered host. Drivers put numbered names in the same place.
_BARE_LABEL = re.compile(r"(?:> )*(?:[0-9]+: ?|(?!nvme[0-9]|nvidia-)[a-z][a-z.-]*[0-9][a-z0-9.-]*: )?")
_STAMPS = re.compile(rf"(?:{_BRACKET}\s*){{0,3}}")
_UPTIME = re.compile(r"\[ *([0-9]{1,9}\.[0-9]+)[ \]]")
# With or without the host, with a level such as kern.warn or !WARNING |, or in the fields of RFC 5424.
_KERNEL_TAG = re.compile(
    rf"(?:(?P<host>[^\s\[]*[^\s:])\s+)?(?:[!<\[]?(?:kern\.\w+|(?i:{_LEVEL}))[>\]]?\s+)?(?:\| +)?"
    r"kernel(?:(?:\[0\])?:| - - -)\s*"
)
# Another program's tag. Without a process id it needs a host that no message starts like, as nvme nvme0: does.
_OTHER_TAG = re.compile(
    r"(?:[^\s:]+ ){0,2}[^\s:]+\[[0-9]+\]: |[A-Za-z.-]+[0-9][A-Za-z0-9.-]* (?:\w+\.\w+ )?[\w-]+: |\S+ \S+ [0-9-]+ - "
)


def tidy(line: str) -> str:
    """Without what terminals, editors and web pages add."""
    return NOISE.sub("", line).replace("\xa0", " ").rstrip()


class _Line(NamedTuple):
    text: str | None  # None when user space logged it
    uptime: float = 0.0
    has_header: bool = True


class _Headers:
    """Takes headers off. Once a file has tagged a line `kernel:`, lines like it need the tag too."""

    def __init__(self) -> None:
        self._tagged = False
        self._host = ""

    def strip(self, line: str) -> _Line:
        if not (header := _header(line)):
            return _Line(_BARE_LABEL.sub("", line, count=1), has_header=False)
        if header["priority"] or header["facility"]:
            if int(header["priority"] or 0) > 7 or header["facility"] not in (None, "kern"):
                return _Line(None)
            line = line[header.end() :]
            header = _header(line)
            if not header or header["priority"] or header["facility"]:
                return _Line(line)
        dated = all(header[kind] is None for kind in ("bracket", "cut", "tag"))
        uptime, text = _without_stamps(line[header.end() :])
        if tag := _KERNEL_TAG.match(text):
            self._tagged |= dated
            self._host = tag["host"] or self._host
            inner, text = _without_stamps(text[tag.end() :])
            # rsyslog writes a newline as #012.
            return _Line(text.replace("#012", "\n"), inner or uptime)
        # Only dmesg writes a comma before the fraction, and it tags nothing.
        if dated and not (header["fraction"] or "").startswith(","):
            return _Line(None if self._tagged or _OTHER_TAG.match(text) else text, uptime)
        return _Line(None if self._host and text.startswith(self._host + " ") else text, uptime)


def _header(line: str) -> re.Match[str] | None:
    header = _HEADER.match(line)
    return None if not header or _MESSAGE.search(header["label"]) else header


def _without_stamps(text: str) -> tuple[float, str]:
    uptime = _UPTIME.match(text)
    return float(uptime[1]) if uptime else 0.0, _STAMPS.sub("", text, count=1)


def _from_kmsg(record: re.Match[str]) -> _Line:
    if int(record[1]) > 7:
        return _Line(None)
    raw = _KMSG_ESCAPE.sub(lambda escape: bytes([int(escape[1], 16)]), record[3].encode())
    return _Line(raw.decode(errors="backslashreplace"), int(record[2]) / 1e6)


def parse(lines: Iterable[tuple[int, str]]) -> Iterator[KernelRecord]:
    headers = _Headers()
    record: KernelRecord | None = None
    continues_at: int | None = None  # the indent from which a line belongs to the one before
    raw = False
    for number, line in lines:
        if not (body := line.lstrip()):
            continue
        indent = len(line) - len(body)
        if continues_at is not None and indent >= continues_at:
            # In /dev/kmsg such lines are metadata.
            if record and not raw and len(record.text) < MAX_RECORD:
                record = record._replace(text=f"{record.text}\n{body}")
            continue
        if record:
            yield record
        kmsg = _KMSG.fullmatch(_BARE_LABEL.sub("", body, count=1))
        raw = kmsg is not None
        text, uptime, has_header = _from_kmsg(kmsg) if kmsg else headers.strip(body)
        record = KernelRecord(number, uptime, text[:MAX_RECORD]) if text else None
        continues_at = indent + (1 if raw else _CONTINUATION_INDENT) if has_header else None
    if record:
        yield record
