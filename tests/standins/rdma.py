"""InfiniBand cards of one port each for a test's node, as mlx5 shows them in sysfs.

ports = install_ports(node, 8)       # all of it also works while the agent runs
ports[3].down()                      # and up(), remove(), lose_uverbs(), add_planes()
ports[3].set(rate="200 Gb/sec (2X NDR)", symbol_error=500)  # any attribute or counter
"""

import itertools
import shutil

COUNTERS = (
    "link_downed",
    "symbol_error",
    "link_error_recovery",
    "local_link_integrity_errors",
    "excessive_buffer_overrun_errors",
    "port_rcv_errors",
    "port_xmit_discards",
)
HW_COUNTERS = ("rnr_nak_retry_err", "roce_slow_restart", "local_ack_timeout_err")


def install_ports(node, count):
    return [Port(node, f"mlx5_{index}", f"0000:{0x40 + index:02x}:00.0") for index in range(count)]


class Port:
    def __init__(self, node, device, address, *, board="MT_0000000838", rate="400 Gb/sec (4X NDR)"):
        self.node = node
        self.name = f"{device}:1"
        self.card = node.sysfs / "class/infiniband" / device
        self.pci = node.sysfs / "bus/pci/devices" / address
        node.write(self.pci / "vendor", "0x15b3\n")
        node.write(self.pci / "class", "0x020700\n")
        node.write(self.pci / "vpd", "ConnectX-7 PN MCX75310AAS")
        node.write(self.card / "board_id", f"{board}\n")
        node.write(self.card / "fw_ver", "28.39.1002\n")
        (self.card / "device").symlink_to(self.pci)
        number = next(n for n in itertools.count() if not (node.devfs / f"infiniband/uverbs{n}").exists())
        self.uverbs = node.write(f"sys/class/infiniband_verbs/uverbs{number}/ibdev", f"{device}\n").parent
        self.device_node = node.write(f"dev/infiniband/uverbs{number}", "")
        self.device_node.chmod(0o666)
        self.set(link_layer="InfiniBand", rate=rate, **dict.fromkeys(COUNTERS + HW_COUNTERS, 0))
        self.up()

    def set(self, **values):
        for name, value in values.items():
            folder = "counters" if name in COUNTERS else "hw_counters" if name in HW_COUNTERS else ""
            self.node.write(self.card / "ports/1" / folder / name, f"{value}\n")

    def up(self):
        self.set(phys_state="5: LinkUp", state="4: ACTIVE")

    def down(self):
        self.set(phys_state="2: Polling", state="1: DOWN")

    def lose_uverbs(self):
        shutil.rmtree(self.uverbs)
        self.device_node.unlink()

    def add_planes(self, name, rate="200 Gb/sec (1X XDR)"):
        """A ConnectX-8's SMI sub-device: four ports at the card's address, and no uverbs device."""
        planes = self.card.with_name(name)
        for number in range(1, 5):
            shutil.copytree(self.card / "ports/1", planes / f"ports/{number}")
            self.node.write(planes / f"ports/{number}/rate", f"{rate}\n")
        shutil.copy(self.card / "board_id", planes)
        (planes / "device").symlink_to(self.pci)

    def remove(self):
        shutil.rmtree(self.card.rename(self.node.root / "removed"))
