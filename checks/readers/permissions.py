"""Whether root may act on a file's contents."""

import errno
import os
import stat
import struct

_MAX_LINKS = 40
_ACL_ENTRY = struct.Struct("<HHI")  # tag, permissions, id
_ACL_NAMED = (2, 8)  # the tags of a named user and a named group


def writable_by_others(path: str) -> str:
    """How someone other than root could change what is at `path`; empty if nobody, or if we are not root.

    It walks as the kernel does, since whoever can replace any folder or symlink on the way chooses where
    it ends. Raises OSError if the path leads nowhere.
    """
    if os.geteuid() != 0:
        return ""
    ahead = (path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).split("/")
    here, links = "/", 0
    while ahead:
        place = os.path.normpath(os.path.join(here, ahead.pop(0)))
        info = os.lstat(place)
        if not stat.S_ISLNK(info.st_mode):
            if how := _open_to_others(place, info, passing=any(ahead)):
                return how
            here = place
            continue
        if info.st_uid != 0 and os.stat(here).st_mode & stat.S_ISVTX:
            return f"the link {place} belongs to user {info.st_uid}"
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        if here.startswith("/proc/") and not os.path.lexists(os.path.join(here, os.readlink(place))):
            return ""  # a pipe of ours, as from `--config <(...)`
        target = os.readlink(place)
        here, ahead = "/" if target.startswith("/") else here, target.split("/") + ahead
    return ""


def _open_to_others(place: str, info: os.stat_result, *, passing: bool) -> str:
    mode = info.st_mode
    if info.st_uid != 0:
        return f"{place} belongs to user {info.st_uid}"
    # In a sticky folder others can add entries, but not replace ours. /dev/null keeps nothing.
    if (passing and mode & stat.S_ISVTX) or stat.S_ISCHR(mode):
        return ""
    if mode & stat.S_IWOTH or (mode & stat.S_IWGRP and info.st_gid != 0):
        return f"{place} has mode {stat.S_IMODE(mode):o}"
    # With an ACL, the group's bits are the most that any named user or group has.
    if mode & stat.S_IWGRP and _acl_lets_others_write(place):
        return f"{place} has an ACL that lets others write"
    return ""


def _acl_lets_others_write(place: str) -> bool:
    try:
        entries = _ACL_ENTRY.iter_unpack(os.getxattr(place, "system.posix_acl_access")[4:])
    except OSError:
        return False
    return any(tag in _ACL_NAMED and rights & 2 and who != 0 for tag, rights, who in entries)
