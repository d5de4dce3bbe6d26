"""The NVIDIA drivers' kernel records, folded into a bounded summary.

A job chooses its process and file names, and the kernel prints them. So every pattern holds from the start
of a record, and no word that changes a status is looked for in an Xid's `name=` field.
"""

import re

from msgspec import Struct, structs

from checks import KernelRecord, Status
from checks.contract.subjects import pci_address
from checks.readers.nvml.readings import Identity
from checks.rules.kernel_events import Events, Kind, Tally
from checks.xid.reasons import (
    API_MISMATCH,
    FALLEN_OFF_BUS,
    INIT_FAILED,
    INIT_NO_MEMORY,
    NVLINK5,
    SXID,
    XID,
    default_status,
)

_MAX_GPUS = 64
_ADDRESS = r"(?:PCI:)?([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.[0-7])?)"

_XID = re.compile(rf"NVRM: +Xid \({_ADDRESS}(?: GPU-I:\d+)?(?: GPU-CI:\d+)?\): +([0-9]{{1,9}})(?:,|\s|$)\s*")
_SXID = re.compile(rf"nvidia-nvswitch\d*: +SXid \({_ADDRESS}\): +([0-9]{{1,9}})(?:,|\s|$)\s*(Fatal\b)?")
# A name has up to 15 bytes, commas among them, so all up to the last comma in reach is taken to be name.
_PROCESS = re.compile(r"pid=[^,]*, (?:name=(?:(?:\\x[0-9a-f]{2}|.){0,15}|[^,]*), )?", re.DOTALL)
_CAUSE = re.compile(r"caused by previous Xid ([0-9]{1,9})")
_FATALITY = re.compile(r"\b(Non-?)?[Ff]atal\b")
_RECOVERY = re.compile(r"action changed from 0x([0-9a-fA-F]+)\b.*? to 0x([0-9a-fA-F]{1,8})\b")

_UNNUMBERED = [
    (FALLEN_OFF_BUS, re.compile(rf"NVRM: GPU (?:at )?{_ADDRESS}(?:: GPU)? has fallen off the bus")),
    (API_MISMATCH, re.compile(r"NVRM: API mismatch: ()")),
]
# The driver logs both names in turn, the first with (stage:status:line).
_INIT = re.compile(rf"NVRM: (?:GPU {_ADDRESS}: )?(RmInitAdapter|rm_init_adapter) failed(! \(\w+:0x51:)?")
_ABSENT_HEADING = "NVRM: The NVIDIA GPU "
_ABSENT = re.compile(rf"{_ABSENT_HEADING}{_ADDRESS} .{{0,80}}fallen off the bus")
_NEXT_LINE = re.compile(r"\s+(?:NVRM: +)?")
_UUID = re.compile(rf"NVRM: GPU at {_ADDRESS}: (GPU-[0-9a-fA-F-]{{36}})")
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: ([0-9A-Za-z]{2,32})")


class DriverLog(Struct):
    found: Events
    gpus: dict[str, Identity]
    quoted: int = 0  # records with an Xid after other text: a forgery, or a header that we do not know
    actions: dict[str, int] = {}  # by GPU, the last recovery action logged


class DriverDigest:
    def __init__(self, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._gpus: dict[str, Identity] = {}
        self._introduced = ""  # the GPU that a serial number would belong to
        self._absent_lines: list[str] = []
        self._short_of_memory: set[str] = set()  # GPUs whose second line is still to come
        self._quoted = 0
        self._actions: dict[str, int] = {}

    def add(self, record: KernelRecord) -> bool:
        self._tally.see(record)
        if not record.text.startswith(("NVRM: ", "nvidia-nvswitch")):
            self._quoted += "Xid (" in record.text
            return False
        kind = self._xid(record) or _sxid(record.text) or self._init(record.text) or _unnumbered(record.text)
        if not kind and (absent := self._absent(record.text)):
            kind = Kind(XID.name, FALLEN_OFF_BUS.name, pci_address(absent[1]), FALLEN_OFF_BUS.status)
            record = record._replace(text=absent.string)
        if kind:
            self._tally.count(kind, record)
        else:
            self._identify(record.text)
        return kind is not None

    def summary(self) -> DriverLog:
        return DriverLog(self._tally.summary(), dict(self._gpus), self._quoted, dict(self._actions))

    def _xid(self, record: KernelRecord) -> Kind | None:
        if not (xid := _XID.match(record.text)):
            return None
        address, number = pci_address(xid[1]), str(int(xid[2]))
        process = _PROCESS.match(record.text, xid.end())
        message = record.text[(process or xid).end() :]
        if number == "154":
            change = _RECOVERY.search(message)
            self._actions.pop(address, None)
            if change and not int(change[2], 16):
                if int(change[1], 16):
                    self._tally.recover(address, record)
                return Kind(XID.name, number, address, "pass")
            if change and len(self._actions) < _MAX_GPUS:
                self._actions[address] = int(change[2], 16)
        return Kind(XID.name, number, address, _status(number, message))

    def _init(self, text: str) -> Kind | None:
        """Status 0x51 is NV_ERR_NO_MEMORY, which a job that fills the host can cause on every node."""
        if not (failed := _INIT.match(text)):
            return None
        address, first_line = pci_address(failed[1] or ""), failed[2] == "RmInitAdapter"
        no_memory = bool(failed[3]) if first_line else address in self._short_of_memory
        self._short_of_memory.discard(address)
        if first_line and no_memory and len(self._short_of_memory) < _MAX_GPUS:
            self._short_of_memory.add(address)
        reason = INIT_NO_MEMORY if no_memory else INIT_FAILED
        return Kind(XID.name, reason.name, address, reason.status)

    def _absent(self, text: str) -> re.Match[str] | None:
        """The driver's probe says this in three lines, which syslog stores as three records."""
        if text.startswith(_ABSENT_HEADING):
            self._absent_lines = [text]
        elif 0 < len(self._absent_lines) < 3 and text.startswith("NVRM: "):
            self._absent_lines.append(text)
        else:
            return None
        if match := _ABSENT.match(_NEXT_LINE.sub(" ", "\n".join(self._absent_lines))):
            self._absent_lines = []
        return match

    def _identify(self, text: str) -> None:
        if (uuid := _UUID.match(text)) and len(self._gpus) < _MAX_GPUS:
            self._introduced = pci_address(uuid[1])
            self._gpus[self._introduced] = Identity(self._introduced, uuid=uuid[2])
        elif self._introduced and (serial := _SERIAL.match(text)):
            self._gpus[self._introduced] = structs.replace(self._gpus[self._introduced], serial=serial[1])
            self._introduced = ""


def _status(number: str, message: str) -> Status:
    if number == "45" and (cause := _CAUSE.search(message)):
        return "pass" if default_status(cause[1]) == "pass" else "warn"
    if number == "94" and "RST: Yes" in message:
        return "fail"
    if number in NVLINK5 and (fatality := _FATALITY.search(message)):
        return "warn" if fatality[1] else "fail"
    return default_status(number)


def _sxid(text: str) -> Kind | None:
    if not (sxid := _SXID.match(text)):
        return None
    return Kind(SXID.name, sxid[2], pci_address(sxid[1]), "fail" if sxid[3] else "warn")


def _unnumbered(text: str) -> Kind | None:
    for reason, pattern in _UNNUMBERED:
        if match := pattern.match(text):
            return Kind(XID.name, reason.name, pci_address(match[1] or ""), reason.status)
    return None
