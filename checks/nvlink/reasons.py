"""What can be wrong with a GPU's links or its fabric."""

from checks import Code
from checks.rules.offenders import declare_offender

MANAGER = "Look at the fabric manager: nvidia-fabricmanager on this node, or NMX on the rack's switches."
DETACHED = f"{MANAGER} If the tray has no rack by design, set require_fabric = false."

CODE = Code("NVLINK_DEGRADED")
LINK_DOWN = CODE.reason(
    "LINK_DOWN",
    "A GPU has fewer links up than is expected, than its peers on a switched board, or than it had before.",
    action="Reset the GPU or reboot; if all GPUs lost links, look at the switch. "
    "If the links are gone by design, set expected_links or run healthctl clear nvlink --why TEXT.",
    repair="reset",
)
FABRIC_NOT_READY = CODE.reason(
    "FABRIC_NOT_READY", "A GPU has not registered with the fabric, so CUDA cannot start.", action=MANAGER
)
MANAGER_STOPPED = CODE.reason(
    "MANAGER_STOPPED",
    "The board has NVSwitches, but the fabric manager is not running. NVML can still say Completed.",
    action="Run systemctl enable --now nvidia-fabricmanager. If it fails, read /var/log/fabricmanager.log.",
)
FABRIC_FAILED = CODE.reason(
    "FABRIC_FAILED",
    "A GPU's registration with the fabric ended in an error.",
    action=f"{MANAGER} Then reset the GPU.",
    repair="reset",
)
FABRIC_UNHEALTHY = CODE.reason(
    "FABRIC_UNHEALTHY", "The fabric reports a bad route or a wrong configuration for a GPU.", action=MANAGER
)
BANDWIDTH_DEGRADED = CODE.reason(
    "BANDWIDTH_DEGRADED",
    "The fabric gives a GPU less than its full bandwidth. If all GPUs are alike, it is a shared warning.",
    action="Look at the GPU's links and the switches with nvidia-smi nvlink -s and the fabric manager's log.",
)
FABRIC_RECOVERING = CODE.reason(
    "FABRIC_RECOVERING",
    "The fabric is rerouting, or has lost touch with its manager.",
    action=MANAGER,
    status="warn",
    scope="shared",
)
ABSENT = CODE.reason(
    "NO_NVLINK",
    "The check is named, but the node has no GPU with a link up.",
    action="If the node has no NVLink by design, drop the check from its config.",
)
REPEAT_OFFENDER = declare_offender(CODE)
