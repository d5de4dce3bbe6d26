"""GPUs on the PCI bus. Every file read here is served from the kernel's memory, not by the device."""

import os
import re

from checks.readers.sysfs import attribute, driver_of, entries

_NVIDIA, _AMD, _AMD_PROCESSOR, _INTEL = "0x10de", "0x1002", "0x1022", "0x8086"
_DISPLAY, _ACCELERATOR = "0x03", "0x12"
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


def integrated_gpus(sysfs: str) -> dict[str, bool]:
    """Each AMD and Intel GPU, and whether it is the processor's display.

    Intel's has a fixed address. AMD's shares its slot with functions of the processor.
    """
    devices = f"{sysfs}/bus/pci/devices"
    vendors = {address: attribute(f"{devices}/{address}/vendor") for address in entries(devices)}
    processors = {address[:-2] for address, vendor in vendors.items() if vendor == _AMD_PROCESSOR}
    classes = {
        a: attribute(f"{devices}/{a}/class") for a, vendor in vendors.items() if vendor in (_AMD, _INTEL)
    }
    return {
        address: pci_class.startswith(_DISPLAY)
        and (address == "0000:00:02.0" if vendors[address] == _INTEL else address[:-2] in processors)
        for address, pci_class in classes.items()
        if pci_class.startswith((_DISPLAY, _ACCELERATOR))
    }
