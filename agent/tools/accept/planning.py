"""From the jobs so far: what to submit next, and why each node is not through. It does no I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from agent.reasons import ALONE, LOST, STOPPED, UNFINISHED
from agent.tools.accept.jobs import Job, Outcome
from agent.tools.accept.steps import Step, Test
from agent.tools.burnin.groups import Group
from checks import Finding

_NOTHING = Outcome(False)
_NO_LOG = " and nothing in its log; the nodes must share the acceptance's folder"


class Work(Struct, frozen=True):
    step: Step
    group: Group
    seconds: float


class Plan(Struct, frozen=True):
    work: list[Work]
    notes: dict[str, list[Finding]]


class History:
    """Each node's jobs in each test, but for those that it was asked to repeat."""

    def __init__(self, jobs: Sequence[Job], outcomes: Mapping[int, Outcome]) -> None:
        self.live = [job for job in jobs if not job.ended]
        self._outcomes = outcomes
        self._jobs: dict[tuple[Test, str], list[Job]] = {}
        for job in jobs:
            for node in set(job.group.nodes).difference(job.void_for) if job.ended else ():
                self._jobs.setdefault((job.test, node), []).append(job)

    def soaked(self, test: Test, node: str) -> float:
        return sum(self._outcome(job).soaked_seconds for job in self._jobs.get((test, node), ()))

    def passed(self, step: Step, node: str) -> bool:
        if step.test.program == "soak":
            return self.soaked(step.test, node) >= step.seconds
        done = [job for job in self._jobs.get((step.test, node), ()) if self._outcome(job).finished]
        return bool(done) and node in self._outcome(done[-1]).passed

    def stop(self, test: Test, node: str) -> tuple[Job, Finding] | None:
        """The job that the node did not get past."""
        for job in self._jobs.get((test, node), ()):
            if finding := _stop(job, self._outcome(job), node):
                return job, finding
        return None

    def _outcome(self, job: Job) -> Outcome:
        return self._outcomes.get(job.number, _NOTHING)


def plan(steps: Sequence[Step], history: History, unavailable: Mapping[str, Finding]) -> Plan:
    """Only one step has jobs at a time. `unavailable` has the nodes that Slurm will not give us."""
    notes: dict[str, list[Finding]] = {}
    going = {node for step in steps for group in step.groups for node in group.nodes}
    for step in steps:
        for node in sorted(going):
            if stop := history.stop(step.test, node):
                notes[node] = [stop[1]]
                going.remove(node)
    busy = {node for job in history.live for node in job.group.nodes}
    work: list[Work] = []
    for step in steps:
        due = {node for node in going if not history.passed(step, node)}
        groups = []
        for group in step.groups:
            members = [node for node in group.nodes if node in going and node not in unavailable]
            if step.needs_partners and len(members) == 1 and members[0] in due:
                detail = f"{members[0]} had no partner in {group.name} for {step.test}"
                notes.setdefault(members[0], []).append(ALONE(members[0], detail))
                due.remove(members[0])
            elif not due.isdisjoint(members) and busy.isdisjoint(members):
                groups.append(Group(group.kind, group.name, members))
        if not work and all(job.test == step.test for job in history.live):
            work = list(_work(step, groups, history))
        for node in due:
            waiting = UNFINISHED(node, f"{node} is {'in' if node in busy else 'due for'} {step.test}")
            notes.setdefault(node, []).append(unavailable.get(node, waiting))
        going -= due
    return Plan(work, notes)


def is_broken_off(job: Job, outcome: Outcome | None, out: Collection[str]) -> bool:
    """Whether the nodes that Slurm has taken out explain why the others have no verdict.

    A prolog that denies ends the whole job, and a node that dies takes a step across nodes with it.
    """
    if not (outcome and outcome.finished):
        return bool(out)
    # If most are out, they share a cause, such as the storage.
    return 0 < len(out) < len(job.group.nodes) / 2 and outcome.stopped.keys() >= set(out)


def rerun(jobs: Sequence[Job], nodes: Collection[str]) -> list[Job]:
    """Have these nodes start again from their burn-in. Gives the jobs that this changes."""
    changed = []
    for job in jobs:
        if again := [node for node in job.group.nodes if node in nodes and node not in job.void_for]:
            job.void_for += again
            changed.append(job)
    return changed


def retry(jobs: Sequence[Job], outcomes: Mapping[int, Outcome]) -> list[Job]:
    """Have each node that was stopped without failing itself repeat that test. Gives the jobs changed."""
    changed = []
    for job in (job for job in jobs if job.ended):
        outcome = outcomes.get(job.number, _NOTHING)
        held = {node for node in job.group.nodes if _stop(job, outcome, node)}
        if again := held - outcome.at_fault - job.dropped.keys():
            job.retried += sorted(again)
            changed.append(job)
    return changed


def _work(step: Step, groups: list[Group], history: History) -> Iterator[Work]:
    if step.in_one_job and len(groups) > 1:
        groups = [Group("all", "all", [node for group in groups for node in group.nodes])]
    for group in groups:
        soaked = min(history.soaked(step.test, node) for node in group.nodes)
        yield Work(step, group, step.seconds - soaked)


def _stop(job: Job, outcome: Outcome, node: str) -> Finding | None:
    if node in job.retried:
        return None
    where = f"{job.test} (job {job.id})"
    after_repair = f"After its repair, run the same healthctl accept command with --rerun {node}."
    if node in outcome.at_fault:
        return STOPPED(
            node, f"{node} failed {where}, and went no further", status="fail", action=after_repair
        )
    if node in job.dropped:
        return LOST(node, f"Slurm took {node} out during {where}: {job.dropped[node]}", action=after_repair)
    if node in outcome.stopped and not job.withdrawn:
        action = "Remove the cause, then run the same healthctl accept command with --retry."
        return STOPPED(node, f"{node} is unproven by {where}: {outcome.stopped[node]}", action=action)
    # A soak that is longer than the partition allows goes on in another job.
    if outcome.finished or job.withdrawn or (job.ended == "TIMEOUT" and outcome.soaked_seconds):
        return None
    said = f"; its log ends with: {job.last_words}" if job.last_words else _NO_LOG
    return LOST(node, f"{where} ended as {job.ended} with no verdict{said}")
