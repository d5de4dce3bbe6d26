"""What each of NHC's checks is here. Beside NHC's own, these are NVIDIA deepops' and Azure's."""

import getopt
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from agent.config.schema import CheckTable
from checks.catalog import built_in


class Counterpart(NamedTuple):
    type: str = ""  # "" if no table is needed
    keys: dict[str, Any] = {}  # a list adds to the table's; None means that the table must lack the key
    note: str = ""  # how it differs from NHC's
    whole: bool = True  # else NHC still runs the line, for the rest


# They load the node, or take longer than a passive check may.
LOADS = re.compile(r"check_(?:[nr]ccl_allreduce|gpu_bw|ib_bw|cpu_stream|nv_dcgmi_diag)\w*")
# The variables that steer NHC's own run, which is healthctl's business now.
OWN_VARIABLES = re.compile(
    r"MARK_OFFLINE|O(?:N|FF)LINE_NODE|DETACHED_MODE\w*|TIMEOUT|NHC_RM|NHC_CHECK_(?:ALL|FORKED)|LOGFILE|RESULTFILE"
)

_KIB_IN_GIB = 1 << 20
_SOFTWARE_INTERFACE = re.compile(r"lo|(?:docker|virbr|veth|br-|cni|flannel|tunl|nodelocaldns).*")
_DISK_LIMITS = dict.fromkeys(("min_free_percent", "min_free_gib", "min_free_inodes_percent"))


def find(words: list[str]) -> Counterpart | None:
    """None where there is none, also for arguments that it could not honour."""
    if not (words and (translate := _BY_NAME.get(words[0]))):
        return None
    try:
        found = translate(*words[1:])
        if found.type:
            own = {
                k: v for k, v in found.keys.items() if v is not None and k not in CheckTable.__struct_fields__
            }
            msgspec.convert(own, built_in(found.type).settings)
        return found
    except (TypeError, ValueError, ArithmeticError, getopt.GetoptError, msgspec.ValidationError):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _kib(size: str) -> int:
    """NHC's sizes are in KiB unless they say otherwise."""
    if not (found := re.fullmatch(r"([0-9]+)([kmgtpe]?)b?", size.lower())):
        raise ValueError(size)
    return int(found[1]) << 10 * "kmgtpe".index(found[2] or "k")


def _gib(kib: float) -> float:
    return math.floor(kib / _KIB_IN_GIB * 1000) / 1000


def _cpus(sockets: str, cores: str, threads: str) -> Counterpart:
    return Counterpart("host", {"expected_cpus": int(threads)}, "only the threads are counted")


def _memory(least: str, most: str, slack: str = "0") -> Counterpart:
    # NHC adds the slack to what the node has, and a percentage is of that too.
    kib = _kib(least) / (1 + int(slack[:-1]) / 100) if slack.endswith("%") else _kib(least) - _kib(slack)
    return Counterpart("host", {"min_memory_gib": _gib(kib)}, "there is no upper limit")


def _port(rate: str, port: str) -> Counterpart:
    return Counterpart("rdma", {"expected_rate_gbps": float(rate) if rate else None, "ports": [port]})


def _interface(name: str) -> Counterpart:
    # These are often down by design, and NHC only asks that they exist.
    _require(not _SOFTWARE_INTERFACE.fullmatch(name))
    return Counterpart("host", {"interfaces": [name]}, "STRICTER: it must be up, not only exist")


def _mount(*words: str, writable: bool = False) -> Counterpart:
    if words and words[0].startswith("/"):
        given = {flag: value for flag, value in zip(("-f", "-s", "-t", "-o"), words, strict=False) if value}
        paths = [words[0]]
    else:
        options, rest = getopt.getopt(list(words), "f:s:t:o:")  # the others act, or make it only warn
        given, paths = dict(options), [*(value for flag, value in options if flag == "-f"), *rest]
        _require(paths and sum(flag == "-t" for flag, _ in options) <= 1)
    keys: dict[str, Any] = {} if writable else {"writable": False}
    if re.fullmatch(r"[\w.]+", given.get("-t", "")):
        keys["fstype"] = given.pop("-t")
    mounts = [{"path": path, **keys} if keys else path for path in paths]
    if given.keys() - {"-f"}:
        return Counterpart("host", {"mounts": mounts}, "NHC still checks its source and options", whole=False)
    return Counterpart("host", {"mounts": mounts})


def _space(key: str, *, used: bool) -> Callable[[str, str], Counterpart]:
    def translate(path: str, limit: str) -> Counterpart:
        keys: dict[str, float]
        if limit.endswith("%"):
            keys = {key: 100 - int(limit[:-1]) if used else int(limit[:-1])}
        else:
            _require(key == "min_free_percent" and not used)
            keys = {"min_free_gib": _gib(_kib(limit))}
        note = "STRICTER: it also fails if missing or read-only"
        return Counterpart("disk", {**_DISK_LIMITS, **keys, "paths": [path]}, note)

    return translate


def _service(*words: str) -> Counterpart:
    _, (name,) = getopt.getopt(list(words), "u:d:")  # the others act, invert it or match a command line
    if name == "slurmd":
        return Counterpart(note="the agent starts before slurmd, and Slurm notices by itself if that is gone")
    note = "STRICTER: a systemd unit of this name must be active, where NHC looked for a process"
    return Counterpart("host", {"units": [name]}, note)


def _count(check_type: str, key: str, note: str = "") -> Callable[[str], Counterpart]:
    return lambda count: Counterpart(check_type, {key: int(count)}, note)


def _autodetected(check_type: str) -> Callable[..., Counterpart]:
    """Naming the check would fail a node that lacks the hardware, which NHC's may have passed."""
    note = f"the {check_type} check covers it by its own rules, wherever autodetect finds the hardware"
    return lambda *_: Counterpart(note=note)


_DRIVES = _count("nvme", "expected_count", "it counts controllers, not namespaces")
_BY_NAME: dict[str, Callable[..., Counterpart]] = {
    "check_hw_cpuinfo": _cpus,
    "check_hw_physmem": _memory,
    "check_hw_ib": _port,
    "check_hw_eth": _interface,
    "check_ipoib_up": lambda name: Counterpart("host", {"interfaces": [name]}),
    "check_fs_mount": _mount,
    "check_fs_mount_rw": lambda *words: _mount(*words, writable=True),
    "check_fs_used": _space("min_free_percent", used=True),
    "check_fs_free": _space("min_free_percent", used=False),
    "check_fs_iused": _space("min_free_inodes_percent", used=True),
    "check_fs_ifree": _space("min_free_inodes_percent", used=False),
    "check_ps_service": _service,
    "check_gpu_count": _count("gpu", "expected_count"),
    "check_nv_gpu_count": _count("gpu", "expected_count"),
    "check_nv_pcie_link_width": _count("gpu", "expected_pcie_width"),
    "check_nv_drv_version": lambda version: Counterpart(
        "host", {"driver_versions": {"nvidia": f"{version}*"}}
    ),
    "check_nv_dcgmi_diag": lambda: Counterpart(
        "dcgm", {"level": 1, "interval_seconds": 3600}, "it runs hourly, and only on an idle node"
    ),
    "check_nvme_count": _DRIVES,
    "check_num_nvme_devs": _DRIVES,
    "check_num_nvme_devices": _DRIVES,
    "check_nv_healthmon": _autodetected("gpu"),
    "check_nvsmi_healthmon": _autodetected("gpu"),
    "check_gpu_clock_throttling": _autodetected("gpu"),
    "check_nv_retired_pages": _autodetected("hbm"),
    "check_gpu_ecc": _autodetected("hbm"),
    "check_gpu_xid": _autodetected("xid"),
    "check_xid_errors": _autodetected("xid"),
    "check_nvlink_status": _autodetected("nvlink"),
    "check_ib_link_flapping": _autodetected("rdma"),
}
