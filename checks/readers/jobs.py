"""The Slurm job that a process belongs to. Call this in a child: reading `environ` can block."""

import re

# cgroup v1: /slurm[_NODE]/uid_1000/job_42/step_0. v2: /system.slice/[NODE_]slurmstepd.scope/job_42/step_0.
_CGROUP = re.compile(rb"/(?:slurm[^/\n]*/uid_\d+|[^/\n]*slurmstepd[^/\n]*)/job_(\d+)(?:/|$)", re.MULTILINE)
_ENVIRONMENT = re.compile(rb"(?:^|\0)SLURM_JOB_ID=(\d+)(?:\0|\Z)")


def job_of(pid: int, procfs: str) -> str | None:
    """The job's id; None for a process of no job, or one that is gone. A job cannot forge its cgroup."""
    for name, pattern in (("cgroup", _CGROUP), ("environ", _ENVIRONMENT)):
        try:
            with open(f"{procfs}/{pid}/{name}", "rb") as file:
                if found := pattern.search(file.read()):
                    return found[1].decode()
        except OSError:
            continue
    return None
