"""What a job can run on its nodes: a collective, and checks on all of them at once."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from agent.children.group import ChildGroup
from agent.config.schema import SlurmTable
from agent.reasons import LOST
from agent.tasks import in_thread
from agent.tools.accept.jobs import Job, stops
from agent.tools.accept.queue import as_root
from agent.tools.burnin.results import CheckRun
from agent.tools.collective.model import Conclusion
from agent.tools.collective.steps import Srun, allow_many_steps
from agent.tools.executable import healthctl
from checks import Finding, Outcome
from checks.contract.judging import encode
from decoding import decode

_GARBLED = "its output cannot be read"
_OUTPUT_BYTES = 30 << 20
_LAUNCH_GAP_SECONDS = 0.02  # slurmctld makes one step at a time


class Task(Struct, frozen=True, omit_defaults=True):
    """What each node runs: its passive checks, unless one of the fields says otherwise."""

    job: str | None
    compute_seconds: float = 0.0
    check: str = ""


class Answers(Struct):
    runs: dict[str, list[CheckRun]] = {}
    findings: dict[str, list[Finding]] = {}  # of those runs, or why a node has none


class Allocation:
    def __init__(self, children: ChildGroup, table: SlurmTable, job: Job, folder: Path) -> None:
        self.children, self.job, self.folder, self.nodes = children, job, folder, job.group.nodes
        self._srun = Srun(table, job.id or "")
        allow_many_steps()

    async def on_each_node(self, task: Task, label: str, timeout: float) -> Answers:
        """A step for each, so that a node that is down holds up no other. What does not pass is kept."""
        answers = Answers()
        command = [*as_root(), *healthctl(), "accept", "--on-node", encode(task).decode()]

        async def ask(number: int, node: str) -> None:
            await asyncio.sleep(number * _LAUNCH_GAP_SECONDS)
            srun = [*self._srun.command, f"--job-name={label}", f"--nodelist={node}"]
            outcome = await self.execute([*srun, *command], timeout, self._srun.env)
            try:
                runs = answers.runs[node] = decode(outcome.stdout, list[CheckRun])
                found = [finding for run in runs for finding in run.result.findings]
            except ValueError:
                found = [LOST(node, f"{node} gave no result for {label}: {complaint(outcome) or _GARBLED}")]
            answers.findings[node] = found
            if any(map(stops, found)):
                await self.keep(f"{label}-{node}.txt", outcome)

        await asyncio.gather(*(ask(number, node) for number, node in enumerate(self.nodes)))
        return answers

    async def collective(self, *arguments: str, timeout: float | None = None) -> Conclusion | Finding:
        options = self.job.options
        # A site's floor is for GPUs that do nothing else.
        unfit = "min_busbw_gbps" if self.job.test.program == "soak" else None
        settings = [each for each in options.settings if each.partition("=")[0].strip() != unfit]
        outcome = await self.execute(
            [
                *(*healthctl(), "collective", "--json", f"--logs={self.folder / 'ranks'}", *arguments),
                *(f"--set={setting}" for setting in settings),
                *([f"--topology={options.topology}"] if options.topology else []),
                *([f"--config={options.config}"] if options.config else []),
            ],
            timeout,
        )
        print(outcome.stderr, end="", file=sys.stderr, flush=True)
        try:
            conclusion: Conclusion = decode(outcome.stdout, Conclusion)
        except ValueError:
            return LOST(
                "collective", f"healthctl collective gave no result: {complaint(outcome) or _GARBLED}"
            )
        return conclusion

    async def execute(
        self, command: Sequence[str], timeout: float | None, env: Mapping[str, str] | None = None
    ) -> Outcome[object]:
        return await self.children.execute(command, timeout=timeout, env=env, keep_bytes=_OUTPUT_BYTES)

    async def keep(self, name: str, outcome: Outcome[object]) -> None:
        await in_thread((self.folder / name).write_text, outcome.stdout + outcome.stderr, encoding="utf-8")


def complaint(outcome: Outcome[object]) -> str:
    """Why it failed, in its own words rather than srun's if it has any. Empty if it exited with 0."""
    if outcome.end != "done":
        return outcome.error or f"it did not end in {outcome.seconds:.0f} s"
    lines = outcome.stderr.strip().split("\n")
    said = ([line for line in lines if not line.startswith("srun: ")] or lines)[-1][:300]
    return f"it exited with code {outcome.exit_code}: {said}".rstrip(": ") if outcome.exit_code else ""
