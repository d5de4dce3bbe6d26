"""The `nccl` backend of rank.py: the CUDA driver and NCCL through ctypes, with no toolkit or PyTorch."""

import ctypes
import time
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


# cuda.h renames some functions by macro. The names without _v2 are the old 32-bit interface.
CUDA: dict[str, tuple[Any, ...]] = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuInit": (c_uint,),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetPCIBusId": (c_char_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxSynchronize": (),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemsetD32_v2": (c_uint64, c_uint, c_size_t),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuStreamCreate": (POINTER(c_void_p), c_uint),
    "cuStreamQuery": (c_void_p,),
    "cuStreamDestroy_v2": (c_void_p,),
}
NCCL: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommDestroy": (c_void_p,),
}
_GIVE_TEXT = ("ncclGetErrorString", "ncclGetLastError")

CUDA_ERROR_NOT_READY = 600
CU_STREAM_NON_BLOCKING = 1
NCCL_FLOAT32, NCCL_SUM, NCCL_IN_PROGRESS = 7, 0, 7
_NAN = 0xFFFFFFFF


class CudaError(Exception):
    pass


class NcclError(Exception):
    pass


def bind(path: str, signatures: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Load a library. Without `argtypes`, ctypes would cut pointers to 32 bits."""
    try:
        library = ctypes.CDLL(path)
        for name, arguments in signatures.items():
            function = getattr(library, name)
            function.argtypes = arguments
            function.restype = c_char_p if name in _GIVE_TEXT else c_int
    except (OSError, AttributeError) as error:
        raise ImportError(error) from None
    return library


def _same_slot(one: str, other: str) -> bool:
    """CUDA spells a PCI address in capitals, and its domain with 4 or 8 digits."""
    return one.lower().lstrip("0") == other.lower().lstrip("0")


class Nccl:
    def __init__(self, library: str) -> None:
        self._nccl = bind(library, NCCL)
        self._cuda = bind("libcuda.so.1", CUDA)
        self._device = c_int()
        self._context, self._stream, self._communicator = c_void_p(), c_void_p(), c_void_p()
        self._buffers = {"source": c_uint64(), "result": c_uint64()}
        code = c_int()
        self._call_nccl("ncclGetVersion", byref(code))
        self.version = f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"

    def open(self, rank: int, gpu: str, ranks: int) -> None:
        self._rank, self._ranks = rank, ranks
        self._call_cuda("cuInit", 0)
        self._find(gpu)
        self._call_cuda("cuDevicePrimaryCtxRetain", byref(self._context), self._device)
        self._call_cuda("cuCtxSetCurrent", self._context)
        # Copies do not wait for such a stream, so they cannot hide a wait that returns early.
        self._call_cuda("cuStreamCreate", byref(self._stream), CU_STREAM_NON_BLOCKING)

    def _find(self, gpu: str) -> None:
        """By address: ordinals shift when a GPU is missing, and would name the wrong one."""
        count, address = c_int(), ctypes.create_string_buffer(32)
        self._call_cuda("cuDeviceGetCount", byref(count))
        for ordinal in range(count.value):
            self._call_cuda("cuDeviceGet", byref(self._device), ordinal)
            self._call_cuda("cuDeviceGetPCIBusId", address, len(address), self._device)
            if _same_slot(address.value.decode(), gpu):
                return
        raise CudaError(f"this GPU is not among the {count.value} that CUDA sees")

    def invitation(self) -> bytes:
        unique = UniqueId()
        self._call_nccl("ncclGetUniqueId", byref(unique))
        return bytes(unique)

    def join(self, invitation: bytes, folder: str) -> None:
        unique = UniqueId.from_buffer_copy(invitation)
        self._call_nccl("ncclCommInitRank", byref(self._communicator), self._ranks, unique, self._rank)
        self._call_cuda("cuCtxSetCurrent", self._context)  # NCCL switches devices as it works

    def allocate(self, elements: int) -> None:
        self._elements = elements
        for pointer in self._buffers.values():
            self._call_cuda("cuMemAlloc_v2", byref(pointer), 4 * elements)

    def write_source(self, offset: int, data: bytearray) -> None:
        host = (ctypes.c_char * len(data)).from_buffer(data)
        self._call_cuda("cuMemcpyHtoD_v2", self._buffers["source"].value + 4 * offset, host, len(data))

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        host = (ctypes.c_char * len(into)).from_buffer(into)
        self._call_cuda("cuMemcpyDtoH_v2", host, self._buffers[buffer].value + 4 * offset, len(into))

    def reset(self) -> None:
        self._call_cuda("cuMemsetD32_v2", self._buffers["result"], _NAN, self._elements)
        self._call_cuda("cuCtxSynchronize")  # the fill and the uploads return before they are done

    def all_reduce(self) -> None:
        source, result = (pointer.value for pointer in self._buffers.values())
        operation = (self._elements, NCCL_FLOAT32, NCCL_SUM)
        self._call_nccl("ncclAllReduce", source, result, *operation, self._communicator, self._stream)

    def wait(self) -> None:
        """Poll: cuStreamSynchronize would spin, and would never hear of an error that only NCCL knows."""
        start, state = time.perf_counter(), c_int()
        while True:
            result = self._cuda.cuStreamQuery(self._stream)
            if result != CUDA_ERROR_NOT_READY:
                self._check_cuda("cuStreamQuery", result)
            self._call_nccl("ncclCommGetAsyncError", self._communicator, byref(state))
            if state.value != NCCL_IN_PROGRESS:
                self._check_nccl("the all_reduce", state.value)
            if result != CUDA_ERROR_NOT_READY:
                return
            time.sleep(min((time.perf_counter() - start) / 100, 0.02))  # adds at most 1% to a timing

    def close(self) -> None:
        self._call_nccl("ncclCommDestroy", self._communicator)
        self._call_cuda("cuCtxSetCurrent", self._context)
        self._call_cuda("cuStreamDestroy_v2", self._stream)
        for pointer in self._buffers.values():
            self._call_cuda("cuMemFree_v2", pointer)
        self._call_cuda("cuDevicePrimaryCtxRelease_v2", self._device)

    def _call_cuda(self, function: str, *arguments: object) -> None:
        self._check_cuda(function, getattr(self._cuda, function)(*arguments))

    def _call_nccl(self, function: str, *arguments: object) -> None:
        self._check_nccl(function, getattr(self._nccl, function)(*arguments))

    def _check_cuda(self, what: str, result: int) -> None:
        if result:
            name = c_char_p()
            self._cuda.cuGetErrorName(result, byref(name))
            raise CudaError(f"{what} gave {_text(name.value) or 'an unknown error'} ({result})")

    def _check_nccl(self, what: str, result: int) -> None:
        if result:
            meaning = _text(self._nccl.ncclGetErrorString(result)).partition(" (run with")[0]
            last = _text(self._nccl.ncclGetLastError(None))
            raise NcclError(f"{what} gave {meaning} ({result}){': ' if last else ''}{last}")


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace").strip()
