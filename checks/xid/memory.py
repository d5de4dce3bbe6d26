"""What the xid check remembers: this boot's faults, which GPU is where, and faults that outlive reboots."""

from collections.abc import Callable, Iterator, Mapping

from msgspec import Struct, field

from checks.readers.kernel_events import Entry, Ledger
from checks.xid.digest import Identity

OFFENDING_BOOTS = 3  # the first, and two reboots that did not help
_MAX_OFFENCES = 256


class Reading(Struct):
    """What NVML said of a GPU, no earlier than `uptime`."""

    identity: Identity
    recovery_action: int | None
    uptime: float


class Offence(Struct):
    """The boots in which one GPU failed in one way."""

    address: str
    uuid: str
    reason: str
    boots: dict[str, float] = {}  # by id, with the time of the fault

    @property
    def repeated(self) -> bool:
        return len(self.boots) >= OFFENDING_BOOTS


class Memory(Struct):
    ledger: Ledger = field(default_factory=Ledger)
    gpus: dict[str, Identity] = {}  # kept, since a GPU that is lost no longer says who it is
    recovering: dict[str, float] = {}  # by GPU, an uptime at which its recovery action was set
    offences: list[Offence] = []

    def entries_of(self, address: str) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.event.kind.subject == address]

    def identify(self, logged: Mapping[str, Identity], readings: Mapping[str, Reading]) -> None:
        for address, identity in logged.items():
            known = self.gpus.get(address)
            if not known or known.uuid != identity.uuid or (identity.serial and not known.serial):
                self._seat(address, identity)
        for address, reading in readings.items():
            if reading.identity.uuid:
                self._seat(address, reading.identity)
        # A GPU's record follows it to another slot, and is not inherited by its replacement.
        slots = {identity.uuid: address for address, identity in self.gpus.items()}
        for offence in self.offences:
            offence.uuid = offence.uuid or self._uuid(offence.address)
            offence.address = slots.get(offence.uuid, offence.address)

    def follow_recovery(self, address: str, reading: Reading) -> None:
        """An action that returns to zero ends the faults logged while it was still seen set, and no later."""
        entries = self.entries_of(address)
        set_at = self.recovering.get(address, -1.0)
        if reading.uptime <= set_at or reading.recovery_action is None:
            return
        if reading.recovery_action:
            if any(entry.event.read_at > set_at for entry in entries):
                self.recovering[address] = reading.uptime
            return
        self.recovering.pop(address, None)
        for entry in entries:
            if entry.event.read_at <= set_at:
                entry.settle()

    def charge(self, address: str, reason: str, now: float) -> None:
        """Note a fault of this boot."""
        for offence in self._present():
            if (offence.address, offence.reason) == (address, reason):
                break
        else:
            offence = Offence(address, self._uuid(address), reason)
            self.offences.append(offence)
        if not offence.repeated:
            offence.boots.setdefault(self.ledger.boot_id, now)

    def forget_offences(self, before: float, cleared: Callable[[str], bool]) -> None:
        """Time wears away single faults; only a clear lifts a repeated one."""
        for offence in self.offences:
            if not offence.repeated:
                offence.boots = {boot: when for boot, when in offence.boots.items() if when >= before}
            elif cleared(offence.address):
                offence.boots = {}
        kept = sorted((offence for offence in self.offences if offence.boots), key=lambda o: o.repeated)
        self.offences = kept[-_MAX_OFFENCES:]

    def offenders(self) -> dict[str, list[str]]:
        """The repeated reasons, by GPU."""
        reasons: dict[str, list[str]] = {}
        for offence in self._present():
            if offence.repeated:
                reasons.setdefault(offence.address, []).append(offence.reason)
        return reasons

    def _seat(self, address: str, identity: Identity) -> None:
        if self.gpus.get(address) != identity:
            self.gpus = {slot: gpu for slot, gpu in self.gpus.items() if gpu.uuid != identity.uuid}
            self.gpus[address] = identity

    def _present(self) -> Iterator[Offence]:
        return (offence for offence in self.offences if offence.uuid == self._uuid(offence.address))

    def _uuid(self, address: str) -> str:
        return self.gpus[address].uuid if address in self.gpus else ""
