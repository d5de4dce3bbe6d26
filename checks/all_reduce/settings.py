"""The keys of `[checks.all_reduce]`."""

import re
from typing import Annotated, Literal

from msgspec import Meta, field

from checks import AbsolutePath, Seconds
from checks.rules.gpus import GpuChoice

# What decides which rank a process is, which GPU it gets and where it meets the others.
PLACEMENT = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*|CCL_(LOCAL|KVS)_.*"
    r"|NCCL_(COMM_ID|HOSTID|OOB_NET_.*)|(NCCL|GLOO)_SOCKET_IFNAME"
    r"|CUDA_(VISIBLE_DEVICES|DEVICE_ORDER)|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR"
)
SHORTCUTS_OFF = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def bypasses_nics(name: str, value: str) -> bool:
    return SHORTCUTS_OFF.get(name, value) != value or (name, value.lower()) == ("NCCL_NET", "socket")


class Settings(GpuChoice, frozen=True):
    backend: Literal["nccl", "torch"] = "nccl"
    nccl_library: AbsolutePath | None = None
    python: Annotated[str, Meta(pattern=r"^[^\x00]+$")] = "python3"
    torch_backend: Literal["nccl", "xccl", "gloo"] = "nccl"
    # With more ranks than this the sums are no longer exact in float32.
    ranks: Annotated[int, Meta(ge=1, le=128)] | None = None
    transport: Literal["nvlink", "mnnvl", "ib_loopback"] = "nvlink"
    message_mib: Annotated[int, Meta(ge=1, le=16384)] = 256
    min_busbw_gbps: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    startup_timeout_seconds: Seconds = 120
    stall_timeout_seconds: Seconds = 30
    env: dict[str, str | int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.backend == "nccl" and (self.torch_backend != "nccl" or self.python != "python3"):
            raise ValueError('python and torch_backend need backend = "torch"')
        if self.backend == "torch" and self.nccl_library:
            raise ValueError('nccl_library needs backend = "nccl": PyTorch loads its own copy')
        if self.transport != "nvlink" and not self.on_nvidia:
            raise ValueError(f'transport = "{self.transport}" needs NCCL, not {self.torch_backend}')
        if self.torch_backend == "xccl" and not self.ranks:
            raise ValueError('torch_backend = "xccl" needs ranks, the number of Intel GPUs to test')
        for name, value in self.env.items():
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) or "\0" in str(value):
                raise ValueError(f"env: {name!r} is not a valid environment variable")
            if PLACEMENT.fullmatch(name):
                raise ValueError(f"env may not set {name}: the check places its ranks and their rendezvous")
            if self.transport == "ib_loopback" and bypasses_nics(name, str(value)):
                raise ValueError(f"env: with {name} = {value}, ib_loopback would pass without using the NICs")

    @property
    def on_nvidia(self) -> bool:
        return self.torch_backend == "nccl"
