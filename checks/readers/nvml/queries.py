"""The child's side of the reader: every query that is put to a GPU."""

import contextlib
import ctypes
import glob
import os
import time
from typing import Any

from msgspec import Struct

from checks import Step
from checks.readers.nvml.fabric import read_fabric
from checks.readers.nvml.readings import INIT_STEP, Failure, Gpu, Return
from checks.readers.nvml.session import Device, initialise

PRELOAD = ("pynvml",)

# From nvml.h. Older bindings lack some of the names.
_MEMORY_TEMPERATURE, _PCIE_REPLAYS, _LINK_STATE, _RECOVERY_ACTION = 82, 94, 165, 230
_RESET_STATUS, _DRAIN_AND_RESET_STATUS, _SLOWDOWN_MARGIN = 226, 227, 194
_SLOWED = {"software_thermal": 269, "hardware_thermal": 270, "power_brake": 271}
_FAR_ENDS = {0: "gpu", 2: "switch"}
_REMAPPED_ROWS = (142, 143, 144, 145)
_MAX_LINKS = 36
_LINK_USABLE = (1, 2)  # active, or asleep to save power
_SLOWDOWN, _MEMORY_MAX, _GPU_MAX = 1, 2, 3
_UNKNOWN_STATE = 32
_CORRECTED, _UNCORRECTED = 0, 1
_VOLATILE, _LIFETIME = 0, 1


class _Unrepairable(ctypes.Structure):
    """nvml.h has the flag first; pynvml has a version first and the flag second. This serves both."""

    _fields_ = (("first", ctypes.c_uint), ("second", ctypes.c_uint))


class Target(Struct):
    address: str
    devfs: str
    bound: int = 0  # GPUs that the driver has taken, each of which gets a device file


def list_gpus(step: Step, _: None) -> list[str]:
    """The addresses of the GPUs that NVML can open."""
    import pynvml

    if _initialise(step):
        return []
    step("NVML devices")
    addresses = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError):
            pci = pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByIndex(index))
            addresses.append(f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0")
    return sorted(addresses)


def read_gpu(step: Step, target: Target) -> Gpu:
    failure = _initialise(step)
    gpu = Gpu(target.address, time.monotonic())
    if failure:
        gpu.failures["init"] = failure
        return gpu
    device = Device(target.address, gpu.failures, step)
    if gpu.opened:
        _read_identity(device, gpu)
        for group, read in (("state", _read_state), ("memory", _read_hbm), ("links", _read_links)):
            device.begin(group, gpu)
            read(device, gpu)
    elif gpu.failures["handle"].code != Return.GPU_IS_LOST and _confined(target):
        gpu.failures["handle"] = Failure(Return.NO_PERMISSION.value, "this process may not open every GPU")
    return gpu


def _initialise(step: Step) -> Failure | None:
    if not initialise.cache_info().currsize:
        step(INIT_STEP)
    return initialise()


def _confined(target: Target) -> bool:
    """In a job's device cgroup, or a container given some GPUs, NVML denies that the others exist."""
    nodes = glob.glob(f"{target.devfs}/nvidia[0-9]*")
    return 0 < len(nodes) < target.bound or not all(os.access(node, os.R_OK | os.W_OK) for node in nodes)


def _read_identity(device: Device, gpu: Gpu) -> None:
    gpu.driver_version = device.call("driver version", "nvmlSystemGetDriverVersion")
    gpu.index = device.ask("index", "Index")
    gpu.uuid = device.ask("UUID", "UUID")
    gpu.name = device.ask("name", "Name")
    serial = device.ask("serial", "Serial")
    gpu.serial = serial if serial and serial.strip("0") else None
    gpu.mig = _first_flag(device.ask("MIG mode", "MigMode"))
    read_recovery_action(device, gpu)


def read_recovery_action(device: Device, gpu: Gpu) -> None:
    [gpu.recovery_action] = device.fields("recovery action", [_RECOVERY_ACTION])
    if gpu.recovery_action is None and "recovery action" not in gpu.failures:
        # Drivers 550 and 560 have two flags instead, for what became actions 1 and 4.
        reset, drain = device.fields("recovery action", [_RESET_STATUS, _DRAIN_AND_RESET_STATUS])
        gpu.recovery_action = 1 if reset else 4 if drain else reset


def _read_state(device: Device, gpu: Gpu) -> None:
    gpu.clock_events = device.ask("clock events", "CurrentClocksEventReasons")
    if gpu.clock_events is None:
        gpu.clock_events = device.ask("clock events", "CurrentClocksThrottleReasons")
    gpu.temperature = device.ask("temperature", "Temperature", 0)
    gpu.slowdown_temperature, gpu.max_memory_temperature, gpu.max_temperature = (
        device.ask("temperature limits", "TemperatureThreshold", limit)
        for limit in (_SLOWDOWN, _MEMORY_MAX, _GPU_MAX)
    )
    gpu.temperature_margin = device.ask("temperature limits", "MarginTemperature")
    gpu.memory_temperature, gpu.pcie_replays, margin, *slowed = device.fields(
        "gauges", [_MEMORY_TEMPERATURE, _PCIE_REPLAYS, _SLOWDOWN_MARGIN, *_SLOWED.values()]
    )
    gpu.slowdown_margin = None if margin is None else ctypes.c_int(margin).value  # signed, whatever its type
    gpu.slowed_nanoseconds = {cause: ns for cause, ns in zip(_SLOWED, slowed, strict=True) if ns is not None}
    gpu.pcie_width = device.ask("PCIe width", "CurrPcieLinkWidth")
    gpu.pcie_generation = device.ask("PCIe generation", "CurrPcieLinkGeneration")
    gpu.max_pcie_width = device.ask("PCIe limits", "MaxPcieLinkWidth")
    gpu.max_pcie_generation = device.ask("PCIe limits", "MaxPcieLinkGeneration")
    gpu.power_limit_milliwatts = device.ask("power limit", "EnforcedPowerLimit")
    if (rates := device.ask("utilization", "UtilizationRates")) is not None:
        gpu.utilization_percent = rates.gpu
    if (state := device.ask("performance state", "PerformanceState")) != _UNKNOWN_STATE:
        gpu.performance_state = state
    if (c2c := device.ask("C2C mode", "C2cModeInfoV1")) is not None:
        gpu.c2c = bool(c2c.isC2cEnabled)
    read_processes(device, gpu)


def read_processes(device: Device, gpu: Gpu) -> None:
    for version in ("v3", "v2"):
        if (processes := device.ask("processes", f"ComputeRunningProcesses_{version}")) is not None:
            gpu.pids = sorted({process.pid for process in processes})
            break


def _read_hbm(device: Device, gpu: Gpu) -> None:
    import pynvml

    hbm = gpu.hbm
    hbm.ecc_enabled = _first_flag(device.ask("ECC mode", "EccMode"))
    if hbm.ecc_enabled is False:
        hbm.ecc_on_by_default = _first_flag(device.ask("default ECC mode", "DefaultEccMode"))
    hbm.corrected = device.ask("ECC counts", "TotalEccErrors", _CORRECTED, _VOLATILE)
    hbm.uncorrected = device.ask("uncorrected ECC", "TotalEccErrors", _UNCORRECTED, _VOLATILE)
    hbm.uncorrected_lifetime = device.ask("ECC counts", "TotalEccErrors", _UNCORRECTED, _LIFETIME)

    # The call is refused while MIG instances exist; the fields may still answer.
    rows = device.ask("row remaps", "RemappedRows") or device.fields("row remaps", _REMAPPED_ROWS)
    hbm.remapped_correctable, hbm.remapped_uncorrectable = rows[:2]
    hbm.remap_pending, hbm.remap_failed = map(_flag, rows[2:])
    if (banks := device.ask("spare rows", "RowRemapperHistogram")) is not None:
        hbm.banks = {spare: getattr(banks, spare) for spare in ("max", "high", "partial", "low", "none")}

    sram = pynvml.c_nvmlEccSramErrorStatus_v1_t()
    if device.ask("SRAM status", "SramEccErrorStatus", ctypes.byref(sram)) is not None:
        hbm.sram_threshold_exceeded = bool(sram.bThresholdExceeded)
    if repairs := device.ask("repair status", "RepairStatus"):
        hbm.channel_repair_pending, hbm.tpc_repair_pending = map(bool, repairs)
    flag = _Unrepairable(first=1 << 24 | ctypes.sizeof(_Unrepairable))
    if device.fill("unrepairable flag", "UnrepairableMemoryFlag_v1", flag):
        hbm.unrepairable = 1 in (flag.first, flag.second)

    if hbm.remap_pending is None:  # before Ampere, pages are retired instead
        hbm.retirement_pending = _flag(device.ask("retired pages", "RetiredPagesPendingStatus"))
        pages = (device.ask("retired pages", "RetiredPages", cause) for cause in (0, 1))
        hbm.retired_single_bit, hbm.retired_double_bit = (None if p is None else len(p) for p in pages)


def _read_links(device: Device, gpu: Gpu) -> None:
    gpu.fabric = read_fabric(device)
    # Only the field tells a sleeping link from a dead one. Both ways refuse links that the GPU lacks.
    states = device.fields("links", [(_LINK_STATE, link) for link in range(_MAX_LINKS)])
    if all(state is None for state in states):
        device.failures.pop("links", None)
        states = [device.ask("links", "NvLinkState", link) for link in range(_MAX_LINKS)]
    if "links" not in device.failures:  # a link that could not be read must not count as down
        gpu.links = {link: state in _LINK_USABLE for link, state in enumerate(states) if state is not None}
        if up := [link for link, usable in gpu.links.items() if usable]:
            gpu.linked_to = _FAR_ENDS.get(device.ask("far end", "NvLinkRemoteDeviceType", up[0]))


def _flag(value: int | None) -> bool | None:
    return None if value is None else bool(value)


def _first_flag(current_and_pending: Any) -> bool | None:
    return None if current_and_pending is None else bool(current_and_pending[0])
