"""What a burn-in leaves in `burnin.json`, and how a stage's runs add up to its status."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from agent.engine.results import Result
from agent.reasons import LEFT_OUT, NO_VERDICT
from agent.tools.burnin.plan import AFTER, BEFORE, Stage
from checks import Finding, Status
from checks.contract.findings import CHECK_ERROR, STATUSES, worst

FILE = "burnin.json"


class Measurement(Struct, frozen=True, omit_defaults=True):
    name: str
    labels: dict[str, str]
    value: float
    better: Literal["higher", "lower"] | None = None  # for a plugin's metric, which a report cannot look up


class CheckRun(Struct, frozen=True):
    round: int
    result: Result
    measurements: list[Measurement] = []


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


def conclude(stage: Stage, runs: Sequence[CheckRun], rounds: int, stopped: str) -> StageResult:
    """`stopped` says why any runs are missing."""
    if stage.if_possible and any(run.result.status != "skip" for run in runs):
        stage = structs.replace(stage, required=True)
    findings = [*_merged(runs, rounds), *filter(None, [_gap(stage, runs, rounds, stopped)])]
    findings.sort(key=lambda finding: -STATUSES.index(finding.status))
    status = worst([*(run.result.status for run in runs), *(finding.status for finding in findings)])
    last = [run.result for run in runs if run.round == runs[-1].round]
    if stage.name in (BEFORE, AFTER):  # these run together
        seconds = sum(
            max(run.result.duration_seconds for run in runs if run.round == number)
            for number in {run.round for run in runs}
        )
        passed = [result.name for result in last if result.status == "pass"]
        summary = f"passed: {', '.join(passed)}" if passed else ""
    else:
        seconds = sum(run.result.duration_seconds for run in runs)
        summary = "; ".join(result.summary for result in last if result.summary)
    summary = summary if stage.required or runs else stage.why_not
    return StageResult(
        stage.name, status, stage.required, stage.chosen, round(seconds, 3), summary, findings, list(runs)
    )


def _gap(stage: Stage, runs: Sequence[CheckRun], rounds: int, stopped: str) -> Finding | None:
    """What keeps a required stage from being green though nothing failed."""
    name = stage.name
    if not stage.required:
        return None
    if not stage.chosen:
        return LEFT_OUT(name, f"{name} was left out")
    if not stage.specs:
        return NO_VERDICT(name, f"{name} cannot run: {stage.why_not}")
    if (done := len(runs) // len(stage.specs)) < rounds:
        how_far = f"finished {done} of {rounds} rounds" if done else "did not finish"
        return NO_VERDICT(name, f"{name} {how_far}: {stopped}")
    results = [run.result for run in runs]
    skipped = [result for result in results if result.status == "skip"]
    if skipped and name not in (BEFORE, AFTER):
        return NO_VERDICT(name, f"{skipped[0].name} skipped itself: {skipped[0].summary}")
    if len(skipped) == len(results):
        return NO_VERDICT(name, "no passive check applies to this node")
    for result in results:  # a site may rate these lower to keep its gates open; they still prove nothing
        if result.status in ("pass", "warn") and any(f.code == CHECK_ERROR.name for f in result.findings):
            return NO_VERDICT(name, f"{result.name} could not run")
    return None


def _merged(runs: Sequence[CheckRun], rounds: int) -> list[Finding]:
    seen: dict[tuple[str, str, str, str], list[tuple[int, Finding]]] = {}
    for run in runs:
        for finding in run.result.findings:
            key = run.result.name, finding.status, finding.marker, finding.subject
            seen.setdefault(key, []).append((run.round, finding))
    merged = []
    for sightings in seen.values():
        numbers = sorted({number for number, _ in sightings})
        when = f" (in {len(numbers)} of {rounds} rounds, first in round {numbers[0]})" if rounds > 1 else ""
        merged += [structs.replace(f, detail=f.detail + when) for n, f in sightings if n == numbers[0]]
    return merged
