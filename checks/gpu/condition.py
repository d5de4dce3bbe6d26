"""The condition of GPUs that answer: recovery, clocks, temperature and PCIe."""

from collections.abc import Iterator
from typing import Any

from checks import Case, Finding, Metric, Reason, Sample
from checks.gpu import reasons, slowdown
from checks.gpu.settings import Settings
from checks.readers.nvml import Gpu
from checks.rules.gpus import blame, gauges, recovery
from checks.rules.timers import Storms, Timers

INFO = Metric("gpu_info", "Always 1; the labels identify the GPU and its driver.")
TEMPERATURE = Metric("gpu_temperature_celsius", "The temperature of the GPU's core.")
MEMORY_TEMPERATURE = Metric("gpu_memory_temperature_celsius", "The temperature of the GPU's memory.")
MARGIN = Metric("gpu_temperature_margin_celsius", "Degrees left below the highest operating temperature.")
CLOCKS_HELD = Metric("gpu_clocks_held", "1 while this cause keeps the GPU's clocks down.")
RECOVERY = Metric("gpu_recovery_action", "NVML's number for the recovery that the GPU needs; 0 is none.")
MIG = Metric("gpu_mig_enabled", "1 if the GPU is in MIG mode.")
PROCESSES = Metric("gpu_processes", "Compute processes that hold the GPU.")
PCIE_LANES = Metric("gpu_pcie_lanes", "The current width of the PCIe link.")
PCIE_GENERATION = Metric("gpu_pcie_generation", "The current generation of the PCIe link.")
PCIE_REPLAYS = Metric("gpu_pcie_replays_total", "PCIe packets sent again.", "counter")

_HARDWARE_CAUSES = {**slowdown.HARDWARE, 0x8: "hardware_slowdown"}
[_SOFTWARE_THERMAL] = slowdown.SOFTWARE
CLOCK_CAUSES = {**_HARDWARE_CAUSES, **slowdown.SOFTWARE, 0x4: "power_cap"}
_HEAT = (reasons.OVERHEATED.name, reasons.HOT.name)
_LOWEST_LIMIT = 50  # newer GPUs keep their limits as small margins, which are no temperatures


def faults(
    case: Case[Settings, Any, Any], gpus: list[Gpu], timers: Timers, slowdowns: slowdown.Slowdowns
) -> Iterator[Finding]:
    settings = case.settings
    strains = {
        f"{reason.name} {gpu.address}": (reason, gpu, what)
        for gpu in gpus
        for reason, what in _strains(gpu, settings)
    }
    findings = []
    for name, seconds in timers.advance(case, dict.fromkeys(strains, 0)).items():
        if seconds >= settings.lasting_seconds:
            reason, gpu, what = strains[name]
            findings.append(blame(reason, gpu, f"{what} for {seconds:.0f} s"))
    told = {(f.subject, f.reason in _HEAT) for f in findings}  # one finding for heat, and one for slowdown
    findings += [
        f for f in slowdown.faults(case, gpus, slowdowns) if (f.subject, f.reason in _HEAT) not in told
    ]
    reported = {f.subject for f in findings if f.reason in _HEAT}
    for gpu in gpus:
        if number := gpu.recovery_action:
            need, action, repair = recovery(number)
            yield blame(reasons.RECOVERY_ACTION, gpu, f"needs {need}", action=action, repair=repair)
        # Beside Grace, data goes over C2C and the PCIe link can be narrow by design.
        if (width := settings.expected_pcie_width) and not gpu.c2c and (gpu.pcie_width or width) < width:
            yield blame(reasons.PCIE_WIDTH, gpu, f"has a PCIe link of x{gpu.pcie_width}, not x{width}")
        if gpu.address not in reported and (heat := _heat(gpu, settings)):
            yield blame(reasons.HOT, gpu, heat)
    yield from findings


def replay_storms(case: Case[Settings, Any, Any], gpus: list[Gpu], storms: Storms) -> Iterator[Finding]:
    replays = {gpu.address: gpu.pcie_replays for gpu in gpus if gpu.pcie_replays is not None}
    found = storms.advance(case, replays, case.settings.max_pcie_replays_per_minute)
    for gpu in gpus:
        if gpu.address in found:
            yield blame(reasons.PCIE_REPLAYS, gpu, f"had a burst of {found[gpu.address]} PCIe replays")


def _strains(gpu: Gpu, settings: Settings) -> Iterator[tuple[Reason, str]]:
    """What counts only if it lasts: the slowdown bit also shows during an ordinary change of clocks."""
    events = gpu.clock_events or 0
    if causes := [cause.replace("_", " ") for bit, cause in _HARDWARE_CAUSES.items() if events & bit]:
        yield reasons.SLOWDOWN, f"has been held back by {', '.join(causes)}"
    if limit := _overheated(gpu, settings):
        yield reasons.OVERHEATED, f"is at {_degrees(gpu)}, and has been at {limit} or more"
    elif events & _SOFTWARE_THERMAL:
        yield reasons.HOT, "has been slowed by the driver for its temperature"


def _overheated(gpu: Gpu, settings: Settings) -> str:
    """The failing temperature, if the GPU has reached it."""
    if (most := settings.max_temperature_celsius) is not None:
        return f"{most + 1} C" if (gpu.temperature or 0) > most else ""
    if _reached(gpu.temperature, gpu.slowdown_temperature):
        return f"{gpu.slowdown_temperature} C"
    margin, limit = gpu.temperature_margin, gpu.slowdown_margin
    return (
        "its slowdown temperature"
        if margin is not None and limit is not None and margin <= limit <= 0
        else ""
    )


def _degrees(gpu: Gpu) -> str:
    margin = "" if gpu.temperature_margin is None else f"a margin of {gpu.temperature_margin} C"
    return " with ".join(filter(None, ["" if gpu.temperature is None else f"{gpu.temperature} C", margin]))


def _heat(gpu: Gpu, settings: Settings) -> str:
    no_margin = gpu.temperature_margin is not None and gpu.temperature_margin <= 0
    if no_margin or _overheated(gpu, settings) or _reached(gpu.temperature, gpu.max_temperature):
        return f"is at {_degrees(gpu)}"
    if _reached(gpu.memory_temperature, gpu.max_memory_temperature):
        return f"has its memory at {gpu.memory_temperature} C"
    return ""


def _reached(temperature: int | None, limit: int | None) -> bool:
    return temperature is not None and limit is not None and _LOWEST_LIMIT <= limit <= temperature


def _has_limit(gpu: Gpu, settings: Settings) -> bool:
    limits = (gpu.slowdown_temperature or 0, gpu.max_temperature or 0)
    return (
        bool(settings.max_temperature_celsius)
        or gpu.temperature_margin is not None
        or max(limits) >= _LOWEST_LIMIT
    )


def lacking(gpus: list[Gpu], settings: Settings) -> dict[str, int]:
    width = bool(settings.expected_pcie_width)
    return {
        "recovery action": sum(gpu.recovery_action is None for gpu in gpus),
        "slowdown": sum(gpu.clock_events is None for gpu in gpus),
        "temperature": sum(gpu.temperature is None for gpu in gpus),
        "temperature limit": sum(g.temperature is not None and not _has_limit(g, settings) for g in gpus),
        "processes": sum(gpu.pids is None for gpu in gpus),
        "PCIe width": sum(width and bool(gpu.c2c or not gpu.pcie_width) for gpu in gpus),
    }


def samples(gpu: Gpu) -> Iterator[Sample]:
    labels = {
        "index": gpu.index,
        "uuid": gpu.uuid,
        "serial": gpu.serial,
        "model": gpu.name,
        "driver_version": gpu.driver_version,
    }
    yield INFO(1, gpu=gpu.address, **{k: "" if v is None else str(v) for k, v in labels.items()})
    readings = [
        (TEMPERATURE, gpu.temperature),
        (MEMORY_TEMPERATURE, gpu.memory_temperature or None),  # 0 where there is no sensor
        (MARGIN, gpu.temperature_margin),
        (RECOVERY, gpu.recovery_action),
        (MIG, gpu.mig),
        (PROCESSES, None if gpu.pids is None else len(gpu.pids)),
        (PCIE_LANES, gpu.pcie_width),
        (PCIE_GENERATION, gpu.pcie_generation),
        (PCIE_REPLAYS, gpu.pcie_replays),
    ]
    yield from gauges(gpu, readings)
    if gpu.clock_events is not None:
        for bit, cause in CLOCK_CAUSES.items():
            yield CLOCKS_HELD(bool(gpu.clock_events & bit), gpu=gpu.address, cause=cause)
