"""Running the ranks on idle GPUs while NVML is watched, and once more if a GPU was far too slow."""

import asyncio
import os

from msgspec import structs

from checks import Context
from checks.compute.answers import wrong_answers
from checks.compute.matrices import LOAD_STEPS
from checks.compute.observation import Checkpoint, Conditions, Observation, Rank, Run
from checks.compute.reasons import HARNESS
from checks.compute.settings import Settings
from checks.compute.speed import far_too_slow
from checks.ranks import running
from checks.ranks.environment import cleaned
from checks.ranks.idle import choose, idle_gpus, only_visible
from checks.ranks.observation import Attempt, Inventory
from checks.readers.nvml import survey_gpus

MODULES = tuple(
    f"checks.compute.{name}" for name in ("rank", "device", "libcublas", "libtorch", "matrices", "products")
)
_CPU_RANKS = 3  # the fewest that can outvote one
# What changes a product's precision or kernel, or hides a GPU.
_TUNING = (
    *("CUBLAS", "NVIDIA_TF32_", "TORCH_ALLOW_TF32_", "TORCH_BLAS_", "PYTORCH_TUNABLEOP_", "HIPBLASLT_ALLOW_"),
    *("HIP_VISIBLE_", "ROCR_VISIBLE_", "GPU_DEVICE_ORDINAL", "ONEDNN_DEFAULT_FPMATH", "MKL_NUM_THREADS"),
)
_REPEATABLE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "ROCBLAS_DEFAULT_ATOMICS_MODE": "0"}
_READINGS = 6  # of NVML, in the time of the load


async def probe(context: Context, settings: Settings) -> Observation:
    async with context.lease("gpus"):
        found = await idle_gpus(context, settings) if settings.torch_device == "cuda" else Inventory()
        seen = Observation(**structs.asdict(found))
        if (saved := context.checkpoint(Checkpoint)) and saved.uuids == seen.uuids:
            seen.interrupted = saved.attempt
        if not (gpus := _devices(seen, settings)):
            return seen
        program = _program(context, settings, gpus, only_visible(seen, gpus))
        first = await _run(context, settings, program, seen, "")
        seen.runs.append(first)
        # A wrong answer is verdict enough, and a second run that ended early could only lose it.
        sound = first.attempt.finished and not any(wrong_answers(first.attempt))
        if (
            sound
            and not settings.on_cpus
            and far_too_slow(first)
            and context.remaining() > first.attempt.seconds
        ):
            if all(gpus):
                await idle_gpus(context, settings)  # a process that came meanwhile would explain it
            seen.runs.append(await _run(context, settings, program, seen, "retry-"))
        return seen


def _devices(seen: Inventory, settings: Settings) -> list[str]:
    if settings.on_cpus:
        return [""] * (settings.ranks or _CPU_RANKS)
    if settings.backend == "torch" and not seen.gpus:  # AMD's or Intel's
        return [""] * (settings.ranks or 0)
    return choose(seen, settings.ranks)


def _program(
    context: Context, settings: Settings, gpus: list[str], visible: list[str]
) -> running.Program[Rank]:
    return running.Program(
        modules=MODULES,
        rank=Rank,
        harness=HARNESS,
        python=settings.python if settings.backend == "torch" else None,
        plan={
            "backend": settings.backend,
            "library": settings.cublas_library,
            "device": settings.torch_device,
            "size": settings.size,
            "seconds": settings.seconds,
            "sysfs": context.paths.sysfs,
        },
        env=cleaned(os.environ, _TUNING) | _REPEATABLE | {k: str(v) for k, v in settings.env.items()},
        gpus=gpus,
        visible=visible,
        step_seconds=settings.seconds / LOAD_STEPS,
    )


async def _run(
    context: Context, settings: Settings, program: running.Program[Rank], seen: Observation, log_prefix: str
) -> Run:
    found = False

    async def save_mismatch(ranks: list[Rank]) -> None:
        """A job can end the run at any moment. Ranks that are in different steps cannot yet be compared."""
        nonlocal found
        if not seen.interrupted and len({rank.position for rank in ranks}) == 1:
            # Once found, every later step is saved too, since it may show that all GPUs are wrong alike.
            found = found or any(each.status == "fail" for each in wrong_answers(Attempt(ranks)))
            if found:
                await context.save_checkpoint(Checkpoint(Attempt(ranks), seen.uuids))

    conditions = {gpu: Conditions() for gpu in program.gpus if gpu}
    watching = asyncio.create_task(_watch_gpus(context, conditions, max(1, settings.seconds / _READINGS)))
    try:
        return Run(await running.attempt(context, settings, program, log_prefix, save_mismatch), conditions)
    finally:
        watching.cancel()


async def _watch_gpus(context: Context, conditions: dict[str, Conditions], interval: float) -> None:
    """A slowdown shows only under load. Without a reading, a slow GPU merely goes unexplained."""
    while conditions:
        for address, outcome in (await survey_gpus(context, list(conditions))).items():
            if (gpu := outcome.value) and gpu.opened:
                seen = conditions[address]
                seen.power_limit_milliwatts = gpu.power_limit_milliwatts
                seen.clock_events |= gpu.clock_events or 0
                seen.processes = max(seen.processes, len(gpu.pids or ()))
                seen.slot = gpu.max_pcie_generation, gpu.max_pcie_width
        await asyncio.sleep(interval)
