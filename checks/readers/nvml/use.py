"""A short reading of what a job can leave on a GPU without a trace in the kernel log."""

from checks import Context, Step
from checks.readers.nvml.queries import read_processes, read_recovery_action
from checks.readers.nvml.readings import INIT_STEP, Gpu, Gpus
from checks.readers.nvml.session import Device, initialise

PRELOAD = ("pynvml",)

_SHARE = 0.25  # of a check's time, so that a full reading after it still fits in a gate's budget


async def processes_if_sound(context: Context, before: Gpus) -> list[int] | None:
    """The GPUs' compute processes. None unless each GPU of `before` answers and needs no recovery."""
    seconds = context.remaining() * _SHARE
    starts = (took for outcome in before.values() for step, took in outcome.steps if step == INIT_STEP)
    if max(starts, default=0) > seconds / 2:
        return None  # NVML starts so slowly here that it had better start only once
    # Under a lease of its own, so that it need not wait for a reading of every counter.
    outcome = await context.call(read_use, list(before), lease="nvml-use", timeout=seconds)
    return outcome.value if outcome.end == "done" else None


def read_use(step: Step, addresses: list[str]) -> list[int] | None:
    step(INIT_STEP)
    if initialise():
        return None
    pids: set[int] = set()
    for address in addresses:
        gpu = Gpu(address, 0.0)
        device = Device(address, gpu.failures, lambda name, so_far=None: None)
        if gpu.opened:
            read_recovery_action(device, gpu)
            read_processes(device, gpu)
        if gpu.failures or gpu.recovery_action:
            return None
        pids.update(gpu.pids or ())
    return sorted(pids)
