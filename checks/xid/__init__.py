"""GPU and NVSwitch faults that the driver logs, remembered until they are dealt with."""

import asyncio
import contextlib
from collections.abc import Iterator

from msgspec import Struct, structs

from checks import (
    NO_RESULT,
    Case,
    Check,
    Context,
    Finding,
    Judgement,
    KernelLog,
    Metric,
    Remember,
    Seconds,
    Skip,
    Summary,
    counted,
)
from checks.readers.nvml import read_gpus
from checks.readers.pci import nvidia_gpus
from checks.rules.gpus import NO_GPU, GpuSettings, recovery
from checks.rules.kernel_events import Entry, Ledger, coverage, incidents
from checks.rules.offenders import escalate, track_offenders
from checks.xid import reasons
from checks.xid.digest import DriverDigest, DriverLog
from checks.xid.memory import Memory, Reading
from checks.xid.reasons import FALLEN_OFF_BUS, FOLLOW_ONS, SXID, XID

# NVML only adds to the verdict, and it hangs on the very GPUs that log faults.
_NVML_PATIENCE_SECONDS = 1.0
_END_TEST = (
    "Nothing is broken: a program wrote this record. End the test with healthctl clear xid --why TEXT."
)


class Settings(GpuSettings, frozen=True):
    warn_for_seconds: Seconds = 86400
    accept_injected: bool = False


XIDS = Metric(
    "xid_errors_total", "Xids and unnumbered GPU faults in this boot; a burst counts once.", "counter"
)
SXIDS = Metric("sxid_errors_total", "NVSwitch errors in this boot; a burst counts once.", "counter")


class Observation(Struct):
    log: KernelLog[DriverLog]
    has_gpus: bool = False
    readings: dict[str, Reading] = {}


XidCase = Case[Settings, Observation, Memory]


async def probe(context: Context, settings: Settings) -> Observation:
    log = await context.kernel_log(DriverDigest)
    if log.saved:
        return Observation(log)
    if not context.urgent:
        with contextlib.suppress(Exception):  # the gpu check reports what is wrong with NVML
            await asyncio.wait_for(
                context.shared(read_gpus), min(_NVML_PATIENCE_SECONDS, context.remaining() / 2)
            )
        log = await context.kernel_log(DriverDigest)
    # Walking the bus takes milliseconds, so that comes last.
    has_gpus = bool(log.summary.found.events or context.last(read_gpus) or nvidia_gpus(context.paths.sysfs))
    return Observation(log, has_gpus, _readings(context))


def _readings(context: Context) -> dict[str, Reading]:
    return {
        address: Reading(gpu.identity, gpu.recovery_action, gpu.uptime)
        for address, outcome in (context.last(read_gpus) or {}).items()
        if (gpu := outcome.value)
    }


def judge(case: XidCase) -> Judgement:
    log, memory = case.observation.log, case.memory
    _update(case)
    faults = _faults(case)
    gpus = map(memory.identity, memory.gpus.keys() | case.observation.readings.keys())
    offenders = track_offenders(case, memory.records, reasons.REPEAT_OFFENDER, gpus, _offences(faults))
    yield Remember(memory)

    if not (case.named or case.observation.has_gpus or memory.ledger.entries or offenders):
        yield Skip(NO_GPU)
        yield from _injected(case, faults)
        return
    yield from escalate(offenders, [*faults, *_pending_recoveries(case, faults)])
    yield from memory.ledger.losses(case, reasons.RECORDS_LOST, case.settings.warn_for_seconds)
    if log.error:
        yield NO_RESULT("", f"cannot see Xids: {log.error}")
    else:
        yield Summary(f"read {coverage(log, log.summary.found)}")
    if log.summary.quoted:
        yield Summary(f"{log.summary.quoted} with an Xid after other text did not count")
    yield from _injected(case, faults)
    unexplained = (entry for entry in memory.ledger.entries if not memory.causes_of(entry))
    for (code, reason, subject), count in incidents(unexplained).items():
        if code == XID.name:
            yield XIDS(count, gpu=subject, xid=reason)
        else:
            yield SXIDS(count, switch=subject, sxid=reason)


def _update(case: XidCase) -> None:
    log, readings, memory = case.observation.log, case.observation.readings, case.memory
    upgraded = memory.ledger.boot_id == case.boot_id and not memory.knows_echoes
    memory.knows_echoes = True
    if memory.ledger.boot_id != case.boot_id:
        memory.recovering, memory.actions, memory.injected = {}, {}, None
    memory.ledger.take_in(case, log, log.summary.found)
    logged = {event.kind.subject for event in log.summary.found.events if event.kind.reason == "154"}
    memory.actions = {gpu: n for gpu, n in memory.actions.items() if gpu not in logged} | log.summary.actions
    were_open = {entry.event.kind for entry in memory.ledger.entries if entry.open}
    memory.identify(log.summary.gpus, readings)
    for address, reading in readings.items():
        memory.follow_recovery(address, reading, memory.actions.get(address))
    memory.ledger.clear(case.cleared)
    memory.settle_echoes(were_open, log.summary.last_reset, upgraded)
    if log.summary.injected:
        memory.injected = memory.injected or Ledger()
        memory.injected.take_in(case, KernelLog(None), log.summary.injected.found)
    if memory.injected:
        memory.injected.clear(case.cleared)


def _faults(case: XidCase) -> list[Finding]:
    """What still stands, each cause ahead of its follow-ons."""
    standing = case.memory.ledger.standing(case, lambda e: _describe(case, e), case.settings.warn_for_seconds)
    lost = {finding.subject for _, finding in standing if finding.marker == f"{XID.name}[79]"}
    faults = [
        finding
        for entry, finding in standing
        if not (_is_all_clear(entry) or case.settings.ignores(finding.subject))
        and not any(cause.open for cause in case.memory.causes_of(entry))
        and not (finding.reason == FALLEN_OFF_BUS.name and finding.subject in lost)
    ]
    return sorted(faults, key=lambda finding: finding.reason in FOLLOW_ONS)


def _describe(case: XidCase, entry: Entry) -> Finding:
    kind = entry.event.kind
    _, action, repair = reasons.remedy(kind.code, kind.reason, kind.status)
    if (kind.reason, kind.status) == ("154", "fail") and kind.subject in case.memory.actions:
        _, action, repair = recovery(case.memory.actions[kind.subject])
    if kind.code == SXID.name:
        part, what = "NVSwitch", f"{'fatal' if kind.status == 'fail' else 'non-fatal'} error"
    elif kind.reason.isdigit():
        part, what = "GPU", reasons.HEADLINES.get(kind.reason, "Unknown Xid")
    else:
        part, what = "GPU", XID.reasons[kind.reason].meaning.rstrip(".")
    detail = f"{part} {kind.subject}: {what}" if kind.subject else what
    detail += (
        f"{case.memory.identity(kind.subject).particulars}: {entry.evidence(case.observation.log.saved)}"
    )
    return Finding(kind.status, kind.code, kind.reason, kind.subject, detail, "node", action, repair)


def _injected(case: XidCase, faults: list[Finding]) -> Judgement:
    """What programs wrote to /dev/kmsg. It counts only on request, and then asks for no repair."""
    ledger, settings = case.memory.injected, case.settings
    if (written := case.observation.log.summary.injected) and written.quoted:
        yield Summary(f"{counted(written.quoted, 'injected record')} with an Xid not in the driver's form")
    if ledger is None:
        return
    if settings.accept_injected:
        real = {(fault.marker, fault.subject) for fault in faults if case.rating(fault) == "fail"}
        for entry, finding in ledger.standing(case, lambda e: _describe(case, e), settings.warn_for_seconds):
            hidden = (finding.marker, finding.subject) in real or settings.ignores(finding.subject)
            if not (hidden or _is_all_clear(entry)):
                detail = f"injected: {finding.detail}"
                yield structs.replace(finding, detail=detail, action=_END_TEST, repair="none", injected=True)
    elif events := [entry.event for entry in ledger.entries if entry.open]:
        last = max(events, key=lambda event: event.last).kind
        yield Summary(
            f"{counted(sum(event.records for event in events), 'injected record')} did not count, the last "
            f"{last.code}[{last.reason}]: a program wrote it to /dev/kmsg, not the driver. "
            "To test with such records, set accept_injected = true"
        )


def _pending_recoveries(case: XidCase, faults: list[Finding]) -> Iterator[Finding]:
    """Neither a clear nor a mild Xid hides that the driver still wants the GPU recovered."""
    failing = {finding.subject for finding in faults if case.rating(finding) == "fail"}
    for address, reading in case.observation.readings.items():
        entries = case.memory.entries_of(address)
        grave = [entry.event.kind.reason for entry in entries if entry.event.kind.status != "pass"]
        outdated = any(_is_all_clear(entry) and entry.event.read_at > reading.uptime for entry in entries)
        told = address in failing or case.settings.ignores(address)
        if reading.recovery_action and grave and not (outdated or told):
            what = f"has recovery action {reading.recovery_action} after Xid {grave[0]}"
            detail = case.memory.identity(address).describe(what)
            _, action, repair = recovery(reading.recovery_action)
            yield reasons.RECOVERY_PENDING(address, detail, action=action, repair=repair)


def _is_all_clear(entry: Entry) -> bool:
    """Xid 154, back to None: no finding, whatever the site rates that number."""
    return (entry.event.kind.reason, entry.event.kind.status) == ("154", "pass")


def _offences(faults: list[Finding]) -> Iterator[Finding]:
    # A switch logs errors for a GPU that it lost, so an SXid does not show which part to replace.
    for fault in faults:
        if fault.code == XID.name and fault.reason not in FOLLOW_ONS:
            yield structs.replace(fault, reason="79") if fault.reason == FALLEN_OFF_BUS.name else fault


CHECK = Check(
    description="GPU and NVSwitch faults in the kernel log.",
    settings=Settings,
    codes=(XID, SXID),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="gpu",
    readers=(read_gpus,),
    probe_settings=(),
    reads_kernel_log=True,
)
