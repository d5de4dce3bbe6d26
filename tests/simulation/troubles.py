"""The checks of a simulated node, and what can be wrong with it."""

from typing import NamedTuple

from checks import Finding
from checks.contract.findings import CRASHED, STALE, TIMEOUT

LOAD = "all_reduce"  # the active check that `validate` runs
# Each check's part, and its code.
CHECKS = {
    "xid": ("gpu", "XID_ERROR"),
    "gpu": ("gpu", "GPU_UNHEALTHY"),
    "rdma": ("device", "RDMA_UNHEALTHY"),
    "vast": ("service", "VAST_NOT_READY"),
    "licence": ("service", "COMMAND_FAILED"),
    LOAD: ("gpu", "ALL_REDUCE_FAILED"),
}
PASSIVE = [name for name in CHECKS if name != LOAD]


class Trouble(NamedTuple):
    """`cause` is the truth, which the agent is never told:

    own      the node's hardware
    late     a part that is not up yet, after a boot
    switch   something that the node shares with its neighbours
    storage  the file server
    broken   the check itself, which then sees nothing else
    config   a mistake in a new config
    """

    cause: str
    check: str
    finding: Finding


def _failure(cause, check, reason, subject, scope="node", repair="none"):
    finding = Finding("fail", CHECKS[check][1], reason, subject, f"{subject} is unfit", scope, "", repair)
    return Trouble(cause, check, finding)


XID = _failure("own", "xid", "79", "GPU 3", repair="reset")  # a boot or a reset ends it
HEAT = _failure("own", "gpu", "TOO_HOT", "GPU 1")
WORN_GPU = _failure("own", "gpu", "ROW_REMAP_FAILED", "GPU 2", repair="replace")
WRONG_SUMS = _failure("own", LOAD, "VERIFICATION", "GPU 3", repair="replace")
PORT = _failure("own", "rdma", "PORT_DOWN", "mlx5_1")
POWER_SUPPLY = _failure("own", "licence", "CRITICAL", "PSU 2")
LATE_LINK = _failure("late", "rdma", "PORT_DOWN", "mlx5_0")
LATE_DRIVER = _failure("late", "gpu", "DRIVER_MISSING", "the driver")
SWITCH = _failure("switch", "rdma", "PORT_DOWN", "mlx5_2")
STORAGE = _failure("storage", "vast", "HUNG", "/vast", scope="shared")
WRONG_PATH = _failure("config", "vast", "NOT_MOUNTED", "/vats")
WRONG_PORT = _failure("config", "rdma", "MISSING", "mlx5_9")
ERRORS = (TIMEOUT, CRASHED, STALE)


def broken(check, error=TIMEOUT):
    return Trouble("broken", check, error(check, f"{check} did not run"))
