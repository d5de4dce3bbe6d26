"""A short, verified all_reduce on this node's GPUs that names the stage and the GPU where it broke."""

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from checks import Active, Check
from checks.all_reduce.judge import judge
from checks.all_reduce.probe import probe
from checks.all_reduce.reasons import CODE
from checks.all_reduce.settings import Settings
from checks.gpu.settings import Settings as GpuCheckSettings

_TIMEOUT_SECONDS = 180.0


def complete(settings: Settings, others: Mapping[str, Any]) -> Settings:
    """Only `gpu` disowns a GPU. One that `nvlink` ignores, say, may merely have no bridge."""
    ignored = [
        gpu for other in others.values() if isinstance(other, GpuCheckSettings) for gpu in other.ignore
    ]
    return structs.replace(settings, ignore=settings.ignore or tuple(ignored))


def timeout_for(settings: Settings) -> float:
    return max(_TIMEOUT_SECONDS, settings.startup_timeout_seconds + 2 * settings.stall_timeout_seconds)


CHECK = Check(
    description="An all_reduce on the local GPUs, with every element verified and its bandwidth measured.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    autodetect=True,
    part="gpu",
    active=Active(_TIMEOUT_SECONDS, at_boot_after=("xid", "gpu", "hbm", "nvlink", "imex")),
    timeout_for=timeout_for,
    complete=complete,
)
