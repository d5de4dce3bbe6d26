"""The nodes to ask and where they listen, from a host list or a Slurm partition."""

import os
import subprocess

from msgspec import Struct

from agent.config import files
from agent.config.schema import SlurmTable
from agent.config.tables import Tables
from agent.errors import UsageError
from agent.fleet import hostlist


class Target(Struct, frozen=True):
    name: str
    address: str
    port: int
    host_name: str  # which its certificate must carry


def from_hostlist(text: str, port: int) -> list[Target]:
    return [_target(name, port) for name in hostlist.expand(text)]


def from_partition(partition: str, port: int, config_file: str | None) -> list[Target]:
    """At their NodeAddr, since a NodeName need not resolve."""
    listing = _sinfo(_slurm_table(config_file), "--Node", f"--partition={partition}", "--format=%N|%o|%n")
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
    merged, origins = files.merge([files.read_document(path) for path in files.config_files(config_file)])
    return Tables(origins).convert("slurm", merged.get("slurm", {}), SlurmTable)


def _sinfo(slurm: SlurmTable, *arguments: str) -> str:
    # SINFO_* would filter or reformat the answer.
    env = {key: value for key, value in os.environ.items() if not key.startswith("SINFO_")}
    if slurm.conf:
        env["SLURM_CONF"] = slurm.conf
    program = os.path.join(slurm.bin_dir or "", "sinfo")
    try:
        done = subprocess.run(
            [program, "--noheader", *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=slurm.timeout_seconds,
        )
    except subprocess.TimeoutExpired:
        raise UsageError(f"sinfo gave no answer in {slurm.timeout_seconds:g} s; give a host list") from None
    except OSError as error:
        raise UsageError(
            f"cannot run {program}: {error.strerror}; set slurm.bin_dir or give a host list"
        ) from None
    if done.returncode:
        raise UsageError(f"sinfo failed: {' '.join(done.stderr.split())[-200:]}")
    return done.stdout
