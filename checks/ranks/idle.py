"""Which NVIDIA GPUs the ranks get, and that nothing else is using them."""

from msgspec import structs

from checks import BUSY, NO_RESULT, Context, ProbeError
from checks.ranks.observation import Inventory
from checks.readers.nvml import Gpu, observe_gpus, survey_gpus
from checks.readers.pci import nvidia_gpus
from checks.rules.gpus import GpuChoice


async def idle_gpus(context: Context, settings: GpuChoice) -> Inventory:
    """Raises unless every GPU is known to be idle."""
    return (await survey(context, settings))[0]


async def survey(context: Context, settings: GpuChoice, *, idle: bool = True) -> tuple[Inventory, list[Gpu]]:
    """The inventory, and the readings behind it. Without `idle`, the GPUs may be in use."""
    on_bus = nvidia_gpus(context.paths.sysfs)
    # An ignored GPU is not asked: if it hung NVML, it would leave the ranks no time.
    chosen = [address for address in on_bus if not settings.ignores(address)]
    # The shared reading may be seconds old, so it serves only where a sandbox hides the PCI bus.
    readings = await (survey_gpus(context, chosen) if on_bus else observe_gpus(context))
    gpus = [outcome.result(address) for address, outcome in settings.select(readings).items()]
    seen = Inventory(
        gpus={gpu.address: gpu.name or "" for gpu in gpus},
        mig=[gpu.address for gpu in gpus if gpu.mig],
        ignored=[address for address in on_bus or readings if settings.ignores(address)],
        uuids={gpu.address: gpu.uuid for gpu in gpus if gpu.uuid},
    )
    for gpu in [] if seen.mig else gpus:
        if failure := gpu.failures.get("init"):
            return structs.replace(seen, driver_error=failure.text), gpus
        if gpu.pids and idle:
            pids = ", ".join(map(str, gpu.pids[:8]))
            raise ProbeError(BUSY(gpu.address, f"GPU {gpu.address} is in use by pid {pids}"))
        if gpu.pids is None:
            failure = gpu.failures.get("handle") or gpu.failures.get("processes")
            why = failure.text if failure else "it lists no processes"
            raise ProbeError(NO_RESULT(gpu.address, f"NVML cannot tell if GPU {gpu.address} is idle: {why}"))
        if seen.ignored and not gpu.uuid:
            raise ProbeError(NO_RESULT(gpu.address, f"NVML gives no UUID by which to pick GPU {gpu.address}"))
    return seen, gpus


def choose(seen: Inventory, ranks: int | None) -> list[str]:
    """Each rank's GPU. Empty if they cannot run."""
    usable = not (seen.mig or seen.driver_error) and len(seen.gpus) >= (ranks or 1)
    return list(seen.gpus)[:ranks] if usable else []


def only_visible(seen: Inventory, gpus: list[str]) -> list[str]:
    """PyTorch takes a GPU by its ordinal, and an ignored, sick one can keep CUDA from starting at all."""
    return [seen.uuids[gpu] for gpu in gpus if gpu] if seen.ignored else []
