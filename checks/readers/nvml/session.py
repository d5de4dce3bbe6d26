"""Calling NVML so that no error escapes. Only a child may do so: any call can hang or crash."""

import ctypes
import functools
import struct
import time
from collections.abc import Sequence
from typing import Any

from checks import Step
from checks.readers.nvml.readings import Failure, Return

_UNSUPPORTED = {
    Return.INVALID_ARGUMENT,  # a field, link or threshold that this driver has never heard of
    Return.NOT_SUPPORTED,
    Return.FUNCTION_NOT_FOUND,
    Return.ARGUMENT_VERSION_MISMATCH,
    Return.DEPRECATED,
}
_QUIET_SECONDS = 0.5
_FIELD = struct.Struct("II16xII8s")  # nvmlFieldValue_t: id, scope, two times, value type, return code, value
_VALUE_FORMATS = "dILQqiH"  # by nvmlValueType_t


def _failure(code: int) -> Failure:
    import pynvml

    return Failure(code, str(pynvml.NVMLError(code)))


@functools.cache
def initialise() -> Failure | None:
    """Once a process. There is no shutdown: the child's exit closes the devices."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return _failure(error.value)
    return None


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libnvidia-ml.so.1")


class Device:
    """One GPU. A query that is not answered gives None, and is noted in `failures` unless unsupported."""

    def __init__(self, address: str, failures: dict[str, Failure], step: Step) -> None:
        import pynvml

        self._nvml = pynvml
        self._step = step
        self.failures = failures
        self.begin("identity")
        try:
            self._handle = pynvml.nvmlDeviceGetHandleByPciBusId(address)
        except pynvml.NVMLError as error:
            failures["handle"] = _failure(error.value)

    def begin(self, group: str, so_far: object = None) -> None:
        """A step wakes the agent, so each stands for a group of calls."""
        self._group, self._announced = group, time.monotonic()
        self._step(f"NVML {group}", so_far)

    def _show_progress(self) -> None:
        """Name a slow group again, so that only a call that never returns makes a long step."""
        if time.monotonic() - self._announced > _QUIET_SECONDS:
            self.begin(self._group)

    def ask(self, query: str, function: str, *arguments: object) -> Any:
        """Call `nvmlDeviceGet<function>`. `query` is its name for an operator."""
        return self.call(query, f"nvmlDeviceGet{function}", self._handle, *arguments)

    def call(self, query: str, function: str, *arguments: object) -> Any:
        if not hasattr(self._nvml, function):  # older bindings
            return None
        self._show_progress()
        try:
            return getattr(self._nvml, function)(*arguments)
        except self._nvml.NVMLError as error:
            self._note(query, error.value)
        except UnicodeDecodeError:  # a damaged InfoROM can put any bytes in a serial
            self._note(query, Return.UNKNOWN)
        return None

    def fill(self, query: str, function: str, answer: ctypes.Structure) -> bool:
        """Like `ask`, past the bindings, for a struct that we declare ourselves."""
        return self._call_library(query, function, ctypes.byref(answer))

    def _call_library(self, query: str, function: str, *arguments: object) -> bool:
        self._show_progress()
        symbol = getattr(_library(), f"nvmlDeviceGet{function}", None)
        code = symbol(self._handle, *arguments) if symbol else Return.FUNCTION_NOT_FOUND
        if code:
            self._note(query, code)
        return not code

    def fields(self, query: str, ids: Sequence[int | tuple[int, int]]) -> list[int | None]:
        """The value of each field, named by its id or by its id and scope."""
        # Past the bindings, whose structs took half the time of a whole reading.
        request = b"".join(_FIELD.pack(*(i if isinstance(i, tuple) else (i, 0)), 0, 0, b"") for i in ids)
        answers = ctypes.create_string_buffer(request, len(request))
        if not self._call_library(query, "FieldValues", len(ids), answers):
            return [None] * len(ids)
        return [self._value(query, *answer[2:]) for answer in _FIELD.iter_unpack(answers.raw)]

    def _value(self, query: str, kind: int, code: int, value: bytes) -> int | None:
        if code:  # the call succeeds even when every field in it fails
            self._note(query, code)
            return None
        return int(struct.unpack_from(_VALUE_FORMATS[kind], value)[0]) if kind < len(_VALUE_FORMATS) else None

    def _note(self, query: str, code: int) -> None:
        if code not in _UNSUPPORTED:
            self.failures.setdefault(query, _failure(int(code)))
