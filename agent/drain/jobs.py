"""Slurm's commands about one job."""

import re

from msgspec import Struct

from agent.children.group import ChildGroup
from agent.config.schema import SlurmTable
from agent.drain.slurm import run
from agent.errors import SlurmError

_FIELDS = "JobID:|,JobArrayID:|,State:|,NumNodes:|,RestartCnt:|,NodeList:|,admin_comment:"
_ROW = re.compile(r"^(\d+)\|([^|\s]+)\|([A-Z_]+)\|(\d+)[^|\s]*\|(\d+)\|([^|\s]*)\|", re.MULTILINE)
_ALIVE = (
    "RUNNING",
    "PENDING",
    "SUSPENDED",
    "CONFIGURING",
    "STOPPED",
    "COMPLETING",
    "REQUEUE",
    "SPECIAL_EXIT",
)


class Job(Struct, frozen=True):
    id: str  # as its prolog has it
    name: str  # such as 7_3 or 7+0. For scontrol, a bare 7 would mean the whole array or every component
    state: str
    size: int
    restarts: int
    nodes: str
    admin_comment: str

    @property
    def has_ended(self) -> bool:
        return not self.state.startswith(_ALIVE)


def parse(text: str) -> list[Job]:
    """A comment can run over several lines."""
    rows = list(_ROW.finditer(text))
    ends = [*(row.start() for row in rows[1:]), len(text)]
    comments = (text[row.end() : end].removesuffix("\n") for row, end in zip(rows, ends, strict=False))
    return [
        Job(row[1], row[2], row[3], int(row[4]), int(row[5]), row[6], "" if comment == "(null)" else comment)
        for row, comment in zip(rows, comments, strict=True)
    ]


async def read(children: ChildGroup, slurm: SlurmTable, job: str) -> list[Job]:
    """The job, or each task or component of it. None once Slurm has forgotten it, minutes after its end."""
    try:
        arguments = ("--all", "--noheader", "--states=all", f"--jobs={job}", f"--Format={_FIELDS}")
        return parse(await run(children, slurm, "squeue", *arguments))
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return []
        raise


async def read_accounts(children: ChildGroup, slurm: SlurmTable, job: str) -> list[tuple[str, str]]:
    """The id and the nodes of each run of the job, or of its tasks or components. It needs slurmdbd."""
    arguments = ("--allocations", "--duplicates", "--noheader", "--parsable2", "--format=JobIDRaw,NodeList")
    rows = (
        line.split("|")
        for line in (await run(children, slurm, "sacct", f"--jobs={job}", *arguments)).split("\n")
    )
    return [(row[0], row[1]) for row in rows if len(row) == 2 and row[1] != "None assigned"]


async def set_admin_comment(children: ChildGroup, slurm: SlurmTable, job: Job, comment: str) -> None:
    """It replaces the whole comment. Slurm 24.11 refuses `+=`, and 22.05 stores those two characters."""
    await run(children, slurm, "scontrol", "update", f"JobId={job.name}", f"AdminComment={comment}")


async def notify(children: ChildGroup, slurm: SlurmTable, job: Job, message: str) -> None:
    """To the job's srun or salloc, or to a batch job's output."""
    await run(children, slurm, "scontrol", "notify", job.id, message)
