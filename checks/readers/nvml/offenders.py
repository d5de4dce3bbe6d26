"""GPUs whose fault keeps coming back, so that one more power-cycle would only cost one more job."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct, structs

from checks import Case, Code, Finding, Reason
from checks.readers.nvml.readings import Identity

BOOTS = 3  # the first sighting, and a return after each of two reboots


class Record(Struct):
    """It follows the UUID, since the GPUs of one board can share a serial."""

    gpu: Identity
    boots: dict[str, dict[str, float]] = {}  # by reason: when it was first seen in each boot
    offence: str = ""
    fitted: bool = True


def declare_offender(code: Code) -> Reason:
    return code.reason(
        "REPEAT_OFFENDER",
        "The same fault came back on the same GPU after two reboots.",
        action="Open a hardware ticket with the GPU's serial: another power-cycle will not help. "
        "After the repair, run healthctl clear.",
        repair="replace",
    )


def track_offenders(
    case: Case[Any, Any, Any],
    records: list[Record],
    offender: Reason,
    gpus: Iterable[Identity],
    faults: Sequence[Finding],
) -> list[Finding]:
    """Count `faults`, which should be hardware's own, in `records`. Gives a finding for each offender."""
    by_address = {gpu.address: gpu for gpu in gpus}
    oldest = case.now - case.settings.repeat_window_seconds
    for record in records:
        _locate(record, by_address)
        recent = {r: {b: t for b, t in boots.items() if t >= oldest} for r, boots in record.boots.items()}
        record.boots = {reason: boots for reason, boots in recent.items() if boots}
    records[:] = [
        r for r in records if (r.boots or (r.offence and r.fitted)) and not case.cleared(r.gpu.address)
    ]
    for fault in faults:
        if case.rating(fault) != "fail":
            continue
        record = _record_of(by_address.get(fault.subject, Identity(fault.subject)), records)
        if not record.offence:
            boots = record.boots.setdefault(fault.reason, {})
            boots.setdefault(case.boot_id, case.now)
            record.offence = fault.marker if len(boots) >= BOOTS else ""
    return [
        offender(r.gpu.address, r.gpu.describe(f"had {r.offence} again after two reboots"))
        for r in records
        if r.offence and r.fitted and not case.settings.ignores(r.gpu.address)
    ]


def escalate(offenders: Sequence[Finding], findings: Iterable[Finding]) -> list[Finding]:
    """What needs a new GPU first, to be the drain reason. Nothing asks to reset an offender again."""
    tickets = {offender.subject: offender.action for offender in offenders}
    ordered = sorted(findings, key=lambda finding: finding.repair != "replace")
    return [*offenders] + [
        structs.replace(f, action=tickets[f.subject], repair="replace")
        if f.subject in tickets and f.repair == "reset"
        else f
        for f in ordered
    ]


def _locate(record: Record, gpus: dict[str, Identity]) -> None:
    """A record moves with its GPU, and the GPU that replaces it starts clean."""
    here = gpus.get(record.gpu.address)
    same = next((gpu for gpu in gpus.values() if gpu.uuid and gpu.uuid == record.gpu.uuid), None)
    if same or not record.gpu.uuid:
        record.gpu, record.fitted = same or here or record.gpu, True
    elif here and here.uuid:
        record.fitted = False


def _record_of(gpu: Identity, records: list[Record]) -> Record:
    for record in records:
        if record.fitted and record.gpu.address == gpu.address:
            return record
    records.append(Record(gpu))
    return records[-1]
