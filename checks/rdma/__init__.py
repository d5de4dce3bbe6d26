"""InfiniBand and RoCE ports: present, active, at speed, steady and free of errors."""

from checks import Check
from checks.rdma.history import Memory
from checks.rdma.judge import judge
from checks.rdma.probe import probe
from checks.rdma.reasons import CODE
from checks.rdma.settings import Settings

CHECK = Check(
    description="InfiniBand and RoCE ports: active, at speed and steady.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="device",
    probe_settings=("ports", "ignore", "virtual_functions"),
)
