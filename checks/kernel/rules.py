"""The kernel's messages that the check knows, and the reason that each gives.

A message that starts with a process name lets a job choose its first 15 characters, and a file name further
on. So each pattern holds from the start of a record, and records that start with a process are passed over.
"""

import re

from checks import Reason
from checks.kernel import reasons

_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_PCI = rf"[\w-]+ ({_ADDRESS}): "
_UNCORRECTED = r"Uncorrect(?:ed|able) "
_AER_SOURCE = rf"[\w-]+ {_ADDRESS}: AER: (?:Multiple )?{_UNCORRECTED}\(%s\) error (?:message )?received"
_MCE = r"(?:mce: )?\[Hardware Error\]: "
_APEI = r"\{\d+\}\[Hardware Error\]: "
_NVME = r"nvme (nvme\d+): "
_NVME_COMMAND = rf"{_NVME}I/O .{{0,100}}QID \d+ timeout, "
# Images that a job mounts, and the BMC's virtual media, say nothing about the node's disks.
_DISK = r"(?!loop|nbd|sr\d|fd\d|zram)([\w.!-]{1,64})"
_MLX5 = rf"mlx5_core ({_ADDRESS}): (?:\w+:\d+:\(pid \d+\): )?"

# The first match wins, and its group, if any, is the subject.
_RULES = {
    reasons.MEMORY_UNCORRECTED: [
        r"EDAC (MC\d+): (?:[1-9]\d* UE (?:.* )?on |UE (?:page 0x|row \d|- no information))",
        r"mce: Uncorrected hardware memory error",
        r"(?:Memory failure:|MCE) 0x[0-9a-f]+: (?:recovery action for|.{0,60} due to hardware memory )",
    ],
    reasons.MACHINE_CHECK_UNCORRECTED: [
        rf"{_MCE}CPU \d+: Machine Check Exception",
        rf"{_MCE}Uncorrected, software",
        rf"{_APEI}event severity: fatal",
    ],
    reasons.MACHINE_CHECK: [
        rf"{_MCE}(?:Machine check events logged|CPU \d+: Machine Check: |System Fatal error|Deferred error)",
        # Without a number in front it is the firmware's record of the last boot.
        rf"(?:{_APEI}|{_MCE})event severity: (?:fatal|recoverable)",
        r"MCE: Killing .{0,60} due to hardware memory corruption",
    ],
    reasons.PCIE_FATAL: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Fatal\)",
        rf"{_AER_SOURCE % 'Fatal'}(?::| from) ({_ADDRESS})",
        rf"{_PCI}DPC: (?:containment event, status:\w+, )?ERR_FATAL",
    ],
    reasons.PCIE_ERROR: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Non-Fatal\)",
        rf"{_AER_SOURCE % 'Non-Fatal'}(?::| from) ({_ADDRESS})",
        rf"{_PCI}(?:DPC: containment event|AER: [Dd]evice recovery failed)",
    ],
    reasons.NVME_DISABLED: [rf"{_NVME}(?:Disabling device after reset failure|Removing after probe failure)"],
    reasons.NVME_RESET: [
        rf"{_NVME}(?:controller is down; will reset|resetting controller due to persistent internal error)",
        rf"{_NVME}Device not ready; aborting",
        rf"{_NVME_COMMAND}(?:reset|disable) controller",
    ],
    reasons.NVME_TIMEOUT: [rf"{_NVME_COMMAND}(?:aborting|completion polled)"],
    reasons.DISK_ERROR: [
        rf"(?:blk_update_request: |print_req_error: )?(?:I/O|critical medium) error, dev {_DISK}, sector",
        r"(nvme\d+(?:c\d+)?n\d+): .{0,40} @ LBA \d+, \d+ blocks, (?:I/O Error|Unrecovered Read|Write Fault)",
        r"block (nvme\d+n\d+): no available path - failing I/O",
    ],
    reasons.FILESYSTEM_DOWN: [
        rf"EXT4-fs \({_DISK}\): Remounting filesystem read-only",
        rf"XFS \({_DISK}\): (?:.{{0,200}} Shutting down filesystem|Filesystem has been shut down due to)",
        rf"BTRFS info \(device {_DISK}[^)]*\): forced readonly",
    ],
    reasons.FILESYSTEM_ERROR: [
        rf"EXT4-fs error \(device {_DISK}\)",
        rf"Aborting journal on device {_DISK}-\d+\.",
        rf"XFS \({_DISK}\): (?:[Mm]etadata (?:corruption|CRC error|I/O error)|Corruption |Internal error)",
        rf"BTRFS:? (?:error|critical) \(device {_DISK}[^)]*\)",
    ],
    reasons.NIC_OVERHEATED: [
        rf"{_MLX5}(?:Port module event\[error\]: .*|Health issue observed, )?High [Tt]emperature"
    ],
    reasons.NIC_FIRMWARE: [
        rf"{_MLX5}(?:device's health compromised|Fatal error \d+ detected)",
        rf"{_MLX5}(?:health recovery (?:failed|flow aborted)|synd 0x1: firmware internal error)",
        rf"{_MLX5}Health issue observed, .*(?:EMERGENCY|ALERT|CRITICAL|ERROR):",
        rf"{_MLX5}.{{0,80}} timeout\. Will cause a leak of a command resource",
        rf"bnxt_en ({_ADDRESS})(?: \S+)?: Firmware (?:reset aborted|fatal reset event)",
    ],
    reasons.NIC_TIMEOUT: [
        r"NETDEV WATCHDOG: (\S+) \(\w+\): transmit queue \d+ timed out",
        rf"[\w-]+ {_ADDRESS} (\S+): NETDEV WATCHDOG: CPU: \d+: transmit queue \d+ timed out",
    ],
    reasons.SOFT_LOCKUP: [
        r"(?:(?:NMI )?watchdog: )?BUG: (?:soft lockup - CPU#\d+ stuck|workqueue lockup - pool)",
        r"(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall",
    ],
    reasons.HARD_LOCKUP: [r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP on cpu"],
    reasons.HUNG_TASK: [r"INFO: task (?s:.{0,64}):\d+ blocked (?:in I/O wait )?for more than \d+ seconds"],
    reasons.OOPS: [
        r"(?:Oops: |Internal error: |general protection fault|invalid opcode: ).{0,150} \[#\d+\]",
        r"BUG: (?:kernel NULL pointer dereference|unable to handle )|kernel BUG at \S+:\d+!",
    ],
    reasons.NFS_NOT_RESPONDING: [r"nfs: server (\S{1,255}) not responding"],
}
_PATTERNS = [(reason, pattern) for reason, patterns in _RULES.items() for pattern in patterns]
# One expression, with a group around each pattern, is many times faster than trying them in turn.
_ANY = re.compile("|".join(f"(?P<rule{number}>{pattern})" for number, (_, pattern) in enumerate(_PATTERNS)))
_REASONS = {f"rule{number}": reason for number, (reason, _) in enumerate(_PATTERNS)}
_FROM_A_PROCESS = re.compile(
    r"(?:\\x[0-9a-f]{2}|.){0,15}(?:\[\d+\]| \(\d+\)| invoked oom-killer|: page allocation |: vmalloc error)",
    re.DOTALL,
)
NFS_IS_BACK = re.compile(r"nfs: server (\S{1,255}) OK")


def classify(text: str) -> tuple[Reason, str] | None:
    """The reason and subject of a record."""
    match = _ANY.match(text)
    if not (match and match.lastgroup) or _FROM_A_PROCESS.match(text):
        return None
    return _REASONS[match.lastgroup], next(filter(None, match.groups()[match.lastindex :]), "")
