"""Asking a local file system how it is. Call this in a child, since a dying disk can block it."""

import errno
import os

from checks.readers.mounts import Mount


def can_shut_down(mount: Mount | None) -> bool:
    return mount is not None and mount.fstype in ("xfs", "ext4")


def has_shut_down(path: str) -> bool:
    """The mount table and statvfs show nothing, but xfs_attr_get and ext4_xattr_get give EIO at once."""
    try:
        os.getxattr(path, "security.healthctl")  # reading this namespace needs no permission
    except OSError as error:
        return error.errno == errno.EIO
    return False
