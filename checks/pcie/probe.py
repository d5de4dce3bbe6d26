"""Reading the bus in one child. What cannot change in a boot is read once, and kept between runs."""

import os
import time

from msgspec import Struct

from checks import Context, Outcome, Paths, Step
from checks.pcie.settings import Settings
from checks.pcie.slurmd import Slurmd, find_slurmd
from checks.pcie.tree import Model, Tree, identify, read_tree, speed_of
from checks.readers.nvml import Gpu, read_gpus
from checks.readers.platform import is_virtual
from checks.readers.rdma import bridge_marks
from checks.readers.sysfs import entries

_SEARCH_SECONDS = 600  # between two walks of the process table that find no slurmd
_LOW_POWER_STATE = 5  # from P5 on, a GPU with a little to do keeps its link slow too


class Known(Struct):
    """What earlier runs found."""

    virtual: bool
    models: dict[str, Model | None] = {}  # of every function
    slurmd: int | None = None
    search_at: float = 0.0


class Request(Struct, frozen=True):
    paths: Paths
    models: dict[str, Model]
    virtual: bool
    slurmd: int | None
    search: bool


class Bus(Struct, frozen=True):
    tree: Tree
    slurmd: Slurmd | None = None


class GpuState(Struct, frozen=True, omit_defaults=True):
    """As much of NVML's reading as this check judges."""

    name: str | None = None
    loaded: bool = False  # so that its link should be at full speed
    power_limit_milliwatts: int | None = None
    generation: int | None = None
    max_generation: int | None = None
    width: int | None = None
    c2c: bool | None = None


class Observation(Struct, frozen=True):
    bus: Outcome[Bus] | None = None  # None if the node has no such part
    gpus: dict[str, GpuState] = {}
    virtual: bool = False


def read_bus(step: Step, request: Request) -> Bus:
    tree = read_tree(step, request.paths.sysfs, request.models, request.virtual)
    step("slurmd", Bus(tree))
    return Bus(tree, find_slurmd(request.paths.procfs, request.slurmd, request.search))


async def list_functions(context: Context) -> Known:
    """A shared reader. A server has hundreds of functions, so each is looked at only when it appears."""
    known = context.last(list_functions) or Known(is_virtual(context.paths.sysfs, context.paths.procfs))
    devices = f"{context.paths.sysfs}/bus/pci/devices"
    known.models = {
        address: known.models[address] if address in known.models else identify(f"{devices}/{address}")
        for address in (os.listdir(devices) if os.path.isdir(devices) else ())
    }
    return known


async def probe(context: Context, settings: Settings) -> Observation:
    import asyncio  # not at the top, where the fork server would load it too

    known = await context.shared(list_functions)
    if not (models := await _parts(context, known)):
        return Observation()
    has_rdma = any(model.kind == "nic" for model in models.values())
    if search := has_rdma and time.monotonic() >= known.search_at:
        known.search_at = time.monotonic() + _SEARCH_SECONDS
    request = Request(context.paths, models, known.virtual, known.slurmd, search)
    bus, readings = await asyncio.gather(
        context.call(read_bus, request, lease="pcie"), context.shared(read_gpus)
    )
    gpus = {
        address: _state(each.value) for address, each in readings.items() if each.value and each.value.opened
    }
    if bus.value and any(_just_started(gpu, bus.value.tree, address) for address, gpu in gpus.items()):
        bus = await context.call(read_bus, request, lease="pcie")
    if bus.end == "done" and bus.value:
        known.slurmd = bus.value.slurmd.pid if bus.value.slurmd else None
    return Observation(bus, gpus, known.virtual)


async def _parts(context: Context, known: Known) -> dict[str, Model]:
    """Of the network cards, those that do RDMA, but not the bridges that manage a B200's NVSwitches."""
    rdma = f"{context.paths.sysfs}/class/infiniband"
    cards = {_link_target(f"{rdma}/{name}/device") for name in entries(rdma)}
    marks = context.last(bridge_marks) if cards else {}
    marks = await context.shared(bridge_marks) if marks is None else marks
    bridges = {address[:-2] for address, marked in marks.items() if marked}
    return {
        address: model
        for address, model in known.models.items()
        if model and (model.kind != "nic" or (address in cards and address[:-2] not in bridges))
    }


def _link_target(link: str) -> str:
    return os.path.basename(os.readlink(link).rstrip("/")) if os.path.islink(link) else ""


def _state(gpu: Gpu) -> GpuState:
    loaded = gpu.busy and (gpu.performance_state or 0) < _LOW_POWER_STATE
    link = gpu.pcie_generation, gpu.max_pcie_generation, gpu.pcie_width
    return GpuState(gpu.name, loaded, gpu.power_limit_milliwatts, *link, gpu.c2c)


def _just_started(gpu: GpuState, tree: Tree, address: str) -> bool:
    """Whether a job may have started between the two readings, so that the link must be read again."""
    link = tree.links.get(address)
    return bool(gpu.loaded and link and gpu.generation and 0 < link.now.speed < speed_of(gpu.generation))
