"""The verdict on a compute run."""

import hashlib
import statistics
from collections.abc import Sequence

from msgspec import structs

from checks import Case, Finding, Judgement, Metric, Remember, Skip, Summary, counted
from checks.compute import matrices, speed
from checks.compute.answers import wrong_answers
from checks.compute.memory import Memory, earlier, updated
from checks.compute.observation import Observation, Rank, by_model
from checks.compute.reasons import BY_STAGE, DEVICE, HARNESS, IMPORT
from checks.compute.settings import Settings
from checks.ranks import causes
from checks.ranks.blame import Fault, faults, hang_of
from checks.ranks.causes import Cause, Words
from checks.ranks.observation import Attempt
from checks.ranks.verdict import UNKNOWN, broken_protocol, explain, finding, why_not_run
from checks.rules.gpus import NO_GPU

DIGEST = Metric(
    "compute_digest",
    "48 bits of a hash of the GPU's products in one type. Sound GPUs with the same setup have the same.",
    title="digest",
    per="gpu",
    digest=True,
)

_WORDS = Words("compute", "cuBLAS", "matrix_size", "the library's version and env")
_ALL_ALIKE = Cause(
    False, "No GPU stands out: read the ranks' logs, and try another build of cuBLAS or PyTorch."
)
_HOST = {
    "repair": "none",
    "action": "The ranks used no GPU: test the CPUs and memory, then run healthctl clear compute --why TEXT.",
}


def judge(case: Case[Settings, Observation, Memory]) -> Judgement:
    settings, seen, runs = case.settings, case.observation, case.observation.runs
    wrong = [each for run in runs for each in wrong_answers(run.attempt)]
    for each in wrong_answers(seen.interrupted) if seen.interrupted else ():
        if each.status == "fail" and all((f.reason, f.subject) != (each.reason, each.subject) for f in wrong):
            wrong.append(structs.replace(each, detail=f"in a run that was stopped, {each.detail}"))
    if settings.on_cpus:
        wrong = [structs.replace(each, **_HOST) if each.status == "fail" else each for each in wrong]
    memory = updated(case.memory, wrong, seen, case.now)
    yield Remember(memory)
    yield from (mismatches := [*wrong, *earlier(memory, wrong)])

    problems = _broken_ranks(runs[-1].attempt, settings) if runs else [_not_run(case)]
    if len(runs) > 1 and runs[-1].attempt.cut_short and all(map(_is_error, problems)):
        runs, problems = runs[:1], []  # the retry proved nothing, but the first run checked the GPUs
    for problem in problems:
        if isinstance(problem, Finding) and not case.named and _cannot_start(problem):
            problem = Skip(f"the GPUs were not tested: {problem.detail}")
        if not (mismatches and isinstance(problem, Skip)):
            yield problem
    if not problems:
        attempt = runs[-1].attempt
        yield from _coverage(attempt, settings, seen)
        yield from _digests(attempt, settings)
        if not settings.on_cpus:
            yield from speed.slow_gpus(runs, settings)
            yield from _speeds(attempt)


def _is_error(problem: Finding | Skip) -> bool:
    return isinstance(problem, Finding) and problem.status == "error"


def _cannot_start(problem: Finding) -> bool:
    """As on a node without a cuBLAS that suits it, which need not have one unless the site says so."""
    return _is_error(problem) and problem.reason in (IMPORT.name, DEVICE.name)


def _broken_ranks(attempt: Attempt[Rank], settings: Settings) -> Sequence[Finding | Skip]:
    return [_broken(fault, attempt, settings) for fault in faults(attempt)] or broken_protocol(
        attempt, HARNESS
    )


def _not_run(case: Case[Settings, Observation, Memory]) -> Finding | Skip:
    seen = case.observation
    if seen.mig:
        return Skip(f"MIG is enabled on {', '.join(seen.mig)}, and the check loads only whole GPUs")
    if why := why_not_run(seen, case.settings.ranks, IMPORT, DEVICE):
        return why
    if not case.named:
        return Skip(NO_GPU)
    return IMPORT(
        "",
        f"nothing ran, so {UNKNOWN}: no NVIDIA driver answers, and {NO_GPU}",
        action='Run it on a GPU node; for other devices set backend = "torch", torch_device and ranks.',
    )


def _broken(fault: Fault, attempt: Attempt[Rank], settings: Settings) -> Finding:
    reason = HARNESS if fault.ranks[0].lost else BY_STAGE.get(fault.stage, HARNESS)
    cause = explain(fault, attempt, causes.NO_GPU_USED if settings.on_cpus else None)
    # These ranks need nothing of each other, so what stops them all is seldom a GPU.
    everyone = len(fault.ranks) == len(attempt.ranks) > 1 and hang_of(fault.ranks[0]) != "driver"
    if everyone and cause in (Cause(True), causes.SHARED_ERROR, causes.ALL_HANG, causes.NO_GPU_USED):
        cause = _ALL_ALIKE
    return finding(fault, attempt, reason, cause, _WORDS)


def _coverage(attempt: Attempt[Rank], settings: Settings, seen: Observation) -> Judgement:
    ranks = attempt.ranks
    tallies = [tally for rank in ranks for tally in rank.report.tallies]
    kinds = ", ".join(dict.fromkeys(tally.kind.upper() for tally in tallies))
    known, products = (sum(t.products for t in tallies if t.known), sum(t.products for t in tallies))
    who = counted(len(ranks), "CPU rank" if settings.on_cpus else "GPU")
    if len(seen.gpus) > len(ranks):
        who = f"{len(ranks)} of {len(seen.gpus)} GPUs"
    yield Summary(
        f"compared every element of {products} products, {known} with known answers, of size {settings.size} "
        f"in {kinds} on {who} for {settings.seconds:g} s ({ranks[0].report.library})"
    )
    gaps = []
    for kind in matrices.FORMATS:
        if lacking := [rank.subject for rank in ranks if kind in rank.report.lacking]:
            gaps.append(kind.upper() + (f" on {', '.join(lacking)}" if len(lacking) < len(ranks) else ""))
    if alone := [like[0].subject for like in by_model(ranks) if len(like) == 1]:
        gaps.append(f"a vote and a comparison of speed for {', '.join(alone)}, which has no like GPU")
    gaps += ["speed"] * settings.on_cpus + [f"ignored GPU {address}" for address in seen.ignored]
    yield Summary(f"not covered: {', '.join([*gaps, 'other types, kernels and data'])}")


def _digests(attempt: Attempt[Rank], settings: Settings) -> Judgement:
    shown: dict[str, list[str]] = {}
    for rank in attempt.ranks:
        report, parts = rank.report, []
        setup = f"{report.model}, {report.library}, size {settings.size}, data {matrices.VERSION}"
        for kind in matrices.FORMATS:
            if joined := "".join(tally.digest for tally in report.tallies if tally.kind == kind):
                digest = hashlib.sha256(joined.encode()).hexdigest()[:12]  # exact as a sample's value
                parts.append(f"{kind.upper()} {digest}")
                yield DIGEST(int(digest, 16), gpu=rank.subject, type=kind, setup=setup)
        shown.setdefault(", ".join(parts), []).append(rank.subject)
    for digests, subjects in shown.items():
        whose = f" of {', '.join(subjects)}" if len(shown) > 1 else ""
        yield Summary(f"digests{whose}: {digests}")


def _speeds(attempt: Attempt[Rank]) -> Judgement:
    for like in by_model(attempt.ranks):
        values: dict[str, list[float]] = {}
        for rank in like:
            yield from speed.samples(rank)
            for figure, value in speed.figures(rank).items():
                values.setdefault(figure, []).append(value)
        medians = (speed.describe(figure, statistics.median(each)) for figure, each in values.items())
        yield Summary(f"median of {len(like)} x {like[0].report.model}: {', '.join(medians)}")
