"""Which GPUs are slow, against like GPUs and the site's floors, and what explains it."""

import statistics
from collections.abc import Iterator
from typing import NamedTuple

from checks import MISCONFIGURED, Finding, Metric, Sample
from checks.compute.observation import Conditions, Rank, Run, by_model, grouped
from checks.compute.reasons import SLOW
from checks.compute.settings import Settings
from checks.gpu.condition import CLOCK_CAUSES

FLOPS = Metric(
    "compute_operations_per_second",
    "Speed of matrix products on random data.",
    better="higher",
    title="speed",
    unit=("TFLOPS", 1e12),
    per="gpu",
)
MEMORY = Metric(
    "compute_memory_bandwidth_bytes_per_second",
    "Bytes read and written by a copy within the GPU's memory.",
    better="higher",
    title="GPU memory bandwidth",
    unit=("GB/s", 1e9),
    per="gpu",
)
HOST = Metric(
    "compute_host_bandwidth_bytes_per_second",
    "Bandwidth between the host's pinned memory and the GPU.",
    better="higher",
    title="host bandwidth",
    unit=("GB/s", 1e9),
    per="gpu",
)

_WARN_AT, _FAIL_AT = 0.07, 0.15
_HOST_COPIES = ("to_gpu", "to_host")
_TITLES = {"memory": "memory", "to_gpu": "host to GPU", "to_host": "GPU to host"}


class Lag(NamedTuple):
    rank: Rank
    figure: str
    median: float
    share: float  # under the median
    unsure: str  # why it may be the measurement's fault


def figures(rank: Rank) -> dict[str, float]:
    """TFLOPS by data type, and GB/s by kind of copy."""
    timed: dict[str, list[float]] = {}
    for tally in rank.report.tallies:
        if tally.tflops:
            timed.setdefault(tally.kind, []).append(tally.tflops)
    return {kind: statistics.median(each) for kind, each in timed.items()} | rank.report.gbps


def describe(figure: str, value: float) -> str:
    number = f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    unit = "GB/s" if figure in _TITLES else "TOPS" if figure == "int8" else "TFLOPS"
    return f"{_TITLES.get(figure, figure.upper())} {number} {unit}"


def samples(rank: Rank) -> Iterator[Sample]:
    for figure, value in figures(rank).items():
        if figure == "memory":
            yield MEMORY(value * 1e9, gpu=rank.subject)
        elif figure in _HOST_COPIES:
            yield HOST(value * 1e9, gpu=rank.subject, direction=figure)
        else:
            yield FLOPS(value * 1e12, gpu=rank.subject, type=figure)


def far_too_slow(run: Run) -> set[tuple[int, str]]:
    """Each rank and figure that fails if the next run shows it again."""
    return {(lag.rank.number, lag.figure) for lag in _lags(run) if lag.share >= _FAIL_AT and not lag.unsure}


def slow_gpus(runs: list[Run], settings: Settings) -> Iterator[Finding]:
    """One finding for each slow GPU, by the last run."""
    run = runs[-1]
    confirmed = far_too_slow(runs[0]) & far_too_slow(run) if len(runs) > 1 else set()
    lags = list(_lags(run))
    floors = {"memory": settings.min_memory_gbps, **dict.fromkeys(_HOST_COPIES, settings.min_host_gbps)}
    floors |= {str(kind): floor for kind, floor in settings.min_tflops.items()}
    for rank in run.attempt.ranks:
        measured = figures(rank)
        under = {name: floor for name, value in measured.items() if value < (floor := floors.get(name) or 0)}
        own = {lag.figure: lag for lag in lags if lag.rank is rank and lag.figure not in under}
        said = [f"{describe(name, measured[name])} is under the floor of {under[name]:g}" for name in under]
        said += [_say(lag, measured[name], (rank.number, name) in confirmed) for name, lag in own.items()]
        if not said:
            continue
        doubts = {name: _unsure(rank, name, run) for name in (*under, *own)}
        fails = any(not doubts[name] for name in under) or any(
            (rank.number, name) in confirmed for name in own
        )
        why = [*dict.fromkeys(filter(None, doubts.values()))]
        if doubts.keys() - _HOST_COPIES:
            why += _held_back(rank, run, bool(under))
        detail = f"{rank} is slow: {'; '.join([*why, *said])}"
        yield SLOW(rank.subject, detail, status="fail" if fails else "warn")
    if untested := [
        kind for kind in settings.min_tflops if all(kind not in figures(r) for r in run.attempt.ranks)
    ]:
        yield MISCONFIGURED(
            "min_tflops", f"min_tflops has a floor for {', '.join(untested)}, which no GPU here has"
        )


def _say(lag: Lag, value: float, twice: bool) -> str:
    again = ", in two runs" if twice else ", in one run only" if lag.share >= _FAIL_AT else ""
    return f"{describe(lag.figure, value)} is {lag.share:.0%} under the median of {lag.median:.4g}{again}"


def _lags(run: Run) -> Iterator[Lag]:
    for like in by_model(run.attempt.ranks):
        for figure in dict.fromkeys(figure for rank in like for figure in figures(rank)):
            # A machine may give some of its GPUs a narrower slot by design.
            groups = grouped(like, lambda r: _conditions(r, run).slot) if figure in _HOST_COPIES else [like]
            for group in groups:
                values = [(rank, value) for rank in group if (value := figures(rank).get(figure))]
                # The upper one, or of two GPUs the slow one would lower what it is compared with.
                median = statistics.median_high(value for _, value in values) if values else 0
                for rank, value in values:
                    if (share := round(1 - value / median, 4)) >= _WARN_AT:
                        yield Lag(rank, figure, median, share, _unsure(rank, figure, run))


def _conditions(rank: Rank, run: Run) -> Conditions:
    return run.conditions.get(rank.gpu, Conditions())


def _unsure(rank: Rank, figure: str, run: Run) -> str:
    if _conditions(rank, run).processes > 1:
        return "another process used it meanwhile"
    if figure in _HOST_COPIES and not rank.report.near:
        return "the rank may have run on a CPU far from it"
    return ""


def _held_back(rank: Rank, run: Run, under_a_floor: bool) -> Iterator[str]:
    own = _conditions(rank, run)
    like = [_conditions(other, run) for other in run.attempt.ranks if other.report.model == rank.report.model]
    limit, usual = own.power_limit_milliwatts, max(each.power_limit_milliwatts or 0 for each in like)
    if limit and limit < usual:
        yield f"its power limit is {limit / 1000:.0f} W, against {usual / 1000:.0f} W on like GPUs"
    # Healthy GPUs reach their power limit under this load too, so that explains no lag behind them.
    causes = [cause for bit, cause in CLOCK_CAUSES.items() if own.clock_events & bit]
    if slowdowns := [cause.replace("_", " ") for cause in causes if cause != "power_cap"]:
        yield f"its clocks were held back by {', '.join(slowdowns)}"
    elif causes and limit == usual and under_a_floor:
        yield f"it ran at its power limit of {usual / 1000:.0f} W"
