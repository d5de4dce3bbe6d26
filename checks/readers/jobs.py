"""Slurm's jobs, from the process table. Call these in a child: reading `environ` or `cmdline` can block."""

import os
import re

from checks import Step

# cgroup v1: /slurm[_NODE]/uid_1000/job_42/step_0. v2: /system.slice/[NODE_]slurmstepd.scope/job_42/step_0.
_CGROUP = re.compile(rb"/(?:slurm[^/\n]*/uid_\d+|[^/\n]*slurmstepd[^/\n]*)/job_(\d+)(?:/|$)", re.MULTILINE)
# From 26.05, unless CgroupJobIdPaths=yes, v2 has the job's SLUID instead: slurmstepd.scope/sEKNKTV3WPV500/step_0.
_SLUID = re.compile(rb"^0::[^\n]*?slurmstepd\.scope/(s[0-9A-Z]{13})/([^\n]*)", re.MULTILINE)
_ENVIRONMENT = re.compile(rb"(?:^|\0)SLURM_JOB_ID=(\d+)(?:\0|\Z)")
_STEP_DAEMON = re.compile(rb"slurmstepd: \[(\d+)\.")


def job_of(pid: int, procfs: str) -> str | None:
    """The job's id; None for a process of no job, or one that is gone.

    A job cannot forge its cgroup. Its environment counts only where the cgroup does not lead to an id.
    """
    cgroup = _read(procfs, pid, "cgroup")
    if found := _CGROUP.search(cgroup):
        return found[1].decode()
    if (sluid := _SLUID.search(cgroup)) and (job := _job_with_sluid(sluid[1], procfs)):
        return job
    found = _ENVIRONMENT.search(_read(procfs, pid, "environ"))
    return found[1].decode() if found else None


def running_jobs(step: Step, procfs: str) -> tuple[bool, list[str]]:
    """Whether slurmd runs, and the jobs that have a step daemon."""
    step("process list")
    has_slurmd, jobs = False, []
    for pid in map(int, filter(str.isdigit, os.listdir(procfs))):
        name = _read(procfs, pid, "comm").strip()
        has_slurmd |= name == b"slurmd"
        # Only a step daemon's: reading the command line of just anyone could block.
        if name == b"slurmstepd" and (title := _STEP_DAEMON.search(_read(procfs, pid, "cmdline"))):
            jobs.append(title[1].decode())
    return has_slurmd, jobs


def _job_with_sluid(sluid: bytes, procfs: str) -> str | None:
    """From the title of one of the job's step daemons, which live beside its `user` cgroups."""
    for pid in map(int, filter(str.isdigit, os.listdir(procfs))):
        if _read(procfs, pid, "comm").strip() != b"slurmstepd":
            continue
        place = _SLUID.search(_read(procfs, pid, "cgroup"))
        is_its_daemon = place and place[1] == sluid and b"user" not in place[2].split(b"/")
        if is_its_daemon and (title := _STEP_DAEMON.search(_read(procfs, pid, "cmdline"))):
            return title[1].decode()
    return None


def _read(procfs: str, pid: int, name: str) -> bytes:
    try:
        with open(f"{procfs}/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        return b""
