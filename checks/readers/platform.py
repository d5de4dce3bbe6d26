"""What healthctl runs on and in: a virtual machine, a container, an x86 processor."""

import os
import re

from checks.readers.sysfs import attribute

_GUEST = re.compile(r"QEMU|KVM|VMware|Xen|OpenStack|Virtual|Cloud Hypervisor|Compute Engine|Amazon EC2")
_X86_FLAGS = re.compile(r"^flags\s*:(.*)", re.MULTILINE)
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # PROC_PID_INIT_INO in the kernel


def machine_name(sysfs: str) -> str:
    return " ".join(attribute(f"{sysfs}/class/dmi/id/{file}") for file in ("sys_vendor", "product_name"))


def x86_flags(procfs: str) -> list[str]:
    """Other processors have none."""
    flags = _X86_FLAGS.search(attribute(f"{procfs}/cpuinfo"))
    return flags[1].split() if flags else []


def is_virtual(sysfs: str, procfs: str) -> bool:
    """Only x86 has the CPU flag. AWS names its bare-metal machines `.metal`."""
    name = machine_name(sysfs)
    return bool(_GUEST.search(name) and ".metal" not in name) or "hypervisor" in x86_flags(procfs)


def in_container(procfs: str) -> bool:
    """Whether we have a PID namespace of our own."""
    try:
        return os.readlink(f"{procfs}/self/ns/pid") != _HOST_PID_NAMESPACE
    except OSError:
        return False
