import re
import subprocess
import sys
from pathlib import Path

import pytest

import checks
from checks.catalog import autodetected_types, built_in, built_in_types

# The settings that only a judge reads, so that a replay can answer for another value.
JUDGE_SETTINGS = {
    "all_reduce": "min_busbw_gbps",
    "command": "format exit_codes active scope action floors digest across",
    "compute": "min_tflops min_memory_gbps min_host_gbps",
    "dcgm": "require_tests",
    "disk": "warn_free_percent min_free_percent min_free_gib min_free_inodes_percent",
    "gpu": "ignore repeat_window_seconds expected_count expected_pcie_width max_temperature_celsius "
    "hung_seconds lasting_seconds leftover_grace_seconds max_pcie_replays_per_minute",
    "hbm": "ignore repeat_window_seconds retired_pages_limit max_corrected_per_minute",
    "host": "expected_cpus min_memory_gib kernel_version bios_version max_blocked_seconds",
    "imex": "start_grace_seconds",
    "kernel": "warn_for_seconds",
    "nvlink": "ignore repeat_window_seconds expected_links require_fabric",
    "nvme": "expected_count warn_percentage_used max_percentage_used max_new_media_errors reset_grace_seconds",
    "nvme_fio": "min_read_mb_per_second min_read_iops",
    "nvme_selftest": "",
    "pcie": "ignore min_memlock_gib",
    "rdma": "expected_count expected_rate_gbps flap_count flap_window_seconds quiet_seconds max_errors_per_hour",
    "storage_bench": "min_write_mb_per_second min_read_mb_per_second mount across "
    "min_group_write_mb_per_second min_group_read_mb_per_second",
    "vast": "expected_fstypes expected_source_pattern min_established_peers min_free_gib",
    "xid": "ignore repeat_window_seconds warn_for_seconds accept_injected",
}
ONLY_BOUNDS_TIME = re.compile(r".*_timeout_seconds|max_wait_minutes|poll_seconds")


@pytest.mark.parametrize("name", built_in_types())
def test_every_setting_is_either_the_probes_or_the_judges(name):
    check = built_in(name)
    classed = [*(key.removesuffix(".keys") for key in check.probe_settings), *JUDGE_SETTINGS[name].split()]
    settings = [key for key in check.settings.__struct_fields__ if not ONLY_BOUNDS_TIME.fullmatch(key)]
    # The node's list of ignored GPUs is read wherever the check's own is.
    assert sorted(
        {*classed, *(["ignore_gpus"] if "ignore" in classed and "ignore_gpus" in settings else [])}
    ) == sorted(settings)


def test_every_check_in_the_package_is_registered():
    package = Path(checks.__file__).parent
    files = [*package.glob("*.py"), *package.glob("*/__init__.py")]
    exporting = [file for file in files if "\nCHECK = " in file.read_text()]
    assert (
        sorted(file.relative_to(package).parts[0].removesuffix(".py") for file in exporting)
        == built_in_types()
    )


def test_the_catalog_knows_which_checks_run_without_being_named():
    assert autodetected_types() == [name for name in built_in_types() if built_in(name).autodetect]


def test_the_usual_probes_do_not_bring_asyncio_into_the_fork_server():
    names = "disk gpu host imex nvlink nvme pcie rdma vast readers.jobs"
    modules = ", ".join(["agent.daemon.startup", *(f"checks.{name}" for name in names.split())])
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout
    assert {"asyncio", "ssl", "sqlite3", "logging"} & set(loaded.split()) == set()
