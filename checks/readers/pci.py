"""NVIDIA GPUs on the PCI bus. Every file read here is served from the kernel's memory, not by the device."""

import os
import re

from checks.readers.sysfs import attribute, driver_of

_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D controllers
_SWITCH_CLASSES = ("0x0680",)  # a bridge of no standard kind
_PASSTHROUGH = re.compile(r"vfio|pci-stub|pciback")  # Grace's variant driver is nvgrace_gpu_vfio_pci


def nvidia_gpus(sysfs: str) -> list[str]:
    """The sorted addresses, such as `0000:3b:00.0`, of the GPUs that jobs on this host could use."""
    return _nvidia_devices(sysfs, _GPU_CLASSES)


def nvidia_switches(sysfs: str) -> list[str]:
    """Likewise the NVSwitches, which only boards up to H200 have on the bus."""
    return _nvidia_devices(sysfs, _SWITCH_CLASSES)


def _nvidia_devices(sysfs: str, classes: tuple[str, ...]) -> list[str]:
    devices = f"{sysfs}/bus/pci/devices"
    try:
        addresses = os.listdir(devices)
    except OSError:
        return []
    return sorted(address for address in addresses if _is_ours(f"{devices}/{address}", classes))


def _is_ours(device: str, classes: tuple[str, ...]) -> bool:
    return (
        attribute(f"{device}/vendor") == _NVIDIA
        and attribute(f"{device}/class").startswith(classes)
        and not os.path.lexists(f"{device}/physfn")
        and not _PASSTHROUGH.search(driver_of(device))
    )
