"""The keys of `[checks.compute]`."""

from typing import Annotated, Literal

from msgspec import Meta, field

from checks import AbsolutePath
from checks.ranks.settings import RankSettings

Floor = Annotated[float, Meta(gt=0, le=1e6)]
_LARGEST_ON_CPUS = 1024  # a larger product could take so long that it looked like a hang


class Settings(RankSettings, frozen=True):
    seconds: Annotated[float, Meta(gt=0, le=86400)] = 60
    backend: Literal["cublas", "torch"] = "cublas"
    cublas_library: AbsolutePath | None = None
    torch_device: Literal["cuda", "xpu", "cpu"] = "cuda"
    # Each rank adds a step to all, and the agent follows 200 steps of a child.
    ranks: Annotated[int, Meta(ge=1, le=64)] | None = None
    # Beyond this size an INT8 product could leave the range in which it can be compared.
    matrix_size: Annotated[int, Meta(ge=32, le=16384, multiple_of=16)] | None = None
    min_tflops: dict[Literal["fp32", "fp64", "tf32", "bf16", "int8"], Floor] = field(default_factory=dict)
    min_memory_gbps: Floor | None = None
    min_host_gbps: Floor | None = None

    def __post_init__(self) -> None:
        if self.backend == "cublas" and (self.torch_device != "cuda" or self.python != "python3"):
            raise ValueError('python and torch_device need backend = "torch"')
        if self.backend == "torch" and self.cublas_library:
            raise ValueError('cublas_library needs backend = "cublas": PyTorch loads its own copy')
        if self.torch_device == "xpu" and not self.ranks:
            raise ValueError('torch_device = "xpu" needs ranks, the number of Intel GPUs to test')
        if self.on_cpus and (self.min_tflops or self.min_memory_gbps or self.min_host_gbps):
            raise ValueError('torch_device = "cpu" gets no verdict on speed, so it takes no floor')
        if self.on_cpus and self.size > _LARGEST_ON_CPUS:
            raise ValueError(f'matrix_size is at most {_LARGEST_ON_CPUS} with torch_device = "cpu"')
        super().__post_init__()

    @property
    def on_cpus(self) -> bool:
        return self.torch_device == "cpu"

    @property
    def size(self) -> int:
        return self.matrix_size or (256 if self.on_cpus else 8192)
