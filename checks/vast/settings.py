"""The keys of `[checks.vast]`, and whether a mount is the one that they describe."""

import os
import re
from typing import Annotated

from msgspec import Meta

from checks import AbsolutePath, BaseSettings, Count, Finding, Seconds, require_pattern
from checks.readers.mounts import Mount, normal
from checks.vast.reasons import NOT_MOUNTED, WRONG_FILESYSTEM

Text = Annotated[str, Meta(min_length=1, pattern=r"^[^\x00]*$", description="text with no NUL character")]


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
