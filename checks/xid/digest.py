"""The NVIDIA drivers' kernel records, folded into a bounded summary.

A job chooses its process and file names, and the kernel prints them. So every pattern holds from the start
of a record, and no word that changes a status is looked for in an Xid's `name=` field.
"""

import re

from msgspec import Struct, structs

from checks import KernelRecord, Status
from checks.contract.subjects import pci_address
from checks.readers.nvml.readings import Identity
from checks.rules.gpus import recovery
from checks.rules.kernel_events import Events, Kind, Tally
from checks.xid import messages
from checks.xid.messages import ADDRESS
from checks.xid.reasons import FALLEN_OFF_BUS, INIT_FAILED, INIT_NO_MEMORY, NVLINK5, SXID, XID, default_status

_MAX_GPUS = 64
_DRIVERS = ("NVRM: ", "NVRM ", "nvidia-nvswitch")
# People blank the address out of a log that they share.
_PLACE = rf"(?:{ADDRESS}|PCI:[\w.:*?<>…-]{{1,24}})"

_XID = re.compile(rf"NVRM: +Xid \({_PLACE}(?: GPU-I:\d+)?(?: GPU-CI:\d+)?\): +([0-9]{{1,9}})(?:,|\s|$)\s*")
_SXID = re.compile(rf"nvidia-nvswitch\d*: +SXid \({_PLACE}\): +([0-9]{{1,9}})(?:,|\s|$)\s*")
# A name has up to 15 bytes, commas among them, so all up to the last comma in reach is taken to be name.
_PROCESS = re.compile(r"pid=[^,]*, (?:name=(?:(?:\\x[0-9a-f]{2}|.){0,15}|[^,]*), )?", re.DOTALL)
_CAUSE = re.compile(r"caused by previous Xid ([0-9]{1,9})")
_FATALITY = re.compile(r"\b(Non-?)?[Ff]atal\b")
_RECOVERY = re.compile(r"action changed from 0x([0-9a-fA-F]+)\b.*? to 0x([0-9a-fA-F]{1,8})\b")
# The first word in brackets is intrInfo. NVIDIA's catalog says to ignore sub-codes 38 and 40 (bits 20 to 25)
# of a link event, which the low bits mark in one way before driver 575 and in another since.
_LINK_EVENT = re.compile(r"NETIR_LINK_(?:EVT|DOWN)\b[^(]*\(0x([0-9a-fA-F]{8})\b")
_HARMLESS_SUBCODES = (38, 40)
# What is left in front when a line is copied from a log into /dev/kmsg.
_COPIED_HEADER = re.compile(r"(?:kernel: )?(?:\[[\w :.]{1,40}\] )?(?:kernel: )?")

# The driver logs both names in turn, the first with (stage:status:line).
_INIT = re.compile(rf"NVRM: (?:GPU {ADDRESS}: )?(RmInitAdapter|rm_init_adapter) failed(! \(\w+:0x51:)?")
_ABSENT_HEADING = "NVRM: The NVIDIA GPU "
_ABSENT = re.compile(rf"{_ABSENT_HEADING}{ADDRESS} .{{0,80}}fallen off the bus")
_NEXT_LINE = re.compile(r"\s+(?:NVRM: +)?")
_UUID = re.compile(rf"NVRM: GPU at {ADDRESS}: (GPU-[0-9a-fA-F-]{{36}})")
_SERIAL = re.compile(r"NVRM: GPU Board Serial Number: ([0-9A-Za-z]{2,32})")


class DriverLog(Struct):
    found: Events
    gpus: dict[str, Identity]
    quoted: int = 0  # records with an Xid after other text: a forgery, or a header that we do not know
    actions: dict[str, int] = {}  # by GPU, the last recovery action logged
    last_reset: int = -1  # the record in which a GPU that needed a reset last needed it no more
    injected: "DriverLog | None" = None  # the same, of what programs wrote to /dev/kmsg


class DriverDigest:
    def __init__(self, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._gpus: dict[str, Identity] = {}
        self._introduced = ""  # the GPU that a serial number would belong to
        self._absent_lines: list[str] = []
        self._short_of_memory: set[str] = set()  # GPUs whose second line is still to come
        self._quoted = 0
        self._actions: dict[str, int] = {}
        self._last_reset = -1
        self._injected: DriverDigest | None = None

    def add(self, record: KernelRecord) -> bool:
        self._tally.see(record)
        counted = False
        text = record.text
        while text.startswith(_DRIVERS):
            counted |= self._take(record._replace(text=text))
            text = messages.glued(text)
        self._quoted += not counted and "Xid (" in record.text
        return counted

    def add_injected(self, record: KernelRecord) -> bool:
        """Kept apart, so that a made-up record can neither end a real fault nor rename a GPU."""
        if not any(word in record.text for word in ("NVRM", "Xid (")):
            return False
        self._injected = self._injected or DriverDigest(Tally(self._tally.clock))
        text = _COPIED_HEADER.sub("", record.text, count=1)
        return self._injected.add(record._replace(text=text)) or "Xid (" in text

    def summary(self) -> DriverLog:
        injected = self._injected.summary() if self._injected else None
        return DriverLog(
            self._tally.summary(),
            dict(self._gpus),
            self._quoted,
            dict(self._actions),
            self._last_reset,
            injected,
        )

    def _take(self, record: KernelRecord) -> bool:
        kind = self._xid(record) or _sxid(record.text) or self._init(record.text) or _unnumbered(record.text)
        if not kind and (absent := self._absent(record.text)):
            kind = Kind(XID.name, FALLEN_OFF_BUS.name, pci_address(absent[1]), FALLEN_OFF_BUS.status)
            record = record._replace(text=absent.string)
        if kind:
            self._tally.count(kind, record)
        else:
            self._identify(record.text)
        return kind is not None

    def _xid(self, record: KernelRecord) -> Kind | None:
        if not (xid := _XID.match(record.text)):
            return None
        address, number = pci_address(xid[1] or ""), str(int(xid[2]))
        process = _PROCESS.match(record.text, xid.end())
        message = record.text[(process or xid).end() :]
        if number == "154":
            change = _RECOVERY.search(message)
            self._actions.pop(address, None)
            if change and not int(change[2], 16):
                if before := int(change[1], 16):
                    self._tally.recover(address, record)
                    if recovery(before).repair == "reset":
                        self._last_reset = record.sequence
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
        return "warn" if fatality[1] or (number == "149" and _harmless(message)) else "fail"
    return default_status(number)


def _harmless(message: str) -> bool:
    info = int(event[1], 16) if (event := _LINK_EVENT.search(message)) else 0
    return info >> 20 & 0x3F in _HARMLESS_SUBCODES and (info & 0x3FF == 0x1C6 or info & 0x7F == 0x11)


def _sxid(text: str) -> Kind | None:
    if not (sxid := _SXID.match(text)):
        return None
    down = messages.SWITCH_DOWN.match(text, sxid.end())
    return Kind(SXID.name, sxid[2], pci_address(sxid[1] or ""), "fail" if down else "warn")


def _unnumbered(text: str) -> Kind | None:
    if not (known := messages.unnumbered(text)):
        return None
    reason, address = known
    return Kind(XID.name, reason.name, pci_address(address), reason.status)
