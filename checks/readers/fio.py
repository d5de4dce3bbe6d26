"""Running fio and reading its JSON."""

import errno

from msgspec import Struct

from checks import Count
from decoding import decode

# Without --thread each job is a process in a session of its own, which would outlive our signals.
COMMAND = ("fio", "--output-format=json", "--thread", "--group_reporting", "--direct=1")
# What the block layer and NFS make of a failed transfer. Any other error is about the run, not the storage.
TRANSFER_ERRORS = (errno.EIO, errno.ENODATA, errno.EILSEQ, errno.EREMOTEIO, errno.ETIMEDOUT, errno.ESTALE)


class Direction(Struct, frozen=True):
    io_bytes: Count
    bw_bytes: Count
    iops: float


class Group(Struct, frozen=True):
    """The sum of all jobs."""

    error: int
    read: Direction
    write: Direction


class _Output(Struct):
    jobs: tuple[Group]


def parse(stdout: str) -> Group | None:
    """None if there is no complete report. fio prints notes and errors around it."""
    start = ("\n" + stdout).find("\n{")
    try:
        output: _Output = decode(stdout[max(start, 0) :], _Output, syntax="json+")
    except ValueError:
        return None
    return output.jobs[0]


def complaint(stdout: str, stderr: str) -> str:
    """The first thing that fio said went wrong."""
    lines = [*stderr.splitlines(), *stdout.partition("{")[0].splitlines()]
    return next((line.strip()[:300] for line in lines if line.strip() and not line.startswith("note:")), "")
