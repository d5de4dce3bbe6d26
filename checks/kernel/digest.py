"""The kernel's records, folded into a bounded summary. A few faults take more than one record to tell."""

import re

from checks import KernelRecord, Reason
from checks.kernel import reasons
from checks.kernel.messages import ADDRESS
from checks.kernel.reasons import CODE
from checks.kernel.rules import classify, recovery
from checks.kernel.settings import Settings
from checks.readers.nvme.controllers import CLOUD_VOLUME_IDS
from checks.rules.kernel_events import MAX_KINDS, Events, Kind, Tally

_MAX_SUBJECT = 100
_OOPS_RECORDS = 200  # the most that an oops takes, should its last line be lost
# Where it crashed (RIP, or pc on arm64), or a frame of its stack. One after "? " is a leftover, not a caller.
_NVIDIA_FRAME = re.compile(
    r"\s*(?:R?IP:? +(?:[0-9a-f]{4}:)?|(?:pc|lr) : )?(?:\[<[0-9a-f]+>\] *){0,2}[\w.]+\+0x[0-9a-f]+/0x[0-9a-f]+ "
    r"\[(nvidia(?:_uvm|_modeset|_drm|_peermem|_fs)?)(?: [0-9a-f]+)?\](?: \([A-Z]+\))?\s*"
)
_ANOTHER_STACK = ("---[ end trace ", "------------[ cut here ]", "WARNING: CPU: ")
# drivers/pci/probe.c and drivers/nvme/host/pci.c
_ATTACHED = re.compile(
    rf"pci (?P<device>{ADDRESS}): \[(?P<id>\w{{4}}:\w{{4}})\] type 00 class 0x010802"
    rf"|nvme (?P<controller>nvme\d+): pci function (?P<at>{ADDRESS})"
)


def recovery_key(reason: str, subject: str) -> str:
    """A recovery ends one reason, not all that was logged about its subject."""
    return f"{reason} {subject}"


class HostDigest:
    def __init__(self, settings: Settings, tally: Tally | None = None) -> None:
        self._tally = tally or Tally()
        self._own = {rule.reason: (rule, re.compile(rule.pattern)) for rule in settings.patterns}
        self._ignore = [re.compile(pattern) for pattern in settings.ignore]
        self._oops_left = 0
        self._volumes: set[str] = set()  # the addresses and controllers of cloud volumes

    def add(self, record: KernelRecord) -> bool:
        self._tally.see(record)
        self._note_volume(record.text)
        if over := recovery(record.text):
            # Older drivers log a fault without naming the device.
            for subject in (over[1], ""):
                self._tally.recover(recovery_key(over[0].name, subject), record)
        known = self._follow_oops(record.text, classify(record.text))
        kind = self._sites_kind(record.text) or (self._kind(*known) if known else None)
        if kind is None or any(pattern.search(record.text) for pattern in self._ignore):
            return over is not None and self._has(*over)
        self._tally.count(kind, record)
        return True

    def summary(self) -> Events:
        return self._tally.summary()

    def _has(self, reason: Reason, subject: str) -> bool:
        """Most recoveries, such as a mount, follow no fault, and must not run the check again."""
        return any(e.kind.reason == reason.name and e.kind.subject == subject for e in self.summary().events)

    def _sites_kind(self, text: str) -> Kind | None:
        for rule, pattern in self._own.values():
            if match := pattern.search(text):
                subject = match.groupdict().get("subject") or ""
                return Kind(CODE.name, rule.reason, subject[:_MAX_SUBJECT], rule.status)
        return None

    def _kind(self, reason: Reason, subject: str) -> Kind | None:
        if reason.name in self._own:
            return None
        volume = reason is reasons.NVME_DISABLED and subject in self._volumes
        return Kind(CODE.name, reason.name, subject, "warn" if volume else reason.status)

    def _follow_oops(self, text: str, known: tuple[Reason, str] | None) -> tuple[Reason, str] | None:
        """Warnings, lockups and hung tasks print stacks through NVIDIA's driver too, and are no crash."""
        if known and known[0] is reasons.OOPS:
            self._oops_left = _OOPS_RECORDS
        elif self._oops_left:
            stalled = known and known[0] in (reasons.SOFT_LOCKUP, reasons.HARD_LOCKUP, reasons.HUNG_TASK)
            self._oops_left = 0 if stalled or text.startswith(_ANOTHER_STACK) else self._oops_left - 1
            if frame := _NVIDIA_FRAME.fullmatch(text):
                self._oops_left = 0
                return reasons.NVIDIA_OOPS, frame[1]
        return known

    def _note_volume(self, text: str) -> None:
        if not (attached := _ATTACHED.match(text)):
            return
        name = attached["device"] or attached["controller"]
        self._volumes.discard(name)
        is_volume = attached["id"] in CLOUD_VOLUME_IDS or attached["at"] in self._volumes
        if is_volume and len(self._volumes) < 2 * MAX_KINDS:
            self._volumes.add(name)
