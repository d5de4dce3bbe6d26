"""Access Control Services on the bridges between a GPU and its NIC. What is right depends on the platform."""

from collections.abc import Iterator

from checks import Finding, Judgement, Summary, counted
from checks.pcie import reasons
from checks.pcie.config_space import ACS_BITS
from checks.pcie.links import name_of
from checks.pcie.settings import Settings
from checks.pcie.tree import Pair, Part, Tree, pairs

# Bits 6 to 0, as rdma-core's kernel-boot/rdma_topo and the kernel's pci=config_acs write them.
_DIRECT = "xx000x0"
_TO_DMA, _TO_GPU, _DATA_DIRECT_ROOT = "xx110x1", "xx101x1", "xx111x0"
_REDIRECTS = 0b1100


def judge_acs(settings: Settings, tree: Tree, parts: list[Part], virtual: bool) -> Judgement:
    paired = pairs(parts)
    if virtual:
        yield from {finding.subject: finding for pair in paired for finding in _in_guest(tree, pair)}.values()
        return
    wanted = {bridge: (bits, pair) for pair in paired for bridge, bits in _wanted(pair).items()}
    wanted = {bridge: each for bridge, each in wanted.items() if not settings.ignores(bridge)}
    for bridge, (bits, pair) in wanted.items():
        if (control := tree.acs.get(bridge)) is not None and (wrong := _wrong_bits(control, bits)):
            between = f"between {name_of(pair.gpu)} and {name_of(pair.nic)}"
            yield reasons.ACS(
                bridge, f"the bridge {bridge}, {between}, has {wrong}; its ACS bits should be {bits}"
            )
    for pair in paired:
        groups = [tree.iommu_groups.get(part.address) for part in (pair.gpu, pair.nic)]
        if pair.nic.model.kind == "dma" and None not in groups and groups[0] != groups[1]:
            detail = f"{name_of(pair.gpu)} and {name_of(pair.nic)} should share an IOMMU group, and do not"
            yield reasons.ACS(pair.gpu.address, detail)
    if read := sum(tree.acs.get(bridge) is not None for bridge in wanted):
        yield Summary(f"ACS on {counted(read, 'bridge')}")


def _wanted(pair: Pair) -> dict[str, str]:
    if pair.nic.model.kind == "dma":
        return {pair.nic_ports[-1]: _TO_DMA, pair.gpu_ports[-1]: _TO_GPU, pair.root_port: _DATA_DIRECT_ROOT}
    return dict.fromkeys([*pair.gpu_ports, *pair.nic_ports, pair.root_port], _DIRECT)


def _wrong_bits(control: int, bits: str) -> str:
    """In the words of lspci -vvv."""
    return " ".join(
        f"{name}{'-+'[control >> at & 1]}"
        for at, (name, wanted) in enumerate(zip(ACS_BITS, reversed(bits), strict=True))
        if wanted not in ("x", str(control >> at & 1))
    )


def _in_guest(tree: Tree, pair: Pair) -> Iterator[Finding]:
    """ACS has to stay on, and only ATS lets the NIC's traffic turn at the switch (NCCL's troubleshooting guide)."""
    redirected = any((tree.acs.get(bridge) or 0) & _REDIRECTS for bridge in pair.nic_ports)
    if redirected and pair.nic.address in tree.ats_off:
        detail = f"{name_of(pair.nic)} has ATS off, and ACS redirects its traffic to {name_of(pair.gpu)}"
        yield reasons.ACS(
            pair.nic.address, detail, action="Have ATS enabled for the card, on the hypervisor."
        )
