"""What can be wrong with a GPU or its driver."""

from checks import Code
from checks.rules.offenders import declare_offender

CODE = Code("GPU_UNHEALTHY")
MISSING = CODE.reason(
    "MISSING",
    "The PCI bus shows fewer GPUs than are expected, or than this node had before.",
    action="Power-cycle the node, then reseat or replace the GPU. "
    "If it was removed on purpose, run healthctl clear gpu --why TEXT or correct expected_count.",
    repair="reset",
)
LOST = CODE.reason(
    "LOST",
    "A GPU is on the PCI bus, but the driver cannot reach it.",
    action="Save the kernel log and power-cycle the node.",
    repair="reset",
)
DRIVER_MISSING = CODE.reason(
    "DRIVER_MISSING",
    "The node has GPUs, but NVIDIA's driver is not loaded or its library is not installed.",
    action="Install the driver for the running kernel and load it with modprobe nvidia.",
)
DRIVER_MISMATCH = CODE.reason(
    "DRIVER_MISMATCH",
    "The loaded kernel module and the installed library are of different versions.",
    action="Reboot, or reload the driver's modules, to finish the upgrade.",
    repair="reset",
)
RECOVERY_ACTION = CODE.reason(
    "RECOVERY_ACTION",
    "The driver says that the GPU needs recovery before it takes more work.",
    action="Do what the detail names, once the node is idle.",
    repair="reset",
)
HUNG = CODE.reason(
    "HUNG",
    "For hung_seconds, a query about a GPU has gone unanswered at every look. Slow answers do not count.",
    action="Save the kernel log and reboot.",
    repair="reset",
)
SLOWDOWN = CODE.reason(
    "SLOWDOWN",
    "The hardware has kept a GPU's clocks down for lasting_seconds, at once or in spells that add up.",
    action="Look at the node's cooling and power supplies.",
)
SLOWED = CODE.reason(
    "SLOWED",
    "Heat or the power brake holds a GPU's clocks down, or did lately, though not yet for lasting_seconds.",
    action=SLOWDOWN.action,
    status="warn",
)
OVERHEATED = CODE.reason(
    "OVERHEATED",
    "A GPU has stayed at its slowdown temperature, or above max_temperature_celsius, for lasting_seconds.",
    action="Look at the fans or coolant flow, and the heat sink.",
)
HOT = CODE.reason(
    "HOT",
    "A GPU or its memory has reached its highest operating temperature.",
    action="Look at the node's cooling.",
    status="warn",
)
PCIE_WIDTH = CODE.reason(
    "PCIE_WIDTH",
    "A GPU's PCIe link is narrower than expected_pcie_width.",
    action="Power-cycle the node; if the link stays narrow, reseat the GPU.",
    repair="reset",
)
PCIE_REPLAYS = CODE.reason(
    "PCIE_REPLAYS",
    "A GPU's PCIe link has sent more than max_pcie_replays_per_minute packets again.",
    action="Look for PCIe errors with dmesg. If it goes on, reseat the GPU and its riser or cable.",
    status="warn",
)
LEFTOVER_PROCESS = CODE.reason(
    "LEFTOVER_PROCESS",
    "A process of a finished job still holds a GPU.",
    action="Kill the process. If it will not die, reboot the node.",
)
REPEAT_OFFENDER = declare_offender(CODE)
