"""The keys that every check with ranks takes."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from msgspec import Meta, field, structs

from checks import Seconds
from checks.gpu.settings import Settings as GpuCheckSettings
from checks.rules.gpus import GpuChoice

# What decides which rank a process is, which GPU it gets and where it meets the others.
PLACEMENT = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|CCL_(LOCAL|KVS)_.*"
    r"|NCCL_(COMM_ID|HOSTID|OOB_NET_.*)|(NCCL|GLOO)_SOCKET_IFNAME"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR"
)


class RankSettings(GpuChoice, frozen=True):
    MAY_SET: ClassVar[tuple[str, ...]] = ()  # the variables of `PLACEMENT` that `env` may hold after all

    python: Annotated[str, Meta(pattern=r"^[^\x00]+$", description="a program's name or path")] = "python3"
    startup_timeout_seconds: Seconds = 120
    stall_timeout_seconds: Seconds = 30
    env: dict[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, value in self.env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in str(value):
                raise ValueError(f"env: {name!r} is not a valid environment variable")
            if PLACEMENT.fullmatch(name) and name not in self.MAY_SET:
                raise ValueError(f"env may not set {name}: the check places its ranks and their rendezvous")


S = TypeVar("S", bound=RankSettings)


def complete(settings: S, others: Mapping[str, Any]) -> S:
    """Only `gpu` disowns a GPU. One that `nvlink` ignores, say, may merely have no bridge."""
    ignored = [
        gpu for other in others.values() if isinstance(other, GpuCheckSettings) for gpu in other.ignore
    ]
    return structs.replace(settings, ignore=settings.ignore or tuple(ignored))
