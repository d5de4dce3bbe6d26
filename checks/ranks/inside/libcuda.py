"""The CUDA driver through ctypes, with no toolkit or PyTorch."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

# cuda.h renames some functions by macro. The names without _v2 are the old 32-bit interface.
CUDA: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetName": (c_char_p, c_int, c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemAllocHost_v2": (POINTER(c_void_p), c_size_t),
    "cuMemFreeHost": (c_void_p,),
    "cuMemsetD32_v2": (c_uint64, c_uint, c_size_t),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoD_v2": (c_uint64, c_uint64, c_size_t),
    "cuEventCreate": (POINTER(c_void_p), c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuEventSynchronize": (c_void_p,),
    "cuEventElapsedTime": (POINTER(c_float), c_void_p, c_void_p),  # its _v2 needs a driver for CUDA 12.8
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamQuery": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
}


class CudaError(Exception):
    pass


def bind(path: str, signatures: dict[str, tuple[Any, ...]], give_text: tuple[str, ...] = ()) -> ctypes.CDLL:
    """Load a library. Without `argtypes`, ctypes would cut pointers to 32 bits."""
    try:
        library = ctypes.CDLL(path)
        for name, arguments in signatures.items():
            function = getattr(library, name)
            function.argtypes = arguments
            function.restype = c_char_p if name in give_text else c_int
    except (OSError, AttributeError) as error:
        raise ImportError(error) from None
    return library


def _same_slot(one: str, other: str) -> bool:
    """CUDA spells a PCI address in capitals, and its domain with 4 or 8 digits."""
    return one.lower().lstrip("0") == other.lower().lstrip("0")


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace").strip()


class Cuda:
    def __init__(self) -> None:
        self.library = bind("libcuda.so.1", CUDA)
        self.device, self._context = c_int(), c_void_p()

    def open(self, gpu: str) -> None:
        self.call("cuInit", 0)
        self._find(gpu)
        self.call("cuDevicePrimaryCtxRetain", byref(self._context), self.device)
        self.make_current()

    def _find(self, gpu: str) -> None:
        """By address: ordinals shift when a GPU is missing, and would name the wrong one."""
        count, address = c_int(), ctypes.create_string_buffer(32)
        self.call("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self.call("cuDeviceGet", byref(self.device), ordinal)
            self.call("cuDeviceGetPCIBusId", address, len(address), self.device)
            if _same_slot(address.value.decode(), gpu):
                return
        raise CudaError(f"this GPU is not among the {count.value} that CUDA sees")

    def make_current(self) -> None:
        self.call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        pointer = c_uint64()
        self.call("cuMemAlloc_v2", byref(pointer), size)
        return pointer.value

    def write(self, address: int, data: bytearray) -> None:
        self.call("cuMemcpyHtoD_v2", address, (ctypes.c_char * len(data)).from_buffer(data), len(data))

    def read(self, address: int, into: bytearray) -> None:
        self.call("cuMemcpyDtoH_v2", (ctypes.c_char * len(into)).from_buffer(into), address, len(into))

    def close(self, buffers: dict[str, int]) -> None:
        for address in buffers.values():
            self.call("cuMemFree_v2", address)
        self.call("cuDevicePrimaryCtxRelease_v2", self.device)

    def call(self, function: str, *arguments: object) -> None:
        self.check(function, getattr(self.library, function)(*arguments))

    def check(self, what: str, result: int) -> None:
        if result:
            name = c_char_p()
            self.library.cuGetErrorName(result, byref(name))
            raise CudaError(f"{what} gave {text(name.value) or 'an unknown error'} ({result})")
