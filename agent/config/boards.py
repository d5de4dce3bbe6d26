"""Which preset a node's hardware calls for.

It reads only what the kernel holds in memory, so it neither loads the driver nor waits for a GPU.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

from checks import counted
from checks.contract.subjects import pci_address
from checks.readers.pci import nvidia_gpus, nvidia_switches
from checks.readers.platform import is_virtual, machine_name
from checks.readers.sysfs import attribute


class Board(NamedTuple):
    devices: tuple[int, ...]  # PCI device IDs, from the README of NVIDIA's open kernel modules, 595.45.04
    gpus: int
    smaller: int  # the most GPUs that a smaller machine with this same GPU has


BOARDS = {
    "a100": Board((0x20B0, 0x20B2), 8, 4),
    "h100": Board((0x2330,), 8, 4),
    "h200": Board((0x2335,), 8, 4),
    "b200": Board((0x2901,), 8, 0),
    "gb200": Board((0x2941,), 4, 2),
    "gb300": Board((0x31C2,), 4, 1),
}
_PRESET_OF = {device: name for name, board in BOARDS.items() for device in board.devices}
_CHIP_BITS = 7  # the products of one chip have IDs that differ only in these low bits
_NO_RACK = re.compile(r"NVL ?[24]\b")  # a tray's GPU in a server that links its GPUs to each other


class Choice(NamedTuple):
    preset: str  # "" for none
    why: str

    def __str__(self) -> str:
        return f"auto picked {self.preset or 'none'} ({self.why})"


def pick(sysfs: str, procfs: str, ignored: Collection[str] = ()) -> Choice:
    """A wrong pick would fail every node of its kind, so any doubt gives none."""
    found = _devices(sysfs)
    if not found:
        return Choice("", "the PCI bus shows no NVIDIA GPU")
    # An ignored GPU still tells what board this is, unless it is of another kind, as a display card is.
    kinds = {_PRESET_OF.get(device) for address, device in found.items() if address not in _spelt(ignored)}
    if len(kinds) > 1:
        return Choice("", "the GPUs are of several models")
    if not kinds:
        return Choice("", "every GPU is ignored")
    if (name := kinds.pop()) is None:
        return Choice("", f"no preset is for {_described(found.values())}")
    board = BOARDS[name]
    count = sum(device in board.devices for device in found.values())
    has = counted(count, f"{name.upper()} GPU")
    if count > board.gpus or _NO_RACK.search(machine_name(sysfs)):
        return Choice("", f"{has}, on another board than the preset's")
    if count < board.gpus and is_virtual(sysfs, procfs):
        return Choice("", f"{has} in a virtual machine, which may be a slice of a node")
    if count <= board.smaller and not nvidia_switches(sysfs):
        return Choice("", f"{has} and no NVSwitch, which may be a smaller board")
    return Choice(name, f"the PCI bus shows {has}")


def misfit(preset: str, sysfs: str) -> str:
    """Why the preset is not for this node's GPUs, or "". With no GPU at all, its checks fail by themselves."""
    devices = set(_devices(sysfs).values()) - {0}
    if not (devices and (board := BOARDS.get(preset))):
        return ""
    chips = {device >> _CHIP_BITS for device in board.devices}
    # A PCIe card, or a product newer than the table, passes by its chip.
    if any(_PRESET_OF.get(device, preset) == preset and device >> _CHIP_BITS in chips for device in devices):
        return ""
    return f"the preset is {preset}, but the PCI bus shows {_described(devices)}"


def _devices(sysfs: str) -> dict[str, int]:
    """Each GPU's device ID, or 0 where it cannot be read."""
    texts = {
        address: attribute(f"{sysfs}/bus/pci/devices/{address}/device") for address in nvidia_gpus(sysfs)
    }
    return {a: int(text, 16) if re.fullmatch(r"0x[0-9a-f]{4}", text) else 0 for a, text in texts.items()}


def _spelt(addresses: Collection[str]) -> set[str]:
    return set(map(pci_address, addresses))


def _described(devices: Collection[int]) -> str:
    return " and ".join(
        sorted(
            {
                f"{_PRESET_OF[d].upper()} GPUs" if d in _PRESET_OF else f"GPUs of type 10de:{d:04x}"
                for d in devices
            }
        )
    )
