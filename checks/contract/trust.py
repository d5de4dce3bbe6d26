"""Whether root may act on a file's contents."""

import os
import stat


def writable_by_others(path: str) -> str:
    """How someone other than root could change what is at `path`; empty if nobody, or if we are not root."""
    if os.geteuid() != 0:
        return ""
    # Both routes count: whoever can replace a symlink chooses its target.
    for place in (os.path.abspath(path), os.path.realpath(path)):
        while place != "/":
            info = os.stat(place)
            if info.st_uid != 0:
                return f"{place} belongs to user {info.st_uid}"
            open_to = stat.S_IWOTH | (stat.S_IWGRP if info.st_gid != 0 else 0)
            sticky_folder = stat.S_ISDIR(info.st_mode) and info.st_mode & stat.S_ISVTX
            if info.st_mode & open_to and not sticky_folder:
                return f"{place} has mode {stat.S_IMODE(info.st_mode):o}"
            place = os.path.dirname(place)
    return ""
