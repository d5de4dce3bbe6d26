"""A node with every passive check on: stand-in GPUs, drives and ports, and a real mount."""

import contextlib
import ctypes
import json
import os
import shutil
import socket
import tempfile

from tests.node import Node
from tests.standins.imex import install_imex
from tests.standins.nvme import install_drives
from tests.standins.nvml import Gpus
from tests.standins.rdma import install_ports

LIBC = ctypes.CDLL(None, use_errno=True)
MNT_DETACH = 2
PASSIVE = {"disk", "gpu", "hbm", "host", "imex", "kernel", "nvlink", "nvme", "pcie", "rdma", "vast", "xid"}


def mount(path):
    path.mkdir(exist_ok=True)
    assert not LIBC.mount(b"server:/fleet", bytes(path), b"tmpfs", 0, None), os.strerror(ctypes.get_errno())


def unmount(path):
    LIBC.umount2(bytes(path), MNT_DETACH)


class FullNode(Node):
    """The share is a tmpfs. With `as_nfs` the agent's mount table calls it NFS, so that peers are counted."""

    def __init__(self, root, devices=8, as_nfs=False):
        super().__init__(root)
        del self.env["SSL_CERT_FILE"]  # a real node's agent holds the certificates in memory
        addresses = [f"{0x10 + n // 8:04x}:{0x18 + n % 8:02x}:00.0" for n in range(devices)]
        self.gpus = Gpus(self, "gb300", addresses, 580)
        self.drives = install_drives(self, devices)
        self.ports = install_ports(self, devices)
        self.imex = install_imex(self)
        self.share = self.root / "vast"
        mount(self.share)
        self.as_nfs = as_nfs
        self._server = socket.create_server(("127.0.0.1", 0))
        self._connection = socket.create_connection(self._server.getsockname())

    def serve(self, agent="", more=""):
        shutil.rmtree(self.procfs)
        if self.as_nfs:
            self._mirror_proc()
        else:
            self.procfs.symlink_to("/proc")
        vast = f'[checks.vast]\npath = "{self.share}"\nprobe_subdir = "."\n'
        vast += 'expected_fstypes = ["nfs", "tmpfs", "fuse.hang"]\n'
        self.configure(f"{vast}[checks.all_reduce]\nenabled = false\n{more}", agent=agent)
        super().serve()
        statuses = {name: check["status"] for name, check in self.report().items()}
        assert statuses == dict.fromkeys(PASSIVE, "pass"), self.log()
        return self

    def _mirror_proc(self):
        with open("/proc/self/mountinfo") as table:
            ours = f"nfs server:/fleet rw,proto=tcp,port={self._server.getsockname()[1]},addr=127.0.0.1\n"
            lines = [
                f"{line.partition(' - ')[0]} - {ours}" if f" {self.share} " in line else line
                for line in table
            ]
        self.write("proc/self/mountinfo", "".join(lines))
        for name in set(os.listdir("/proc")) - {"self"}:
            (self.procfs / name).symlink_to(f"/proc/{name}")

    def post(self, route, **body):
        return json.loads(self.request(route, "POST", body=json.dumps(body))[1].splitlines()[-1])["result"]

    def announce_drive(self):
        """What udev would broadcast, in the benchmark's own network namespace."""
        with (
            socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 15) as udev,
            contextlib.suppress(ConnectionRefusedError),
        ):
            udev.sendto(b"libudev\0ACTION=change\0SUBSYSTEM=nvme\0", (0, 0b10))

    def close(self):
        super().close()
        self._connection.close()
        self._server.close()
        unmount(self.share)


@contextlib.contextmanager
def full_node(**options):
    with (
        tempfile.TemporaryDirectory(prefix="hc-") as root,
        contextlib.closing(FullNode(root, **options)) as node,
    ):
        yield node
