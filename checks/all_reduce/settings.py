"""The keys of `[checks.all_reduce]`."""

from typing import Annotated, Literal

from msgspec import Meta

from checks import AbsolutePath
from checks.ranks.settings import RankSettings

SHORTCUTS_OFF = {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1", "NCCL_NVLS_ENABLE": "0"}


def bypasses_nics(name: str, value: str) -> bool:
    return SHORTCUTS_OFF.get(name, value) != value or (name, value.lower()) == ("NCCL_NET", "socket")


class Settings(RankSettings, frozen=True):
    backend: Literal["nccl", "torch"] = "nccl"
    nccl_library: AbsolutePath | None = None
    torch_backend: Literal["nccl", "xccl", "gloo"] = "nccl"
    # With more ranks than this the sums are no longer exact in float32.
    ranks: Annotated[int, Meta(ge=1, le=128)] | None = None
    transport: Literal["nvlink", "mnnvl", "ib_loopback"] = "nvlink"
    message_mib: Annotated[int, Meta(ge=1, le=16384)] = 256
    min_busbw_gbps: Annotated[float, Meta(gt=0, le=1e6)] | None = None

    def __post_init__(self) -> None:
        if self.backend == "nccl" and (self.torch_backend != "nccl" or self.python != "python3"):
            raise ValueError('python and torch_backend need backend = "torch"')
        if self.backend == "torch" and self.nccl_library:
            raise ValueError('nccl_library needs backend = "nccl": PyTorch loads its own copy')
        if self.transport != "nvlink" and not self.on_nvidia:
            raise ValueError(f'transport = "{self.transport}" needs NCCL, not {self.torch_backend}')
        if self.torch_backend == "xccl" and not self.ranks:
            raise ValueError('torch_backend = "xccl" needs ranks, the number of Intel GPUs to test')
        super().__post_init__()
        for name, value in self.env.items():
            if self.transport == "ib_loopback" and bypasses_nics(name, str(value)):
                raise ValueError(f"env: with {name} = {value}, ib_loopback would pass without using the NICs")

    @property
    def on_nvidia(self) -> bool:
        return self.torch_backend == "nccl"
