"""The host: CPUs, memory, mounts, network, services, modules, versions, users, clock, RAID and processes."""

from checks import Check
from checks.host.judge import Memory, judge
from checks.host.probe import probe, unchanged_by_job
from checks.host.reasons import CODE
from checks.host.settings import Settings

CHECK = Check(
    description="The host: CPUs, memory, mounts, network, services, versions, clock, RAID and blocked processes.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    autodetect=True,
    unchanged_by_job=unchanged_by_job,
    probe_settings=(
        "mounts",
        "units",
        "modules",
        "driver_versions.keys",
        "firmware_versions.keys",
        "users",
        "clock_sync",
        "raid",
        "blocked_processes",
        "interfaces",
    ),
)
