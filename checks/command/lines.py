"""Findings and numbers that a command prints as JSON, one a line."""

import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from checks import Scope, Status
from checks.command.nagios import Value
from decoding import decode

# Also a list of findings, or the start of an indented one: overlooking those would pass a failure.
_LOOKS_LIKE_JSON = re.compile(r"^[ \t\ufeff]*(\[[ \t]*)?\{", re.MULTILINE)


class Told(Struct):
    """A finding as the command gives it."""

    status: Status
    code: str = ""
    reason: str = ""
    subject: str = ""
    detail: str = ""
    scope: Scope | None = None
    action: str = ""

    def __post_init__(self) -> None:
        self.code, self.reason = _name(self.code), _name(self.reason)
        self.subject, self.action = self.subject[:200], self.action[:1000]


class _Measured(Struct):
    metric: Annotated[str, Meta(min_length=1)]
    value: float
    unit: Annotated[str, Meta(max_length=16)] = ""


class Printed(Struct):
    findings: list[Told] = []
    values: list[Value] = []
    problem: str = ""  # the first thing wrong with the output


def present(stdout: str) -> bool:
    return bool(_LOOKS_LIKE_JSON.search(stdout))


def parse(stdout: str, *, strict: bool) -> Printed:
    """With `strict`, a line of plain text is a problem, and so is the lack of a finding."""
    printed = Printed()
    for number, line in enumerate(stdout.split("\n"), 1):
        if not (line.strip() if strict else present(line)):
            continue
        try:
            fields = decode(line.lstrip("\ufeff"), dict[str, object])
            if "metric" in fields and "status" not in fields:
                measured = msgspec.convert(fields, _Measured)
                printed.values.append(Value(measured.metric, measured.value, measured.unit))
            elif fields.keys() != {"digest"}:
                printed.findings.append(msgspec.convert(fields, Told))
        except (ValueError, msgspec.ValidationError) as error:
            printed.problem = printed.problem or f"line {number} is not a finding ({error}): {line[:100]}"
    if strict and not (printed.findings or printed.problem):
        printed.problem = "it printed no finding"
    return printed


def _name(text: str) -> str:
    """Fit for a marker, and so for a drain reason and a label."""
    return re.sub(r"[^A-Z0-9]+", "_", text.upper()).strip("_")[:64]
