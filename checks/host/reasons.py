"""What can be wrong with the host."""

from checks import Code

CODE = Code("HOST_UNHEALTHY")

CPU_COUNT = CODE.reason(
    "CPU_COUNT",
    "The number of online CPUs is not expected_cpus. More than that is only a warning.",
    action="Check lscpu for offline CPUs, and the BIOS for its SMT setting.",
)
MEMORY_SIZE = CODE.reason(
    "MEMORY_SIZE",
    "The kernel has less memory than min_memory_gib. GPUs' memory does not count.",
    action="Look for a disabled DIMM in the BMC's event log.",
)
SHRUNK = CODE.reason(
    "SHRUNK",
    "The node has fewer CPUs or less memory than it had before, and the config expects no figure.",
    action="Look for a disabled part in the BMC's event log. If it is meant, run healthctl clear host --why TEXT.",
    status="warn",
)
NOT_MOUNTED = CODE.reason(
    "NOT_MOUNTED",
    "A required path is not a mount point, or holds another type of file system.",
    action="Mount it, and see why the mount unit failed (journalctl -b).",
)
READ_ONLY = CODE.reason(
    "READ_ONLY",
    "A required file system is read-only, as one becomes after an error.",
    action="Read the kernel log, check the drives, and run fsck.",
)
SHUT_DOWN = CODE.reason(
    "SHUT_DOWN",
    "A required file system has shut down after an error, and refuses all I/O.",
    action="Look for the cause in dmesg, then unmount the file system, repair it and mount it again.",
)
_LINK = "Check the cable and the switch port, with ip link and ethtool"
INTERFACE_DOWN = CODE.reason(
    "INTERFACE_DOWN", "A required network interface is down or missing.", action=f"{_LINK}."
)
INTERFACE_SLOW = CODE.reason(
    "INTERFACE_SLOW", "A required network interface runs below its min_speed_gbps.", action=f"{_LINK}."
)
INTERFACE_MTU = CODE.reason(
    "INTERFACE_MTU",
    "A required network interface has another MTU than the config says.",
    action="Correct the node's network settings. For IPoIB, also check the mode and the partition's MTU.",
)
BOND_DEGRADED = CODE.reason(
    "BOND_DEGRADED",
    "A required bond is up, but one of its members is down.",
    action=f"{_LINK}.",
    status="warn",
)
INTERFACE_LOST = CODE.reason(
    "INTERFACE_LOST",
    "A network interface that has been up is down or gone, and the config does not require it.",
    action=f"{_LINK}. If it is meant, run healthctl clear host --why TEXT.",
    status="warn",
)
UNIT_INACTIVE = CODE.reason(
    "UNIT_INACTIVE",
    "A required systemd unit is not active.",
    action="See systemctl status for the unit, and start it.",
)
MODULE_MISSING = CODE.reason(
    "MODULE_MISSING",
    "A required kernel module is not loaded.",
    action="Load it with modprobe. After a kernel upgrade it may need to be rebuilt.",
)
VERSION = CODE.reason(
    "VERSION",
    "A kernel, BIOS, driver or firmware version is not one that the config allows.",
    action="Update the node, or allow the version in the config.",
)
USER_LOOKUP = CODE.reason(
    "USER_LOOKUP",
    "A required user is unknown, or the lookup does not return.",
    action="Try getent passwd on this and other nodes, then check sssd and the directory server.",
    scope="shared",
)
CLOCK_UNSYNCED = CODE.reason(
    "CLOCK_UNSYNCED",
    "The kernel says that its clock is not synchronised.",
    action="Check the time service (chronyc tracking, timedatectl) and its servers.",
    status="warn",
    scope="shared",
)
RAID_BROKEN = CODE.reason(
    "RAID_BROKEN",
    "An md array has lost more members than it can bear.",
    action="Replace the failed drives and rebuild the array.",
    repair="replace",
)
RAID_DEGRADED = CODE.reason(
    "RAID_DEGRADED",
    "An md array lacks a member, and still works.",
    action="Replace the failed drive; mdadm --detail names it.",
    status="warn",
    repair="replace",
)
BLOCKED_PROCESSES = CODE.reason(
    "BLOCKED_PROCESSES",
    "Processes have been in uninterruptible sleep, without running once, for max_blocked_seconds.",
    action="The wait channel names what they wait for: often a file server or a driver. Reboot if it stays.",
    status="warn",
)
