"""The nodes to ask and where they listen, from a host list, a Slurm partition or a job."""

import contextlib
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import Struct

from agent.children.group import ChildGroup, run_alone
from agent.config import files, hostlist
from agent.config.schema import SlurmTable
from agent.config.tables import Tables
from agent.drain import jobs, slurm
from agent.errors import SlurmError, UsageError

T = TypeVar("T")


class Target(Struct, frozen=True):
    name: str
    address: str
    port: int
    host_name: str  # which its certificate must carry


class JobNodes(Struct, frozen=True):
    targets: list[Target]
    ids_on: dict[str, list[str]]  # by node, the ids by which its prolog knew the job's tasks or components
    ids: list[str]  # all of them
    whole: bool  # if Slurm cannot name all of its nodes, `targets` is every node


def from_hostlist(text: str, port: int) -> list[Target]:
    return [_target(name, port) for name in hostlist.expand(text)]


def from_partition(partition: str | None, port: int, config_file: str | None) -> list[Target]:
    """At their NodeAddr, since a NodeName need not resolve. With no `partition`, every node."""
    listing = _ask(config_file, lambda children, table: slurm.addresses(children, table, partition))
    rows = [row for line in listing.splitlines() if len(row := line.strip().split("|")) == 3]
    if not rows:
        where = f"a partition named {partition}" if partition else "any partition"
        raise UsageError(f"Slurm has no node in {where}; sinfo -s lists the partitions")
    return list({name: Target(name, address, port, host_name) for name, address, host_name in rows}.values())


def of_job(job: str, port: int, config_file: str | None) -> JobNodes:
    runs, whole = _ask(config_file, lambda children, table: _runs(children, table, job))
    if not (runs or job.isdecimal()):
        raise UsageError(f"Slurm no longer knows {job}; give the plain id that SLURM_JOB_ID had in it")
    if whole and not any(nodes for _, nodes in runs):
        raise UsageError(f"job {job} has not run on any node")
    ids_on: dict[str, list[str]] = {}
    for number, nodes in runs:
        for node in hostlist.expand(nodes):
            ids_on[node] = list(dict.fromkeys([*ids_on.get(node, ()), number]))
    known = {target.name: target for target in from_partition(None, port, config_file)}
    names = ids_on if whole else known | ids_on
    ids = list(dict.fromkeys(number for number, _ in runs)) or [job]
    return JobNodes([known.get(name) or _target(name, port) for name in names], ids_on, ids, whole)


async def _runs(children: ChildGroup, table: SlurmTable, job: str) -> tuple[list[tuple[str, str]], bool]:
    """The id and the nodes of each run, and whether that is all. The controller knows only the last run."""
    queued = await jobs.read(children, table, job)
    runs = [(each.id, each.nodes) for each in queued]
    with contextlib.suppress(SlurmError):  # many clusters have no accounting
        if accounted := await jobs.read_accounts(children, table, job):
            return [*accounted, *runs], True
    return runs, bool(queued) and not any(each.restarts for each in queued)


def _target(name: str, port: int) -> Target:
    host = name.strip("[]")
    if ":" in name.rpartition("]")[2]:
        host, _, written = name.rpartition(":")
        host, port = host.strip("[]"), int(written) if written.isdecimal() else 0
        if not (host and 0 < port < 65536) or (":" in host and "[" not in name):
            raise UsageError(f"{name} is not HOST, HOST:PORT or [IPV6]:PORT")
    return Target(name, host, port, host)


def slurm_table(config_file: str | None) -> SlurmTable:
    """That table alone: this may be a login node, without the plugins that the rest names."""
    written = [files.read_document(path) for path in files.config_files(config_file)]
    merged, origins = files.merge(files.applying(written, os.uname().nodename))
    return Tables(origins).convert("slurm", merged.get("slurm", {}), SlurmTable)


def _ask(config_file: str | None, question: Callable[[ChildGroup, SlurmTable], Awaitable[T]]) -> T:
    table = slurm_table(config_file)
    try:
        return run_alone("fleet", 2 * table.timeout_seconds + 1, lambda children: question(children, table))
    except slurm.NotInstalledError as error:
        raise UsageError(f"cannot run {error}; set slurm.bin_dir or give a host list") from None
    except SlurmError as error:
        raise UsageError(f"{error}; give a host list instead") from None
