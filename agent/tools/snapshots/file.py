"""The snapshot's format: JSON that a person can read, with a schema number and a checksum."""

import hashlib
import json
import re
import sys
from typing import Any, Literal

import msgspec
from msgspec import Struct

from agent import __version__
from agent.engine.results import Result
from agent.errors import UsageError
from agent.gates.policy import Objection
from agent.state.entries import HistoryEntry
from agent.state.silences import Silence
from checks import Case, Finding, Status
from decoding import decode

FORMAT = "healthctl snapshot"
SCHEMA = 1
_MAX_BYTES = 256 << 20
_PACKED = (b"\x1f\x8b", b"\xfd7zXZ", b"BZh", b"\x28\xb5\x2f\xfd", b"PK\x03\x04")


class Evidence(Struct):
    """One check. `case` is all that its judge saw, and None if the probe gave nothing."""

    result: Result
    case: Case[Any, Any, Any] | None
    boot_id: str | None  # of the result; None if the check has never run


class GateState(Struct):
    verdict: Literal["admit", "deny"]
    objections: list[Objection]


class Snapshot(Struct, kw_only=True):
    format: str = FORMAT
    schema: int = SCHEMA
    note: str = ""
    node: str
    taken_at: str
    boot_id: str
    status: Status
    versions: dict[str, str]
    gates: dict[str, GateState]
    agent_findings: list[Finding]
    silenced: list[str]  # as a whole
    silences: list[Silence] = []
    checks: list[Evidence]
    history: list[HistoryEntry]
    config: dict[str, Any]  # as written, with the node's files of conf.d laid over it
    auto_preset: str | None = (
        None  # what `preset = "auto"` stands for there, for a replay under another config
    )


class _ConfigShape(Struct):
    """As much as a replay reads before the config is built."""

    checks: dict[str, dict[str, Any]] = {}
    gates: dict[str, dict[str, Any]] = {}


def dump(content: dict[str, Any]) -> str:
    return json.dumps(content | {"sha256": _checksum(content)}, indent=1) + "\n"


def read(path: str) -> Snapshot:
    """`-` is standard input."""
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb") as file:
            return parse(file.read(_MAX_BYTES + 1))
    except OSError as error:
        raise UsageError(str(error.strerror)) from None


def parse(data: bytes) -> Snapshot:
    """Raises UsageError."""
    if len(data) > _MAX_BYTES:
        raise UsageError("too large to be a snapshot")
    if data.startswith(_PACKED):
        raise UsageError("it is compressed or an archive; unpack it first")
    try:
        content = decode(data)
    except ValueError as error:
        if FORMAT.encode() in data[:400].replace(b"\0", b""):  # in UTF-16 too
            raise UsageError(f"the snapshot is damaged or cut short: {error}") from None
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise UsageError("not a snapshot; healthctl snapshot writes one" if data else "the file is empty")
    _refuse_newer(content)
    if "sha256" in content and content.pop("sha256") != _checksum(content):
        raise UsageError(
            "the snapshot is damaged: it does not match its checksum. "
            'If you edited it on purpose, remove its "sha256" key'
        )
    try:
        if content.get("schema") != SCHEMA:
            raise ValueError("it has no valid schema number")
        snapshot = msgspec.convert(content, Snapshot)
        msgspec.convert(snapshot.config, _ConfigShape)
        if "prolog" not in snapshot.gates:
            raise ValueError("it lacks the prolog gate")
        return snapshot
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"the snapshot is damaged: {error}") from None


def _refuse_newer(content: dict[str, Any]) -> None:
    """A later release may have observed a fault in a field that our judges would pass over."""
    schema, versions = content.get("schema"), content.get("versions")
    writer = str(versions.get("healthctl", "")) if isinstance(versions, dict) else ""
    if isinstance(schema, int) and schema > SCHEMA:
        raise UsageError(
            f"the snapshot has the newer schema {schema}, and we read {SCHEMA}; upgrade healthctl"
        )
    if _feature_release(writer) > _feature_release(__version__):
        raise UsageError(
            f"the snapshot is from the newer healthctl {writer}, and this is {__version__}; upgrade"
        )


def _feature_release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"[0-9]{1,9}", version)[:2]]


def _checksum(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
