"""What the judges of NVML's readings have in common: whom to judge, and what to say of silence."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from checks import MISCONFIGURED, NO_RESULT, BaseSettings, Finding, Metric, Reason, Sample, Seconds, counted
from checks.contract.findings import Repair
from checks.contract.settings import PciAddress
from checks.contract.subjects import pci_address
from checks.readers.nvml.readings import INIT_STEP, Gpu, Gpus, Return

GPU_CHECKS = ("xid", "gpu", "hbm", "nvlink", "imex", "pcie")  # the passive checks that ask NVML
NO_GPU = "the PCI bus shows no NVIDIA GPU"
ALL_IGNORED = "every GPU is listed under ignore"
_SLOW_START = (
    "Enable nvidia-persistenced, or every run starts the GPUs anew. If it is on, read the kernel log."
)

_RESET = "Reset the GPU, or power-cycle the node."
_REBOOT = "Reboot the node."


class Recovery(NamedTuple):
    need: str
    action: str
    repair: Repair = "reset"


# By nvmlDeviceGpuRecoveryAction_t. The driver lifts 3 and 5 itself once their cause is gone (gpu.c).
_RECOVERIES = {
    1: Recovery("a reset", _RESET),
    2: Recovery("a reboot of the node", _REBOOT),
    3: Recovery("its peer-to-peer traffic drained", "End the jobs that use the GPU over NVLink.", "none"),
    4: Recovery("a reset once its work has drained", _RESET),
    5: Recovery("its IMEX domain recovered", "Run systemctl restart nvidia-imex.", "none"),
    6: Recovery("a reset of its PCIe bus", _RESET),
    7: Recovery("a reboot of the system", _REBOOT),
}


def recovery(number: int) -> Recovery:
    """What a recovery action asks for. Every check takes its remedy from here, so that they agree."""
    return _RECOVERIES.get(number, Recovery(f"recovery action {number}", _RESET))


class GpuChoice(BaseSettings, frozen=True):
    ignore: tuple[PciAddress, ...] = ()
    ignore_gpus: tuple[PciAddress, ...] = ()  # the node's list

    def ignores(self, address: str) -> bool:
        return address in map(pci_address, (*self.ignore, *self.ignore_gpus))

    def select(self, gpus: Gpus) -> Gpus:
        return {address: outcome for address, outcome in gpus.items() if not self.ignores(address)}


class GpuSettings(GpuChoice, frozen=True):
    repeat_window_seconds: Seconds = 30 * 86400


def readable(gpus: Gpus) -> list[Gpu]:
    """Those that answered, if only in part: a fault read before a hang still stands."""
    return [outcome.value for outcome in gpus.values() if outcome.value and outcome.value.opened]


def is_desktop_card(name: str | None) -> bool:
    return bool(re.search(r"GeForce|RTX|Quadro|TITAN", name or ""))


def in_rack_tray(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Whether it is built for a rack's fabric, whatever it says of that fabric now.

    A GB200 NVL4 has the same name, but links its GPUs to each other, and a GB300 workstation has one.
    """
    by_kind = re.search(r"\bGB[23]00\b", gpu.name or "") or (gpu.c2c and gpu.linked_to == "switch")
    peers = [peer for peer in gpus if peer.name == gpu.name]
    return bool(by_kind) and len(peers) > 1 and not any(peer.linked_to == "gpu" for peer in peers)


def blame(reason: Reason, gpu: Gpu, what: str, **changes: str) -> Finding:
    return reason(gpu.address, gpu.identity.describe(what), **changes)


def blind_spots(gpus: Gpus, *, vital: Sequence[str], minor: Sequence[str] = ()) -> Iterator[Finding]:
    """What NVML should have told and did not. Only the loss of a `minor` query leaves a verdict standing."""
    start_failures = set()
    for address, outcome in gpus.items():
        gpu = outcome.value
        if outcome.end == "timeout" and outcome.step == INIT_STEP:
            yield structs.replace(outcome.failure(address), action=_SLOW_START)
        elif outcome.end != "done" or gpu is None:
            yield outcome.failure(address)
        elif failure := gpu.failures.get("init"):
            start_failures.add(failure)
        elif failure := gpu.failures.get("handle"):
            yield blame(_why(failure.code), gpu, f"cannot be opened: {failure.text}")
        elif failed := [query for query in (*vital, *minor) if query in gpu.failures]:
            failure = gpu.failures[failed[0]]
            status = "error" if failed[0] in vital else "warn"
            what = f"did not give its {', '.join(failed)}: {failure.text}"
            yield blame(_why(failure.code), gpu, what, status=status)
    for failure in start_failures:
        yield _why(failure.code)("", f"NVML did not start: {failure.text}")


def _why(code: int) -> Reason:
    return MISCONFIGURED if code == Return.NO_PERMISSION else NO_RESULT


def gauges(gpu: Gpu, readings: Iterable[tuple[Metric, float | None]], **labels: str) -> Iterator[Sample]:
    """A reading that the GPU does not offer has no series, rather than a zero."""
    return (metric(value, gpu=gpu.address, **labels) for metric, value in readings if value is not None)


def not_offered(gpus: Sequence[Gpu], lacking: Mapping[str, int]) -> str:
    """The end of a summary. `lacking` counts the GPUs on which each thing went unchecked."""
    gaps = [
        name if number == len(gpus) else f"{name} on {counted(number, 'GPU')}"
        for name, number in lacking.items()
        if number
    ]
    return f"; not checked: {', '.join(gaps)}" if gaps else ""
