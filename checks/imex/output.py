"""What nvidia-imex-ctl prints: a state for `-q`, and for `-N` the domain as text or as JSON."""

import functools
import re
from typing import Literal

from msgspec import Struct

from decoding import decode

READY, UNAVAILABLE = "READY", "UNAVAILABLE"
STATES = (
    "INITIALIZING",
    "STARTING_AUTH_SERVER",
    "WAITING_FOR_PEERS",
    "WAITING_FOR_RECOVERY",
    "INIT_GPU",
    READY,
    "SHUTTING_DOWN",
    UNAVAILABLE,
)

Link = Literal["connected", "unconnected", "version", "node list", "authentication"]
_CELLS: dict[str, Link] = {"C": "connected", "!V!": "version", "!M!": "node list", "!A!": "authentication"}

_ESCAPE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_INDEX = r"[0-9]{1,6}"
# Node #1   * 192.0.2.12 *   - READY   - Version: 580.178.04   - Hostname: tray2
# The asterisks mark the local node. Around other values they mark a change.
_NODE = re.compile(
    rf"Node\s*#\s*(?P<index>{_INDEX})\s*(?:-\s*)?(?P<local>\*\s+)?\**(?P<host>[^\s*]+)[\s*]+"
    r"-\s+\**(?P<state>\w+)(?P<rest>.*)"
)
_VERSION = re.compile(r"Version:\s*\**(\w[\w.]*)")
_HOSTNAME = re.compile(r"Host\s?name:\s*\**(\w[\w.-]*)", re.IGNORECASE)
_DOMAIN = re.compile(r"Domain State:\s*\**(\w+)", re.IGNORECASE)
_ROW = re.compile(rf"\**({_INDEX})\**\s+(\S.*)")
_CELL = re.compile(r"![A-Z]!|[^\s*!]+")


class Member(Struct):
    host: str
    state: str
    version: str = ""
    hostname: str = ""
    local: bool = False
    links: dict[int, Link] = {}  # to each member, by its index

    @property
    def name(self) -> str:
        return self.hostname or self.host


class Domain(Struct):
    state: str = ""  # UP, DEGRADED or DOWN
    members: dict[int, Member] = {}


def parse_state(text: str) -> str | None:
    """A line that is one state and nothing else; an error that merely mentions READY is none."""
    words = [line.strip(" \t*") for line in _ESCAPE.sub("", text).splitlines() if line.strip()]
    if known := [word for word in words if word in STATES]:
        return known[-1]
    return words[0] if len(words) == 1 and re.fullmatch(r"[A-Z]+(_[A-Z]+)+", words[0]) else None


@functools.lru_cache(maxsize=1)  # the probe and then the judge read the same listing
def parse_domain(text: str) -> Domain | None:
    text = _ESCAPE.sub("", text)
    start = re.search(r"^[ \t]*\{", text, re.MULTILINE)
    domain = _from_json(text[start.start() : text.rfind("}") + 1]) if start else _from_text(text)
    return domain if domain.members else None


def _from_text(text: str) -> Domain:
    domain = Domain()
    columns: list[int] = []
    for line in map(str.strip, text.splitlines()):
        if node := _NODE.match(line):
            version, hostname = _VERSION.search(node["rest"]), _HOSTNAME.search(node["rest"])
            domain.members[int(node["index"])] = Member(
                node["host"],
                node["state"].upper(),
                version[1] if version else "",
                hostname[1] if hostname else "",
                local=bool(node["local"]),
            )
        elif state := _DOMAIN.match(line):
            domain.state = state[1].upper()
        elif "From\\To" in line:
            columns = [int(index) for index in re.findall(_INDEX, line)]
        elif (row := _ROW.fullmatch(line)) and (member := domain.members.get(int(row[1]))):
            cells = _CELL.findall(row[2])
            member.links |= {to: _CELLS.get(c, "unconnected") for to, c in zip(columns, cells, strict=False)}
    return domain


class _Connection(Struct):
    status: str = ""


class _Node(Struct, rename="camel"):
    status: str = ""
    host: str = ""
    host_name: str | None = None
    version: str | None = None
    connections: dict[int, _Connection] | None = None


class _Report(Struct):
    status: str = ""
    nodes: dict[int, _Node] = {}


def _from_json(text: str) -> Domain:
    try:
        report: _Report = decode(text.encode(errors="replace"), _Report)
    except ValueError:
        return Domain()
    members = {
        index: Member(
            node.host,
            node.status.upper(),
            node.version or "",
            node.host_name or "",
            links={to: _link(peer.status.upper()) for to, peer in (node.connections or {}).items()},
        )
        for index, node in sorted(report.nodes.items())
    }
    return Domain(report.status.upper(), members)


def _link(status: str) -> Link:
    """Only CONNECTED and INVALID have been seen in JSON; the others follow the text form's legend."""
    if "VERSION" in status:
        return "version"
    if "MISMATCH" in status:
        return "node list"
    if re.search("AUTH.{0,40}(ERROR|FAIL)", status):
        return "authentication"
    return "connected" if status == "CONNECTED" else "unconnected"
