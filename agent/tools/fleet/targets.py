"""The nodes to ask and where they listen, from a host list or a Slurm partition."""

import os

from msgspec import Struct

from agent import hostlist
from agent.children.group import run_alone
from agent.config import files
from agent.config.schema import SlurmTable
from agent.config.tables import Tables
from agent.drain import slurm
from agent.errors import SlurmError, UsageError


class Target(Struct, frozen=True):
    name: str
    address: str
    port: int
    host_name: str  # which its certificate must carry


def from_hostlist(text: str, port: int) -> list[Target]:
    return [_target(name, port) for name in hostlist.expand(text)]


def from_partition(partition: str, port: int, config_file: str | None) -> list[Target]:
    """At their NodeAddr, since a NodeName need not resolve."""
    listing = _sinfo(_slurm_table(config_file), partition)
    rows = [row for line in listing.splitlines() if len(row := line.strip().split("|")) == 3]
    if not rows:
        raise UsageError(f"Slurm has no node in a partition named {partition}; sinfo -s lists the partitions")
    return [Target(name, address, port, host_name) for name, address, host_name in rows]


def _target(name: str, port: int) -> Target:
    host = name.strip("[]")
    if ":" in name.rpartition("]")[2]:
        host, _, written = name.rpartition(":")
        host, port = host.strip("[]"), int(written) if written.isdecimal() else 0
        if not (host and 0 < port < 65536) or (":" in host and "[" not in name):
            raise UsageError(f"{name} is not HOST, HOST:PORT or [IPV6]:PORT")
    return Target(name, host, port, host)


def _slurm_table(config_file: str | None) -> SlurmTable:
    """That table alone: this may be a login node, without the plugins that the rest names."""
    written = [files.read_document(path) for path in files.config_files(config_file)]
    merged, origins = files.merge(files.applying(written, os.uname().nodename))
    return Tables(origins).convert("slurm", merged.get("slurm", {}), SlurmTable)


def _sinfo(table: SlurmTable, partition: str) -> str:
    try:
        return run_alone(
            "fleet", table.timeout_seconds + 1, lambda children: slurm.addresses(children, table, partition)
        )
    except slurm.NotInstalledError as error:
        raise UsageError(f"cannot run {error}; set slurm.bin_dir or give a host list") from None
    except SlurmError as error:
        raise UsageError(f"{error}; give a host list instead") from None
