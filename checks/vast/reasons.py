"""The ways in which a mount can fall short."""

from checks import Code

CODE = Code("VAST_NOT_READY")
NOT_MOUNTED = CODE.reason(
    "NOT_MOUNTED",
    "The path is not a mount of its own, so writes would land on another file system.",
    action="Mount it. If that fails, see the mount or automount unit's journal.",
)
WRONG_FILESYSTEM = CODE.reason(
    "WRONG_FILESYSTEM",
    "Another type or export is mounted there, a required path leads elsewhere, or the mount was replaced.",
    action="Compare findmnt with the check's settings, and remove the stray mount or symlink.",
)
TRANSPORT_DEGRADED = CODE.reason(
    "TRANSPORT_DEGRADED",
    "The mount is connected to fewer servers than min_established_peers.",
    action="Check the storage network and the servers' addresses. On many nodes at once, call storage.",
    scope="shared",
)
NOT_USABLE = CODE.reason(
    "NOT_USABLE",
    "The job user cannot create, write, sync, read back and delete a file, or the mount is read-only or stale. "
    "The scope is shared where the server refused.",
    action="Check the export's and the folder's permissions for probe_user. Remount if it is stale or read-only.",
)
NO_SPACE = CODE.reason(
    "NO_SPACE",
    "Free space is below min_free_gib, or a write met a full share or a quota.",
    action="Free space on the share or raise the quota. The node itself is sound.",
    scope="shared",
)
HUNG = CODE.reason(
    "HUNG",
    "The mount gave no answer within probe_timeout_seconds.",
    action="On many nodes, call storage. On one, check its network, then remount with umount -l and mount.",
    scope="shared",
)
FINDMNT_FAILED = CODE.reason(
    "FINDMNT_FAILED",
    "The mount table cannot be read or parsed, so there is no verdict on the mount.",
    action="Check that /proc is mounted for the agent, and paths.procfs.",
    status="error",
    scope="agent",
)
