"""A FUSE mount of one empty folder, whose `statvfs` takes as long as a test says."""

import contextlib
import errno
import os
import struct
import threading

from tests.lab.hung_mount import HungMount

_FORGET, _GETATTR, _STATFS, _INTERRUPT = 2, 3, 17, 36  # from linux/fuse.h
_ANSWERS = {
    _GETATTR: struct.pack("<QII6Q10I", 0, 0, 0, 1, *[0] * 8, 0o40755, 2, 0, 0, 0, 4096, 0),
    _STATFS: struct.pack("<5Q4I", *[1 << 30] * 5, 4096, 255, 4096, 0).ljust(80, b"\0"),
}


class SlowMount(HungMount):
    def __init__(self, path, seconds):
        """With None for `seconds`, now or later, it never answers."""
        self.seconds = seconds
        super().__init__(path)

    def _take(self, device, request):
        opcode, unique = struct.unpack_from("<IQ", request, 4)
        body = _ANSWERS.get(opcode, b"")
        reply = struct.pack("<IiQ", 16 + len(body), 0 if body else -errno.ENOSYS, unique) + body

        def answer():
            with contextlib.suppress(OSError):
                if self._server.is_alive():
                    os.write(device, reply)

        if opcode == _STATFS and self.seconds is not None:
            timer = threading.Timer(self.seconds, answer)
            timer.daemon = True
            timer.start()
        elif opcode not in (_STATFS, _FORGET, _INTERRUPT):
            answer()
