"""Admin commands through the passthrough ioctl. The caller waits uninterruptibly: use these in a child."""

import errno
import functools
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from checks import Outcome, Step
from checks.readers.nvme import pages

ALL_NAMESPACES = 0xFFFFFFFF

INVALID_OPCODE = 0x001
INVALID_FIELD = 0x002
INVALID_NAMESPACE = 0x00B
INVALID_LOG_PAGE = 0x109
SELF_TEST_IN_PROGRESS = 0x11D

_STATUSES = {
    INVALID_OPCODE: "invalid opcode",
    INVALID_FIELD: "invalid field",
    0x006: "internal error",
    INVALID_NAMESPACE: "invalid namespace or format",
    0x01D: "sanitize in progress",
    INVALID_LOG_PAGE: "invalid log page",
    SELF_TEST_IN_PROGRESS: "self-test in progress",
    0x370: "host path error",
    0x371: "aborted by the host",
}
_NVME_IOCTL_ADMIN_CMD = 0xC0484E41
_COMMAND = struct.Struct("=B3xI16xQ4xII20xI4x")  # opcode, nsid, addr, data_len, cdw10, timeout_ms
_GET_LOG, _IDENTIFY, _SELF_TEST = 0x02, 0x06, 0x14
_COMMANDS = ("Identify", "Get SMART Log", "Get Self-test Log", "Device Self-test")


class Refusal(Struct, frozen=True):
    """Why a command gave no data: an error from the kernel, or else a status from the drive."""

    command: str
    errno: int = 0
    status: int = 0

    @property
    def denied(self) -> bool:
        return self.errno in (errno.EACCES, errno.EPERM)

    @property
    def resetting(self) -> bool:
        """`open` gives EAGAIN unless the controller is live, and EINTR is the driver cancelling a command."""
        return self.errno in (errno.EAGAIN, errno.EINTR)

    @property
    def unsupported(self) -> bool:
        return self.status in (INVALID_OPCODE, INVALID_FIELD, INVALID_LOG_PAGE)

    def __str__(self) -> str:
        if self.errno:
            why = "cancelled by the driver" if self.errno == errno.EINTR else os.strerror(self.errno)
            return f"{self.command} failed: {why}"
        name = f" ({_STATUSES[self.status]})" if self.status in _STATUSES else ""
        return f"{self.command} was refused with status {self.status:#05x}{name}"


class CommandError(Exception):
    def __init__(self, refusal: Refusal) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal


class Admin:
    """An open controller. Each method names its step, and raises `CommandError` if it fails."""

    def __init__(self, descriptor: int, step: Step) -> None:
        self._descriptor = descriptor
        self._step = step

    def identify(self) -> pages.Identity:
        return pages.decode_identity(self._send("Identify", _IDENTIFY, 0, 1, pages.IDENTIFY_BYTES))

    def smart(self) -> pages.Smart:
        return pages.decode_smart(self._log("Get SMART Log", 0x02, pages.SMART_BYTES))

    def self_test_page(self) -> bytes:
        return self._log("Get Self-test Log", 0x06, pages.SELF_TEST_BYTES)

    def start_self_test(self, code: int, nsid: int) -> None:
        self._send("Device Self-test", _SELF_TEST, nsid, code, 0)

    def _log(self, name: str, log: int, size: int) -> bytes:
        # Many drives refuse a log that is asked for by namespace.
        return self._send(name, _GET_LOG, ALL_NAMESPACES, (size // 4 - 1) << 16 | log, size)

    def _send(self, name: str, opcode: int, nsid: int, cdw10: int, size: int) -> bytes:
        # Not fcntl.ioctl: from Python 3.14 it retries on EINTR, resending a command that just timed out.
        import ctypes

        data = ctypes.create_string_buffer(size)
        # timeout_ms stays 0, the kernel's default: when it runs out, the driver resets the controller.
        fields = _COMMAND.pack(opcode, nsid, ctypes.addressof(data) if size else 0, size, cdw10, 0)
        command = ctypes.create_string_buffer(fields, _COMMAND.size)
        self._step(name)
        returned = _libc().ioctl(self._descriptor, ctypes.c_ulong(_NVME_IOCTL_ADMIN_CMD), command)
        if returned < 0:
            raise CommandError(Refusal(name, errno=ctypes.get_errno()))
        if returned > 0:
            # The buffer is still zeroed, which would decode as a healthy drive.
            raise CommandError(Refusal(name, status=returned & 0x7FF))
        return data.raw


@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


@contextmanager
def opened(device: str, step: Step) -> Iterator[Admin]:
    step("open")
    try:
        descriptor = os.open(device, os.O_RDONLY)
    except OSError as error:
        raise CommandError(Refusal(f"opening {device}", errno=error.errno or errno.EIO)) from None
    try:
        yield Admin(descriptor, step)
    finally:
        os.close(descriptor)


def unanswered(outcome: Outcome[Any], timeout: float) -> str:
    """What the drive left unanswered, or "" if the child may merely have lacked time or CPU."""
    if not (outcome.hung and outcome.step in _COMMANDS):
        return ""
    waited = outcome.step_seconds
    if waited < timeout / 2 or (outcome.diagnosis and outcome.diagnosis.state not in "DS"):
        return ""
    process = f" ({outcome.diagnosis})" if outcome.diagnosis else ""
    return f"gave no answer to {outcome.step} in {waited:.0f} s{process}"
