"""What the xid check remembers: this boot's faults, which GPU is where, and faults that outlive reboots."""

from collections.abc import Collection, Mapping

from msgspec import Struct, field

from checks.readers.nvml.readings import Identity
from checks.rules.gpus import recovery
from checks.rules.kernel_events import Entry, Kind, Ledger
from checks.rules.offenders import FaultHistory
from checks.xid.reasons import ECHOES, XID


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
    actions: dict[str, int] = {}  # by GPU, the last recovery action logged in this boot
    injected: Ledger | None = None  # of records that programs wrote to /dev/kmsg
    knows_echoes: bool = False  # False in what a release that did not read them has stored

    def causes_of(self, echo: Entry) -> list[Entry]:
        """The failures, open or not, that would explain this entry if it is one of the `ECHOES`."""
        if echo.event.kind.reason not in ECHOES:
            return []
        return [
            entry
            for entry in self.ledger.entries
            if (kind := entry.event.kind).code == XID.name
            and kind.status == "fail"
            and kind.reason not in ECHOES
            and echo.event.kind.subject in ("", kind.subject)
            and (kind.reason != "154" or self._awaits_reset(kind.subject))
        ]

    def _awaits_reset(self, address: str) -> bool:
        return address in self.actions and recovery(self.actions[address]).repair == "reset"

    def settle_echoes(self, were_open: Collection[Kind], last_reset: int, upgraded: bool) -> None:
        """An echo that names no GPU ends with the last of its causes, or with a reset logged after it."""
        for echo in self.ledger.entries:
            causes = self.causes_of(echo)
            if echo.event.kind.reason not in ECHOES or any(cause.open for cause in causes):
                continue
            ended = echo.event.last < last_reset or any(cause.event.kind in were_open for cause in causes)
            # An upgrade must not raise the echo of a fault that was dealt with before it.
            if (ended and not echo.event.kind.subject) or (causes and upgraded):
                echo.settle()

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
        if (
            logged_action and recovery(logged_action).repair == "none"
        ):  # lifted by the driver, maybe in silence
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
