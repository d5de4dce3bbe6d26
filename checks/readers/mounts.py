"""The mount table, from mountinfo. Reading it asks nothing of any file server."""

import functools
import os
import re
from collections.abc import Callable, Iterable

from msgspec import Struct

_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")
_POINT_AND_TYPE = re.compile(rb"^(?:[^ \n]+ ){4}([^ \n]+) .*? - ([^ \n]+)", re.MULTILINE)


class MountTableError(Exception):
    """The table cannot be read or parsed."""


class Mount(Struct, frozen=True):
    id: int
    parent: int
    device: str
    point: str
    fstype: str
    source: str
    options: tuple[str, ...]
    super_options: tuple[str, ...]

    @property
    def read_only(self) -> bool:
        return "ro" in self.options or self.superblock_read_only

    @property
    def superblock_read_only(self) -> bool:
        # After an error, newer ext4 shows emergency_ro and leaves rw in place.
        return "ro" in self.super_options or "emergency_ro" in self.super_options

    def option(self, name: str) -> str | None:
        """The value of a file system option, matched by its whole name."""
        for option in self.super_options:
            key, _, value = option.partition("=")
            if key == name:
                return value
        return None


def normal(path: str) -> str:
    """An absolute path as the table would spell it, without asking any file system."""
    return os.path.normpath("/" + path.lstrip("/"))


def holds(point: str, path: str) -> bool:
    return point == "/" or path == point or path.startswith(point + "/")


def read_table(procfs: str) -> bytes:
    path = f"{procfs}/self/mountinfo"
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise MountTableError(f"cannot read {path}: {error.strerror}") from None


@functools.lru_cache(maxsize=1)  # a probe reads the table again and again, to see that nothing changed
def mount_holding(table: bytes, path: str) -> Mount | None:
    """The mount that a walk to `path` ends on, were there no symlinks."""
    path = normal(path)
    return _visible(_on_the_way(table, path))


def visible_mounts(table: bytes, wanted: Callable[[str, str], bool]) -> list[Mount]:
    """The topmost mount at each point where one is `wanted(point, fstype)`, unless another covers the point."""
    listed = [(_text(point), _text(fstype)) for point, fstype in _POINT_AND_TYPE.findall(table)]
    found = {point: mount_holding(table, point) for point, fstype in listed if wanted(point, fstype)}
    return [mount for point, mount in found.items() if mount and mount.point == point]


def _on_the_way(table: bytes, path: str) -> list[Mount]:
    """The mounts on `path` and its ancestors. Only these are parsed in full: tables run to thousands."""
    lines = table.rstrip(b"\n").split(b"\n")
    mounts = []
    for number, line in enumerate(lines, 1):
        head, separator, tail = line.partition(b" - ")
        try:
            mount_id, parent, device, _, point, options, *_ = head.split(b" ")
            if not (separator and mount_id.isdigit() and parent.isdigit()):
                raise ValueError
            if holds(_text(point), path):
                # Split on single spaces, since the source can be empty.
                fstype, source, super_options = tail.split(b" ", 2)
                mounts.append(
                    Mount(
                        int(mount_id),
                        int(parent),
                        _text(device),
                        _text(point),
                        _text(fstype),
                        _text(source),
                        tuple(_text(options).split(",")),
                        tuple(_text(super_options).strip().split(",")),
                    )
                )
        except ValueError:
            raise MountTableError(f"line {number} of mountinfo is malformed: {line[:80]!r}") from None
    return mounts


def _visible(mounts: Iterable[Mount]) -> Mount | None:
    """Walk down from the root as the kernel does: the child nearest the root covers its deeper siblings."""
    left = {mount.id: mount for mount in mounts}
    candidates = [m for m in left.values() if m.parent not in left or m.parent == m.id]
    top = None
    while candidates:
        top = left.pop(min(reversed(candidates), key=lambda mount: len(mount.point)).id)
        # An excerpt of a table can lack a parent, and its orphans are still reachable.
        orphans = [m for m in candidates if m.parent != top.parent and len(m.point) > len(top.point)]
        candidates = [m for m in left.values() if m.parent == top.id] or orphans
    return top


def _text(field: bytes) -> str:
    if b"\\" in field:
        field = _ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), field)
    return field.decode(errors="backslashreplace")
