"""The verdict on the path from GPU to NIC. links.py and acs.py judge the bus."""

from collections import Counter
from collections.abc import Iterator

from msgspec import structs

from checks import Judgement, Remember, Skip, Summary, counted
from checks.pcie import reasons
from checks.pcie.acs import judge_acs
from checks.pcie.links import Hop, PcieCase, judge_links, list_hops
from checks.pcie.probe import Bus
from checks.pcie.slurmd import Slurmd
from checks.pcie.tree import Part

_GIB = 1 << 30
_SAME_POWER = 0.01  # as a share of the limit


def judge(case: PcieCase) -> Judgement:
    seen, memory = case.observation, case.memory
    memory.widest = {address: each for address, each in memory.widest.items() if not case.cleared(address)}
    if seen.bus is None:
        yield Skip("this node has no GPU, RDMA card or NVMe drive on a PCI bus")
    elif seen.bus.end != "done":
        failure = seen.bus.failure("the PCI bus")
        # Nobody asked for this check, and the checks of the parts themselves report a hang.
        yield failure if case.named else structs.replace(failure, status="warn")
    if bus := seen.bus and seen.bus.value:
        parts = [part for part in bus.tree.parts if not case.settings.ignores(part.address)]
        hops = list_hops(case, bus.tree, parts)
        checked = [
            *judge_links(case, hops, parts),
            *([Summary(counted(len(hops), "link"))] if hops else []),
            *judge_acs(case.settings, bus.tree, parts, seen.virtual),
            *_power_limits(case),
            *_memlock(case, parts, bus.slurmd),
        ]
        yield from checked or [Skip("no PCIe link can be seen")]
        if checked and (gaps := ", ".join(_gaps(case, bus, hops, parts))):
            yield Summary(f"not checked: {gaps}")
    yield Remember(memory)


def _gaps(case: PcieCase, bus: Bus, hops: list[Hop], parts: list[Part]) -> Iterator[str]:
    if idle := sum(hop.may_idle for hop in hops):
        yield f"the speed of {counted(idle, 'link')} to GPUs that are not known to be busy"
    if unseen := len(parts) - len({part.address for hop in hops for part in hop.parts}):
        yield f"the links of {counted(unseen, 'part')}"
    if case.observation.virtual and bus.tree.acs:
        yield "ACS, which is the hypervisor's to set"
    elif unread := list(bus.tree.acs.values()).count(None):
        yield f"ACS on {counted(unread, 'bridge')} whose config space cannot be read"
    if _has_rdma(parts) and not bus.slurmd:
        yield "locked memory, as no slurmd was found"


def _has_rdma(parts: list[Part]) -> bool:
    return any(part.model.kind == "nic" for part in parts)


def _power_limits(case: PcieCase) -> Judgement:
    """Sites cap on purpose, so there is no right figure. The usual one is the commonest, then the highest."""
    limits = {
        address: (gpu.name, gpu.power_limit_milliwatts / 1000)
        for address, gpu in case.observation.gpus.items()
        if gpu.power_limit_milliwatts and not case.settings.ignores(address)
    }
    for address, (model, watts) in limits.items():
        counts = Counter(each for name, each in limits.values() if name == model)
        _, usual = max((count, each) for each, count in counts.items())
        if abs(watts - usual) > usual * _SAME_POWER:
            detail = f"GPU {address} is limited to {watts:g} W, and others of its model to {usual:g} W"
            yield reasons.POWER_LIMIT(address, detail)
    if len(limits) > 1:
        yield Summary(f"the power limits of {len(limits)} GPUs")


def _memlock(case: PcieCase, parts: list[Part], slurmd: Slurmd | None) -> Judgement:
    if not (slurmd and _has_rdma(parts)):
        return
    yield Summary("slurmd's locked memory")
    if slurmd.memlock_bytes is not None and slurmd.memlock_bytes < case.settings.min_memlock_gib * _GIB:
        detail = f"slurmd (pid {slurmd.pid}) may lock only {slurmd.memlock_bytes >> 10} KiB of memory"
        yield reasons.MEMLOCK("slurmd", detail)
