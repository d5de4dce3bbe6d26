"""The one NVML reader, which all GPU checks share: `await context.shared(read_gpus)`."""

from checks import Context
from checks.readers.nvml.queries import Target, list_gpus, read_gpu
from checks.readers.nvml.readings import Board, Fabric, Failure, Gpu, Gpus, Hbm, Return
from checks.readers.pci import nvidia_gpus
from checks.readers.sysfs import driver_of

__all__ = [
    "Board",
    "Fabric",
    "Failure",
    "Gpu",
    "Gpus",
    "Hbm",
    "Return",
    "last_gpus",
    "observe_gpus",
    "read_gpus",
    "survey_gpus",
]


async def read_gpus(context: Context) -> Gpus:
    """Each GPU on the PCI bus, by address. Where NVML hung or crashed, the value is what it gave before."""
    return await survey_gpus(context, nvidia_gpus(context.paths.sysfs))


async def observe_gpus(context: Context) -> Gpus:
    """The shared reading. For a named check NVML is asked even if the bus is empty, as in a sandbox."""
    gpus = await context.shared(read_gpus)
    return await context.shared(_read_unlisted) if not gpus and context.named else gpus


def last_gpus(context: Context) -> Gpus | None:
    """What `observe_gpus` last gave, in any run."""
    gpus = context.last(read_gpus)
    return context.last(_read_unlisted) if gpus == {} and context.named else gpus


async def _read_unlisted(context: Context) -> Gpus:
    return await survey_gpus(context, (await context.call(list_gpus, None, lease="nvml")).result("NVML"))


async def survey_gpus(context: Context, addresses: list[str]) -> Gpus:
    """A reading of these GPUs alone, which no other check shares."""
    bound = sum(
        driver_of(f"{context.paths.sysfs}/bus/pci/devices/{address}") == "nvidia" for address in addresses
    )
    targets = {f"nvml:{address}": Target(address, context.paths.devfs, bound) for address in addresses}
    outcomes = await context.survey(read_gpu, targets)
    return {target.address: outcomes[lease] for lease, target in targets.items()}
