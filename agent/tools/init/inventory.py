"""Listing the node's parts with the checks' own readers, in children. No share is touched."""

import asyncio
from typing import Literal

from msgspec import Struct

from agent.tools.init import disks
from checks import NO_RESULT, Context, Outcome, Paths, ProbeError, Step
from checks.readers import host, rdma
from checks.readers.mounts import Mount, MountTableError, holds, mount_holding, read_table, visible_mounts
from checks.readers.nvme.controllers import Controller, list_controllers
from checks.readers.nvml import Gpus, observe_gpus
from checks.readers.sysfs import entries

_OF_THE_OS = ("/", "/boot", "/boot/efi", "/efi", "/etc", "/usr", "/var")
_OF_THE_MOMENT = (
    *("/proc", "/sys", "/dev", "/run", "/snap", "/media"),
    *(
        f"/var/lib/{owner}"
        for owner in ("kubelet/pods", "kubelet/plugins", "docker/volumes", "docker/overlay2")
    ),
)
_NFS = ("nfs", "nfs4")
_PARALLEL = ("lustre", "gpfs", "wekafs", "beegfs", "ceph", "panfs")


class Drive(Struct):
    controller: Controller
    role: Literal["data", "os", "maybe_os", "blank"]
    path: str = ""  # under /dev/disk/by-path


class Machine(Struct):
    cpus: int | None
    memory_bytes: int | None
    drives: list[Drive]
    imex_channel: bool
    shares: list[Mount] = []  # NFS
    other_mounts: list[Mount] = []  # parallel file systems, and those on the data drives
    passing_mounts: list[Mount] = []  # automounts, which come and go as people use them


class Inventory(Struct):
    machine: Machine
    gpus: Gpus
    cards: dict[str, Outcome[list[rdma.Port]]]  # by RDMA device


async def take(context: Context) -> Inventory:
    """Raises ProbeError if the machine itself cannot be read."""
    machine, gpus, cards = await asyncio.gather(
        context.call(read_machine, context.paths), _gpus(context), _cards(context)
    )
    return Inventory(machine.result("this node"), gpus, cards)


async def _gpus(context: Context) -> Gpus:
    try:
        return await observe_gpus(context)
    except ProbeError as error:
        if error.finding.reason == "MISCONFIGURED":
            raise
        return {}  # the bus shows none, and NVML has no second opinion


async def _cards(context: Context) -> dict[str, Outcome[list[rdma.Port]]]:
    sysfs = context.paths.sysfs
    marks = await rdma.bridge_marks(context)
    devices = rdma.with_bridges(rdma.list_devices(sysfs), (at for at, marked in marks.items() if marked))
    cards = [device for device in devices if device.carries_data and not device.virtual_function]
    outcomes = await context.survey(rdma.read_ports, {c.lease: rdma.Query(sysfs, c.name) for c in cards})
    return {card.name: outcomes[card.lease] for card in cards}


def read_machine(step: Step, paths: Paths) -> Machine:
    step("mount table")
    try:
        table = read_table(paths.procfs)
        mounts = visible_mounts(table, _may_matter)
    except MountTableError as error:
        raise ProbeError(NO_RESULT("", str(error))) from None
    step("drives")
    system = [disks.beneath(mount, paths) for mount in mounts if mount.point in _OF_THE_OS] or [None]
    drives = [_drive(each, system, paths) for each in list_controllers(paths.sysfs) if each.local]
    data = {disk for drive in drives if drive.role == "data" for disk in drive.controller.namespaces}
    channel = bool(entries(f"{paths.devfs}/nvidia-caps-imex-channels"))
    machine = Machine(
        host.online_cpus(paths.sysfs), host.memory_sizes(paths.procfs, paths.sysfs)[0], drives, channel
    )
    for mount in mounts:
        if mount.point == "/" or (mount.point in _OF_THE_OS and mount.fstype == "autofs"):
            continue
        if mount.fstype == "autofs" or (mount.fstype in _NFS and _on_demand(mount, table)):
            machine.passing_mounts.append(mount)
        elif mount.fstype in _NFS:
            machine.shares.append(mount)
        elif any(mount.device == other.device for other in machine.other_mounts):
            continue  # a bind mount, as jobs and containers make them
        elif mount.fstype in _PARALLEL or data & (disks.beneath(mount, paths) or set()):
            machine.other_mounts.append(mount)
    return machine


def _may_matter(point: str, fstype: str) -> bool:
    lasting = not any(holds(top, point) for top in _OF_THE_MOMENT)
    return point in _OF_THE_OS or (lasting and fstype not in ("overlay", "tmpfs", "nsfs", "squashfs"))


def _drive(controller: Controller, system: list[set[str] | None], paths: Paths) -> Drive:
    if not controller.namespaces:
        return Drive(controller, "blank")
    if any(beneath and beneath & controller.namespaces.keys() for beneath in system):
        return Drive(controller, "os")
    # A drive that boots has partitions.
    if None in system and any(disks.is_partitioned(disk, paths.sysfs) for disk in controller.namespaces):
        return Drive(controller, "maybe_os")
    name = f"pci-{controller.address}-nvme-{min(controller.namespaces.values())}"
    # Behind Intel's VMD, udev puts the bridge's address in front.
    linked = (link for link in entries(f"{paths.devfs}/disk/by-path") if link.endswith(name))
    return Drive(controller, "data", f"/dev/disk/by-path/{next(linked, name)}")


def _on_demand(mount: Mount, table: bytes) -> bool:
    """Below an automounter's folder, as a user's home is, or an export that the kernel crossed into."""
    above = mount_holding(table, mount.point.rpartition("/")[0])
    if above is None:
        return False
    crossed = above.source.rstrip("/") + mount.point.removeprefix(above.point.rstrip("/"))
    return above.fstype == "autofs" or (above.fstype in _NFS and mount.source == crossed)
