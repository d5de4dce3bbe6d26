"""IMEX, the daemon through which the trays of a multi-node NVLink rack share GPU memory."""

from checks import Check
from checks.imex.judge import Memory, judge
from checks.imex.probe import probe
from checks.imex.reasons import CODE
from checks.imex.settings import Settings
from checks.readers.nvml import read_gpus

CHECK = Check(
    description="IMEX on multi-node NVLink systems: the local daemon is ready and agrees with its peers.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    readers=(read_gpus,),
    probe_settings=("mode", "ctl_path", "config_path"),
)
