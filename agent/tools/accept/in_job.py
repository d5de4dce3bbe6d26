"""The batch step of a job that tests a group. It runs once, on the first node, as the user who submitted it."""

import os
import shutil
import time
from pathlib import Path

from agent.children.group import ChildGroup
from agent.clock import iso
from agent.config.hostlist import compress
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.errors import UsageError
from agent.reasons import LOST, UNFINISHED
from agent.tools.accept import nvloom, soak, workloads
from agent.tools.accept.allocation import Allocation, Task, complaint
from agent.tools.accept.folder import COLLECTIVE_FILE, write
from agent.tools.accept.jobs import Job, stops
from agent.tools.accept.on_node import named
from agent.tools.accept.verdict import Verdict
from agent.tools.burnin.drift import measurements_of
from agent.tools.burnin.groups import GROUP_FILE, GroupResult
from agent.tools.burnin.results import CheckRun
from checks import Finding, Status
from checks.contract.findings import worst
from checks.readers.pci import nvidia_gpus

_YEAR = 366 * 86400.0  # each program has its own timeout, and Slurm ends the job at its limit
_NVLOOM_SECONDS = 3000.0
_SPARE_SECONDS = 300.0


class GroupTest:
    def __init__(self, node: Node, monitor: Monitor, job: Job, folder: Path) -> None:
        self._node, self._monitor, self._job, self._folder = node, monitor, job, folder
        children = ChildGroup(node.services.launcher, None, "accept", job.id, time.monotonic() + _YEAR)
        self._allocation = Allocation(children, node.config.slurm, job, folder)
        self._started = time.time()

    async def run(self) -> Status:
        self._save_so_far(Verdict())
        try:
            if self._job.test.program == "collective":
                return await self._collective()
            verdict = await self._verdict()
        except UsageError as error:
            verdict = Verdict(
                findings=[LOST(self._job.test.name, f"{self._job.test} could not run: {error}")]
            )
        finally:
            self._allocation.children.close()
        return self._save(verdict, iso(time.time()))

    async def _collective(self) -> Status:
        conclusion = await self._allocation.collective(f"--scopes={self._job.scopes}")
        if isinstance(conclusion, Finding):
            return self._save(Verdict(findings=[conclusion]), iso(time.time()))
        write(self._folder / COLLECTIVE_FILE, conclusion)
        (self._folder / GROUP_FILE).unlink()
        return conclusion.status

    async def _verdict(self) -> Verdict:
        job, nodes, program = self._job, self._job.group.nodes, self._job.test.program
        if program == "soak":
            return await soak.run(self._allocation, self._save_so_far)
        if program == "nvloom":
            return await self._nvloom()
        spec = named(self._node.config, job.test.check, program)
        if program == "storage_bench":
            task, timeout = Task(job.id, check=spec.name), spec.timeout_seconds + _SPARE_SECONDS
            answers = await self._allocation.on_each_node(task, spec.name, timeout)
            return workloads.judge_storage(answers, spec.settings, nodes)
        runs = []
        for number in (1, 2) if spec.settings.digest else (1,):
            asked = Run(job=job.id, evidence_folder=str(self._folder / f"run-{number}"))
            record = await self._monitor.run_once(spec, asked)
            runs.append(CheckRun(number, record.result, measurements_of(record)))
            if any(map(stops, record.result.findings)):
                break
        return workloads.judge_command(runs, nodes)

    async def _nvloom(self) -> Verdict:
        options, nodes, config = self._job.options, self._job.group.nodes, self._node.config
        if not (options.nvloom or shutil.which(nvloom.PROGRAM)):
            return self._no_nvloom(f"{nvloom.PROGRAM} is not installed")
        in_job = os.environ.get("SLURM_GPUS_ON_NODE", "")
        if not (gpus := int(in_job) if in_job.isdecimal() else len(nvidia_gpus(config.paths.sysfs))):
            return self._no_nvloom("the nodes have no NVIDIA GPU")
        command = [*(options.nvloom or nvloom.DEFAULT)]
        ranks = gpus * len(nodes)
        places = {"gpus": gpus, "ranks": ranks, "hosts": ",".join(nodes)}
        for name, value in places.items():
            command = [word.replace(f"{{{name}}}", str(value)) for word in command]
        outcome = await self._allocation.execute(command, _NVLOOM_SECONDS)
        await self._allocation.keep("nvloom.txt", outcome)
        return nvloom.judge(
            outcome.stdout, outcome.stderr, complaint(outcome), nodes, ranks, options.nvloom_floor
        )

    def _no_nvloom(self, why: str) -> Verdict:
        """Raises UsageError if the operator has asked for it."""
        if self._job.options.nvloom or self._job.options.nvloom_floor:
            raise UsageError(why)
        return Verdict(summary=f"not covered: {why}", skipped=True)

    def _save_so_far(self, verdict: Verdict) -> None:
        self._save(verdict, None)

    def _save(self, verdict: Verdict, finished_at: str | None) -> Status:
        job = self._job
        unfinished = UNFINISHED(job.group.name, f"{job.test} on {compress(job.group.nodes)} has not ended")
        findings = [*verdict.findings, *([] if finished_at else [unfinished])]
        status = worst(
            (finding.status for finding in (*findings, *verdict.every_finding)),
            default="skip" if verdict.skipped else "pass",
        )
        result = GroupResult(
            test=job.test.name,
            group=job.group,
            job=job.id,
            started=self._started,
            started_at=iso(self._started),
            finished_at=finished_at,
            status=status,
            summary=verdict.summary,
            findings=findings,
            by_node=verdict.by_node,
            figures=verdict.figures,
            inventories=verdict.inventories,
            soaked_seconds=verdict.soaked_seconds,
        )
        write(self._folder / GROUP_FILE, result)
        for line in filter(None, [verdict.summary, *verdict.every_finding]) if finished_at else ():
            print(line, flush=True)
        return status
