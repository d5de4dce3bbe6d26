"""NVMe drives: present, live, and healthy by their own SMART log."""

from checks import Check
from checks.nvme.judge import Memory, judge
from checks.nvme.probe import probe
from checks.nvme.reasons import CODE
from checks.nvme.settings import Settings

CHECK = Check(
    description="NVMe drives: present, live, and healthy by their SMART log.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="device",
    probe_settings=("devices",),
)
