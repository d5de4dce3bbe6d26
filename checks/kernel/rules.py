"""The kernel's messages that the check knows, and what each means.

A message that starts with a process name lets a job choose its first 15 characters, and a file name further
on. So each pattern holds from the start of a record, and records that start with a process are passed over.
"""

import re

from checks import Code, Reason
from checks.readers.kernel_events import declare_loss, declare_overflow

CODE = Code("KERNEL_FAULT")
_BMC = "Read the BMC's event log for the part at fault"


def _warning(name: str, meaning: str, action: str) -> Reason:
    return CODE.reason(name, meaning, action=action, status="warn")


MEMORY_UNCORRECTED = CODE.reason(
    "MEMORY_UNCORRECTED",
    "Memory had an error that ECC could not correct.",
    action=f"{_BMC}, and have the DIMM replaced.",
    repair="replace",
)
MACHINE_CHECK_UNCORRECTED = CODE.reason(
    "MACHINE_CHECK_UNCORRECTED",
    "A processor or the firmware reported an uncorrected hardware error.",
    action=f"{_BMC}, and power-cycle the node.",
    repair="reset",
)
MACHINE_CHECK = _warning(
    "MACHINE_CHECK",
    "A hardware error was logged that was corrected, recovered from, or left over from the last boot.",
    f"{_BMC}, or run ras-mc-ctl --errors.",
)
PCIE_FATAL = CODE.reason(
    "PCIE_FATAL",
    "A PCIe link had a fatal error.",
    action="Power-cycle the node. If it recurs, have the device reseated or replaced.",
    repair="reset",
)
PCIE_ERROR = _warning(
    "PCIE_ERROR",
    "A PCIe transaction failed, or a port cut off its device to contain an error.",
    "Find the device with lspci -tv, and see that it still works.",
)
NVME_DISABLED = CODE.reason(
    "NVME_DISABLED",
    "The kernel gave up on an NVMe controller that did not come back from a reset.",
    action="Power-cycle the node. If the drive stays away, replace it.",
    repair="reset",
)
NVME_RESET = _warning(
    "NVME_RESET",
    "An NVMe controller stopped answering and was reset.",
    "Look at the nvme check. If it recurs, update the drive's firmware or replace it.",
)
NVME_TIMEOUT = _warning(
    "NVME_TIMEOUT", "An NVMe command timed out.", "Look at the nvme check, and at the load on the drive."
)
DISK_ERROR = _warning("DISK_ERROR", "A read or write of a disk failed.", "Look at the drive's SMART data.")
FILESYSTEM_ERROR = _warning(
    "FILESYSTEM_ERROR",
    "A local file system found damage or could not do its I/O.",
    "Look at the drive, then unmount the file system and repair it.",
)
FILESYSTEM_DOWN = _warning(
    "FILESYSTEM_DOWN",
    "A local file system shut down or became read-only after an error.",
    "Look at the drive, then unmount the file system and repair it.",
)
NIC_FIRMWARE = _warning(
    "NIC_FIRMWARE",
    "A network adapter's firmware failed or stopped answering.",
    "Look at the rdma check and devlink health. Power-cycle the node if the adapter stays down.",
)
NIC_OVERHEATED = _warning(
    "NIC_OVERHEATED", "A network adapter or its transceiver is too hot.", "Check the node's fans and airflow."
)
NIC_TIMEOUT = _warning(
    "NIC_TIMEOUT",
    "A network adapter's transmit queue stalled.",
    "Look at the link and at the adapter's counters with ethtool -S.",
)
_STACK = "Read the stack that follows it in the kernel log"
SOFT_LOCKUP = _warning(
    "SOFT_LOCKUP",
    "A CPU, RCU or a work queue made no progress for many seconds.",
    f"{_STACK}. Reboot the node if it goes on.",
)
HARD_LOCKUP = _warning("HARD_LOCKUP", "A CPU stopped taking interrupts.", f"{_STACK}, and reboot the node.")
HUNG_TASK = _warning("HUNG_TASK", "A task has been blocked in the kernel for minutes.", f"{_STACK}.")
OOPS = _warning(
    "OOPS", "The kernel hit a bug and ended the task that ran it.", f"{_STACK}, and reboot the node."
)
NFS_NOT_RESPONDING = CODE.reason(
    "NFS_NOT_RESPONDING",
    "An NFS server has not answered for minutes, and has not been logged as back.",
    action="Look at the server and the network to it.",
    status="warn",
    scope="shared",
)
RECORDS_LOST = declare_loss(CODE)
declare_overflow(CODE)

_ADDRESS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_PCI = rf"[\w-]+ ({_ADDRESS}): "
_UNCORRECTED = r"Uncorrect(?:ed|able) "
_AER_SOURCE = rf"[\w-]+ {_ADDRESS}: AER: (?:Multiple )?{_UNCORRECTED}\(%s\) error (?:message )?received"
_MCE = r"(?:mce: )?\[Hardware Error\]: "
_APEI = r"\{\d+\}\[Hardware Error\]: "
_NVME = r"nvme (nvme\d+): "
_NVME_COMMAND = rf"{_NVME}I/O .{{0,100}}QID \d+ timeout, "
# Images that a job mounts, and the BMC's virtual media, say nothing about the node's disks.
_DISK = r"(?!loop|nbd|sr\d|fd\d|zram)([\w.!-]+)"
_MLX5 = rf"mlx5_core ({_ADDRESS}): (?:\w+:\d+:\(pid \d+\): )?"

# The first match wins, and its group, if any, is the subject.
_RULES = {
    MEMORY_UNCORRECTED: [
        r"EDAC (MC\d+): (?:[1-9]\d* UE (?:.* )?on |UE (?:page 0x|row \d|- no information))",
        r"mce: Uncorrected hardware memory error",
        r"(?:Memory failure:|MCE) 0x[0-9a-f]+: (?:recovery action for|.{0,60} due to hardware memory )",
    ],
    MACHINE_CHECK_UNCORRECTED: [
        rf"{_MCE}CPU \d+: Machine Check Exception",
        rf"{_MCE}Uncorrected, software",
        rf"{_APEI}event severity: fatal",
    ],
    MACHINE_CHECK: [
        rf"{_MCE}(?:Machine check events logged|CPU \d+: Machine Check: |System Fatal error|Deferred error)",
        # Without a number in front it is the firmware's record of the last boot.
        rf"(?:{_APEI}|{_MCE})event severity: (?:fatal|recoverable)",
        r"MCE: Killing .{0,60} due to hardware memory corruption",
    ],
    PCIE_FATAL: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Fatal\)",
        rf"{_AER_SOURCE % 'Fatal'}(?::| from) ({_ADDRESS})",
        rf"{_PCI}DPC: (?:containment event, status:\w+, )?ERR_FATAL",
    ],
    PCIE_ERROR: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Non-Fatal\)",
        rf"{_AER_SOURCE % 'Non-Fatal'}(?::| from) ({_ADDRESS})",
        rf"{_PCI}(?:DPC: containment event|AER: [Dd]evice recovery failed)",
    ],
    NVME_DISABLED: [rf"{_NVME}(?:Disabling device after reset failure|Removing after probe failure)"],
    NVME_RESET: [
        rf"{_NVME}(?:controller is down; will reset|resetting controller due to persistent internal error)",
        rf"{_NVME}Device not ready; aborting",
        rf"{_NVME_COMMAND}(?:reset|disable) controller",
    ],
    NVME_TIMEOUT: [rf"{_NVME_COMMAND}(?:aborting|completion polled)"],
    DISK_ERROR: [
        rf"(?:blk_update_request: |print_req_error: )?(?:I/O|critical medium) error, dev {_DISK}, sector",
        r"(nvme\d+(?:c\d+)?n\d+): .{0,40} @ LBA \d+, \d+ blocks, (?:I/O Error|Unrecovered Read|Write Fault)",
        r"block (nvme\d+n\d+): no available path - failing I/O",
    ],
    FILESYSTEM_DOWN: [
        rf"EXT4-fs \({_DISK}\): Remounting filesystem read-only",
        rf"XFS \({_DISK}\): (?:.{{0,200}} Shutting down filesystem|Filesystem has been shut down due to)",
        rf"BTRFS info \(device {_DISK}[^)]*\): forced readonly",
    ],
    FILESYSTEM_ERROR: [
        rf"EXT4-fs error \(device {_DISK}\)",
        rf"Aborting journal on device {_DISK}-\d+\.",
        rf"XFS \({_DISK}\): (?:[Mm]etadata (?:corruption|CRC error|I/O error)|Corruption |Internal error)",
        rf"BTRFS:? (?:error|critical) \(device {_DISK}[^)]*\)",
    ],
    NIC_OVERHEATED: [
        rf"{_MLX5}(?:Port module event\[error\]: .*|Health issue observed, )?High [Tt]emperature"
    ],
    NIC_FIRMWARE: [
        rf"{_MLX5}(?:device's health compromised|Fatal error \d+ detected)",
        rf"{_MLX5}(?:health recovery (?:failed|flow aborted)|synd 0x1: firmware internal error)",
        rf"{_MLX5}Health issue observed, .*(?:EMERGENCY|ALERT|CRITICAL|ERROR):",
        rf"{_MLX5}.{{0,80}} timeout\. Will cause a leak of a command resource",
        rf"bnxt_en ({_ADDRESS})(?: \S+)?: Firmware (?:reset aborted|fatal reset event)",
    ],
    NIC_TIMEOUT: [
        r"NETDEV WATCHDOG: (\S+) \(\w+\): transmit queue \d+ timed out",
        rf"[\w-]+ {_ADDRESS} (\S+): NETDEV WATCHDOG: CPU: \d+: transmit queue \d+ timed out",
    ],
    SOFT_LOCKUP: [
        r"(?:(?:NMI )?watchdog: )?BUG: (?:soft lockup - CPU#\d+ stuck|workqueue lockup - pool)",
        r"(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall",
    ],
    HARD_LOCKUP: [r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP on cpu"],
    HUNG_TASK: [r"INFO: task (?s:.{0,64}):\d+ blocked (?:in I/O wait )?for more than \d+ seconds"],
    OOPS: [
        r"(?:Oops: |Internal error: |general protection fault|invalid opcode: ).{0,150} \[#\d+\]",
        r"BUG: (?:kernel NULL pointer dereference|unable to handle )|kernel BUG at \S+:\d+!",
    ],
    NFS_NOT_RESPONDING: [r"nfs: server (\S{1,255}) not responding"],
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
