"""Which changes to a check's settings an old observation can answer."""

from typing import Any

from agent.config.schema import Spec
from agent.snapshots.secrets import REMOVED
from checks.contract.judging import plain

# The settings that say what a probe looks at. The others are the judge's, or only bound the probe's time.
PROBE_KEYS: dict[str, tuple[str, ...]] = {
    "all_reduce": (
        "backend",
        "nccl_library",
        "python",
        "torch_backend",
        "ranks",
        "transport",
        "message_mib",
        "env",
    ),
    "command": ("command", "env"),
    "dcgm": ("level", "parameters"),
    "disk": ("paths",),
    "host": (
        "mounts",
        "units",
        "modules",
        "driver_versions",
        "firmware_versions",
        "users",
        "clock_sync",
        "raid",
        "blocked_processes",
    ),
    "imex": ("mode", "ctl_path", "config_path"),
    "kernel": ("patterns", "ignore"),
    "nvme": ("devices",),
    "nvme_fio": ("devices", "runtime_seconds", "random_jobs"),
    "nvme_selftest": ("devices", "test_length"),
    "rdma": ("ports", "ignore"),
    "storage_bench": ("data_dir", "tool", "threads", "file_mib"),
    "vast": ("path", "probe_subdir", "require_paths_on_mount", "probe_user"),
}


def unanswerable(spec: Spec, recorded: Any) -> list[str]:
    """The settings under which the probe would have looked at something else."""
    now = plain(spec.settings)
    then = recorded if isinstance(recorded, dict) else {}
    return [
        key
        for key in PROBE_KEYS.get(spec.type, ())
        if key in then and key in now and not _same(_gist(key, then[key]), _gist(key, now[key]))
    ]


def _gist(key: str, value: Any) -> Any:
    # The probe reads the versions of what is named; the patterns are the judge's.
    return sorted(value) if key.endswith("_versions") and isinstance(value, dict) else value


def _same(then: Any, now: Any) -> bool:
    if isinstance(then, list) and isinstance(now, list):
        return len(then) == len(now) and all(map(_same, then, now))
    if isinstance(then, dict) and isinstance(now, dict):
        return then.keys() == now.keys() and all(_same(then[key], now[key]) for key in then)
    if isinstance(then, str) and REMOVED in then:
        return str(now).startswith(then.partition(REMOVED)[0]) and str(now).endswith(
            then.rpartition(REMOVED)[2]
        )
    return bool(then == now)
