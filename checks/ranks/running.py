"""Starting the ranks, watching them, and seeing them out."""

import asyncio
import contextlib
import json
import math
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic

import msgspec
from msgspec import Struct, structs

from checks import Child, Context, Outcome, ProbeError, Reason
from checks.ranks import folder
from checks.ranks.environment import placement
from checks.ranks.examination import examine
from checks.ranks.observation import AnyRank, Attempt, K
from checks.ranks.settings import RankSettings
from checks.ranks.verdict import UNKNOWN
from checks.readers.processes import inspect

_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.5  # after one rank broke, for the others to show whether they break too
_WIND_UP_SECONDS = 0.8  # of the budget, for examining and stopping the ranks
_DYING_SECONDS = 5


class Program(Struct, Generic[K], frozen=True, kw_only=True):
    """What each rank runs, and where."""

    modules: tuple[str, ...]  # the first has `main`; it may import the others, and `inside/`
    rank: type[K]
    harness: Reason  # for ranks that cannot be set up
    python: str | None  # the site's interpreter, if it needs one
    plan: Mapping[str, Any]  # for the rank, which also gets `gpus`, `folder` and `lifetime`
    env: Mapping[str, str]
    gpus: list[str]  # each rank's PCI address; empty where it is no NVIDIA GPU
    visible: list[str]
    step_seconds: float = 0.0  # for which a rank stays in one step on purpose


async def attempt(
    context: Context,
    settings: RankSettings,
    program: Program[K],
    log_prefix: str = "",
    on_move: Callable[[list[K]], Awaitable[None]] | None = None,
) -> Attempt[K]:
    """One run of all ranks. None is left running, and each one's log is kept. `on_move` sees them at each step."""
    oom_kills, count = _oom_kills(context.paths.procfs), len(program.gpus)
    with contextlib.ExitStack() as stack:
        try:
            place = stack.enter_context(folder.create())
            folder.install(place, program.modules)
        except OSError as error:
            raise ProbeError(program.harness("", f"the ranks cannot meet, so {UNKNOWN}: {error}")) from None
        command = _command(program, place, context.remaining())
        children = [
            await context.launch(command, env={**program.env, **placement(rank, count, program.visible)})
            for rank in range(count)
        ]
        seen = await _watch(context, settings, program, children, on_move)
        # Ending one rank changes what the others do, so all are examined first.
        seen.ranks = _ranks(program, await asyncio.gather(*map(examine, children)))
        await asyncio.gather(*(child.stop() for child in children))
    await _await_deaths(context, seen.ranks)
    seen.oom_killed = _oom_kills(context.paths.procfs) != oom_kills
    for rank in seen.ranks:
        rank.log = await context.keep(f"{log_prefix}rank-{rank.number}.log", _log(rank))
    return seen


def _command(program: Program[Any], place: str, seconds: float) -> list[str]:
    plan = {**program.plan, "gpus": program.gpus, "folder": place, "lifetime": math.ceil(seconds) + 10}
    # Ours needs only the standard library, and must not be bent by a job's PYTHONPATH or PYTHONHOME.
    python = [program.python] if program.python else [sys.executable, "-ESu"]
    return [*python, place, json.dumps(plan)]


async def _watch(
    context: Context,
    settings: RankSettings,
    program: Program[K],
    children: Sequence[Child[Any]],
    on_move: Callable[[list[K]], Awaitable[None]] | None,
) -> Attempt[K]:
    """Until all ranks have ended, none has moved for too long, or the budget is spent."""
    start = moved = time.monotonic()
    last_state = None
    while True:
        ranks = _ranks(program, [child.outcome() for child in children])
        running = [rank for rank in ranks if rank.outcome.hung]
        now = time.monotonic()
        state = [(rank.position, rank.broke, rank.finished) for rank in ranks]
        if state != last_state:
            last_state, moved = state, now
            _show(context, ranks)
            if on_move:
                await on_move(ranks)
        over = not running or now - moved >= _patience(settings, program, ranks, running)
        if over or context.remaining() <= _WIND_UP_SECONDS:
            return Attempt(
                ranks, now - start, now - moved, cut_short=not over, step_seconds=program.step_seconds
            )
        await children[running[0].number].wait(_POLL_SECONDS)


def _patience(settings: RankSettings, program: Program[K], ranks: list[K], running: list[K]) -> float:
    last = min(running, key=lambda rank: rank.position)
    broken = [rank.position for rank in ranks if rank.broke]
    # A rank that is still on its way, and needs no peer for it, may yet show that all GPUs fail alike.
    if broken and not (
        last.position <= min(broken) and last.stage in ("", "import", "device", *last.SOLO_STAGES)
    ):
        return _SETTLE_SECONDS
    if last.in_slow_step:
        return settings.startup_timeout_seconds
    return program.step_seconds + settings.stall_timeout_seconds


async def _await_deaths(context: Context, ranks: Sequence[AnyRank]) -> None:
    """A killed rank keeps its GPU until the driver has cleaned up after it."""
    start = time.monotonic()
    living = [(rank, seen.pid) for rank in ranks if (seen := rank.outcome.diagnosis)]
    while living := [(rank, pid) for rank, pid in living if inspect(pid)]:
        await asyncio.sleep(_POLL_SECONDS)
        if (waited := time.monotonic() - start) >= _DYING_SECONDS or not context.remaining():
            for rank, pid in living:
                rank.outlived_kill = waited if inspect(pid) else 0
            return


def _ranks(program: Program[K], outcomes: list[Outcome[Any]]) -> list[K]:
    kind = program.rank
    return [
        kind(number, gpu, structs.replace(outcome, value=msgspec.convert(outcome.value or {}, kind.REPORT)))
        for number, (gpu, outcome) in enumerate(zip(program.gpus, outcomes, strict=True))
    ]


def _show(context: Context, ranks: Sequence[AnyRank]) -> None:
    for rank in ranks:
        done = rank.STAGES.index(rank.stage) / (len(rank.STAGES) - 1) if rank.stage in rank.STAGES else 0
        context.progress(rank.step.replace("_", " ", 1) or "starting", done, subject=rank.subject)


def _oom_kills(procfs: str) -> str:
    try:
        with open(f"{procfs}/vmstat") as counters:
            return next((line for line in counters if line.startswith("oom_kill ")), "")
    except OSError:
        return ""


def _log(rank: AnyRank) -> bytes:
    outcome = rank.outcome
    sections = {
        str(rank): f"{outcome.end}, exit code {outcome.exit_code} {outcome.error}",
        "steps": "\n".join(f"{seconds:9.3f} s  {name}" for name, seconds in outcome.steps),
        "report": msgspec.json.encode(rank.report).decode(),
        "standard output": outcome.stdout,
        "standard error": outcome.stderr,
    }
    if seen := outcome.diagnosis:
        sections["before it was stopped"] = f"{seen}, {seen.busy:.0%} of a CPU"
    return "".join(f"== {title}\n{text.rstrip()}\n" for title, text in sections.items()).encode(
        errors="replace"
    )
