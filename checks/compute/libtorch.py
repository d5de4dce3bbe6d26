"""The `torch` backend of rank.py."""

from __future__ import annotations

import ctypes
import platform
import re
import time
from typing import Callable  # noqa: UP035

from checks.compute.device import BUFFERS, WIDEST, LackingError
from checks.ranks.inside.pytorch import TorchDevice

# The inputs' type, the product's, and its format. Before 2.8 PyTorch cannot keep a BF16 product in float32.
_KINDS = {
    "fp32": ("float32", "float32", "f"),
    "fp64": ("float64", "float64", "d"),
    "tf32": ("float32", "float32", "f"),
    "bf16": ("bfloat16", "bfloat16", "bf16"),
    "int8": ("int8", "int32", "i"),
}
_LACKING = re.compile(r"not.(implemented|supported|compiled)|unsupported|(n't|not) support", re.IGNORECASE)


class Torch(TorchDevice):
    def __init__(self, kind: str) -> None:
        super().__init__(kind)
        built = self.torch.version
        toolkit = {"cuda": built.cuda or built.hip, "xpu": getattr(built, "xpu", None), "cpu": "CPUs"}[kind]
        if not toolkit:
            raise ImportError(f"PyTorch {self.torch.__version__} was built without {kind}")
        self.version = f"PyTorch {self.torch.__version__}"
        if self.accelerator:
            self.version += f" with {'ROCm' if built.hip else kind.upper()} {toolkit}"

    def model(self) -> str:
        if self.accelerator:
            about = self.accelerator.get_device_properties(self.device)
            units = getattr(about, "multi_processor_count", None)
            return f"{about.name} with {units} SMs" if units else str(about.name)
        with open("/proc/cpuinfo") as processors:
            named = re.search(r"^(?:model name|CPU part)\s*: (.*)", processors.read(), re.MULTILINE)
        return f"{platform.machine()} {named[1] if named else 'CPU'}"

    def allocate(self, size: int) -> None:
        torch, length = self.torch, WIDEST * size * size
        self._size = size
        self._bytes = {name: torch.zeros(length, dtype=torch.uint8, device=self.device) for name in BUFFERS}
        self._host = torch.zeros(length, dtype=torch.uint8)
        if self.accelerator:
            self._host = self._host.pin_memory()

    def select(self, kind: str) -> tuple[str, int]:
        torch, n = self.torch, self._size
        on_nvidia = self.kind == "cuda" and not torch.version.hip
        if kind == "tf32" and not on_nvidia:
            raise LackingError("it needs an NVIDIA GPU")
        if kind in ("tf32", "bf16") and on_nvidia and torch.cuda.get_device_capability()[0] < 8:
            raise LackingError("it needs compute capability 8")
        if kind == "int8" and not hasattr(torch, "_int_mm"):
            raise LackingError("this PyTorch has no INT8 product")
        if self.kind == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = kind == "tf32"
        inputs, output, form = _KINDS[kind]
        self._left, self._right, self._product, self._reference = (
            self._bytes[buffer].view(getattr(torch, dtype))[: n * n].view(n, n)
            for buffer, dtype in zip(BUFFERS, (inputs, inputs, output, output))  # noqa: B905
        )
        self._multiply = torch._int_mm if kind == "int8" else torch.mm
        return form, 0

    def wipe(self) -> None:
        self._product.fill_(float("nan") if self._product.is_floating_point() else -(2**31))

    def multiply(self) -> None:
        try:
            self._multiply(self._right, self._left.t(), out=self._product)
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or _LACKING.search(str(error)):
                raise LackingError(str(error)) from None
            raise

    def differs(self) -> bool:
        return not self.torch.equal(self._product, self._reference)

    def write(self, buffer: str, offset: int, data: bytearray) -> None:
        host = self.torch.frombuffer(data, dtype=self.torch.uint8)
        self._bytes[buffer][offset : offset + len(data)].copy_(host)

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        host = self.torch.frombuffer(into, dtype=self.torch.uint8)
        host.copy_(self._bytes[buffer][offset : offset + len(into)])

    def copy(self, to: str, offset: int, source: str, length: int) -> None:
        self._bytes[to][offset : offset + length].copy_(self._bytes[source][:length])

    def to_host(self, buffer: str, length: int) -> memoryview:
        self._host[:length].copy_(self._bytes[buffer][:length])
        # Not through numpy(), since a site's PyTorch may come without NumPy.
        return memoryview((ctypes.c_char * length).from_address(self._host.data_ptr()))

    def from_host(self, buffer: str, length: int) -> None:
        self._bytes[buffer][:length].copy_(self._host[:length])

    def timed(self, work: Callable[[], object]) -> float:
        if not self.accelerator:
            began = time.perf_counter()
            work()
            return time.perf_counter() - began
        start, end = (self.accelerator.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    def close(self) -> None:
        self.synchronize()
