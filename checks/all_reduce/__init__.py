"""A short, verified all_reduce on this node's GPUs that names the stage and the GPU where it broke."""

from collections.abc import Mapping
from typing import Any

from checks import Active, Check
from checks.all_reduce.judge import BANDWIDTH, judge
from checks.all_reduce.probe import probe
from checks.all_reduce.reasons import CODE
from checks.all_reduce.settings import Settings
from checks.ranks.settings import complete
from checks.rules.gpus import GPU_CHECKS

_TIMEOUT_SECONDS = 180.0


def fit_preset(keys: dict[str, Any], site: Mapping[str, Any]) -> dict[str, Any]:
    imex = site.get("imex")
    if isinstance(imex, dict) and (imex.get("mode") == "per_job" or imex.get("enabled") is False):
        # Between jobs such a node has no IMEX daemon, and mnnvl would fail on every tray.
        return {key: value for key, value in keys.items() if key != "transport"}
    return keys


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
    active=Active(_TIMEOUT_SECONDS, at_boot_after=GPU_CHECKS, validates=True),
    timeout_for=timeout_for,
    complete=complete,
    probe_settings=(
        "ignore",
        "ignore_gpus",
        "backend",
        "nccl_library",
        "python",
        "torch_backend",
        "ranks",
        "transport",
        "message_mib",
        "env",
    ),
    fit_preset=fit_preset,
    figures=(BANDWIDTH,),
)
