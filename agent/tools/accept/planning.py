"""From the jobs so far: what to submit next, and why each node is not through. It does no I/O."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from agent.reasons import ALONE, LEFT_OUT, LOST, STOPPED, UNFINISHED
from agent.tools.accept.jobs import Job, Outcome
from agent.tools.accept.steps import Step, Test, workload
from agent.tools.burnin.groups import Group
from checks import Finding

_NOTHING = Outcome(False)
_NO_LOG = "its log is empty. The nodes must share the acceptance's folder"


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
        self._jobs: dict[tuple[str, str, str], list[Job]] = {}
        for job in jobs:
            for node in set(job.group.nodes).difference(job.void_for) if job.ended else ():
                self._jobs.setdefault((job.test.phase, job.test.name, node), []).append(job)

    def soaked(self, test: Test, node: str) -> float:
        return sum(self._outcome(job).soaked_seconds for job in self._of(test, node))

    def passed(self, step: Step, node: str) -> bool:
        """The latest result counts, as in the report. So a soak must end well, however long it has run."""
        left = [
            self._outcomes[job.number] for job in self._of(step.test, node) if job.number in self._outcomes
        ]
        long_enough = step.test.program != "soak" or self.soaked(step.test, node) >= step.seconds
        return bool(left) and node in left[-1].passed and long_enough

    def stop(self, test: Test, node: str) -> Finding | None:
        """Why the node did not get past that test."""
        return next(
            filter(None, (_stop(job, self._outcome(job), node) for job in self._of(test, node))), None
        )

    def workloads(self, node: str) -> list[str]:
        """Those that the node's own config had at its burn-in."""
        burn_ins = self._of(Test("nodes", "burnin"), node)
        return [workload(check).name for job in burn_ins[-1:] for check in self._outcome(job).across]

    def _of(self, test: Test, node: str) -> list[Job]:
        return self._jobs.get((test.phase, test.name, node), [])

    def _outcome(self, job: Job) -> Outcome:
        return self._outcomes.get(job.number, _NOTHING)


def plan(
    steps: Sequence[Step], skip: Collection[str], history: History, unavailable: Mapping[str, Finding]
) -> Plan:
    """Only one step has jobs at a time. `unavailable` has the nodes that Slurm will not give us."""
    notes: dict[str, list[Finding]] = {}
    going = {node for step in steps for group in step.groups for node in group.nodes}
    for step in steps:
        for node in sorted(going):
            stop = history.stop(step.test, node)
            # Skipping a phase does not bring back a node that has failed it.
            if stop and (stop.status == "fail" or step.test.phase not in skip):
                notes[node] = [stop]
                going.remove(node)
    busy = {node for job in history.live for node in job.group.nodes}
    work: list[Work] = []
    for step in (step for step in steps if step.test.phase not in skip):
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
            waiting = UNFINISHED(
                node, f"{node} {'has not finished' if node in busy else 'is due for'} {step.test}"
            )
            notes.setdefault(node, []).append(unavailable.get(node, waiting))
        going -= due
    return Plan(work, notes)


def left_out(
    steps: Sequence[Step], skip: Collection[str], tests: Sequence[str], history: History, node: str
) -> Iterator[Finding]:
    """What the node has not passed, and this run will not try. `tests` has those of earlier runs too."""
    again = "Run the same healthctl accept command"
    skipped = [
        step.test.phase for step in steps if step.test.phase in skip and not history.passed(step, node)
    ]
    if phases := ", ".join(dict.fromkeys(skipped)):
        yield LEFT_OUT(node, f"--skip left out {phases}", action=f"{again} without --skip.")
    unplanned = {*tests, *history.workloads(node)}.difference(step.test.name for step in steps)
    if owed := sorted(name for name in unplanned if not history.passed(Step(workload(name), []), node)):
        detail = f"the config that healthctl accept read lacks the workload {', '.join(owed)}"
        yield LEFT_OUT(node, detail, action=f"{again} with a --config that has it.")


def is_broken_off(job: Job, outcome: Outcome | None, out: Collection[str]) -> bool:
    """Whether the nodes that Slurm has taken out explain why the others have no verdict.

    A prolog that denies ends the whole job, and a node that dies takes a step across nodes with it.
    """
    if not (out and outcome):
        return bool(out)
    # If most are out, they share a cause, such as the storage.
    half = len(job.group.nodes) / 2
    if not outcome.finished:
        return len(out) <= max(half, 1)
    return len(out) < half and outcome.stopped.keys() >= set(out)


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
        yield Work(step, group, max(step.seconds - soaked, 0.0))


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
    why = outcome.damage or (f"its log ends with: {job.last_words}" if job.last_words else _NO_LOG)
    return LOST(node, f"{where} ended as {job.ended} with no verdict; {why}")
