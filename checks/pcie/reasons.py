"""What can slow the path from GPU to NIC, or hang it."""

from checks import Code, Reason

CODE = Code("PCIE_DEGRADED")
_RESEAT = (
    "Power-cycle the node. If it stays, check the slot's BIOS settings and have the card or cable reseated."
)
_IF_MEANT = "If the slot is built that way, add the address to ignore."


def _warning(name: str, meaning: str, action: str) -> Reason:
    return CODE.reason(name, meaning, action=action, status="warn")


LANES_LOST = CODE.reason(
    "LANES_LOST",
    "A link is narrower than it has been on this node. For an AMD or Intel GPU it only warns.",
    action=f"{_RESEAT} If it is meant, run healthctl clear pcie --why TEXT.",
)
NARROW = _warning("NARROW", "A link has fewer lanes than both its ends support.", f"{_RESEAT} {_IF_MEANT}")
SLOW = _warning("SLOW", "A link runs below the speed that both its ends support.", f"{_RESEAT} {_IF_MEANT}")
DIFFERS = _warning(
    "DIFFERS",
    "A part's path to the root is slower or narrower than that of most parts of its model.",
    f"Compare the slots' BIOS settings. {_IF_MEANT}",
)
ACS = _warning(
    "ACS",
    "ACS between a GPU and its NIC is wrong for this platform, so GPUDirect RDMA is slow or hangs.",
    "Set it in the BIOS or with pci=config_acs, as setpci lasts only until a reboot. See rdma_topo.",
)
POWER_LIMIT = _warning(
    "POWER_LIMIT",
    "A GPU's power limit differs from that of the others of its model, and a job runs at its slowest GPU's pace.",
    "Compare nvidia-smi -q -d POWER, and set one limit for all with nvidia-smi -pl.",
)
MEMLOCK = _warning(
    "MEMLOCK",
    "slurmd may lock too little memory, so its jobs can fail to register memory for RDMA.",
    "Set LimitMEMLOCK=infinity in slurmd's unit, and restart it. systemd does not read limits.conf.",
)
