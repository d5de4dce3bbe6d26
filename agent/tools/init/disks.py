"""Which disks lie beneath a mount, through partitions, LVM, LUKS, md and btrfs."""

import os
import re

from checks import Paths
from checks.readers.mounts import Mount
from checks.readers.sysfs import entries

_NO_DISK = ("nfs", "nfs4", "tmpfs", "ramfs", "rootfs", "lustre", "autofs")
_STACKED = re.compile(r"(dm-|md|loop|bcache)[0-9].*")  # never the bottom of the pile


def beneath(mount: Mount, paths: Paths) -> set[str] | None:
    """Whole disks, such as `nvme0n1`. None if there is no telling, as for ZFS or an overlay."""
    if mount.fstype in _NO_DISK:
        return set()
    if not (top := _device_of(mount, paths)):
        return None
    members = _btrfs_members(top, paths.sysfs) if mount.fstype == "btrfs" else [top]
    disks = {disk for member in members for disk in _bottom(member, paths.sysfs)}
    return None if any(map(_STACKED.fullmatch, disks)) else disks


def is_partitioned(disk: str, sysfs: str) -> bool:
    return any(name.startswith(f"{disk}p") for name in entries(f"{sysfs}/class/block"))


def _device_of(mount: Mount, paths: Paths) -> str:
    by_number = f"{paths.sysfs}/dev/block/{mount.device}"
    if os.path.exists(by_number):
        return os.path.basename(os.path.realpath(by_number))
    # btrfs makes up its device numbers, so only the source tells.
    if mount.source.startswith("/dev/") and mount.source != "/dev/root":
        folder, name = os.path.split(os.path.realpath(paths.devfs + mount.source.removeprefix("/dev")))
        return name if folder == os.path.realpath(paths.devfs) else ""
    return ""


def _btrfs_members(device: str, sysfs: str) -> list[str]:
    volumes = (entries(f"{sysfs}/fs/btrfs/{volume}/devices") for volume in entries(f"{sysfs}/fs/btrfs"))
    return next((members for members in volumes if device in members), [device])


def _bottom(device: str, sysfs: str) -> set[str]:
    whole = re.sub(r"(?<=[0-9])p[0-9]+$", "", device)
    slaves = entries(f"{sysfs}/class/block/{whole}/slaves")
    # With native multipath a namespace can list its hidden paths, and is the disk all the same.
    if not slaves or whole.startswith("nvme"):
        return {whole}
    return {disk for slave in slaves for disk in _bottom(slave, sysfs)}
