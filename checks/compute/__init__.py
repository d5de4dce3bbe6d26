"""Matrix products on all GPUs at once, for wrong answers and slow GPUs."""

from checks import Active, Check
from checks.compute.judge import DIGEST, judge
from checks.compute.memory import Memory
from checks.compute.probe import probe
from checks.compute.reasons import CODE
from checks.compute.settings import Settings
from checks.compute.speed import FLOPS, HOST, MEMORY
from checks.ranks.settings import complete


def timeout_for(settings: Settings) -> float:
    """Enough for the second run that confirms a slow GPU."""
    return settings.startup_timeout_seconds + 2 * (settings.seconds + settings.stall_timeout_seconds)


CHECK = Check(
    description="Matrix products on all GPUs at once: known answers, a vote among like GPUs, and speed.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    part="gpu",
    active=Active(timeout_for(Settings()), opt_in=True),
    timeout_for=timeout_for,
    complete=complete,
    probe_settings=(
        "ignore",
        "ignore_gpus",
        "seconds",
        "backend",
        "cublas_library",
        "python",
        "torch_device",
        "ranks",
        "matrix_size",
        "env",
    ),
    figures=(FLOPS, MEMORY, HOST, DIGEST),
)
