"""An acceptance's folder, which all nodes share. It holds all that is needed to resume."""

import contextlib
import errno
import fcntl
import os
import re
from pathlib import Path
from typing import TypeVar

import msgspec

from agent.config.hostlist import compress
from agent.errors import UsageError, error_text
from agent.tools.accept.jobs import Job, Outcome, Result, outcome_of
from agent.tools.burnin.groups import ACCEPTANCE_FILE, GROUP_FILE, Acceptance, Group, GroupResult
from agent.tools.burnin.results import FILE, NodeResult
from agent.tools.collective.model import Conclusion
from checks.contract.judging import encode
from decoding import decode, text_of

JOB_FILE, COLLECTIVE_FILE, LOG_FILE = "job.json", "collective.json", "log"
_RERUN_FILE = "rerunning"

T = TypeVar("T")


def write(path: Path, value: object) -> None:
    """On disk before it returns: a job that a crash made us forget would be submitted twice."""
    draft = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    with draft.open("xb") as file:
        file.write(msgspec.json.format(encode(value)) + b"\n")
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def read(path: Path, kind: type[T]) -> T:
    try:
        value: T = decode(text_of(path.read_bytes()), kind)
    except (ValueError, PermissionError) as error:
        raise UsageError(f"cannot read {path}: {error_text(error)}") from None
    return value


def last_line(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as log:
        log.seek(max(0, os.fstat(log.fileno()).st_size - 4096))
        return log.read(4096).decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return ""


def _is_ours(path: Path) -> bool:
    return path.stat().st_uid == os.geteuid()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def lock(self) -> None:
        """Until this process ends, however it does."""
        (self.path / "jobs").mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.EAGAIN, errno.EACCES):
                raise UsageError(f"cannot lock {self.path}: {error.strerror}; use --output") from None
            holder = os.pread(descriptor, 200, 0).decode(errors="replace")
            raise UsageError(
                f"another healthctl accept ({holder}) is using {self.path}; stop it first, or watch it with "
                f"healthctl report {self.path}"
            ) from None
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"pid {os.getpid()} on {os.uname().nodename}".encode())

    def exists(self) -> bool:
        return (self.path / ACCEPTANCE_FILE).exists()

    def open(self, nodes: list[str], groups: list[Group]) -> Acceptance:
        """The acceptance that is here, or a new one."""
        if not self.exists():
            return Acceptance(id=os.urandom(4).hex(), nodes=nodes, groups=groups)
        found = read(self.path / ACCEPTANCE_FILE, Acceptance)
        if set(found.nodes) != set(nodes):
            raise UsageError(
                f"{self.path} is the acceptance of {compress(found.nodes)}; give that list, with --rerun to "
                "repeat some of it, or another --output"
            )
        return found

    def save(self, acceptance: Acceptance) -> None:
        write(self.path / ACCEPTANCE_FILE, acceptance)

    def of(self, job: Job) -> Path:
        label = re.sub(r"[^\w.-]+", "_", f"{job.test.name}-{job.group.name}", flags=re.ASCII)[:100]
        return self.path / "jobs" / f"{job.number:04}-{label}"

    def jobs(self) -> list[Job]:
        found = [read(path, Job) for path in (self.path / "jobs").glob(f"*/{JOB_FILE}")]
        return sorted(found, key=lambda job: job.number)

    def save_job(self, job: Job) -> None:
        folder = self.of(job)
        folder.mkdir(exist_ok=True)
        write(folder / JOB_FILE, job)
        if job.test.program == "burnin" and os.geteuid():  # it runs under sudo, and root may be squashed
            for parent in filter(_is_ours, (self.path, folder.parent)):
                parent.chmod(parent.stat().st_mode | 0o011)
            if _is_ours(folder):
                folder.chmod(0o755 if job.ended else 0o1777)

    def outcome(self, job: Job) -> Outcome | None:
        """None if the job never started."""
        try:
            return outcome_of(self._result(job), job.group.nodes)
        except FileNotFoundError:
            return None
        except UsageError as error:
            return Outcome(False, damage=str(error))

    def _result(self, job: Job) -> Result:
        folder = self.of(job)
        if job.test.program == "burnin":
            return read(max(folder.glob(f"*/{FILE}"), default=folder / FILE), NodeResult)
        if GROUP_FILE in os.listdir(folder):  # first, as in the report
            return read(folder / GROUP_FILE, GroupResult)
        return read(folder / COLLECTIVE_FILE, Conclusion)

    def rerunning(self) -> list[str]:
        """The nodes of a --rerun that has not finished. The same command then only resumes it."""
        path = self.path / _RERUN_FILE
        return read(path, list[str]) if path.exists() else []

    def note_rerunning(self, nodes: list[str]) -> None:
        if nodes:
            write(self.path / _RERUN_FILE, nodes)
        else:
            (self.path / _RERUN_FILE).unlink(missing_ok=True)
