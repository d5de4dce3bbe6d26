"""GPUs whose fault keeps coming back, so that one more power-cycle would only cost one more job."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from checks import Case, Code, Finding, Reason
from checks.readers.nvml.readings import Identity

BOOTS = 3  # the first sighting, and a return after each of two reboots


class FaultHistory(Struct):
    """It follows the UUID, since the GPUs of one board can share a serial."""

    gpu: Identity
    boots: dict[str, dict[str, float]] = {}  # by reason: when it was first seen in each boot
    fitted: bool = True

    @property
    def offences(self) -> list[str]:
        return [reason for reason, boots in self.boots.items() if self.fitted and len(boots) >= BOOTS]


def declare_offender(code: Code) -> Reason:
    return code.reason(
        "REPEAT_OFFENDER",
        "The same fault came back on the same GPU after two reboots.",
        action="Open a hardware ticket with the GPU's serial and nvidia-bug-report.sh: another power-cycle "
        "will not help. After the repair, run healthctl clear CHECK --why TEXT.",
        repair="replace",
    )


def track_offenders(
    case: Case[Any, Any, Any],
    records: list[FaultHistory],
    offender: Reason,
    gpus: Iterable[Identity],
    faults: Iterable[Finding],
) -> list[Finding]:
    """Count the `faults` that a reset should cure in `records`. Gives a finding for each offender."""
    failing = [f for f in faults if f.subject and not f.injected and case.rating(f) == "fail"]
    by_address = {f.subject: Identity(f.subject) for f in failing} | {gpu.address: gpu for gpu in gpus}
    for record in records:
        _locate(record, by_address)
        _forget(case, record)
    struck: dict[str, list[str]] = {}
    for reason, address in dict.fromkeys((fault.reason, fault.subject) for fault in failing):
        struck.setdefault(reason, []).append(address)
    for reason, addresses in struck.items():
        # What most GPUs have is the driver's or a switch's. The first to show it may be charged already.
        widespread = len(addresses) > max(1, len(by_address) / 2)
        for address in addresses:
            boots = _record_of(by_address[address], records).boots.setdefault(reason, {})
            if widespread:
                boots.pop(case.boot_id, None)
            elif len(boots) < BOOTS:
                boots.setdefault(case.boot_id, case.now)
    for record in records:
        record.boots = {reason: boots for reason, boots in record.boots.items() if boots}
    records[:] = [record for record in records if record.boots]
    return [
        offender(
            r.gpu.address, r.gpu.describe(f"had {offender.code}[{r.offences[0]}] again after two reboots")
        )
        for r in records
        if r.offences and not case.settings.ignores(r.gpu.address)
    ]


def escalate(offenders: Sequence[Finding], findings: Iterable[Finding]) -> list[Finding]:
    """The offenders first, to be the drain reason. Nothing asks to reset one of them again."""
    tickets = {offender.subject: offender.action for offender in offenders}
    return [*offenders] + [
        structs.replace(f, action=tickets[f.subject], repair="replace")
        if f.subject in tickets and f.repair == "reset"
        else f
        for f in findings
    ]


def _forget(case: Case[Any, Any, Any], record: FaultHistory) -> None:
    """Time wears away single faults, and only a clear lifts an offence."""
    if not record.offences:
        oldest = case.now - case.settings.repeat_window_seconds
        record.boots = {
            r: {b: t for b, t in boots.items() if t >= oldest} for r, boots in record.boots.items()
        }
    elif case.cleared(record.gpu.address):
        record.boots = {}


def _locate(record: FaultHistory, gpus: dict[str, Identity]) -> None:
    """A record moves with its GPU, and the GPU that replaces it starts clean."""
    here = gpus.get(record.gpu.address)
    same = next((gpu for gpu in gpus.values() if gpu.uuid and gpu.uuid == record.gpu.uuid), None)
    if same or not record.gpu.uuid:
        record.gpu, record.fitted = same or here or record.gpu, True
    elif here and here.uuid:
        record.fitted = False


def _record_of(gpu: Identity, records: list[FaultHistory]) -> FaultHistory:
    for record in records:
        if record.fitted and record.gpu.address == gpu.address:
            return record
    records.append(FaultHistory(gpu))
    return records[-1]
