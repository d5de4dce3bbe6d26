"""Attributes and folders of sysfs, where anything can vanish between two reads."""

import os
import re


def attribute(path: str) -> str:
    """The text of a small file, here or in /proc, or "" if it cannot be read."""
    # A run reads one for each process and PCI function, and open() costs a third more.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, 4096).strip(b" \n\0").decode(errors="backslashreplace")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def number(path: str) -> int | None:
    text = attribute(path)
    return int(text) if text.isascii() and text.isdigit() else None


def entries(folder: str) -> list[str]:
    """The folder's names, with `mlx5_2` before `mlx5_10`; none if it is not there."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(names, key=lambda name: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(8), name))


def driver_of(device: str) -> str:
    """The name of the driver that is bound to the device in this folder, or ""."""
    try:
        return os.path.basename(os.readlink(f"{device}/driver"))
    except OSError:
        return ""


def pci_id(device: str) -> str:
    """The vendor and device of the PCI function in this folder, such as `15b3:1021`, or ""."""
    vendor = attribute(f"{device}/vendor").removeprefix("0x")
    return vendor and f"{vendor}:{attribute(f'{device}/device').removeprefix('0x')}"
