"""What a site expects of its mount, and the ways in which it can fall short."""

import os
import re
from typing import Annotated

from msgspec import Meta

from checks import AbsolutePath, BaseSettings, Code, Count, Finding, Seconds, require_pattern
from checks.readers.mounts import Mount, normal

Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$")]


class Settings(BaseSettings, frozen=True):
    path: AbsolutePath = "/vast"
    expected_fstypes: Annotated[tuple[str, ...], Meta(min_length=1)] = ("nfs", "nfs4")
    expected_source_pattern: str | None = None
    probe_subdir: Text | None = None
    require_paths_on_mount: tuple[Text, ...] = ()
    probe_user: Text | Count | None = None
    min_established_peers: Count = 1
    min_free_gib: Annotated[float, Meta(ge=0)] = 0
    probe_timeout_seconds: Seconds = 10

    def __post_init__(self) -> None:
        require_pattern("expected_source_pattern", self.expected_source_pattern)

    @property
    def point(self) -> str:
        return normal(self.path)

    def below(self, path: str) -> str:
        """A relative path is taken from the mount point."""
        return self.point if path == "." else os.path.join(self.point, path)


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
    "The job user cannot create, write, sync, read back and delete a file, or the mount is read-only or stale.",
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


def identify(settings: Settings, point: str, mount: Mount | None) -> Finding | None:
    """What is wrong with the mount that holds `point`, going by the table. Nothing is written unless None."""
    path = settings.point
    if mount is None or mount.point != point:
        lands = f"; writes would land on {mount.point} ({mount.fstype})" if mount else ""
        return NOT_MOUNTED(path, f"{path} is not a mount point{lands}")
    if mount.fstype == "autofs":
        return NOT_MOUNTED(path, f"{path} is an automount that did not mount")
    if mount.fstype not in (kind.lower() for kind in settings.expected_fstypes):
        expected = " or ".join(settings.expected_fstypes)
        return WRONG_FILESYSTEM(
            path, f"{path} is {mount.fstype} from {mount.source or 'nowhere'}, not {expected}"
        )
    pattern = settings.expected_source_pattern
    # The kernel keeps a trailing slash if the mount was asked for with one.
    if pattern and not any(re.search(pattern, source) for source in (mount.source, mount.source.rstrip("/"))):
        return WRONG_FILESYSTEM(path, f"{path} is {mount.source}, which does not match {pattern}")
    return None
