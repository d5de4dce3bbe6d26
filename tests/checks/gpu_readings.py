"""NVML readings for the judges' tests."""

from msgspec import structs

from checks import Outcome
from checks.readers.nvml import Fabric, Failure, Gpu, Hbm

HEALTHY_HBM = Hbm(
    ecc_enabled=True,
    corrected=0,
    uncorrected=0,
    remap_pending=False,
    remap_failed=False,
    banks={"max": 2560, "none": 0},
    sram_threshold_exceeded=False,
    channel_repair_pending=False,
)


def at(number):
    return f"0000:{0x1A + number:02x}:00.0"


def gpu(number, **changes):
    """A healthy H100 but for `changes`, which name fields of the GPU or of its memory."""
    memory = {key: changes.pop(key) for key in Hbm.__struct_fields__ if key in changes}
    healthy = Gpu(
        at(number),
        3600.0,
        driver_version="580.65.06",
        index=number,
        uuid=f"GPU-{number}",
        serial=f"165{number}",
        name="NVIDIA H100",
        mig=False,
        recovery_action=0,
        pids=[],
        clock_events=0x1,
        temperature=34,
        max_temperature=87,
        slowdown_temperature=89,
        max_memory_temperature=95,
        pcie_width=16,
        hbm=structs.replace(HEALTHY_HBM, **memory),
        links=links(),
        fabric=Fabric(3),
    )
    return Outcome("done", structs.replace(healthy, **changes))


def links(*down, count=18):
    return {link: link not in down for link in range(count)}


def unopened(number, query, code):
    return Outcome("done", Gpu(at(number), 3600.0, {query: Failure(code, f"error {code}")}))


def hung(seconds=10, end="timeout", value=None):
    return Outcome(end, value, steps=[("NVML memory", seconds)], seconds=seconds)


def board(odd=None, count=4, **changes):
    """GPUs that all have `changes`. `odd` gives other outcomes by number, or None for one that is gone."""
    outcomes = {number: gpu(number, **changes) for number in range(count)} | (odd or {})
    return {at(number): outcome for number, outcome in outcomes.items() if outcome}


def found(verdict):
    return [(finding.status, finding.reason, finding.subject) for finding in verdict.findings]
