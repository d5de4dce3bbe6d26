"""Which switches lie between nodes, on one path."""

from collections.abc import Iterable

from agent.tools.collective.model import Path
from agent.tools.collective.topology import Topology

# How far apart nodes are.
SAME_LEAF, SAME_POD, ACROSS_PODS = range(3)


class Network:
    """Over NVLink a rack is a leaf that leads nowhere else. A rack also stands in for a leaf that is not known."""

    def __init__(self, topology: Topology, path: Path) -> None:
        self.connected = path != "nvlink"
        self._spine = topology.spine or "the spine"
        self._pod = {node: pod.name for pod in topology.pods for node in pod.nodes}
        kind = "the leaf switch" if self.connected else "the NVLink switches"
        self.leaf = {node: f"{kind} of {rack.name}" for rack in topology.racks for node in rack.nodes}
        if self.connected:
            self.leaf |= {node: leaf.name for leaf in topology.leaves for node in leaf.nodes}

    def pod(self, node: str) -> str:
        return self._pod.get(node, "")

    def distance(self, one: str, other: str) -> int:
        if self.leaf[one] == self.leaf[other]:
            return SAME_LEAF
        return SAME_POD if self.pod(one) == self.pod(other) else ACROSS_PODS

    def span(self, nodes: Iterable[str]) -> int:
        first, *others = nodes
        return max((self.distance(first, other) for other in others), default=SAME_LEAF)

    def switch_above(self, nodes: Iterable[str]) -> str:
        """The lowest one that joins them all."""
        nodes = list(nodes)
        return (self.leaf[nodes[0]], self.pod(nodes[0]) or self._spine, self._spine)[self.span(nodes)]

    def in_order(self, nodes: Iterable[str]) -> list[str]:
        """With the nodes of each leaf and pod together."""
        return sorted(nodes, key=lambda node: (self.pod(node), self.leaf[node]))
