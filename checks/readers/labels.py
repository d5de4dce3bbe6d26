"""What a vendor asks about a part: serial, part number, firmware and place. Not read at a probe."""

import os
from ctypes import Structure, c_ubyte, c_uint, sizeof

from msgspec import Struct

from checks import Step
from checks.readers.nvme.controllers import list_controllers
from checks.readers.nvml.readings import Failure
from checks.readers.nvml.session import Device, initialise
from checks.readers.rdma import list_devices
from checks.readers.sysfs import attribute, entries

_VPD_NAME, _VPD_READ_ONLY = 0x82, 0x90


class Label(Struct):
    """Empty where the part does not say."""

    kind: str
    address: str
    name: str = ""  # the kernel's, such as nvme0
    model: str = ""
    serial: str = ""
    uuid: str = ""
    part_number: str = ""
    firmware: str = ""
    slot: str = ""
    chassis: str = ""
    tray: str = ""
    virtual: bool = False  # a network volume, a virtual function or the like, which is no part of the node


class _Platform(Structure):
    """nvmlPlatformInfo_v2_t. pynvml declares its numbers as characters."""

    _fields_ = (
        ("version", c_uint),
        ("guid", c_ubyte * 16),
        ("chassis", c_ubyte * 16),
        *((name, c_ubyte) for name in ("slot", "tray", "host", "peer", "module")),
    )


def read_gpu(step: Step, address: str) -> Label:
    label = Label("GPU", address)
    failures: dict[str, Failure] = {}
    step("nvmlInit", label)
    if initialise():
        return label
    device = Device(address, failures, step)
    if failures:
        return label
    for field, function in (
        ("model", "Name"),
        ("serial", "Serial"),
        ("uuid", "UUID"),
        ("part_number", "BoardPartNumber"),
        ("firmware", "VbiosVersion"),
    ):
        setattr(label, field, device.ask(field, function) or "")
    label.serial = label.serial if label.serial.strip("0") else ""
    device.begin("platform", label)
    if module := device.ask("module", "ModuleId"):  # 0 for a GPU on no baseboard
        label.slot = f"module {module}"
    platform = _Platform(version=2 << 24 | sizeof(_Platform))
    if device.fill("platform", "PlatformInfo", platform) and any(platform.chassis):
        label.chassis = bytes(platform.chassis).rstrip(b"\0").decode(errors="backslashreplace")
        label.tray = f"slot {platform.slot}, tray index {platform.tray}"
    return label


def read_others(step: Step, sysfs: str) -> list[Label]:
    """Drives and RDMA cards. A card itself answers for its VPD, so this can block."""
    step("drives")
    labels = [
        Label(
            "NVMe drive",
            each.address,
            each.name,
            each.model,
            each.serial,
            firmware=each.firmware,
            virtual=not each.local,
        )
        for each in list_controllers(sysfs)
    ]
    for device in list_devices(sysfs):
        name = device.name
        step(name, labels)
        card = f"{sysfs}/class/infiniband/{name}"
        vpd = parse_vpd(_bytes(f"{card}/device/vpd"))
        labels.append(
            Label(
                "RDMA card",
                os.path.basename(os.path.realpath(f"{card}/device")),
                name,
                vpd.get("name") or device.board,
                vpd.get("SN", ""),
                attribute(f"{card}/node_guid"),
                vpd.get("PN", ""),
                device.firmware,
                virtual=device.virtual_function or device.sub_device or not device.address,
            )
        )
    return labels


def read_board(sysfs: str) -> list[Label]:
    """The system and its main board, as the firmware names them. Only root may read their serials."""
    dmi = f"{sysfs}/class/dmi/id"
    labels = [
        Label(kind, "", model=attribute(f"{dmi}/{key}_name"), serial=attribute(f"{dmi}/{key}_serial"))
        for kind, key in (("System", "product"), ("Board", "board"))
    ]
    return [label for label in labels if label.model or label.serial]


def pci_slot(sysfs: str, address: str) -> str:
    """The firmware's name for the slot, if it has one."""
    slots = f"{sysfs}/bus/pci/slots"
    return next(
        (s for s in entries(slots) if attribute(f"{slots}/{s}/address") == address.partition(".")[0]), ""
    )


def parse_vpd(data: bytes) -> dict[str, str]:
    """PCI Vital Product Data: the product's `name`, and read-only keywords such as PN and SN."""
    found = {}
    while len(data) >= 3 and data[0] & 0x80:  # a small tag ends it
        size = int.from_bytes(data[1:3], "little")
        tag, body, data = data[0], data[3 : 3 + size], data[3 + size :]
        if tag == _VPD_NAME:
            found[b"name"] = body
        while tag == _VPD_READ_ONLY and len(body) >= 3:
            found[body[:2]], body = body[3 : 3 + body[2]], body[3 + body[2] :]
    return {key.decode("latin-1"): value.decode("latin-1").strip(" \0") for key, value in found.items()}


def _bytes(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(1024)
    except OSError:
        return b""
