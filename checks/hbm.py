"""GPU memory: row remaps, ECC, SRAM errors and repairs. Flags are faults; counts alone are metrics."""

from collections.abc import Iterator
from typing import Annotated

from msgspec import Meta, Struct, field

from checks import (
    Case,
    Check,
    Code,
    Context,
    Count,
    Finding,
    Judgement,
    Metric,
    Remember,
    Sample,
    Skip,
    Summary,
    counted,
)
from checks.readers.nvml import Gpu, Gpus, Hbm, observe_gpus, read_gpus
from checks.rules.gpus import (
    ALL_IGNORED,
    NO_GPU,
    GpuSettings,
    blame,
    blind_spots,
    gauges,
    is_desktop_card,
    not_offered,
    readable,
)
from checks.rules.offenders import FaultHistory, declare_offender, escalate, track_offenders
from checks.rules.timers import Storms


class Settings(GpuSettings, frozen=True):
    retired_pages_limit: Annotated[int, Meta(ge=1)] = 63  # DCGM's limit
    max_corrected_per_minute: Count = 100


_RESET = "Reset the GPU, or reboot the node, once it is idle."
_RETURN = "Run NVIDIA's field diagnostics and return the GPU."

CODE = Code("HBM_REMAP")
FAILED = CODE.reason("FAILED", "A faulty memory row could not be remapped.", action=_RETURN, repair="replace")
UNREPAIRABLE = CODE.reason(
    "UNREPAIRABLE", "The driver has found memory that it cannot repair.", action=_RETURN, repair="replace"
)
SRAM_THRESHOLD = CODE.reason(
    "SRAM_THRESHOLD",
    "Uncorrectable errors in on-chip memory have passed NVIDIA's threshold.",
    action=_RETURN,
    repair="replace",
)
RETIREMENT_LIMIT = CODE.reason(
    "RETIREMENT_LIMIT", "An older GPU has retired too many memory pages.", action=_RETURN, repair="replace"
)
PENDING = CODE.reason("PENDING", "A row remap takes effect at the next reset.", action=_RESET, repair="reset")
REPAIR_PENDING = CODE.reason(
    "REPAIR_PENDING",
    "The repair of a memory channel or a compute unit (TPC) takes effect at the next reset.",
    action=_RESET,
    repair="reset",
)
RETIREMENT_PENDING = CODE.reason(
    "RETIREMENT_PENDING", "An older GPU retires a page at the next reset.", action=_RESET, repair="reset"
)
UNCORRECTED_ECC = CODE.reason(
    "UNCORRECTED_ECC",
    "The GPU has had an uncorrectable memory error since boot or its last reset.",
    action=_RESET,
    repair="reset",
)
SPARES_EXHAUSTED = CODE.reason(
    "SPARES_EXHAUSTED",
    "A memory bank has no spare row left, so its next error cannot be remapped.",
    action="Plan to replace the GPU.",
    status="warn",
)
CORRECTED_STORM = CODE.reason(
    "CORRECTED_STORM",
    "A GPU has corrected more than max_corrected_per_minute memory errors.",
    action="Reset the GPU when it is idle. If it comes back, run NVIDIA's field diagnostics.",
    status="warn",
)
ECC_OFF = CODE.reason(
    "ECC_OFF",
    "ECC is off, so memory errors go unnoticed. A card that is sold with it off is left out, unless rated.",
    action="Run nvidia-smi -e 1 and reset the GPU.",
    status="warn",
)
ABSENT = CODE.reason(
    "NO_GPU",
    "The check is named, but the node has no GPU.",
    action="Look for the GPUs with lspci -d 10de:, or drop the check from this node's config.",
)
REPEAT_OFFENDER = declare_offender(CODE)

REMAPPED_ROWS = Metric("hbm_remapped_rows", "Rows remapped in the GPU's life, by the kind of error.")
REMAP_PENDING = Metric("hbm_remap_pending", "1 if a row remap waits for a reset.")
REMAP_FAILED = Metric("hbm_remap_failed", "1 if a row remap has ever failed.")
BANKS = Metric("hbm_banks", "Memory banks, by how many spare rows they have left.")
ECC_ENABLED = Metric("hbm_ecc_enabled", "1 if ECC is on.")
ECC_ERRORS = Metric("hbm_ecc_errors", "ECC errors since the driver loaded or the GPU was reset.")
LIFETIME_ERRORS = Metric("hbm_lifetime_uncorrected_errors", "Uncorrectable ECC errors in the GPU's life.")
SRAM_EXCEEDED = Metric("hbm_sram_threshold_exceeded", "1 if SRAM errors have passed NVIDIA's threshold.")
REPAIRS_PENDING = Metric("hbm_repair_pending", "1 if the repair of this kind of unit waits for a reset.")
RETIRED_PAGES = Metric("hbm_retired_pages", "Pages retired in the GPU's life, by the kind of error.")


class Memory(Struct):
    records: list[FaultHistory] = []
    corrected: Storms = field(default_factory=Storms)


async def probe(context: Context, settings: Settings) -> Gpus:
    return await observe_gpus(context)


def judge(case: Case[Settings, Gpus, Memory]) -> Judgement:
    outcomes = case.settings.select(case.observation)
    gpus = readable(outcomes)
    findings = [finding for gpu in gpus for finding in _faults(gpu, case.settings)]
    findings += [*_ecc_off(case, gpus), *_storms(case, gpus)]
    findings.sort(key=lambda finding: finding.repair != "replace")  # the first is the drain reason
    cured_by_reset = [finding for finding in findings if finding.repair == "reset"]
    identities = [gpu.identity for gpu in gpus]
    offenders = track_offenders(case, case.memory.records, REPEAT_OFFENDER, identities, cured_by_reset)
    yield Remember(case.memory)
    yield from escalate(offenders, findings)
    yield from blind_spots(
        outcomes,
        vital=("row remaps", "retired pages", "uncorrected ECC", "ECC mode"),
        minor=("SRAM status", "repair status", "unrepairable flag", "spare rows"),
    )
    for gpu in gpus:
        yield from _samples(gpu)

    if not case.observation:
        yield ABSENT("", NO_GPU) if case.named else Skip(NO_GPU)
    elif not outcomes:
        yield Skip(ALL_IGNORED)
    elif any(gpu.hbm != Hbm() for gpu in gpus):
        yield Summary(f"memory of {counted(len(gpus), 'GPU')}{not_offered(gpus, _lacking(gpus))}")
    elif gpus:
        yield Skip("these GPUs report nothing about their memory's health")


def _faults(gpu: Gpu, settings: Settings) -> Iterator[Finding]:
    hbm = gpu.hbm
    retired = (hbm.retired_single_bit or 0) + (hbm.retired_double_bit or 0)
    exhausted = (hbm.banks or {}).get("none", 0)
    for found, reason, what in (
        (hbm.remap_failed, FAILED, "failed to remap a row"),
        (hbm.unrepairable, UNREPAIRABLE, "has memory that cannot be repaired"),
        (hbm.sram_threshold_exceeded, SRAM_THRESHOLD, "has passed the threshold for SRAM errors"),
        (
            retired >= settings.retired_pages_limit,
            RETIREMENT_LIMIT,
            f"has retired {counted(retired, 'page')}",
        ),
        (hbm.remap_pending, PENDING, "has a row remap pending"),
        (hbm.channel_repair_pending or hbm.tpc_repair_pending, REPAIR_PENDING, _repairs(hbm)),
        (hbm.retirement_pending, RETIREMENT_PENDING, "has a page retirement pending"),
        (hbm.uncorrected, UNCORRECTED_ECC, f"has had {counted(hbm.uncorrected or 0, 'uncorrected error')}"),
        (exhausted, SPARES_EXHAUSTED, f"has {counted(exhausted, 'bank')} with no spare row"),
    ):
        if found:
            yield blame(reason, gpu, what)


def _ecc_off(case: Case[Settings, Gpus, Memory], gpus: list[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        default = gpu.hbm.ecc_on_by_default
        as_sold = is_desktop_card(gpu.name) if default is None else not default
        finding = blame(ECC_OFF, gpu, "has ECC off", status="pass" if as_sold else ECC_OFF.status)
        if gpu.hbm.ecc_enabled is False and (not as_sold or case.rating(finding) != "pass"):
            yield finding


def _storms(case: Case[Settings, Gpus, Memory], gpus: list[Gpu]) -> Iterator[Finding]:
    corrected = {gpu.address: gpu.hbm.corrected for gpu in gpus if gpu.hbm.corrected is not None}
    found = case.memory.corrected.advance(case, corrected, case.settings.max_corrected_per_minute)
    for gpu in gpus:
        if gpu.address in found:
            yield blame(CORRECTED_STORM, gpu, f"had a burst of {found[gpu.address]} corrected errors")


def _repairs(hbm: Hbm) -> str:
    units = {"a memory channel": hbm.channel_repair_pending, "a TPC": hbm.tpc_repair_pending}
    return f"has the repair of {' and '.join(unit for unit, pending in units.items() if pending)} pending"


def _lacking(gpus: list[Gpu]) -> dict[str, int]:
    unmapped = [gpu for gpu in gpus if gpu.hbm.remap_pending is None and gpu.hbm.retirement_pending is None]
    return {
        "row remaps (MIG)": sum(bool(gpu.mig) for gpu in unmapped),
        "row remaps": sum(not gpu.mig for gpu in unmapped),
        "ECC errors": sum(gpu.hbm.uncorrected is None for gpu in gpus),
        "SRAM threshold": sum(gpu.hbm.sram_threshold_exceeded is None for gpu in gpus),
        "repairs": sum(gpu.hbm.channel_repair_pending is None for gpu in gpus),
    }


def _samples(gpu: Gpu) -> Iterator[Sample]:
    hbm = gpu.hbm
    flags = [
        (REMAP_PENDING, hbm.remap_pending),
        (REMAP_FAILED, hbm.remap_failed),
        (ECC_ENABLED, hbm.ecc_enabled),
        (SRAM_EXCEEDED, hbm.sram_threshold_exceeded),
    ]
    yield from gauges(gpu, [*flags, (LIFETIME_ERRORS, hbm.uncorrected_lifetime)])
    for kind, rows, errors, pages in (
        ("correctable", hbm.remapped_correctable, hbm.corrected, hbm.retired_single_bit),
        ("uncorrectable", hbm.remapped_uncorrectable, hbm.uncorrected, hbm.retired_double_bit),
    ):
        yield from gauges(
            gpu, [(REMAPPED_ROWS, rows), (ECC_ERRORS, errors), (RETIRED_PAGES, pages)], kind=kind
        )
    for unit, pending in (("channel", hbm.channel_repair_pending), ("tpc", hbm.tpc_repair_pending)):
        yield from gauges(gpu, [(REPAIRS_PENDING, pending)], unit=unit)
    for spare_rows, banks in (hbm.banks or {}).items():
        yield BANKS(banks, gpu=gpu.address, spare_rows=spare_rows)


CHECK = Check(
    description="GPU memory: row remaps, ECC errors and pending repairs.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="gpu",
    readers=(read_gpus,),
    probe_settings=(),
)
