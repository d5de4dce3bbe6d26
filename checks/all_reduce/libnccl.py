"""The `nccl` backend of rank.py: NCCL through ctypes, with no toolkit or PyTorch."""

from __future__ import annotations

import ctypes
import time
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from typing import Any

from checks.ranks.inside.libcuda import Cuda, bind, text


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


NCCL: dict[str, tuple[Any, ...]] = {
    "ncclGetVersion": (POINTER(c_int),),
    "ncclGetErrorString": (c_int,),
    "ncclGetLastError": (c_void_p,),
    "ncclGetUniqueId": (POINTER(UniqueId),),
    "ncclCommInitRank": (POINTER(c_void_p), c_int, UniqueId, c_int),
    "ncclAllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclSend": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclRecv": (c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "ncclGroupStart": (),
    "ncclGroupEnd": (),
    "ncclCommGetAsyncError": (c_void_p, POINTER(c_int)),
    "ncclCommDestroy": (c_void_p,),
}
_GIVE_TEXT = ("ncclGetErrorString", "ncclGetLastError")

CUDA_ERROR_NOT_READY = 600
CU_STREAM_NON_BLOCKING = 1
NCCL_FLOAT32, NCCL_SUM, NCCL_IN_PROGRESS = 7, 0, 7
_NAN = 0xFFFFFFFF


class NcclError(Exception):
    pass


class Nccl:
    def __init__(self, library: str) -> None:
        self._nccl = bind(library, NCCL, _GIVE_TEXT)
        self._cuda = Cuda()
        self._stream, self._communicator = c_void_p(), c_void_p()
        code = c_int()
        self._call_nccl("ncclGetVersion", byref(code))
        self.version = f"NCCL {code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"

    def open(self, rank: int, gpu: str, ranks: int) -> None:
        self._cuda.open(gpu)
        # Copies do not wait for such a stream, so they cannot hide a wait that returns early.
        self._cuda.call("cuStreamCreate", byref(self._stream), CU_STREAM_NON_BLOCKING)

    def invitation(self) -> bytes:
        unique = UniqueId()
        self._call_nccl("ncclGetUniqueId", byref(unique))
        return bytes(unique)

    def join(self, invitation: bytes, rank: int, ranks: int) -> None:
        self._ranks = ranks
        unique = UniqueId.from_buffer_copy(invitation)
        self._call_nccl("ncclCommInitRank", byref(self._communicator), ranks, unique, rank)
        self._cuda.make_current()  # NCCL switches devices as it works

    def allocate(self, elements: int) -> None:
        self._elements = elements
        self._buffers = {name: self._cuda.allocate(4 * elements) for name in ("source", "result")}

    def write_source(self, offset: int, data: bytearray) -> None:
        self._cuda.write(self._buffers["source"] + 4 * offset, data)

    def read(self, buffer: str, offset: int, into: bytearray) -> None:
        self._cuda.read(self._buffers[buffer] + 4 * offset, into)

    def reset(self) -> None:
        self._cuda.call("cuMemsetD32_v2", self._buffers["result"], _NAN, self._elements)
        self._cuda.call("cuCtxSynchronize")  # the fill and the uploads return before they are done

    def all_reduce(self) -> None:
        self._running = "all_reduce"
        source, result = self._buffers.values()
        operation = (self._elements, NCCL_FLOAT32, NCCL_SUM)
        self._call_nccl("ncclAllReduce", source, result, *operation, self._communicator, self._stream)

    def all_to_all(self) -> None:
        """As in nccl-tests: ncclAlltoAll came only with 2.28."""
        self._running = "all_to_all"
        source, result = self._buffers.values()
        chunk = self._elements // self._ranks
        self._call_nccl("ncclGroupStart")
        for peer in range(self._ranks):
            transfer = (chunk, NCCL_FLOAT32, peer, self._communicator, self._stream)
            self._call_nccl("ncclSend", source + 4 * chunk * peer, *transfer)
            self._call_nccl("ncclRecv", result + 4 * chunk * peer, *transfer)
        self._call_nccl("ncclGroupEnd")

    def wait(self) -> None:
        """Poll: cuStreamSynchronize would spin, and would never hear of an error that only NCCL knows."""
        start, state = time.perf_counter(), c_int()
        while True:
            result = self._cuda.library.cuStreamQuery(self._stream)
            if result != CUDA_ERROR_NOT_READY:
                self._cuda.check("cuStreamQuery", result)
            self._call_nccl("ncclCommGetAsyncError", self._communicator, byref(state))
            if state.value != NCCL_IN_PROGRESS:
                self._check_nccl(f"the {self._running}", state.value)
            if result != CUDA_ERROR_NOT_READY:
                return
            time.sleep(min((time.perf_counter() - start) / 100, 0.02))  # adds at most 1% to a timing

    def close(self) -> None:
        self._call_nccl("ncclCommDestroy", self._communicator)
        self._cuda.make_current()
        self._cuda.call("cuStreamDestroy_v2", self._stream)
        self._cuda.close(self._buffers)

    def _call_nccl(self, function: str, *arguments: object) -> None:
        self._check_nccl(function, getattr(self._nccl, function)(*arguments))

    def _check_nccl(self, what: str, result: int) -> None:
        if result:
            meaning = text(self._nccl.ncclGetErrorString(result)).partition(" (run with")[0]
            last = text(self._nccl.ncclGetLastError(None))
            raise NcclError(f"{what} gave {meaning} ({result}){': ' if last else ''}{last}")
