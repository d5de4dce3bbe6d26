"""What the xid check remembers: this boot's faults, which GPU is where, and faults that outlive reboots."""

from collections.abc import Mapping

from msgspec import Struct, field

from checks.readers.nvml.readings import Identity
from checks.rules.kernel_events import Entry, Ledger
from checks.rules.offenders import FaultHistory

# Drain P2P and Recover IMEX Domain need no reset. The driver lifts them itself, and may log nothing then.
_SELF_LIFTING = (3, 5)


class Reading(Struct):
    """What NVML said of a GPU, no earlier than `uptime`."""

    identity: Identity
    recovery_action: int | None
    uptime: float


class Memory(Struct):
    ledger: Ledger = field(default_factory=Ledger)
    gpus: dict[str, Identity] = {}  # kept, since a GPU that is lost no longer says who it is
    recovering: dict[str, float] = {}  # by GPU, an uptime at which its recovery action was set
    records: list[FaultHistory] = []

    def entries_of(self, address: str) -> list[Entry]:
        return [entry for entry in self.ledger.entries if entry.event.kind.subject == address]

    def identity(self, address: str) -> Identity:
        return self.gpus.get(address) or Identity(address)

    def identify(self, logged: Mapping[str, Identity], readings: Mapping[str, Reading]) -> None:
        for address, identity in logged.items():
            known = self.gpus.get(address)
            if not known or known.uuid != identity.uuid or (identity.serial and not known.serial):
                self._seat(address, identity)
        for address, reading in readings.items():
            if reading.identity.uuid:
                self._seat(address, reading.identity)
        if readings:  # a virtual machine can come back with other GPUs, at other addresses
            self.gpus = {at: gpu for at, gpu in self.gpus.items() if at in readings or self.entries_of(at)}

    def follow_recovery(self, address: str, reading: Reading, logged_action: int | None) -> None:
        """An action that returns to zero ends the faults logged while it was still seen set, and no later."""
        entries = self.entries_of(address)
        set_at = self.recovering.get(address, -1.0)
        if logged_action in _SELF_LIFTING:
            changes = (entry.event.read_at for entry in entries if entry.event.kind.reason == "154")
            set_at = max([set_at, *changes])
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

    def _seat(self, address: str, identity: Identity) -> None:
        if self.gpus.get(address) != identity:
            self.gpus = {slot: gpu for slot, gpu in self.gpus.items() if gpu.uuid != identity.uuid}
            self.gpus[address] = identity
