"""What a node has for a test across nodes: its GPUs, its NVLink clique and its NICs."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from agent import __version__
from agent.tools.collective.model import Gpu, Nic, NodeFacts
from agent.tools.collective.settings import Settings
from checks import NO_RESULT, Context, ProbeError, counted
from checks.all_reduce.probe import GLOO_RANKS
from checks.all_reduce.reasons import DEVICE, IMPORT
from checks.ranks import idle
from checks.ranks.observation import Inventory
from checks.readers import rdma
from checks.readers.pci import nvidia_gpus
from checks.rules.gpus import NO_GPU

ALL_GPUS = "allocate whole nodes with all their GPUs, as with --exclusive --gpus-per-node=N"


class Equipment(Struct):
    facts: NodeFacts
    gpus: list[str]  # each rank's; empty where it is no NVIDIA GPU
    visible: list[str] = []
    down: dict[int, str] = {}


async def gather(context: Context, settings: Settings, *, must_be_idle: bool) -> Equipment:
    """Raises ProbeError if no rank can start."""
    versions = {"healthctl": __version__}
    if not settings.on_nvidia:
        return Equipment(NodeFacts(versions=versions), [""] * (settings.ranks or GLOO_RANKS))
    _require_all_gpus(context, settings)
    # With cgroups, NVML cannot open the GPUs of a job that asked for none.
    advice = "" if os.environ.get("SLURM_STEP_GPUS") else f"; if Slurm hands out GPUs, {ALL_GPUS}"
    try:
        seen, readings = await idle.survey(context, settings, idle=must_be_idle)
    except ProbeError as error:
        if error.finding.reason != NO_RESULT.name:
            raise
        raise ProbeError(DEVICE("", error.finding.detail + advice)) from None
    if not (chosen := idle.choose(seen, settings.ranks)):
        raise ProbeError(IMPORT("", _why_no_gpus(seen, settings) + (advice if seen.driver_error else "")))
    gpus = [gpu for gpu in readings if gpu.address in chosen]
    # NCCL would turn multi-node NVLink off for the whole group, and not say for whose sake.
    if apart := [gpu.address for gpu in gpus if gpu.fabric and not gpu.fabric.registered]:
        raise ProbeError(DEVICE("", f"GPU {apart[0]} has not registered with the NVLink fabric"))
    cliques = {
        f"{gpu.fabric.cluster}.{gpu.fabric.clique}" if gpu.fabric and gpu.fabric.cluster else ""
        for gpu in gpus
    }
    ports = await _ports(context)
    nearest = [_nearest(context.paths.sysfs, gpu, list(ports)) for gpu in chosen]
    active = {device.name: port for device, port in ports.items() if port and port.active}
    rails = _rails(nearest, active)
    facts = NodeFacts(
        gpus=tuple(Gpu(gpu.address, gpu.name or "", gpu.uuid or "", gpu.serial or "") for gpu in gpus),
        clique=max(cliques),
        nics=tuple(Nic(name, rails.get(name), port.rate_gbps or None) for name, port in active.items()),
        versions=versions | ({"driver": driver} if (driver := gpus[0].driver_version) else {}),
    )
    down = {rail: own[0] for rail, own in enumerate(nearest) if own and not active.keys() & own}
    return Equipment(facts, chosen, idle.only_visible(seen, chosen), down)


def _require_all_gpus(context: Context, settings: Settings) -> None:
    """The ranks pick their GPUs themselves, so without cgroups they could take another job's."""
    given = os.environ.get("SLURM_STEP_GPUS")
    present = sum(not settings.ignores(gpu) for gpu in nvidia_gpus(context.paths.sysfs))
    if given and (count := len(given.split(","))) < present:
        raise ProbeError(DEVICE("", f"the job has {count} of this node's {present} GPUs: {ALL_GPUS}"))


def _why_no_gpus(seen: Inventory, settings: Settings) -> str:
    if seen.driver_error:
        return f"the NVIDIA driver cannot be used: NVML says {seen.driver_error}"
    if seen.mig:
        return f"MIG is enabled on {', '.join(seen.mig)}, and NCCL does not run across MIG instances"
    if seen.gpus:
        return f"ranks is {settings.ranks}, but the node has {counted(len(seen.gpus), 'NVIDIA GPU')}"
    return f'{NO_GPU} to use; for other devices set backend = "torch" and torch_backend'


async def _ports(context: Context) -> dict[rdma.Device, rdma.Port | None]:
    """The best port of each NIC that carries data. None for a NIC that does not answer."""
    sysfs = context.paths.sysfs
    marked = [address for address, mark in (await rdma.bridge_marks(context)).items() if mark]
    devices = [
        device for device in rdma.with_bridges(rdma.list_devices(sysfs), marked) if device.carries_data
    ]
    outcomes = await context.survey(rdma.read_ports, {d.lease: rdma.Query(sysfs, d.name) for d in devices})
    return {
        device: max(outcomes[device.lease].value or (), key=lambda port: port.active, default=None)
        for device in sorted(devices, key=lambda device: device.address)
    }


def _nearest(sysfs: str, gpu: str, devices: Sequence[rdma.Device]) -> list[str]:
    """The NICs that share the most PCIe bridges with the GPU. NCCL picks among these."""

    def place(address: str) -> str:
        return os.path.realpath(f"{sysfs}/bus/pci/devices/{address}")

    shared = {
        d.name: os.path.commonpath([place(gpu), place(d.address)]).count("/") for d in devices if d.address
    }
    return [name for name, depth in shared.items() if depth == max(shared.values())]


def _rails(nearest: Sequence[Sequence[str]], active: Mapping[str, rdma.Port]) -> dict[str, int]:
    """Each GPU in turn gets the fastest of its nearest NICs that is still free."""
    rails: dict[str, int] = {}
    for rail, names in enumerate(nearest):
        if free := [name for name in names if name in active and name not in rails]:
            rails[max(free, key=lambda name: active[name].rate_gbps)] = rail
    return rails
