"""A FUSE mount whose server takes requests and never answers, so that its callers survive SIGKILL."""

import ctypes
import os
import struct
import threading

LIBC = ctypes.CDLL(None, use_errno=True)
MNT_FORCE, MNT_DETACH = 1, 2


class HungMount:
    fstype = "fuse.hang"
    source = "server:/fleet-slurm"

    def __init__(self, path):
        self.path = path
        path.mkdir(exist_ok=True)
        device = os.open("/dev/fuse", os.O_RDWR)
        options = b"fd=%d,rootmode=40000,user_id=0,group_id=0,allow_other" % device
        failed = LIBC.mount(self.source.encode(), bytes(path), self.fstype.encode(), 0, options)
        assert not failed, os.strerror(ctypes.get_errno())
        self._server = threading.Thread(target=self._serve, args=[device], daemon=True)
        self._server.start()

    def _take(self, device, request):
        """Never answers."""

    def _serve(self, device):
        try:
            (unique,) = struct.unpack_from("<Q", os.read(device, 1 << 17), 8)  # FUSE_INIT
            body = struct.pack("<IIIIHHI", 7, 31, 0, 0, 0, 0, 4096).ljust(64, b"\0")
            os.write(device, struct.pack("<IiQ", 16 + len(body), 0, unique) + body)
            while True:
                self._take(device, os.read(device, 1 << 17))
        except OSError:  # The connection was aborted.
            os.close(device)

    def release(self):
        """Fail every waiting call, and unmount."""
        if self._server.is_alive():
            LIBC.umount2(bytes(self.path), MNT_FORCE | MNT_DETACH)
            self._server.join()
