"""A whole GB300 compute tray for a test's node, from the other stand-ins: GPUs, IMEX, drives, ports and a share.

tray = install_tray(node)  # healthy; its parts are `gpus`, `imex`, `drives`, `ports` and `share`
tray.configure('[checks.nvme]\\nmax_percentage_used = 90')
"""

from tests.share import Share
from tests.standins.imex import install_imex, listing
from tests.standins.nvme import install_drives
from tests.standins.nvml import install_gpus
from tests.standins.rdma import install_ports


def install_tray(node):
    return Tray(node)


class Tray:
    def __init__(self, node):
        self.node = node
        self.gpus = install_gpus(node, "gb300")
        self.imex = install_imex(node)
        self.imex.answer("-N", listing(18))
        self.drives = install_drives(node, 4)
        self.ports = install_ports(node, 4)
        self.share = Share(node)
        node.write("sys/devices/system/cpu/online", "0-143\n")
        node.write("proc/meminfo", "MemTotal:       1002438656 kB\n")
        node.write("proc/sys/kernel/osrelease", "6.14.0-1008-nvidia-64k\n")
        node.write("sys/module/nvidia/version", "580.65.06\n")
        self.configure()

    def configure(self, text="", *, vast="", agent=""):
        """Every passive check runs. `vast` holds more keys of the share's."""
        self.node.configure(
            f"{self.share.table}{vast}\n[checks.all_reduce]\nenabled = false\n"
            f"[checks.disk]\nwarn_free_percent = 0\nmin_free_percent = 0\n{text}",
            agent=agent,
        )

    def log_xid(self, gpu, number, text):
        self.node.log_kernel(
            f"NVRM: Xid (PCI:{self.gpus.addresses[gpu].removesuffix('.0')}): {number}, {text}"
        )

    def break_memory(self, gpu=2):
        """An uncorrectable error in a bank that has no spare row left."""
        self.gpus.set(gpu, remap_failed=1, banks_none=1, remapped_uncorrectable=8, uncorrected_lifetime=9)
        self.log_xid(gpu, 64, "pid=41877, name=python3, Row Remapper Error: no reserved row is left")
