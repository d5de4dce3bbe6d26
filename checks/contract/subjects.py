"""One spelling for a subject that operators, logs and tools each write their own way."""

import re

_PCI_ADDRESS = re.compile(r"(?:pci:)?(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}:[0-9a-f]{2})(\.[0-7])?")


def pci_address(text: str) -> str:
    """As sysfs spells it. An Xid leaves out the function, and NVML has a longer domain, in capitals."""
    if not (match := _PCI_ADDRESS.fullmatch(text.lower())):
        return text
    return f"{int(match[1] or '0', 16):04x}:{match[2]}{match[3] or '.0'}"
