"""A PCI tree for a test's node, laid out as in sysfs. Its functions can be those of the other stand-ins.

bus = Bus(node)
switch = bus.root_port().switch()                       # each makes a link, Gen5 x16 unless told otherwise
gpu = switch.port().plug("0000:18:00.0", "gpu")         # or "nic", "dma", "nvme", "amd"
gpu.train(speed=8, width=8); gpu.parent.acs(0x1D)
"""

import itertools
import os
import struct

KINDS = {
    "gpu": ("0x10de", "0x2330", "0x030200"),
    "amd": ("0x1002", "0x74a1", "0x120000"),
    "nic": ("0x15b3", "0x1021", "0x020700"),
    "dma": ("0x15b3", "0x2100", "0x080100"),
    "nvme": ("0x144d", "0xa826", "0x010802"),
    "bridge": ("0x1000", "0xc030", "0x060400"),
}
AER, ACS, ATS = 0x01, 0x0D, 0x0F


def config_space(controls):
    """With these extended capabilities behind AER's, each with its control word."""
    space, chain = bytearray(4096), {AER: 0} | controls
    for number, (capability, control) in enumerate(chain.items(), 1):
        at = 0x100 + 0x48 * (number - 1)
        following = at + 0x48 if number < len(chain) else 0
        struct.pack_into("<IHH", space, at, following << 20 | 1 << 16 | capability, 0x5F, control)
    return bytes(space)


class Bus:
    def __init__(self, node):
        self.node = node
        self._numbers = itertools.count(1)

    def address(self):
        return f"00ff:{next(self._numbers):02x}:00.0"

    def root_port(self, **most):
        return Function(self, None, self.address(), "bridge", **most)

    def plug(self, address, kind, **most):
        """On the root bus, as a guest may see it."""
        return Function(self, None, address, kind, **most)


class Function:
    def __init__(self, bus, parent, address, kind, speed=32, width=16):
        self.bus, self.parent, self.address, self.most = bus, parent, address, (speed, width)
        sysfs = bus.node.sysfs
        self.folder = (parent.folder if parent else sysfs / "devices/pci0000:00") / address
        listed = sysfs / "bus/pci/devices" / address
        self.folder.parent.mkdir(parents=True, exist_ok=True)
        listed.rename(self.folder) if listed.exists() else self.folder.mkdir()
        listed.symlink_to(os.path.relpath(self.folder, listed.parent))
        self.set(**dict(zip(("vendor", "device", "class"), KINDS[kind], strict=True)))
        self.set(max_link_speed=f"{speed:.1f} GT/s PCIe", max_link_width=width)
        self.train(*map(min, self.most, (parent or self).most))
        self.acs(0)

    def set(self, **values):
        for name, value in values.items():
            self.bus.node.write(self.folder / name, f"{value}\n")

    def train(self, speed=32, width=16):
        self.set(current_link_speed=f"{speed:.1f} GT/s PCIe", current_link_width=width)

    def acs(self, control):
        self.config(config_space({ACS: control}))

    def config(self, content):
        (self.folder / "config").write_bytes(content)

    def plug(self, address, kind, **most):
        return Function(self.bus, self, address, kind, **most)

    def switch(self, **most):
        return self.plug(self.bus.address(), "bridge", **most)

    port = switch  # below a switch, a bridge is one of its downstream ports
