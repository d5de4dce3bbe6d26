"""Starting the ranks, watching them, and seeing them out."""

import asyncio
import contextlib
import json
import math
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, Generic

import msgspec
from msgspec import Struct, structs

from checks import Child, Context, Outcome, ProbeError, Reason
from checks.ranks import folder
from checks.ranks.environment import Seat, placement
from checks.ranks.examination import examine
from checks.ranks.observation import AnyRank, Attempt, K
from checks.ranks.settings import RankSettings
from checks.ranks.verdict import UNKNOWN
from checks.ranks.watching import Watch
from checks.readers.processes import inspect

POLL_SECONDS = 0.05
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
    seats: Sequence[Seat] = ()  # each rank's, where they join those of other nodes
    log_variable: str = ""  # one that tells the library where to log; it is set to each rank's `log_file`


class Ranks(Generic[K]):
    """This node's ranks, while they run."""

    def __init__(self, program: Program[K], place: str, children: list[Child[Any]]) -> None:
        self.program, self.folder, self.children = program, place, children
        self.examined: list[K] = []
        self.oom_killed = False

    def look(self) -> list[K]:
        return _ranks(self.program, [child.outcome() for child in self.children])

    async def examine(self) -> list[K]:
        """Ending one rank changes what the others do, so all are examined first."""
        self.examined = _ranks(self.program, await asyncio.gather(*map(examine, self.children)))
        return self.examined


@contextlib.asynccontextmanager
async def started(context: Context, program: Program[K]) -> AsyncIterator[Ranks[K]]:
    """None is left running afterwards, and those that were examined say if they would not die."""
    oom_kills, count = _oom_kills(context.paths.procfs), len(program.gpus)
    with contextlib.ExitStack() as stack:
        try:
            place = stack.enter_context(folder.create())
            folder.install(place, program.modules)
        except OSError as error:
            raise ProbeError(program.harness("", f"the ranks cannot meet, so {UNKNOWN}: {error}")) from None
        command = _command(program, place, context.remaining())
        ranks = Ranks(program, place, [])
        for number in range(count):
            local = Seat(number, count)
            env = {
                **program.env,
                **placement(local, program.seats[number] if program.seats else local, program.visible),
                **({program.log_variable: log_file(place, number)} if program.log_variable else {}),
            }
            ranks.children.append(await context.launch(command, env=env))
        yield ranks
        await asyncio.gather(*(child.stop() for child in ranks.children))
    await _await_deaths(context, ranks.examined)
    ranks.oom_killed = _oom_kills(context.paths.procfs) != oom_kills


def log_file(place: str, number: int) -> str:
    return f"{place}/library-{number}.log"


async def attempt(
    context: Context,
    settings: RankSettings,
    program: Program[K],
    log_prefix: str = "",
    on_move: Callable[[list[K]], Awaitable[None]] | None = None,
) -> Attempt[K]:
    """One run of all ranks. None is left running, and each one's log is kept. `on_move` sees them at each step."""
    async with started(context, program) as running:
        watch = Watch(settings, program.step_seconds)
        while True:
            if watch.look(ranks := running.look()):
                _show(context, ranks)
                if on_move:
                    await on_move(ranks)
            if watch.over or context.remaining() <= _WIND_UP_SECONDS:
                break
            await running.children[next(r.number for r in ranks if r.outcome.hung)].wait(POLL_SECONDS)
        seen = watch.attempt(await running.examine())
    seen.oom_killed = running.oom_killed
    for rank in seen.ranks:
        rank.log = await context.keep(f"{log_prefix}rank-{rank.number}.log", log_of(rank))
    return seen


def _command(program: Program[Any], place: str, seconds: float) -> list[str]:
    plan = {**program.plan, "gpus": program.gpus, "folder": place, "lifetime": math.ceil(seconds) + 10}
    # Ours needs only the standard library, and must not be bent by a job's PYTHONPATH or PYTHONHOME.
    python = [program.python] if program.python else [sys.executable, "-ESu"]
    return [*python, place, json.dumps(plan)]


async def _await_deaths(context: Context, ranks: Sequence[AnyRank]) -> None:
    """A killed rank keeps its GPU until the driver has cleaned up after it."""
    start = time.monotonic()
    living = [(rank, seen.pid) for rank in ranks if (seen := rank.outcome.diagnosis)]
    while living := [(rank, pid) for rank, pid in living if inspect(pid)]:
        await asyncio.sleep(POLL_SECONDS)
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


def log_of(rank: AnyRank) -> bytes:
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
