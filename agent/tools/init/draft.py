"""From what a node has to the tables of a config, each with its comments."""

import math
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from agent.config.show import toml_value
from agent.text import printable
from agent.tools.init.inventory import Inventory, Machine
from checks import counted
from checks.readers.mounts import Mount
from checks.readers.nvml import Gpu, Gpus
from checks.rules.gpus import readable

_GIB = 1 << 30
_MEMORY_SHARE = 0.98  # kernels differ by less, and one DIMM of 48 is more
_WIDTH = 100
_LEFT_OUT = {
    "os": "holds the operating system",
    "maybe_os": "has partitions, and the root file system could not be traced to a drive",
    "blank": "has no namespace",
}


class Table(Struct):
    """Without a name it is only a comment. `hints` are keys for the site to decide on."""

    name: str
    comments: list[str]
    keys: dict[str, Any] = {}
    hints: dict[str, Any] = {}

    def __str__(self) -> str:
        lines = [f"# {line}" for text in self.comments for line in _wrap(printable(text))]
        lines += [f"[{self.name}]"] if self.name else []
        lines += [_pair(key, value) for key, value in self.keys.items()]
        lines += [f"# {key} = {toml_value(value)}" for key, value in self.hints.items()]
        return "\n".join([*lines, ""])


def _wrap(text: str) -> list[str]:
    return textwrap.wrap(text, _WIDTH, break_long_words=False, break_on_hyphens=False)


def _pair(key: str, value: Any) -> str:
    line = f"{key} = {toml_value(value)}"
    if len(line) > _WIDTH and isinstance(value, list):
        return "\n".join([f"{key} = [", *(f"  {toml_value(item)}," for item in value), "]"])
    return line


def tables(inventory: Inventory) -> list[Table]:
    machine = inventory.machine
    return [
        *_gpus(inventory.gpus, machine.imex_channel),
        *_ports(inventory),
        _drives(machine),
        *_shares(machine),
        _host(machine),
    ]


def _gpus(outcomes: Gpus, imex_channel: bool) -> Iterator[Table]:
    if not outcomes:
        yield Table("", ["No NVIDIA GPU was found."])
        return
    gpus = readable(outcomes)
    models = ", ".join(sorted({gpu.name or "unnamed" for gpu in gpus})) or "NVML did not answer"
    table = Table(
        "checks.gpu", [f"{counted(len(outcomes), 'GPU')}: {models}."], {"expected_count": len(outcomes)}
    )
    widths = {None if gpu.c2c else gpu.pcie_width for gpu in gpus}
    if len(widths) == 1 and None not in widths:
        table.hints["expected_pcie_width"] = widths.pop()
    yield table
    yield _links(gpus)
    if any(gpu.fabric and gpu.fabric.cluster for gpu in gpus):
        yield Table("checks.imex", ["NVLink spans nodes here. If each job starts its own daemon, set mode."])
        yield _transport(len(outcomes), imex_channel)


def _transport(gpus: int, imex_channel: bool) -> Table:
    if gpus == 1:
        return Table("", ["One GPU sends nothing, so all_reduce cannot test multi-node NVLink."])
    if imex_channel:
        return Table(
            "checks.all_reduce", ["An active check, which init did not run."], {"transport": "mnnvl"}
        )
    # Not "nvlink" outright, which would overrule a preset and hide a channel that should be there.
    return Table(
        "",
        [
            "There is no IMEX channel, so no transport is set: all_reduce tests local NVLink alone, or under "
            "a tray's preset gives an error. Create channel0 and run init again, or, if only jobs get a "
            'channel, set transport = "nvlink" in [checks.all_reduce].'
        ],
    )


def _links(gpus: list[Gpu]) -> Table:
    most: dict[str | None, int] = {}
    for gpu in gpus:
        if not gpu.mig:
            most[gpu.name] = max(most.get(gpu.name, 0), sum((gpu.links or {}).values()))
    counts = set(most.values())
    if not any(gpu.fabric or gpu.linked_to == "switch" for gpu in gpus):  # direct links differ by design
        counts = {sum((gpu.links or {}).values()) for gpu in gpus if not gpu.mig}
    if not any(counts):
        return Table("", ["No NVLink was seen up" + (", as with MIG." if any(g.mig for g in gpus) else ".")])
    if len(counts) > 1:
        return Table(
            "checks.nvlink", ["The GPUs differ in links, so each GPU is held to the most it has had."]
        )
    return Table("checks.nvlink", ["Links that must be up on each GPU."], {"expected_links": counts.pop()})


def _ports(inventory: Inventory) -> Iterator[Table]:
    by_rate: dict[float, list[str]] = {}
    idle = []
    for card, outcome in inventory.cards.items():
        for port in outcome.value or ():
            # One that waits for a subnet manager is cabled, and so belongs to this kind of node.
            if port.linked:
                by_rate.setdefault(port.rate_gbps, []).append(f"{card}:{port.number}")
            else:
                idle.append(f"{card}:{port.number}")
    if idle or not by_rate:
        yield Table(
            "", [f"Left out, with no link: {', '.join(idle)}." if idle else "No RDMA port was found."]
        )
    # A check has one rate. The largest group, which is the compute fabric, takes the plain name.
    for place, rate in enumerate(sorted(by_rate, key=lambda rate: (len(by_rate[rate]), rate), reverse=True)):
        name = f"rdma_{rate:g}g".replace(".", "_") if place else "rdma"
        keys = {"type": "rdma"} if place else {}
        yield Table(
            f"checks.{name}",
            [
                f"{counted(len(by_rate[rate]), 'RDMA port')} at {f'{rate:g} Gb/s' if rate else 'an unknown rate'}."
            ],
            keys | {"ports": by_rate[rate]} | ({"expected_rate_gbps": rate} if rate else {}),
        )


def _drives(machine: Machine) -> Table:
    data = [drive for drive in machine.drives if drive.role == "data"]
    left_out = [
        f"Left out: the drive at {drive.controller.address}, which {_LEFT_OUT[drive.role]}."
        for drive in machine.drives
        if drive.role != "data"
    ]
    if not data:
        return Table("", ["No NVMe data drive was found.", *left_out])
    models = ", ".join(sorted({drive.controller.model for drive in data}))
    comments = [f"{counted(len(data), 'data drive')}, by slot: {models}. Burn-in reads these too.", *left_out]
    return Table("checks.nvme", comments, {"devices": sorted(drive.path for drive in data)})


def _shares(machine: Machine) -> Iterator[Table]:
    if machine.passing_mounts:
        points = [mount.point for mount in machine.passing_mounts]
        more = f" and {len(points) - 5} more" if len(points) > 5 else ""
        yield Table("", [f"Left out, as mounted on demand: {', '.join(points[:5])}{more}."])
    if not machine.shares:
        yield Table("", ["No lasting NFS mount was found."])
    taken = set()
    for mount in machine.shares:
        if mount.read_only:
            continue
        words = re.findall(r"[A-Za-z0-9]+", mount.point)
        name = "vast" if mount.point == "/vast" else "_".join(["nfs", *words])[:56]
        while name in taken:
            name += "_"
        taken.add(name)
        yield Table(
            f"checks.{name}",
            [f"{mount.source}. To test writing too, name a job's user and a folder that it may write to."],
            {"type": "vast", "path": mount.point, "expected_source_pattern": _export_pattern(mount.source)},
            {"probe_user": "nobody", "probe_subdir": ".healthctl"},
        )
    if taken:
        yield Table("", ["For burn-in to measure a share, add [checks.storage_bench] with a data_dir on it."])


def _export_pattern(source: str) -> str:
    """The export and not the server, since nodes are spread over a cluster's addresses."""
    export = "/" + source.partition(":/")[2].rstrip("/")
    return ":" + re.sub(r"[][\\.^$*+?{}|()]", r"\\\g<0>", export) + "$"


def _host(machine: Machine) -> Table:
    table = Table("checks.host", [])
    if machine.cpus:
        table.keys["expected_cpus"] = machine.cpus
    if machine.memory_bytes:
        size = machine.memory_bytes / _GIB
        digits = 10 ** max(0, 2 - math.floor(math.log10(size)))
        table.keys["min_memory_gib"] = math.floor(size * _MEMORY_SHARE * digits) / digits
        table.comments.append(
            f"The node has {size:.1f} GiB of memory; kernels differ a little in what they keep."
        )
    if not (machine.cpus and machine.memory_bytes):
        table.comments.append("The number of CPUs or the size of memory could not be read.")
    if mounts := [*machine.other_mounts, *(mount for mount in machine.shares if mount.read_only)]:
        table.keys["mounts"] = [_required(mount) for mount in mounts]
        table.comments.append("These mounts are only looked up in the mount table, not probed.")
    return table


def _required(mount: Mount) -> dict[str, Any]:
    return {"path": mount.point, "fstype": mount.fstype} | ({"writable": False} if mount.read_only else {})
