"""Why a node has no new result: Slurm has it drained or down, its job is queued, or it is lost."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import NamedTuple

from agent.children.group import ChildGroup, run_alone
from agent.config import hostlist
from agent.config.schema import SlurmTable
from agent.drain import slurm
from agent.errors import SlurmError, UsageError
from agent.reasons import DRAINED, NO_REPORT, QUEUED
from agent.text import DRAIN_PREFIX
from agent.tools.fleet.targets import slurm_table
from checks import Finding

_OUR_JOBS = re.compile(r"burn-?in|accept")
_NODES = "--format=%N|%T|%E"
_JOBS = "--format=%A|%T|%n|%N|%r|%j"  # the name last, since it may hold a `|`


class Job(NamedTuple):
    id: str
    waiting: bool
    reason: str


def ask(config_file: str | None, nodes: Sequence[str], output: str) -> dict[str, Finding]:
    """As `explain`, in a process that has no event loop."""
    try:
        table = slurm_table(config_file)
    except UsageError as error:
        return _unasked(nodes, error)
    return run_alone(
        "report", 2 * table.timeout_seconds + 1, lambda children: explain(children, table, nodes, output)
    )


async def explain(
    children: ChildGroup, table: SlurmTable, nodes: Sequence[str], output: str = "DIR"
) -> dict[str, Finding]:
    """A finding for each node. `output` is the folder in which a rerun should leave its result."""
    try:
        states = await slurm.run(children, table, "sinfo", "--all", "--noheader", "--Node", _NODES)
        queue = await slurm.run(children, table, "squeue", "--all", "--noheader", _JOBS)
        return judge(nodes, states, queue, output)
    except slurm.NotInstalledError:
        return {node: NO_REPORT(node, f"{node} left no result") for node in nodes}
    except (SlurmError, UsageError) as error:
        return _unasked(nodes, error)


def judge(nodes: Sequence[str], states: str, queue: str, output: str) -> dict[str, Finding]:
    """From what sinfo and squeue print."""
    rows = (line.split("|", 2) for line in states.split("\n"))
    known = {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}
    jobs = _jobs(queue)
    return {node: _finding(node, known.get(node), jobs.get(node), output) for node in nodes}


def _jobs(queue: str) -> dict[str, Job]:
    """By node, a burn-in's or an acceptance's job, but for the one that writes this report."""
    jobs: dict[str, Job] = {}
    for row in (line.split("|", 5) for line in queue.split("\n")):
        if len(row) == 6 and _OUR_JOBS.search(row[5]) and row[0] != os.environ.get("SLURM_JOB_ID"):
            number, state, wanted, given, reason, _ = row
            if state != "COMPLETING":
                for node in hostlist.expand((given or wanted).replace("(null)", "")):
                    jobs.setdefault(node, Job(number, state == "PENDING", reason))
    return jobs


def _finding(node: str, known: tuple[str, str] | None, job: Job | None, output: str) -> Finding:
    state, reason = known or ("", "")
    if job and not job.waiting:
        return QUEUED(node, f"job {job.id} is still running on {node}")
    if state.startswith(("down", "drain", "fail", "inval")) or state.endswith("*"):
        return _out_of_service(node, state, reason, job, output)
    if job:
        action = f"Wait, and run healthctl report again. squeue --start -j {job.id} shows when it may start."
        return QUEUED(node, f"job {job.id} is queued for {node}: {job.reason}", action=action)
    if not known:
        return NO_REPORT(node, f"{node} left no result, and Slurm has no such node", action="Check its name.")
    return NO_REPORT(node, f"{node} left no result, though it is in service and no burn-in is queued for it")


def _out_of_service(node: str, state: str, reason: str, job: Job | None, output: str) -> Finding:
    silent = state.endswith("*")
    what = "not responding" if silent else "down" if state.startswith("down") else "drained"
    waits = f", so job {job.id} cannot start" if job else ""
    detail = f"{node} is {what}{waits}" + (f": {reason}" if reason != "none" else "")
    resume = f"scontrol update NodeName={node} State=RESUME"
    then = "" if job else ", and submit it again"
    if silent:
        return DRAINED(node, detail, action=f"Bring the node and its slurmd up, run {resume}{then}.")
    cancel = f" (and scancel {job.id})" if job else ""
    # While the cause lasts, the prolog or the agent would drain the node again.
    first = (
        "remove the cause, see that healthctl gate prolog admits, then "
        if reason.startswith(DRAIN_PREFIX)
        else ""
    )
    direct = f"Run sudo healthctl burnin --output {shlex.quote(output)} on the node itself{cancel}."
    return DRAINED(node, detail, action=f"{direct} Or {first}run {resume}{then}.")


def _unasked(nodes: Sequence[str], error: Exception) -> dict[str, Finding]:
    return {
        node: NO_REPORT(node, f"{node} left no result, and Slurm cannot say why: {error}") for node in nodes
    }
