"""The faults that the kernel's messages show."""

from checks import Code, Reason
from checks.rules.kernel_events import declare_loss, declare_overflow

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
    "The kernel gave up on an NVMe controller that did not come back from a reset. A cloud volume only warns.",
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
    "A local file system shut down or became read-only after an error. It fails if it holds a watched path.",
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

# A site's pattern may not take one of these names. It may take any below, which came after sites could.
RESERVED = frozenset(CODE.reasons)

NVIDIA_OOPS = CODE.reason(
    "NVIDIA_OOPS",
    "The kernel crashed inside NVIDIA's driver, whose locks and state are then lost.",
    action="Run nvidia-bug-report.sh if it still works, and reboot the node. If it recurs, change the driver.",
    repair="reset",
)
PANIC = _warning(
    "PANIC",
    "The kernel panicked. Only a log that was saved from an earlier boot can show this.",
    "Read the records before it for the cause.",
)
GPU_UNCORRECTED = CODE.reason(
    "GPU_UNCORRECTED",
    "An AMD or Intel GPU had an uncorrectable error, or has retired too many pages.",
    action="Power-cycle the node. If it recurs, have the GPU replaced.",
    repair="reset",
)
GPU_WEDGED = CODE.reason(
    "GPU_WEDGED",
    "The driver could not start or reset an AMD or Intel GPU, and has given it up. An integrated one only warns.",
    action="Power-cycle the node. If it recurs, check the GPU's firmware files, then have it replaced.",
    repair="reset",
)
GPU_RESET = _warning(
    "GPU_RESET",
    "An AMD or Intel GPU, or one of its engines, hung and was reset. A job's own bug can cause this.",
    "If it recurs on one GPU under different jobs, test that GPU with its vendor's tools.",
)
GPU_ERROR = _warning(
    "GPU_ERROR",
    "An AMD or Intel GPU is too hot, met poisoned memory, or has firmware that does not answer.",
    "Look at the GPU with amd-smi or xpu-smi.",
)
NIC_DISABLED = CODE.reason(
    "NIC_DISABLED",
    "A network adapter's driver could not recover it, and has given it up.",
    action="Power-cycle the node. If it recurs, have the adapter reseated or replaced.",
    repair="reset",
)
IOMMU_DISABLED = CODE.reason(
    "IOMMU_DISABLED",
    "An Arm SMMU failed and was turned off, so the devices behind it cannot reach memory.",
    action=f"{_BMC}, and power-cycle the node.",
    repair="reset",
)
IOMMU_ERROR = _warning(
    "IOMMU_ERROR",
    "An Arm SMMU refused a device's access to memory, or one of its commands failed.",
    "Find the device in the records that follow. If it recurs, look at its driver, and at the pcie check.",
)
LUSTRE_CONNECTION = CODE.reason(
    "LUSTRE_CONNECTION",
    "The Lustre client was evicted, lost a server or had a request time out.",
    action="Run lfs check servers. On many nodes at once, call storage; on one, check its network.",
    status="warn",
    scope="shared",
)
