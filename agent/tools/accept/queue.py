"""An acceptance's jobs in Slurm's queue. Nothing here needs accounting."""

import math
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from agent.children.group import ChildGroup
from agent.config.hostlist import compress
from agent.config.schema import SlurmTable
from agent.drain import slurm
from agent.errors import SlurmError
from agent.state.standing import NodeState
from agent.text import one_line
from agent.tools.accept.folder import LOG_FILE
from agent.tools.accept.jobs import Job
from agent.tools.executable import healthctl

_ENDED = frozenset(
    {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
    | {"TIMEOUT"}
)
# Beyond the time that the job itself asks for. A burn-in has as long as in burnin.sbatch.
_SPARE_HOURS = {"burnin": 8, "collective": 4}


class Listed(Struct, frozen=True):
    id: str
    name: str
    state: str
    reason: str

    @property
    def ended(self) -> bool:
        """A job that is still COMPLETING has not: its processes may be on the GPUs."""
        return self.state in _ENDED


def as_root() -> list[str]:
    return ["sudo", "-n"] if os.geteuid() else []


def script(job: Job, folder: Path) -> str:
    if job.test.program == "burnin":
        own = ["burnin", *job.options.burnin, "--node", job.group.name, "--output", str(folder)]
        command = f'{shlex.join([*as_root(), *healthctl(), *own])} --job "$SLURM_JOB_ID"'
    else:
        command = shlex.join([*healthctl(), "accept", "--in-job", str(folder)])
    # sbatch hands on its own environment, in which PATH may be only `bin_dir`.
    path = shlex.quote(os.environ.get("PATH", os.defpath))
    return f'export PATH={path}:"$PATH"; unset SLURM_TIME_FORMAT; exec {command}'


def sbatch_arguments(job: Job, name: str, folder: Path, site: Sequence[str]) -> list[str]:
    """The last of two like options counts, so a site can change the first few, and not the rest."""
    runs = 2 if job.test.program == "command" else 1  # twice, if it has a digest
    minutes = math.ceil(runs * job.seconds / 60) + 60 * _SPARE_HOURS.get(job.test.program, 1)
    return [
        *("--exclusive", "--export=ALL"),
        # sbatch refuses --mem beside --mem-per-cpu or --mem-per-gpu.
        *([] if any(word.startswith("--mem-per-") for word in site) else ["--mem=0"]),
        *([] if "SBATCH_TIMELIMIT" in os.environ else [f"--time={minutes}"]),
        *site,
        *("--parsable", "--hold", "--no-kill", "--no-requeue", f"--job-name={name}"),
        *(f"--nodes={len(job.group.nodes)}", f"--nodelist={compress(job.group.nodes)}"),
        *(f"--chdir={folder}", f"--output={str(folder / LOG_FILE).replace('%', '%%')}"),
        # So that a burn-in stops its loads in order before the time limit.
        *(["--signal=B:INT@120"] if job.test.program == "burnin" else []),
        f"--wrap={script(job, folder)}",
    ]


class Queue:
    """Each method raises SlurmError if Slurm refuses or gives no answer in time."""

    def __init__(self, children: ChildGroup, table: SlurmTable, site_options: Sequence[str]) -> None:
        self._children, self._table, self._site_options = children, table, site_options

    async def submit(self, job: Job, name: str, folder: Path) -> str:
        """The job is held. So one whose id we never learn cannot run, and can be found by its name."""
        said = await self._run("sbatch", *sbatch_arguments(job, name, folder, self._site_options))
        if not (number := said.strip().rpartition("\n")[2].partition(";")[0]).isdecimal():
            raise SlurmError(f"sbatch gave no job id: {said.strip()[:200]}")
        return number

    async def release(self, ids: Sequence[str]) -> None:
        await self._run("scontrol", "release", ",".join(ids))

    async def cancel(self, ids: Sequence[str]) -> None:
        await self._run("scancel", *ids)

    async def drain(self, node: str, reason: str) -> None:
        change = ("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={one_line(reason)[:200]}")
        await self._run(*as_root(), *change)

    async def listed(self, prefix: str) -> list[Listed]:
        """Slurm forgets a job some minutes after its end."""
        text = await self._run("squeue", "--all", "--noheader", "--states=all", "--format=%i|%j|%T|%r")
        rows = (line.split("|", 3) for line in text.split("\n"))
        return [Listed(*row) for row in rows if len(row) == 4 and row[1].startswith(prefix)]

    async def nodes(self) -> dict[str, NodeState]:
        return await slurm.list_nodes(self._children, self._table)

    async def topology(self) -> str:
        return await self._run("scontrol", "show", "topology")

    async def _run(self, *command: str) -> str:
        return await slurm.run(self._children, self._table, *command)
