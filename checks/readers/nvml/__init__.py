"""The one NVML reader, which all GPU checks share: `await ctx.shared(read_gpus)`."""

from checks import Context
from checks.readers.nvml.queries import read_gpu
from checks.readers.nvml.readings import Fabric, Failure, Gpu, Gpus, Hbm, Return
from checks.readers.pci import nvidia_gpus

__all__ = ["Fabric", "Failure", "Gpu", "Gpus", "Hbm", "Return", "read_gpus"]


async def read_gpus(ctx: Context) -> Gpus:
    """Each GPU on the PCI bus, by address. Where NVML hung or crashed, the value is what it gave before."""
    return await _survey(ctx, nvidia_gpus(ctx.paths.sysfs))


async def _survey(ctx: Context, addresses: list[str]) -> Gpus:
    if not addresses:
        return {}
    outcomes = await ctx.survey(read_gpu, {f"nvml:{address}": address for address in addresses})
    return {address: outcomes[f"nvml:{address}"] for address in addresses}
