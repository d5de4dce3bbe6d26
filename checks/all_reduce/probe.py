"""Running the ranks on idle GPUs, and once more if they were too slow."""

import os

from msgspec import structs

from checks import Context, ProbeError
from checks.all_reduce.bandwidth import bus_gbps
from checks.all_reduce.environment import rank_environment
from checks.all_reduce.observation import Observation, Rank, verified
from checks.all_reduce.reasons import HARNESS, TRANSPORT
from checks.all_reduce.settings import Settings
from checks.ranks import running
from checks.ranks.idle import choose, idle_gpus, only_visible
from checks.ranks.observation import Attempt, Inventory
from checks.readers.sysfs import entries

MODULES = tuple(f"checks.all_reduce.{name}" for name in ("rank", "data", "libnccl", "libtorch"))
GLOO_RANKS = 4


async def probe(context: Context, settings: Settings) -> Observation:
    channels = f"{context.paths.devfs}/nvidia-caps-imex-channels"
    if settings.transport != "mnnvl" or entries(channels):
        return await _observe(context, settings)
    # Slurm makes a channel for each job only. Without one NCCL fails on sound GPUs, so test those alone.
    seen = await _observe(context, structs.replace(settings, transport="nvlink"))
    if seen.attempts and verified(seen.attempts[-1]) and not _too_slow(seen.attempts[-1], settings):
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
        found = await idle_gpus(context, settings) if settings.on_nvidia else Inventory()
        seen = Observation(**structs.asdict(found))
        gpus = choose(seen, settings.ranks) if settings.on_nvidia else [""] * (settings.ranks or GLOO_RANKS)
        if not gpus:
            return seen
        program = program_for(settings, gpus, only_visible(seen, gpus))
        first = await running.attempt(context, settings, program)
        seen.attempts.append(first)
        if _too_slow(first, settings) and context.remaining() > first.seconds:
            if settings.on_nvidia:
                await idle_gpus(context, settings)  # a process that came meanwhile would explain it
            seen.attempts.append(await running.attempt(context, settings, program, "retry-"))
        return seen


def _too_slow(attempt: Attempt[Rank], settings: Settings) -> bool:
    measured = bus_gbps(attempt, settings.message_mib)
    return verified(attempt) and measured is not None and measured < (settings.min_busbw_gbps or 0)


def program_for(settings: Settings, gpus: list[str], visible: list[str]) -> running.Program[Rank]:
    iterations = 2 if settings.torch_backend == "gloo" else max(2, min(20, 5120 // settings.message_mib))
    return running.Program(
        modules=MODULES,
        rank=Rank,
        harness=HARNESS,
        python=settings.python if settings.backend == "torch" else None,
        plan={
            "backend": settings.backend,
            "torch_backend": settings.torch_backend,
            "nccl_library": settings.nccl_library or "libnccl.so.2",
            "message_mib": settings.message_mib,
            "iterations": iterations,
        },
        env=rank_environment(os.environ, settings),
        gpus=gpus,
        visible=visible,
    )
