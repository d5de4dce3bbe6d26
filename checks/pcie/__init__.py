"""The path from GPU to NIC: PCIe links, ACS, power limits and slurmd's locked memory."""

from checks import Check
from checks.pcie.judge import judge
from checks.pcie.links import Memory
from checks.pcie.probe import probe
from checks.pcie.reasons import CODE
from checks.pcie.settings import Settings
from checks.readers.nvml import read_gpus

CHECK = Check(
    description="PCIe links of GPUs, RDMA cards and NVMe drives; ACS; GPU power limits; slurmd's locked memory.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="device",
    readers=(read_gpus,),
    probe_settings=(),
)
