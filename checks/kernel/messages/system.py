"""Memory, processors, PCIe, disks, local file systems and the kernel itself."""

from checks.kernel import reasons
from checks.kernel.messages import ADDRESS

_PCI = rf"[\w-]+ ({ADDRESS}): "
_UNCORRECTED = r"Uncorrect(?:ed|able) "
_AER_SOURCE = rf"[\w-]+ {ADDRESS}: AER: (?:Multiple )?{_UNCORRECTED}\(%s\) error (?:message )?received"
_MCE = r"(?:mce: )?\[Hardware Error\]: "
_APEI = r"\{\d+\}\[Hardware Error\]: "
_NVME = r"nvme (nvme\d+): "
_NVME_COMMAND = rf"{_NVME}I/O .{{0,100}}QID \d+ timeout, "
_GIVEN_UP = "(?:Disabling device after reset failure|Removing after probe failure)"
# Images that a job mounts, and the BMC's virtual media, say nothing about the node's disks.
_DISK = r"(?!loop|nbd|sr\d|fd\d|zram)([\w.!-]{1,64})"
_SMMU = r"arm-smmu(?:-v3)? ([\w.:-]{1,64}): "

FAULTS = {
    reasons.MEMORY_UNCORRECTED: [
        r"EDAC (MC\d+): (?:[1-9]\d* UE (?:.* )?on |UE (?:page 0x|row \d|- no information))",
        r"mce: Uncorrected hardware memory error",
        r"(?:Memory failure:|MCE) 0x[0-9a-f]+: (?:recovery action for|.{0,60} due to hardware memory )",
    ],
    reasons.MACHINE_CHECK_UNCORRECTED: [
        rf"{_MCE}CPU \d+: Machine Check Exception",
        rf"{_MCE}Uncorrected, software",
        rf"{_APEI}event severity: fatal",
        r"SError Interrupt on CPU\d+, code 0x",  # arch/arm64/kernel/traps.c, just before it panics
    ],
    reasons.MACHINE_CHECK: [
        rf"{_MCE}(?:Machine check events logged|CPU \d+: Machine Check: |System Fatal error|Deferred error)",
        # Without a number in front it is the firmware's record of the last boot.
        rf"(?:{_APEI}|{_MCE})event severity: (?:fatal|recoverable)",
        r"MCE: Killing .{0,60} due to hardware memory corruption",
    ],
    reasons.PCIE_FATAL: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Fatal\)",
        rf"{_AER_SOURCE % 'Fatal'}(?::| from) ({ADDRESS})",
        rf"{_PCI}DPC: (?:containment event, status:\w+, )?ERR_FATAL",
    ],
    reasons.PCIE_ERROR: [
        rf"{_PCI}(?:AER: )?PCIe Bus Error: severity={_UNCORRECTED}\(Non-Fatal\)",
        rf"{_AER_SOURCE % 'Non-Fatal'}(?::| from) ({ADDRESS})",
        rf"{_PCI}(?:DPC: containment event|AER: [Dd]evice recovery failed)",
    ],
    # drivers/nvme/host/pci.c. Status 0 is no answer of the drive's, but a race in attaching it.
    reasons.NVME_DISABLED: [rf"{_NVME}{_GIVEN_UP}(?! status: 0$)"],
    reasons.NVME_RESET: [
        rf"{_NVME}{_GIVEN_UP}",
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
        rf"EXT4-fs \({_DISK}\): (?:Remounting filesystem read-only|shut down requested)",
        rf"XFS \({_DISK}\): (?:.{{0,200}} Shutting down filesystem|Filesystem has been shut down due to)",
        rf"BTRFS info \(device {_DISK}[^)]*\): forced readonly",
    ],
    reasons.FILESYSTEM_ERROR: [
        rf"EXT4-fs error \(device {_DISK}\)",
        rf"Aborting journal on device {_DISK}-\d+\.",
        rf"XFS \({_DISK}\): (?:[Mm]etadata (?:corruption|CRC error|I/O error)|Corruption |Internal error)",
        rf"BTRFS:? (?:error|critical) \(device {_DISK}[^)]*\)",
    ],
    reasons.SOFT_LOCKUP: [
        r"(?:(?:NMI )?watchdog: )?BUG: (?:soft lockup - CPU#\d+ stuck|workqueue lockup - pool)",
        r"(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stall",
    ],
    reasons.HARD_LOCKUP: [r"(?:(?:NMI )?watchdog: )?(?:CPU\d+: )?Watchdog detected hard LOCKUP on cpu"],
    reasons.HUNG_TASK: [r"INFO: task (?s:.{0,64}):\d+ blocked (?:in I/O wait )?for more than \d+ seconds"],
    reasons.OOPS: [
        # Up to the count, this fits in a process's name.
        r"(?:Oops: |Internal error: |general protection fault|invalid opcode: ).{4,150} \[#\d+\](?: [A-Z]| ?$)",
        r"BUG: (?:kernel NULL pointer dereference|unable to handle )|kernel BUG at \S+:\d+!",
        r"Unable to handle kernel [\w -]{1,60} at virtual address",  # arch/arm64/mm/fault.c
    ],
    reasons.PANIC: [r"Kernel panic - not syncing: "],  # kernel/panic.c
    # drivers/iommu/arm/: arm-smmu-v3.c and arm-smmu.c. The driver turns off an SMMU in this mode.
    reasons.IOMMU_DISABLED: [rf"{_SMMU}device has entered Service Failure Mode"],
    reasons.IOMMU_ERROR: [
        rf"{_SMMU}(?:unexpected global error reported|CMDQ (?:error|timeout)|CMD_SYNC timeout)",
        rf"{_SMMU}(?:event 0x[0-9a-f]+ received|event: [A-Z_]+ |Unhandled context fault|Unexpected global fault)",
    ],
}

RECOVERIES = {
    reasons.FILESYSTEM_DOWN: [
        rf"XFS \({_DISK}\): Ending (?:clean mount|recovery)",
        rf"EXT4-fs \({_DISK}\): mounted filesystem",
        rf"BTRFS info \(device {_DISK}\): (?:first mount of|has skinny extents|using \w+ \(\S+\) checksum)",
    ],
}
