"""Which nodes share a rack, a leaf switch and a pod."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct, structs

import decoding
from agent.config import hostlist
from agent.errors import UsageError
from agent.tools.collective.model import NodeFacts

MAX_BYTES = 16 << 20
MAX_NAMES = 1_000_000  # in all host lists together
_KINDS = ("switchname", "blockname", "aggregatedblock", "ringname", "torusname")
_SETTING = re.compile(r'(?<!\S)(\w+)\s*=\s*"?([^\s="]+)"?(?!\S)')  # Slurm allows spaces around the sign


class Group(Struct, frozen=True):
    name: str
    nodes: tuple[str, ...]
    size: int = 0  # how many nodes it has when it is whole; 0 if unknown

    def within(self, nodes: Iterable[str]) -> "Group":
        wanted = set(nodes)
        return structs.replace(self, nodes=tuple(node for node in self.nodes if node in wanted))


class Topology(Struct, frozen=True):
    """Each node is in one rack, and in at most one leaf and one pod."""

    racks: tuple[Group, ...] = ()
    leaves: tuple[Group, ...] = ()
    pods: tuple[Group, ...] = ()
    spine: str = ""  # the one switch above all others, if there is one
    source: str = ""

    @property
    def nodes(self) -> list[str]:
        return [node for rack in self.racks for node in rack.nodes]

    def partial(self) -> list[tuple[str, Group]]:
        """The racks and pods of which some nodes are absent."""
        kinds = (("rack", self.racks), ("pod", self.pods))
        return [(kind, group) for kind, groups in kinds for group in groups if len(group.nodes) < group.size]


def read(path: Path) -> Topology:
    """A topology.conf, or the saved output of `scontrol show topology`."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no topology")
        topology = parse(decoding.text_of(data), str(path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not text") from None
    if not topology.racks:
        raise UsageError(
            f"{path} has no line such as SwitchName=leaf1 Nodes=gpu[01-18] or BlockName=rack1 Nodes=gpu[01-18]; "
            "for a topology.yaml, save the output of scontrol show topology NAME"
        )
    return topology


def parse(text: str, source: str = "scontrol show topology") -> Topology:
    """Lines that name no switch, block, ring or torus are passed over, so a flat topology has no racks."""
    records: dict[str, dict[str, tuple[list[str], list[str]]]] = {kind: {} for kind in _KINDS}
    names = 0
    for number, line in enumerate(text.replace("\\\r\n", "").replace("\\\n", "").splitlines(), 1):
        settings = _SETTING.findall(line.partition("#")[0])
        keys = {key.lower(): value for key, value in settings if value != "(null)"}
        if kind := next((kind for kind in _KINDS if kind in keys), None):
            try:
                children = hostlist.expand(keys.get("switches", ""))
                # scontrol lists all nodes again for each switch above the leaves.
                below = [] if children else hostlist.expand(keys.get("nodes", "")), children
            except UsageError as error:
                raise UsageError(f"{source}, line {number}: {error}") from None
            if (names := names + sum(map(len, below))) > MAX_NAMES:
                raise UsageError(f"{source}, line {number}: its host lists have more than {MAX_NAMES} names")
            records[kind].setdefault(keys[kind], below)  # a torus has more lines, without its nodes
    leaves, pods, spine = _tree(records["switchname"])
    blocks = {name: nodes for kind in _KINDS[1:] for name, (nodes, _) in records[kind].items()}
    aggregated = {name: blocks.pop(name) for name in records["aggregatedblock"]}
    return Topology(_disjoint(blocks) or leaves, leaves, pods or _disjoint(aggregated), spine, source)


def arrange(
    nodes: Sequence[str], facts: Mapping[str, NodeFacts], described: Topology | None = None
) -> Topology:
    """The topology of just these nodes.

    An NVLink clique of several nodes is a rack whatever the description says, since the hardware knows best.
    Nodes that neither places form one rack.
    """
    described = described or Topology()
    cliques: dict[str, list[str]] = {}
    for node in nodes:
        if node in facts and facts[node].clique:
            cliques.setdefault(facts[node].clique, []).append(node)
    cliques = {clique: members for clique, members in cliques.items() if len(members) > 1}
    racks = _narrowed(described.racks, nodes)
    source = described.source if racks else ""
    if misplaced := [members for members in cliques.values() if not _is_a_rack(members, racks, cliques)]:
        size = max(map(len, cliques.values()))
        found = tuple(Group(f"clique{at}", tuple(members), size) for at, members in enumerate(misplaced, 1))
        racks = _narrowed(racks, set(nodes).difference(*misplaced)) + found
        source = "NVLink cliques" + (f" and {source}" if source else "")
    placed = {node for rack in racks for node in rack.nodes}
    if rest := tuple(node for node in nodes if node not in placed):
        racks += (Group("unplaced" if racks else "nodes", rest),)
    leaves, pods = _narrowed(described.leaves, nodes), _narrowed(described.pods, nodes)
    return Topology(racks, leaves, pods, described.spine, source)


def _is_a_rack(members: list[str], racks: Sequence[Group], cliques: Mapping[str, list[str]]) -> bool:
    """Whether a rack holds this clique and no other. A node that fell out of the clique stays in its rack."""
    rack = next((set(rack.nodes) for rack in racks if members[0] in rack.nodes), set())
    return rack.issuperset(members) and sum(not rack.isdisjoint(each) for each in cliques.values()) == 1


def _narrowed(groups: Iterable[Group], nodes: Iterable[str]) -> tuple[Group, ...]:
    wanted = set(nodes)
    return tuple(group for group in (group.within(wanted) for group in groups) if group.nodes)


def _tree(
    switches: Mapping[str, tuple[list[str], list[str]]],
) -> tuple[tuple[Group, ...], tuple[Group, ...], str]:
    """The leaves, the switches just above them, and the root."""
    leaves = {name: nodes for name, (nodes, children) in switches.items() if not children}
    pods = {
        name: list(dict.fromkeys(node for child in children for node in leaves.get(child, ())))
        for name, (_, children) in switches.items()
    }
    lower = {child for _, children in switches.values() for child in children}
    roots = [name for name, (_, children) in switches.items() if children and name not in lower]
    return _disjoint(leaves), _disjoint(pods), roots[0] if len(roots) == 1 else ""


def _name(same: list[str]) -> str:
    """An aggregated block's name is a host list already, and the first is that of the smallest."""
    return same[0] if "[" in same[0] else hostlist.compress(same)


def _disjoint(groups: Mapping[str, list[str]]) -> tuple[Group, ...]:
    """A node stays in the smallest group that has it. Switches above the very same nodes count as one."""
    names: dict[frozenset[str], list[str]] = {}
    for name, nodes in groups.items():
        names.setdefault(frozenset(nodes), []).append(name)
    owner: dict[str, str] = {}
    for members in sorted(names, key=len, reverse=True):
        owner |= dict.fromkeys(members, names[members][0])
    kept = ((same, [node for node in groups[same[0]] if owner[node] == same[0]]) for same in names.values())
    return tuple(Group(_name(same), tuple(nodes), len(nodes)) for same, nodes in kept if nodes)
