"""The node's NVMe controllers, from what the driver keeps in sysfs. Nothing here asks a drive anything.

This reads sysfs itself, as libudev does: libudev cannot be pointed at another root, and may be absent.
"""

import os
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from checks import Paths
from checks.readers.sysfs import attribute, entries, number, pci_id

# With native multipath a controller holds a hidden nvme<subsystem>c<controller>n<instance>.
_NAMESPACE = re.compile(r"(nvme[0-9]+)(?:c[0-9]+)?(n[0-9]+)")
_BY_PATH = re.compile(r"pci-([0-9a-f]{4,}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])-nvme-([0-9]+)(?:-part[0-9]+)?$")
_LASTING_NAME = re.compile(r"/dev/disk/by-(?:path|id)/[^/\0]+")
# Network volumes of AWS, Google and Azure: they pose as PCIe drives, and are detached at will.
_CLOUD_VOLUMES = ("Amazon Elastic Block Store", "nvme_card-pd", "MSFT NVMe Accelerator")
# Until a controller has answered it has no model. Only AWS's volume has a PCI id that is known to be its own.
CLOUD_VOLUME_IDS = ("1d0f:8061",)


class Controller(Struct, frozen=True):
    name: str  # such as nvme0, which can change at any boot
    address: str  # on the PCI bus, or the name where the transport has none
    state: str = "live"
    transport: str = "pcie"
    serial: str = ""
    model: str = ""
    firmware: str = ""
    namespaces: dict[str, int] = {}  # block device to namespace id
    virtual_function: bool = False
    pci_id: str = ""  # read only while there is no model

    @property
    def local(self) -> bool:
        """Whether it is a drive in this node."""
        return self.transport == "pcie" and not (
            self.virtual_function or self.model.startswith(_CLOUD_VOLUMES) or self.pci_id in CLOUD_VOLUME_IDS
        )

    @property
    def dead(self) -> bool:
        return self.state == "dead" or self.state.startswith("deleting")

    @property
    def lease(self) -> str:
        return f"nvme:{self.address}"

    def device(self, paths: Paths) -> str:
        return f"{paths.devfs}/{self.name}"

    def __str__(self) -> str:
        return f"{self.name} at {self.address} (serial {self.serial or 'unknown'})"


class Absent(Struct, frozen=True):
    """A configured name that leads to no drive."""

    subject: str
    detail: str


def require_lasting_names(devices: Iterable[str]) -> None:
    for device in devices:
        if not _LASTING_NAME.fullmatch(device):
            raise ValueError(
                f"{device!r} in devices is not a name under /dev/disk/by-path/ or /dev/disk/by-id/; "
                "a name such as /dev/nvme0 can mean another drive after a reboot"
            )


def list_controllers(sysfs: str) -> list[Controller]:
    found = (_read(f"{sysfs}/class/nvme/{name}", name) for name in entries(f"{sysfs}/class/nvme"))
    return [controller for controller in found if controller.transport]


def find_configured(paths: Paths, devices: Sequence[str]) -> tuple[list[Controller], list[Absent]]:
    """The controllers behind these names, each once, and the names that have none."""
    controllers = list_controllers(paths.sysfs)
    found: dict[str, Controller] = {}
    absent = []
    for device in dict.fromkeys(devices):
        match resolve(paths, device, controllers):
            case Controller() as controller:
                found[controller.name] = controller
            case Absent() as missing:
                absent.append(missing)
    return list(found.values()), absent


def resolve(paths: Paths, device: str, controllers: Sequence[Controller]) -> Controller | Absent:
    """The controller behind a name under /dev/disk."""
    # The address in a name is enough. Older udev makes no link for a multipath drive, and a stale link
    # could lead to another drive.
    if named := _BY_PATH.search(device):
        address, nsid = named[1], int(named[2])
        controller = next((each for each in controllers if each.address == address), None)
        if not controller:
            return Absent(address, f"{device} is missing: there is no NVMe controller at {address}")
        if controller.state == "live" and nsid not in controller.namespaces.values():
            return Absent(address, f"{device} is missing: {controller} has no namespace {nsid}")
        return controller
    # The first number in nvme1n1 can be the subsystem's, so ask each controller what it holds.
    target = _linked(paths, device)
    holders = [each for each in controllers if target in each.namespaces]
    if not holders:
        return Absent(device, f"{device} is missing, or is not an NVMe drive")
    return min(holders, key=lambda each: each.state != "live")


def block_device_of(paths: Paths, device: str, controller: Controller) -> str:
    """The namespace, such as nvme0n1, behind a name that resolved to this live controller."""
    if named := _BY_PATH.search(device):
        return next(name for name, nsid in controller.namespaces.items() if nsid == int(named[2]))
    return _linked(paths, device)


def _linked(paths: Paths, device: str) -> str:
    """The whole namespace, also where the link is a partition's."""
    target = os.path.basename(os.path.realpath(paths.devfs + device.removeprefix("/dev")))
    return re.sub(r"p[0-9]+$", "", target)


def _read(folder: str, name: str) -> Controller:
    transport = attribute(f"{folder}/transport")
    namespaces = filter(None, map(_NAMESPACE.fullmatch, entries(folder)))
    model = attribute(f"{folder}/model")
    return Controller(
        name=name,
        address=(attribute(f"{folder}/address") if transport == "pcie" else "") or name,
        state=attribute(f"{folder}/state") or "unknown",
        transport=transport,
        serial=attribute(f"{folder}/serial"),
        model=model,
        firmware=attribute(f"{folder}/firmware_rev"),
        namespaces={ns[1] + ns[2]: number(f"{folder}/{ns[0]}/nsid") or 0 for ns in namespaces},
        virtual_function=os.path.lexists(f"{folder}/device/physfn"),
        pci_id="" if model else pci_id(f"{folder}/device"),
    )
