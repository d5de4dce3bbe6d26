"""What a burn-in leaves in `burnin.json`, and how a stage's runs add up to its status."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field, structs

from agent.engine.results import Result
from agent.reasons import LEFT_OUT, NO_VERDICT
from agent.tools.burnin.plan import AFTER, BEFORE, Stage
from checks import Finding, Status, counted
from checks.contract.findings import CHECK_ERROR, STATUSES, worst
from checks.readers.labels import Label

FILE = "burnin.json"

Kind = tuple[str, str, str, str]  # of a finding: its check, status, marker and subject


class Measurement(Struct, frozen=True, omit_defaults=True):
    name: str
    labels: dict[str, str]
    value: float
    better: Literal["higher", "lower"] | None = None  # for a plugin's metric, which a report cannot look up


class CheckRun(Struct, frozen=True):
    round: int
    result: Result
    measurements: list[Measurement] = []

    @property
    def proves_nothing(self) -> bool:
        """A site may rate a check's errors lower to keep its gates open."""
        result = self.result
        return result.status in ("pass", "warn") and any(f.code == CHECK_ERROR.name for f in result.findings)


class Dropped(Struct):
    """The rounds of a stage whose runs a long burn-in has not kept."""

    rounds: int = 0
    seconds: float = 0.0
    sightings: Counter[Kind] = field(default_factory=Counter)


class Inventory(Struct, frozen=True):
    """A part that did not answer has only its kind and address."""

    parts: list[Label] = []
    versions: dict[str, str] = {}


class StageResult(Struct, frozen=True):
    """`findings` has those of all its runs, each once, and the burn-in's own."""

    name: str
    status: Status
    required: bool
    chosen: bool
    duration_seconds: float
    summary: str
    findings: list[Finding]
    runs: list[CheckRun]
    rounds_dropped: int = 0  # with --for: those that count, but are not in `runs`


class NodeResult(Struct, frozen=True, kw_only=True):
    schema: Literal[1] = 1
    node: str
    run_id: str
    job: str | None
    started_at: str
    started: float  # the same, precise enough to order two runs
    finished_at: str | None  # None while it runs, and if it was killed
    stopped: str  # why it ended early
    rounds: int
    status: Status
    stages: list[StageResult]
    not_covered: list[str]
    for_seconds: float | None = None
    inventory: Inventory = Inventory()
    across: list[str] = []  # the checks in the node's config that an acceptance runs on a group


def conclude(
    stage: Stage,
    runs: Sequence[CheckRun],
    rounds: int,
    stopped: str,
    dropped: Dropped | None = None,
    short_of: str = "",
) -> StageResult:
    """`stopped` says why any runs are missing. `short_of` is the duration asked for, while it has not passed."""
    dropped = dropped or Dropped()
    if stage.if_possible and any(run.result.status != "skip" for run in runs):
        stage = structs.replace(stage, required=True)
    done = len(runs) // max(len(stage.specs), 1) + dropped.rounds
    unfinished = ""
    if done < rounds or short_of:
        how_far = f"{counted(done, 'round')}, not {short_of}" if short_of else f"{done} of {rounds} rounds"
        unfinished = f"finished {how_far}: {stopped}" if done else f"did not finish: {stopped}"
    findings = [*_merged(runs, rounds, dropped), *filter(None, [_gap(stage, runs, unfinished)])]
    findings.sort(key=lambda finding: -STATUSES.index(finding.status))
    status = worst([*(run.result.status for run in runs), *(finding.status for finding in findings)])
    last = [run.result for run in runs if run.round == runs[-1].round]
    if stage.name in (BEFORE, AFTER):
        passed = [result.name for result in last if result.status == "pass"]
        summary = f"passed: {', '.join(passed)}" if passed else ""
    else:
        summary = "; ".join(result.summary for result in last if result.summary)
    summary = summary if stage.required or runs else stage.why_not
    seconds = dropped.seconds + sum(seconds_taken(stage.name, each) for each in by_round(runs).values())
    return StageResult(
        stage.name,
        status,
        stage.required,
        stage.chosen,
        round(seconds, 3),
        summary,
        findings,
        list(runs),
        dropped.rounds,
    )


def by_round(runs: Sequence[CheckRun]) -> dict[int, list[CheckRun]]:
    rounds: dict[int, list[CheckRun]] = {}
    for run in runs:
        rounds.setdefault(run.round, []).append(run)
    return rounds


def seconds_taken(stage: str, one_round: Sequence[CheckRun]) -> float:
    """The passive checks run together, and loads one after another."""
    seconds = [run.result.duration_seconds for run in one_round]
    return max(seconds) if stage in (BEFORE, AFTER) else sum(seconds)


def sightings(runs: Sequence[CheckRun]) -> dict[Kind, list[tuple[int, Finding]]]:
    """The findings of each kind, with their rounds."""
    seen: dict[Kind, list[tuple[int, Finding]]] = {}
    for run in runs:
        for finding in run.result.findings:
            kind = run.result.name, finding.status, finding.marker, finding.subject
            seen.setdefault(kind, []).append((run.round, finding))
    return seen


def _gap(stage: Stage, runs: Sequence[CheckRun], unfinished: str) -> Finding | None:
    """What keeps a required stage from being green though nothing failed."""
    name = stage.name
    if not stage.required:
        return None
    if not stage.chosen:
        return LEFT_OUT(name, f"{name} was left out")
    if not stage.specs:
        return NO_VERDICT(name, f"{name} cannot run: {stage.why_not}")
    if unfinished:
        return NO_VERDICT(name, f"{name} {unfinished}")
    skipped = [run.result for run in runs if run.result.status == "skip"]
    if skipped and name not in (BEFORE, AFTER):
        return NO_VERDICT(name, f"{skipped[0].name} skipped itself: {skipped[0].summary}")
    if len(skipped) == len(runs):
        return NO_VERDICT(name, "no passive check applies to this node")
    return next(
        (NO_VERDICT(name, f"{run.result.name} could not run") for run in runs if run.proves_nothing), None
    )


def _merged(runs: Sequence[CheckRun], rounds: int, dropped: Dropped) -> list[Finding]:
    merged = []
    for kind, seen in sightings(runs).items():
        numbers = sorted({number for number, _ in seen})
        count = len(numbers) + dropped.sightings[kind]
        when = f" (in {count} of {rounds} rounds, first in round {numbers[0]})" if rounds > 1 else ""
        merged += [structs.replace(f, detail=f.detail + when) for n, f in seen if n == numbers[0]]
    return merged
