"""What can be wrong with a drive."""

from checks import Code

CODE = Code("NVME_UNHEALTHY")
_REPLACE = "Replace the drive."

MISSING = CODE.reason(
    "MISSING",
    "A drive that is configured, expected or was here before is gone.",
    action="Power-cycle the node, then reseat or replace the drive. "
    "If it was taken out on purpose, run healthctl clear nvme --why TEXT or correct the config.",
    repair="reset",
)
CONTROLLER_DEAD = CODE.reason(
    "CONTROLLER_DEAD",
    "The driver has given up on the controller, or its reset does not end.",
    action="Read the kernel log and power-cycle the node. Replace the drive if it happens again.",
    repair="reset",
)
RESETTING = CODE.reason(
    "RESETTING",
    "The controller is starting or being reset, so its health cannot be read yet.",
    action="Wait. If it happens often, read the kernel log for the cause of the resets.",
    status="error",
)
HUNG = CODE.reason(
    "HUNG",
    "The controller does not answer an admin command.",
    action="The kernel resets it after about a minute. Power-cycle the node if that does not help.",
    repair="reset",
)
UNREADABLE = CODE.reason(
    "UNREADABLE",
    "The drive or the kernel refused a command, so the drive's health is unknown.",
    action="Try nvme smart-log on the drive, and read the kernel log.",
    status="error",
)
FIRMWARE_FAILED = CODE.reason(
    "FIRMWARE_FAILED",
    "The drive runs its emergency firmware, whatever its SMART log says.",
    action=_REPLACE,
    repair="replace",
)
SPARE_LOW = CODE.reason(
    "SPARE_LOW",
    "Spare blocks are below the drive's own threshold (critical warning 0x01, or the figures themselves).",
    action=_REPLACE,
    repair="replace",
)
TEMPERATURE_ALARM = CODE.reason(
    "TEMPERATURE_ALARM",
    "The drive says that it is too hot or too cold (critical warning 0x02).",
    action="Check the fans and the airflow. It clears by itself.",
)
RELIABILITY_DEGRADED = CODE.reason(
    "RELIABILITY_DEGRADED",
    "The drive says that its reliability is degraded (critical warning 0x04), and wear does not explain it.",
    action=_REPLACE,
    repair="replace",
)
WORN_OUT = CODE.reason(
    "WORN_OUT",
    "Critical warning 0x04 from wear alone: the endurance is spent, with good spare and no media error.",
    action='Replace the drive. To keep it as scratch space, set severity = { WORN_OUT = "warn" }.',
    repair="replace",
)
READ_ONLY = CODE.reason(
    "READ_ONLY",
    "The drive has made its media read-only (critical warning 0x08).",
    action="Copy off what matters, and replace the drive.",
    repair="replace",
)
BACKUP_FAILED = CODE.reason(
    "BACKUP_FAILED",
    "Power-loss protection has failed (critical warning 0x10), so a power cut can lose written data.",
    action=_REPLACE,
    repair="replace",
)
PMR_READ_ONLY = CODE.reason(
    "PMR_READ_ONLY",
    "The persistent memory region has become read-only (critical warning 0x20).",
    action=_REPLACE,
    repair="replace",
)
UNKNOWN_WARNING = CODE.reason(
    "UNKNOWN_WARNING",
    "The drive sets a critical warning bit that healthctl has no name for.",
    action="Look the bit up in the drive's manual.",
    status="warn",
)
WEAR_LIMIT = CODE.reason(
    "WEAR_LIMIT",
    "The drive has used more of its endurance than max_percentage_used.",
    action=_REPLACE,
    repair="replace",
)
WORN = CODE.reason(
    "WORN",
    "The drive has used warn_percentage_used of its endurance, and raises no warning itself.",
    action="Plan its replacement.",
    status="warn",
)
OVERHEATED = CODE.reason(
    "OVERHEATED",
    "The composite temperature has reached the drive's own critical limit.",
    action="Check the fans and the airflow. It clears by itself.",
)
HOT = CODE.reason(
    "HOT",
    "The composite temperature has reached the drive's own warning limit.",
    action="Check the fans and the airflow. Expect the drive to throttle.",
    status="warn",
)
MEDIA_ERRORS_GROWING = CODE.reason(
    "MEDIA_ERRORS_GROWING",
    "The drive has had new media errors since it was first seen, or last cleared.",
    action="Replace the drive, or run healthctl check nvme_selftest "
    "and accept it with healthctl clear nvme --why TEXT.",
    repair="replace",
)
MEDIA_ERRORS = CODE.reason(
    "MEDIA_ERRORS",
    "The drive has media errors from earlier in its life.",
    action="Nothing while the count stays as it is. An extended self-test tells more.",
    status="warn",
)
