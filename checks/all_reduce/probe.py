"""Making sure that the GPUs are idle, then starting the ranks and watching them."""

import asyncio
import contextlib
import glob
import json
import math
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import structs

from checks import BUSY, NO_RESULT, Child, Context, Outcome, ProbeError
from checks.all_reduce.bandwidth import bus_gbps
from checks.all_reduce.environment import rank_environment
from checks.all_reduce.examination import examine
from checks.all_reduce.observation import STAGES, Attempt, Observation, Rank, Report
from checks.all_reduce.reasons import HARNESS, TRANSPORT
from checks.all_reduce.settings import Settings
from checks.readers.nvml import observe_gpus, survey_gpus
from checks.readers.pci import nvidia_gpus
from checks.readers.processes import inspect
from checks.readers.sysfs import entries

SCRIPT = os.path.join(os.path.dirname(__file__), "rank.py")
_MEMORY, _FOLDER_PREFIX = "/dev/shm", "healthctl-ranks-"
_GLOO_RANKS = 4
_POLL_SECONDS = 0.05
_SETTLE_SECONDS = 0.5  # after one rank broke, for the others to show whether they break too
_WIND_UP_SECONDS = 0.8  # of the budget, for examining and stopping the ranks
_DYING_SECONDS = 5


async def probe(context: Context, settings: Settings) -> Observation:
    channels = f"{context.paths.devfs}/nvidia-caps-imex-channels"
    if settings.transport != "mnnvl" or entries(channels):
        return await _observe(context, settings)
    # Slurm makes a channel for each job only. Without one NCCL fails on sound GPUs, so test those alone.
    seen = await _observe(context, structs.replace(settings, transport="nvlink"))
    if seen.attempts and seen.attempts[-1].verified and not _too_slow(seen.attempts[-1], settings):
        raise ProbeError(
            TRANSPORT(
                "",
                f"{channels} has no channel, so IMEX was not tested; the sum was right over local NVLink",
                action='If only jobs get a channel, set transport = "nvlink". Otherwise create channel0.',
            )
        )
    return seen


async def _observe(context: Context, settings: Settings) -> Observation:
    async with context.lease("gpus"):
        seen = await _idle_gpus(context, settings) if settings.on_nvidia else Observation()
        if not settings.on_nvidia:
            gpus = [""] * (settings.ranks or _GLOO_RANKS)
        elif seen.mig or seen.driver_error or len(seen.gpus) < (settings.ranks or 1):
            return seen
        else:
            gpus = list(seen.gpus)[: settings.ranks]
        # PyTorch takes a GPU by its ordinal, and a sick one can keep CUDA from starting at all.
        visible = [seen.uuids[gpu] for gpu in gpus] if seen.ignored else []
        first = await _attempt(context, settings, gpus, visible, "")
        seen.attempts.append(first)
        if _too_slow(first, settings) and context.remaining() > first.seconds:
            if settings.on_nvidia:
                await _idle_gpus(context, settings)  # a process that came meanwhile would explain it
            seen.attempts.append(await _attempt(context, settings, gpus, visible, "retry-"))
        return seen


def _too_slow(attempt: Attempt, settings: Settings) -> bool:
    measured = bus_gbps(attempt, settings.message_mib)
    return attempt.verified and measured is not None and measured < (settings.min_busbw_gbps or 0)


async def _idle_gpus(context: Context, settings: Settings) -> Observation:
    """Raises unless every GPU is known to be idle."""
    on_bus = nvidia_gpus(context.paths.sysfs)
    # An ignored GPU is not asked: if it hung NVML, it would leave the ranks no time.
    chosen = [address for address in on_bus if not settings.ignores(address)]
    # The shared reading may be seconds old, so it serves only where a sandbox hides the PCI bus.
    readings = await (survey_gpus(context, chosen) if on_bus else observe_gpus(context))
    gpus = [outcome.result(address) for address, outcome in settings.select(readings).items()]
    seen = Observation(
        gpus={gpu.address: gpu.name or "" for gpu in gpus},
        mig=[gpu.address for gpu in gpus if gpu.mig],
        ignored=[address for address in on_bus or readings if settings.ignores(address)],
        uuids={gpu.address: gpu.uuid for gpu in gpus if gpu.uuid},
    )
    for gpu in [] if seen.mig else gpus:
        if failure := gpu.failures.get("init"):
            return structs.replace(seen, driver_error=failure.text)
        if gpu.pids:
            pids = ", ".join(map(str, gpu.pids[:8]))
            raise ProbeError(BUSY(gpu.address, f"GPU {gpu.address} is in use by pid {pids}"))
        if gpu.pids is None:
            failure = gpu.failures.get("handle") or gpu.failures.get("processes")
            why = failure.text if failure else "it lists no processes"
            raise ProbeError(NO_RESULT(gpu.address, f"NVML cannot tell if GPU {gpu.address} is idle: {why}"))
        if seen.ignored and not gpu.uuid:
            raise ProbeError(NO_RESULT(gpu.address, f"NVML gives no UUID by which to pick GPU {gpu.address}"))
    return seen


async def _attempt(
    context: Context, settings: Settings, gpus: list[str], visible: list[str], log_prefix: str
) -> Attempt:
    oom_kills = _oom_kills(context.paths.procfs)
    with _rendezvous() as folder:
        command = _command(settings, gpus, folder, context.remaining())
        children = [
            await context.launch(
                command, env=rank_environment(os.environ, settings, rank, len(gpus), visible)
            )
            for rank in range(len(gpus))
        ]
        attempt = await _watch(context, settings, gpus, children)
        # Ending one rank changes what the others do, so all are examined first.
        attempt.ranks = _ranks(gpus, await asyncio.gather(*map(examine, children)))
        await asyncio.gather(*(child.stop() for child in children))
    await _await_deaths(context, attempt.ranks)
    attempt.oom_killed = _oom_kills(context.paths.procfs) != oom_kills
    for rank in attempt.ranks:
        rank.log = await context.keep(f"{log_prefix}rank-{rank.number}.log", _log(rank))
    return attempt


def _rendezvous() -> tempfile.TemporaryDirectory[str]:
    """A private folder in memory. An inherited TMPDIR could be on a share that hangs."""
    for left in glob.glob(f"{_MEMORY}/{_FOLDER_PREFIX}*"):  # by a healthctl that was killed
        with contextlib.suppress(OSError):
            if (seen := os.lstat(left)).st_uid == os.geteuid() and time.time() - seen.st_mtime > 86400:
                shutil.rmtree(left)
    try:
        return tempfile.TemporaryDirectory(prefix=_FOLDER_PREFIX, dir=_MEMORY, ignore_cleanup_errors=True)
    except OSError as error:
        raise ProbeError(
            HARNESS("", f"the ranks cannot meet, so the GPUs' health is unknown: {error}")
        ) from None


def _command(settings: Settings, gpus: list[str], folder: str, seconds: float) -> list[str]:
    plan = {
        "backend": settings.backend,
        "torch_backend": settings.torch_backend,
        "nccl_library": settings.nccl_library or "libnccl.so.2",
        "gpus": gpus,
        "folder": folder,
        "message_mib": settings.message_mib,
        "iterations": 2
        if settings.torch_backend == "gloo"
        else max(2, min(20, 5120 // settings.message_mib)),
        "lifetime": math.ceil(seconds) + 10,
    }
    # Ours needs only the standard library, and must not be bent by a job's PYTHONPATH or PYTHONHOME.
    python = [settings.python] if settings.backend == "torch" else [sys.executable, "-ESu"]
    return [*python, SCRIPT, json.dumps(plan)]


async def _watch(
    context: Context, settings: Settings, gpus: list[str], children: Sequence[Child[Any]]
) -> Attempt:
    """Until all ranks have ended, none has moved for too long, or the budget is spent."""
    start = moved = time.monotonic()
    last_state = None
    while True:
        ranks = _ranks(gpus, [child.outcome() for child in children])
        running = [rank for rank in ranks if rank.outcome.hung]
        now = time.monotonic()
        state = [(rank.position, rank.broke, rank.finished) for rank in ranks]
        if state != last_state:
            last_state, moved = state, now
            _show(context, ranks)
        over = not running or now - moved >= _patience(settings, ranks, running)
        if over or context.remaining() <= _WIND_UP_SECONDS:
            return Attempt(ranks, now - start, now - moved, cut_short=not over)
        await children[running[0].number].wait(_POLL_SECONDS)


def _patience(settings: Settings, ranks: list[Rank], running: list[Rank]) -> float:
    last = min(running, key=lambda rank: rank.position)
    broken = [rank.position for rank in ranks if rank.broke]
    # A rank that is still on its way, and needs no peer for it, may yet show that all GPUs fail alike.
    if broken and not (last.position <= min(broken) and last.stage in ("", "import", "device", "tensor")):
        return _SETTLE_SECONDS
    return settings.startup_timeout_seconds if last.in_slow_step else settings.stall_timeout_seconds


async def _await_deaths(context: Context, ranks: list[Rank]) -> None:
    """A killed rank keeps its GPU until the driver has cleaned up after it."""
    start = time.monotonic()
    living = [(rank, seen.pid) for rank in ranks if (seen := rank.outcome.diagnosis)]
    while living := [(rank, pid) for rank, pid in living if inspect(pid)]:
        await asyncio.sleep(_POLL_SECONDS)
        if (waited := time.monotonic() - start) >= _DYING_SECONDS or not context.remaining():
            for rank, pid in living:
                rank.outlived_kill = waited if inspect(pid) else 0
            return


def _ranks(gpus: list[str], outcomes: list[Outcome[Any]]) -> list[Rank]:
    return [
        Rank(number, gpu, structs.replace(outcome, value=msgspec.convert(outcome.value or {}, Report)))
        for number, (gpu, outcome) in enumerate(zip(gpus, outcomes, strict=True))
    ]


def _show(context: Context, ranks: list[Rank]) -> None:
    for rank in ranks:
        done = STAGES.index(rank.stage) / (len(STAGES) - 1) if rank.stage in STAGES else 0
        context.progress(rank.step.replace("_", " ", 1) or "starting", done, subject=rank.subject)


def _oom_kills(procfs: str) -> str:
    try:
        with open(f"{procfs}/vmstat") as counters:
            return next((line for line in counters if line.startswith("oom_kill ")), "")
    except OSError:
        return ""


def _log(rank: Rank) -> bytes:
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
