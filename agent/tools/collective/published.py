"""The bus bandwidth that healthy groups are known to reach. docs/collective-search.md gives the sources."""

import functools
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agent.tools.collective.model import Nic, NodeFacts, Path, Test


class _Measured(NamedTuple):
    model: str
    path: Path
    nodes: range  # a rack may lack two nodes of its 18
    gbps: dict[int, int]  # of an all_reduce, by its size in MiB
    nic_gbits: int = 0  # of each node, where NICs take part


_TRAY_GPUS = 4
_MEASURED = (
    _Measured("GB200", "nvlink", range(16, 19), {512: 586, 1024: 681, 2048: 758, 8192: 835}),
    _Measured("GB300", "nvlink", range(16, 19), {16384: 932}),
    _Measured("GB200", "default", range(32, 37), {1024: 596, 8192: 793, 16384: 810}, 1600),
    _Measured("GB200", "default", range(320, 361), {1024: 219, 8192: 381, 16384: 406}, 1600),
)
_GBPS_PER_GBIT = 48 / 400
# With less than this, a collective measures latency and cannot fill the NICs.
_FILLS_NICS_MIB, _FILLS_NICS_MIB_PER_RANK = 512, 8
_FAST_GBITS_PER_GPU = 100  # with less, large messages take so long that healthy ranks seem to hang


def published_gbps(test: Test, path: Path, nodes: Sequence[NodeFacts], message_mib: int) -> float | None:
    """A figure holds only for its own path, size and hardware, so none is interpolated."""
    if path in ("nics", "rails"):
        return _from_nics(test, path, nodes, message_mib)
    for measured in _MEASURED:
        if (
            (test, path) == ("all_reduce", measured.path)
            and len(nodes) in measured.nodes
            and message_mib in measured.gbps
            and all(_is_tray(node, measured.model) for node in nodes)
            and _nic_gbits(nodes) >= measured.nic_gbits
        ):
            return measured.gbps[message_mib]
    return None


def judged_size_mib(nodes: Iterable[NodeFacts]) -> int | None:
    """A message size at which these nodes have a published figure."""
    nodes = [node for node in nodes if node.gpus]
    for measured in _MEASURED:
        if nodes and all(_is_tray(node, measured.model) for node in nodes):
            return max(measured.gbps)
    if not (nodes and (gbits := _nic_gbits(nodes))):
        return None
    return 8192 if gbits >= _FAST_GBITS_PER_GPU * len(nodes[0].gpus) else _FILLS_NICS_MIB


def _is_tray(node: NodeFacts, model: str) -> bool:
    return len(node.gpus) == _TRAY_GPUS and bool(re.search(rf"\b{model}\b", node.gpus[0].model))


def _from_nics(test: Test, path: Path, nodes: Sequence[NodeFacts], message_mib: int) -> float | None:
    count, gpus = len(nodes), max(len(node.gpus) for node in nodes)
    ranks = count if path == "rails" else count * gpus
    if not gpus or message_mib < max(_FILLS_NICS_MIB, _FILLS_NICS_MIB_PER_RANK * ranks):
        return None
    of_node = _nic_gbits(nodes) * _GBPS_PER_GBIT
    if path == "rails":
        return of_node / gpus or None
    if test == "all_reduce":
        return of_node or None
    # Each GPU sends through its own NIC, and what stays in the node needs none.
    return of_node / gpus * count / (count - 1) * (ranks - 1) / ranks or None


def _nic_gbits(nodes: Sequence[NodeFacts]) -> float:
    """What the usual node's NICs carry together. One that came up slow must not lower what is expected."""
    return statistics.median_high(_carried(node.nics, len(node.gpus)) for node in nodes)


@functools.cache  # nodes are nearly all alike, and every round asks again
def _carried(nics: tuple[Nic, ...], gpus: int) -> float:
    used = [nic for nic in nics if nic.rail is not None] or nics
    return sum(sorted((nic.gbits or 0 for nic in used), reverse=True)[:gpus])
