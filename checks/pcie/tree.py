"""The PCI tree: which parts matter, the links above them and the ACS between them.

Links and config space are read from the devices, so `read_tree` belongs in a child.
"""

import os
import re
from typing import Literal

from msgspec import Struct

from checks import Step
from checks.pcie import config_space
from checks.readers.sysfs import attribute, driver_of, number, pci_id

# dma is the Data Direct function of a ConnectX-8, which has a link of its own beside the GPU.
Kind = Literal["gpu", "nic", "dma", "nvme"]

_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
_SPEED = re.compile(r"([0-9]{1,3}(?:\.[0-9])?) ?GT/s")
_GENERATIONS = {1: 2.5, 2: 5.0, 3: 8.0, 4: 16.0, 5: 32.0, 6: 64.0}
_GPU_VENDORS = ("10de", "1002", "8086")  # a BMC's display is none of these
_GPU_CLASSES = ("0x03", "0x12")  # AMD's MI300 is a processing accelerator
_PASSTHROUGH = re.compile(r"vfio|pci-stub|pciback")
_MAX_LANES = 32  # a device that does not answer reads as more


class Model(Struct, frozen=True, array_like=True):
    kind: Kind
    id: str  # vendor and device


class Part(Struct, frozen=True):
    address: str
    model: Model
    bridges: list[str]  # above it, the nearest first

    @property
    def hops(self) -> list[tuple[str, str]]:
        """Each link's lower and upper end. Bridges alternate: the two ports of a switch have no link between."""
        ends = [self.address, *self.bridges]
        return list(zip(ends[::2], ends[1::2], strict=False)) or [(self.address, "")]


class Rate(Struct, frozen=True, array_like=True):
    """0 is unknown."""

    speed: float = 0.0  # GT/s
    width: int = 0


class Link(Struct, frozen=True):
    now: Rate
    lower_max: Rate
    upper_max: Rate  # read only if it can matter. A guest may see no upper end.


class Tree(Struct):
    parts: list[Part] = []
    links: dict[str, Link] = {}  # by lower end
    acs: dict[str, int | None] = {}  # the control word by bridge; None if it cannot be read
    ats_off: list[str] = []  # NICs that have ATS and do not use it
    iommu_groups: dict[str, str] = {}


class Pair(Struct, frozen=True):
    """A GPU and a NIC under one switch, with each one's downstream ports up to that switch."""

    gpu: Part
    nic: Part
    gpu_ports: list[str]
    nic_ports: list[str]

    @property
    def root_port(self) -> str:
        return self.gpu.bridges[-1]


def speed_of(generation: int | None) -> float:
    return _GENERATIONS.get(generation or 0, 0.0)


def describe_speed(speed: float) -> str:
    generation = next((f" (Gen{number})" for number, each in _GENERATIONS.items() if each == speed), "")
    return f"{speed:g} GT/s{generation}"


def identify(folder: str) -> Model | None:
    """From the kernel's memory. An Ethernet card shows that it does RDMA only once its driver has loaded."""
    pci_class = attribute(f"{folder}/class")
    if not pci_class.startswith((*_GPU_CLASSES, "0x0108", "0x02", "0x0c06", "0x0801")):
        return None
    model = pci_id(folder)
    if os.path.lexists(f"{folder}/physfn"):  # it has its parent's link
        return None
    if model == "15b3:2100":  # as rdma-core's rdma_topo knows it
        return Model("dma", model)
    if pci_class.startswith(_GPU_CLASSES):
        return Model("gpu", model) if model.startswith(_GPU_VENDORS) else None
    if pci_class.startswith("0x0108"):
        return Model("nvme", model)
    return None if pci_class.startswith("0x0801") else Model("nic", model)


def read_tree(step: Step, sysfs: str, models: dict[str, Model], virtual: bool) -> Tree:
    devices, tree = f"{sysfs}/bus/pci/devices", Tree()
    step("links")
    for address, model in sorted(models.items()):
        folder = f"{devices}/{address}"
        # A card's functions share its link.
        if not _PASSTHROUGH.search(driver_of(folder)) and all(
            p.address[:-2] != address[:-2] for p in tree.parts
        ):
            tree.parts.append(Part(address, model, _bridges_above(folder)))
    for lower, upper in dict.fromkeys(hop for part in tree.parts for hop in part.hops):
        if link := _read_link(devices, lower, upper):
            tree.links[lower] = link
    step("ACS")
    for pair in pairs(tree.parts):
        for bridge in {*pair.gpu_ports, *pair.nic_ports, pair.root_port} - tree.acs.keys():
            tree.acs[bridge] = config_space.acs_control(f"{devices}/{bridge}")
        if virtual and config_space.ats_is_off(f"{devices}/{pair.nic.address}"):
            tree.ats_off.append(pair.nic.address)
        for part in (pair.gpu, pair.nic) if pair.nic.model.kind == "dma" else ():
            if os.path.islink(group := f"{devices}/{part.address}/iommu_group"):
                tree.iommu_groups[part.address] = os.path.basename(os.readlink(group))
    return tree


def pairs(parts: list[Part]) -> list[Pair]:
    """Each GPU with its Data Direct function, or else with the nearest NICs that share a switch with it."""
    found = []
    for gpu in (part for part in parts if part.model.kind == "gpu" and part.bridges):
        near = [
            nic for nic in parts if nic.model.kind in ("nic", "dma") and nic.bridges[-1:] == gpu.bridges[-1:]
        ]
        near = [nic for nic in near if nic.model.kind == "dma"] or near
        each = [Pair(gpu, nic, _own_ports(gpu, nic), _own_ports(nic, gpu)) for nic in near]
        each = [pair for pair in each if pair.gpu_ports and pair.nic_ports]
        found += [pair for pair in each if len(pair.gpu_ports) == min(len(other.gpu_ports) for other in each)]
    return found


def _own_ports(part: Part, other: Part) -> list[str]:
    return [bridge for bridge in part.bridges[::2] if bridge not in other.bridges]


def _bridges_above(folder: str) -> list[str]:
    """Up to the root bus, or to the one that Intel's VMD starts inside the tree."""
    try:
        names = os.readlink(folder).rstrip("/").split("/")[-2::-1]
    except OSError:
        return []
    return names[: next((at for at, name in enumerate(names) if not _ADDRESS.fullmatch(name)), None)]


def _read_link(devices: str, lower: str, upper: str) -> Link | None:
    if (now := _rate(f"{devices}/{lower}/current")) == Rate():
        return None
    most = _rate(f"{devices}/{lower}/max")
    return Link(now, most, _rate(f"{devices}/{upper}/max") if upper and now != most else Rate())


def _rate(stem: str) -> Rate:
    """drivers/pci/pci-sysfs.c prints `32.0 GT/s PCIe`, `8 GT/s` or `Unknown`."""
    speed, width = _SPEED.match(attribute(f"{stem}_link_speed")), number(f"{stem}_link_width") or 0
    return Rate(float(speed[1]) if speed else 0.0, width) if width <= _MAX_LANES else Rate()
