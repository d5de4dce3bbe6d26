"""The `cublas` backend of rank.py. All work is on the default stream, which keeps it in order and repeatable."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_double, c_float, c_int, c_void_p
from typing import Any, Callable, NamedTuple  # noqa: UP035

from checks.compute.device import BUFFERS, WIDEST, LackingError
from checks.ranks.inside.libcuda import Cuda, bind, text

_SHAPE = (c_void_p, c_int, c_int, c_int, c_int)  # handle, two operations, rows, columns
_TYPED = (c_void_p, c_int, c_int)  # a matrix, its type and its leading dimension
_GEAM = (*_SHAPE, c_void_p, c_void_p, c_int, c_void_p, c_void_p, c_int, c_void_p, c_int)
_ASUM = (c_void_p, c_int, c_void_p, c_int, c_void_p)
CUBLAS: dict[str, tuple[Any, ...]] = {
    "cublasGetProperty": (c_int, POINTER(c_int)),
    "cublasGetStatusName": (c_int,),
    "cublasCreate_v2": (POINTER(c_void_p),),
    "cublasDestroy_v2": (c_void_p,),
    "cublasGemmEx": (*_SHAPE, c_int, c_void_p, *_TYPED, *_TYPED, c_void_p, *_TYPED, c_int, c_int),
    "cublasSgeam": _GEAM,
    "cublasDgeam": _GEAM,
    "cublasSasum_v2": _ASUM,
    "cublasDasum_v2": _ASUM,
}
_MAJOR_VERSIONS = (13, 12, 11)
_OP_N, _OP_T, _GEMM_DEFAULT = 0, 1, -1
_ARCH_MISMATCH, _NOT_SUPPORTED = 8, 15
_MULTIPROCESSOR_COUNT, _COMPUTE_CAPABILITY_MAJOR = 16, 75
_NAN = 0xFFFFFFFF
# cuBLAS can subtract only floats. An INT8 product, at most 2**28, is added to this, so that each element's
# bits are those of a normal float32, and two differ as floats exactly when they differ as integers.
_INT_BIAS = 0x40000000


class Kind(NamedTuple):
    inputs: int  # cudaDataType
    output: int
    compute: int  # cublasComputeType_t
    scalar: Any
    form: str  # the output's
    capability: int = 0  # on an older GPU, cuBLAS would quietly use other units


KINDS = {
    "fp32": Kind(0, 0, 68, c_float, "f"),
    "fp64": Kind(1, 1, 70, c_double, "d"),
    "tf32": Kind(0, 0, 77, c_float, "f", capability=8),
    "bf16": Kind(14, 0, 68, c_float, "f", capability=8),
    "int8": Kind(3, 10, 72, c_int, "i"),
}


class CublasError(Exception):
    pass


def load(paths: list[str]) -> ctypes.CDLL:
    errors = []
    for path in paths:
        try:
            return bind(path, CUBLAS, ("cublasGetStatusName",))
        except ImportError as error:
            errors.append(str(error))
    raise ImportError("; ".join(errors) or "the driver is too old for cuBLAS 11")


class Cublas:
    def __init__(self, library: str | None) -> None:
        self._cuda = Cuda()
        # A node can have several toolkits, and one that is newer than the driver would not start.
        newest = self._cuda_number("cuDriverGetVersion") // 1000
        found = [f"libcublas.so.{major}" for major in _MAJOR_VERSIONS if major <= newest]
        self._library = load([library] if library else found)
        self._handle, self._host = c_void_p(), c_void_p()
        self._events = c_void_p(), c_void_p()
        parts = c_int(), c_int(), c_int()
        for which, part in enumerate(parts):
            self._call("cublasGetProperty", which, byref(part))
        self.version = "cuBLAS " + ".".join(str(part.value) for part in parts)

    def open(self, rank: int, gpu: str, ranks: int) -> None:
        self._cuda.open(gpu)
        self._call("cublasCreate_v2", byref(self._handle))
        for event in self._events:
            self._cuda.call("cuEventCreate", byref(event), 0)

    def model(self) -> str:
        name = ctypes.create_string_buffer(256)
        self._cuda.call("cuDeviceGetName", name, len(name), self._cuda.device)
        return f"{text(name.value)} with {self._attribute(_MULTIPROCESSOR_COUNT)} SMs"

    def allocate(self, size: int) -> None:
        self._size, length = size, WIDEST * size * size
        self._buffers = {name: self._cuda.allocate(length) for name in (*BUFFERS, "difference")}
        self._cuda.call("cuMemAllocHost_v2", byref(self._host), length)

    def select(self, kind: str) -> tuple[str, int]:
        self._kind = KINDS[kind]
        if self._attribute(_COMPUTE_CAPABILITY_MAJOR) < self._kind.capability:
            raise LackingError(f"it needs compute capability {self._kind.capability}")
        self._bias = _INT_BIAS if kind == "int8" else 0
        return self._kind.form, self._bias

    def wipe(self) -> None:
        words = self._size**2 * ctypes.sizeof(self._kind.scalar) // 4
        self._cuda.call("cuMemsetD32_v2", self._buffers["product"], self._bias or _NAN, words)

    def multiply(self) -> None:
        """With the left matrix transposed, the one layout in which tensor cores take INT8."""
        kind, n, at = self._kind, self._size, self._buffers
        status = self._library.cublasGemmEx(
            *(self._handle, _OP_T, _OP_N, n, n, n, byref(kind.scalar(1))),
            *(at["left"], kind.inputs, n, at["right"], kind.inputs, n),
            *(byref(kind.scalar(1 if self._bias else 0)), at["product"], kind.output, n),
            *(kind.compute, _GEMM_DEFAULT),
        )
        self._check("cublasGemmEx", status, (_ARCH_MISMATCH, _NOT_SUPPORTED))

    def differs(self) -> bool:
        """Absolute differences cannot cancel, and a NaN stays one: only equal matrices sum to zero."""
        letter, real = ("D", c_double) if self._kind.form == "d" else ("S", c_float)
        n, at, total = self._size, self._buffers, real(1)
        self._call(
            *(f"cublas{letter}geam", self._handle, _OP_N, _OP_N, n, n),
            *(byref(real(1)), at["product"], n, byref(real(-1)), at["reference"], n, at["difference"], n),
        )
        self._call(f"cublas{letter}asum_v2", self._handle, n * n, at["difference"], 1, byref(total))
        return total.value != 0

    def write(self, buffer: str, offset: int, data: bytearray) -> None:
        self._cuda.write(self._buffers[buffer] + offset, data)

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        self._cuda.read(self._buffers[buffer] + offset, into)

    def copy(self, to: str, offset: int, source: str, length: int) -> None:
        self._cuda.call("cuMemcpyDtoD_v2", self._buffers[to] + offset, self._buffers[source], length)

    def to_host(self, buffer: str, length: int) -> memoryview:
        self._cuda.call("cuMemcpyDtoH_v2", self._host, self._buffers[buffer], length)
        return memoryview((ctypes.c_char * length).from_address(self._host.value or 0))

    def from_host(self, buffer: str, length: int) -> None:
        self._cuda.call("cuMemcpyHtoD_v2", self._buffers[buffer], self._host, length)

    def timed(self, work: Callable[[], object]) -> float:
        (start, end), milliseconds = self._events, c_float()
        self._cuda.call("cuEventRecord", start, None)
        work()
        self._cuda.call("cuEventRecord", end, None)
        self._cuda.call("cuEventSynchronize", end)
        self._cuda.call("cuEventElapsedTime", byref(milliseconds), start, end)
        return milliseconds.value / 1000

    def close(self) -> None:
        self._call("cublasDestroy_v2", self._handle)
        self._cuda.call("cuMemFreeHost", self._host)
        self._cuda.close(self._buffers)

    def _attribute(self, which: int) -> int:
        return self._cuda_number("cuDeviceGetAttribute", which, self._cuda.device)

    def _cuda_number(self, function: str, *arguments: object) -> int:
        number = c_int()
        self._cuda.call(function, byref(number), *arguments)
        return number.value

    def _call(self, function: str, *arguments: object) -> None:
        self._check(function, getattr(self._library, function)(*arguments))

    def _check(self, what: str, status: int, lacking: tuple[int, ...] = ()) -> None:
        if status:
            name = text(self._library.cublasGetStatusName(status))
            raise (LackingError if status in lacking else CublasError)(f"{what} gave {name} ({status})")
