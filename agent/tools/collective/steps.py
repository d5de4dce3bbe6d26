"""One srun for each node, so that a node that is down or frozen holds up no other."""

import asyncio
import contextlib
import os
import re
import resource
import shutil
from asyncio.subprocess import PIPE, Process
from collections.abc import Mapping
from typing import TypeVar

from agent.config import hostlist
from agent.config.schema import SlurmTable
from agent.drain import slurm
from agent.errors import UsageError
from agent.text import EXIT_CODES
from agent.tools.collective import messages as m
from agent.tools.executable import healthctl

R = TypeVar("R", bound=m.Message)

_OPTIONS = (
    *("--nodes=1", "--ntasks=1", "--job-name=healthctl-collective", "--chdir=/"),
    # All that the job has on the node, even beside a step that runs a load.
    *("--whole", "--overlap", "--cpu-bind=none", "--mpi=none", "--export=ALL", "--quiet"),
)
# srun takes most other SLURM_ variables for options: those of the job, such as GPUs for each task, do not fit.
_KEPT = (
    "SLURM_JOB_ID",
    "SLURM_CONF",
    "SLURM_CONF_SERVER",
    "SLURM_CLUSTER_NAME",
    "SLURM_JWT",
    "SLURM_NETWORK",
)
_NODES = re.compile(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu:(?:[^:,]+:)?(\d+)(?=[(,]|$)")
_LONGEST_LINE = 1 << 26
_LEAVING_SECONDS = (10.0, 5.0, 1.0)  # after the end of its input, after TERM, and after KILL


def gpus_by_node(details: str, job: str) -> dict[str, int]:
    """How many GPUs a job has on each of its nodes, from `scontrol --details show job`."""
    records = re.split(r"^JobId=", details, flags=re.MULTILINE)  # an array's id brings all its tasks
    own = next((record for record in records if record.startswith(f"{job} ")), "")
    return {
        node: sum(map(int, _GPUS.findall(gres)))
        for nodes, gres in _NODES.findall(own)
        for node in hostlist.expand(nodes)
    }


class Srun:
    def __init__(self, table: SlurmTable, job: str, gpus: Mapping[str, int] | None = None) -> None:
        self._gpus = gpus or {}
        env = slurm.environment(table)
        if not (program := shutil.which("srun", path=env["PATH"])):
            raise UsageError("srun was not found; put it on the PATH, or set bin_dir in [slurm]")
        self.command = [program, f"--jobid={job}", *_OPTIONS]
        self.env = {k: v for k, v in env.items() if k in _KEPT or not k.startswith(("SLURM_", "SRUN_"))}
        self.env["PATH"] = os.environ.get("PATH", os.defpath)

    async def start(self, node: str) -> Process:
        # Unasked, a step takes the job's own request: --gpus is then too many, and --gpus-per-task too few.
        gres = [f"--gres=gpu:{count}"] if (count := self._gpus.get(node)) else []
        # In a session of its own: srun would take the terminal's Ctrl-C as a request for its status.
        return await asyncio.create_subprocess_exec(
            *(*self.command, f"--nodelist={node}", *gres, *healthctl(), "collective", "--node-side"),
            env=self.env,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            limit=_LONGEST_LINE,
            start_new_session=True,
        )


def allow_many_steps() -> None:
    """Each srun takes three descriptors of ours."""
    with contextlib.suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class Step:
    """Our step on one node. `lost` says why it can no longer be used, and `broke` that the fault is ours."""

    def __init__(self, process: Process) -> None:
        self.lost, self.broke = "", False
        self._process = process
        self._replies: asyncio.Queue[m.Message | None] = asyncio.Queue()
        self._complaints: list[str] = []
        self._reading = asyncio.create_task(self._read())

    def send(self, order: m.Message) -> None:
        assert self._process.stdin
        if not (self.lost or self._process.stdin.is_closing()):
            self._process.stdin.write(m.line_of(order))

    def heard(self) -> list[m.Message]:
        """What has come since the last call."""
        return list(filter(None, [self._replies.get_nowait() for _ in range(self._replies.qsize())]))

    async def ask(self, order: m.Message, kind: type[R], seconds: float) -> R | m.Refused | None:
        """None if no such reply came in time; the step is then lost."""

        async def reply() -> R | m.Refused | None:
            while message := await self._replies.get():
                if isinstance(message, (kind, m.Refused)):
                    return message
            return None

        if self.lost:
            return None
        self.send(order)
        try:
            return await asyncio.wait_for(reply(), seconds)
        except asyncio.TimeoutError:
            self.lost = ": ".join([f"the node gave no answer in {seconds:.0f} s", *self._complaints[:1]])
            return None

    @property
    def has_ended(self) -> bool:
        return self._reading.done()

    async def end(self) -> None:
        """The node's side stops its ranks and leaves. On TERM, srun has Slurm kill the step."""
        assert self._process.stdin
        ways = (self._process.stdin.close, self._process.terminate, self._process.kill)
        for way, seconds in zip(ways, _LEAVING_SECONDS, strict=True):
            with contextlib.suppress(ProcessLookupError):
                way()
            if not (self.lost and way == ways[0]):  # a lost step may not read its input
                await asyncio.wait([self._reading], timeout=seconds)
            if self.has_ended:
                return

    async def _read(self) -> None:
        assert self._process.stdout
        complaints = asyncio.create_task(self._read_complaints())
        with contextlib.suppress(ValueError):  # a line past the limit
            async for line in self._process.stdout:
                try:
                    if reply := m.message_in(line, m.Reply):
                        self._replies.put_nowait(reply)
                except ValueError as error:
                    self._lose(f"its healthctl gave a reply that cannot be read: {error}", broke=True)
        await complaints
        code = await self._process.wait()
        self._lose(
            "; ".join(self._complaints) or f"its step ended with status {code}",
            broke=code == EXIT_CODES["error"],
        )

    async def _read_complaints(self) -> None:
        assert self._process.stderr
        with contextlib.suppress(ValueError):
            async for line in self._process.stderr:
                if text := line.decode(errors="replace").strip():
                    self._complaints = [*self._complaints, text[:300]][-3:]

    def _lose(self, why: str, *, broke: bool) -> None:
        if not self.lost:
            self.lost, self.broke = why, broke
        self._replies.put_nowait(None)
