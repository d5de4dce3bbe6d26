"""The built-in checks. Each is the module or package of its name here, which exports a `CHECK`."""

import importlib
from typing import Any

from checks.contract.check import Check

# Names rather than imports, so that a command pays only for the checks that it runs.
_BUILT_IN = (
    "all_reduce",
    "command",
    "compute",
    "dcgm",
    "disk",
    "gpu",
    "hbm",
    "host",
    "imex",
    "kernel",
    "nvlink",
    "nvme",
    "nvme_fio",
    "nvme_selftest",
    "pcie",
    "rdma",
    "storage_bench",
    "vast",
    "xid",
)
# Listed so that the agent need not import these to learn that they run only when named.
_NOT_AUTODETECTED = {"command", "compute", "dcgm", "nvme_fio", "nvme_selftest", "storage_bench", "vast"}
ALIASES = {"vast_mount": "vast"}
GENERIC = frozenset({"command"})  # these stand for no part of a node, so no report lists them as not covered


def built_in_types() -> list[str]:
    return list(_BUILT_IN)


def autodetected_types() -> list[str]:
    return [name for name in _BUILT_IN if name not in _NOT_AUTODETECTED and built_in(name).autodetect]


def built_in(check_type: str) -> Check[Any, Any, Any]:
    check: Check[Any, Any, Any] = importlib.import_module(f"checks.{check_type}").CHECK
    return check
