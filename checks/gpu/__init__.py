"""GPUs are present, answer, need no recovery, run at speed and are free of finished jobs."""

from checks import Check
from checks.gpu.judge import Memory, judge
from checks.gpu.probe import probe, unchanged_by_job
from checks.gpu.reasons import CODE
from checks.gpu.settings import Settings
from checks.readers.nvml import read_gpus

CHECK = Check(
    description="GPUs: all present and answering, with no recovery action, slowdown or leftover process.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    autodetect=True,
    part="gpu",
    readers=(read_gpus,),
    unchanged_by_job=unchanged_by_job,
    probe_settings=(),
)
