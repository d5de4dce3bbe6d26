"""A GPU's registration with the fabric, and the health that the fabric reports for it."""

from collections.abc import Iterator

from checks import Finding
from checks.nvlink.reasons import (
    BANDWIDTH_DEGRADED,
    FABRIC_FAILED,
    FABRIC_NOT_READY,
    FABRIC_RECOVERING,
    FABRIC_UNHEALTHY,
)
from checks.readers.nvml import Fabric, Gpu
from checks.rules.gpus import blame

# Fields of the health mask, by their lowest bit. In a two-bit field 0 is "not offered", 1 true and 2 false.
_DEGRADED, _REROUTING, _BAD_ROUTE, _ACCESS_TIMEOUT, _CONFIGURATION = 0, 2, 4, 6, 8
_PARTITION_ASSIGNED, _MANAGER_CONNECTED = 12, 14
_TRUE, _FALSE = 1, 2
_UNHEALTHY, _LIMITED = 2, 3  # of the summary
_WRONG_CONFIGURATIONS = {
    2: "wrong system GUID",
    3: "wrong chassis serial",
    4: "no partition",
    5: "too few links",
    6: "incompatible GPU firmware",
    7: "invalid location",
    8: "invalid GPU state",
    9: "fabric out of sync",
}


def fabric_faults(gpus: list[Gpu]) -> Iterator[Finding]:
    # With its links off, a GPU in MIG mode may never register.
    fabrics = [(gpu, gpu.fabric) for gpu in gpus if gpu.fabric and (gpu.fabric.completed or not gpu.mig)]
    all_degraded = all(_degraded(fabric) for _, fabric in fabrics)
    for gpu, fabric in fabrics:
        if not fabric.completed:
            state = {1: "has not started", 2: "is in progress"}.get(
                fabric.state, f"is in state {fabric.state}"
            )
            yield blame(FABRIC_NOT_READY, gpu, f"is not in the fabric: registration {state}")
        elif fabric.status:
            yield blame(FABRIC_FAILED, gpu, f"failed to register with the fabric: NVML error {fabric.status}")
        elif faults := list(_ill_health(fabric)):
            yield blame(FABRIC_UNHEALTHY, gpu, f"reports {', '.join(faults)}")
        elif _degraded(fabric):
            shared = {"status": "warn", "scope": "shared"} if all_degraded else {}
            yield blame(BANDWIDTH_DEGRADED, gpu, "has less than its full fabric bandwidth", **shared)
        elif _field(fabric, _REROUTING) == _TRUE:
            yield blame(FABRIC_RECOVERING, gpu, "reports a route recovery in progress")
        elif _field(fabric, _MANAGER_CONNECTED) == _FALSE:
            yield blame(FABRIC_RECOVERING, gpu, "reports that the fabric manager is disconnected")


def _ill_health(fabric: Fabric) -> Iterator[str]:
    if fabric.health_summary == _UNHEALTHY:
        yield "an unhealthy fabric"
    if _field(fabric, _BAD_ROUTE) == _TRUE:
        yield "an unhealthy route"
    if _field(fabric, _ACCESS_TIMEOUT) == _TRUE:
        yield "recovery from an access timeout"
    if (wrong := _field(fabric, _CONFIGURATION, bits=4)) > 1:
        yield _WRONG_CONFIGURATIONS.get(wrong, f"wrong configuration {wrong}")
    if _field(fabric, _PARTITION_ASSIGNED) == _FALSE:
        yield "no partition assigned"


def _degraded(fabric: Fabric) -> bool:
    return fabric.health_summary == _LIMITED or _field(fabric, _DEGRADED) == _TRUE


def _field(fabric: Fabric, shift: int, bits: int = 2) -> int:
    return fabric.health_mask >> shift & (1 << bits) - 1
