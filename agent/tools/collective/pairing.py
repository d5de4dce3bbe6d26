"""Which pairs to run next, to clear the suspects or to prove them bad."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from agent.tools.collective.proof import Evidence, Nodes, partner_in

_TRIES_AMONG_SUSPECTS = 3
_FEWEST_CONTROLS = 4


def next_pairs(
    evidence: Evidence, groups: Sequence[Nodes], absent: Collection[str], turn: int
) -> list[Nodes]:
    """Disjoint pairs; none when nothing more can be learnt. Each `turn` mixes a group differently."""
    suspects = dict.fromkeys(node for node in evidence.undecided() if node not in absent)
    pairs: list[Nodes] = []

    def take(found: Iterator[Nodes]) -> None:
        for pair in list(found):
            pairs.append(pair)
            for node in pair:
                suspects.pop(node, None)

    # Untried suspects clear each other two at a time. The others need a partner that has passed.
    for group in groups:
        take(
            _among(evidence, [node for node in group if node in suspects and not evidence.tried[node]], turn)
        )
    take(_with_good_partners(evidence, list(suspects), absent))
    for group in groups:
        left = [n for n in group if n in suspects and len(evidence.tried[n]) <= _TRIES_AMONG_SUSPECTS]
        take(_among(evidence, left, turn))
    return pairs or _neighbours_in_their_place(evidence, absent) or _rest_of_three(evidence, absent)


def controls(evidence: Evidence, good: Sequence[Nodes], pairs: Sequence[Nodes]) -> list[Nodes]:
    """Pairs from groups that passed. Without them, a group whose pairs are all slow would look normal."""
    busy = {node for pair in pairs for node in pair}
    each = (_among(evidence, [node for node in group if node not in busy], 0) for group in good)
    spread = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*each)))
    return list(itertools.islice(spread, max(len(pairs), _FEWEST_CONTROLS)))


def _among(evidence: Evidence, nodes: Sequence[str], turn: int) -> Iterator[Nodes]:
    """Each with one from the far side of the group, across its switches. After two tries, with a neighbour."""
    nodes = evidence.network.in_order(nodes)
    free = set(nodes)
    for at in sorted(range(len(nodes)), key=lambda at: len(evidence.tried[nodes[at]])):
        node, tried = nodes[at], evidence.tried[nodes[at]]
        if node not in free:
            continue
        free.remove(node)
        half = max(1, len(nodes) // 2)
        start = at + (1 if len(tried) > 2 else half + turn % half)
        others = (nodes[(start + step) % len(nodes)] for step in range(len(nodes)))
        if partner := next((other for other in others if other in free and other not in tried), None):
            free.remove(partner)
            yield node, partner


def _with_good_partners(
    evidence: Evidence, suspects: Sequence[str], absent: Collection[str]
) -> Iterator[Nodes]:
    """A partner is as far away as the nodes of the group that failed, or else farther, or else nearer."""
    network = evidence.network
    free: dict[str, list[str]] = defaultdict(list)
    for node in sorted(evidence.passed, key=lambda node: len(evidence.failures[node])):
        if node not in absent:
            free[network.leaf[node]].append(node)
    for node in suspects:
        leaves = [nodes for nodes in free.values() if nodes and evidence.can_vouch(nodes[0], node)]
        leaves.sort(key=lambda nodes: (network.distance(node, nodes[0]) - evidence.spans[node]) % 3)
        candidates = (other for nodes in leaves for other in nodes)
        partner = next((other for other in candidates if other not in evidence.tried[node]), None)
        if not partner and leaves and evidence.has_two_partners(node):
            partner = leaves[0][0]  # only a repeat is missing
        if partner:
            free[network.leaf[partner]].remove(partner)
            yield node, partner


def _neighbours_in_their_place(evidence: Evidence, absent: Collection[str]) -> list[Nodes]:
    """A node failed only with partners beyond its leaf. If a neighbour passes with one of them, the leaf works."""
    network, busy = evidence.network, set(absent)
    pairs: list[Nodes] = []
    for leaf, node in {network.leaf[node]: node for node in evidence.cut_off()}.items():
        neighbours = [other for other in evidence.passed if network.leaf[other] == leaf]
        partners = [partner_in(result, node) for result in evidence.against(node)]
        if any(other in evidence.tried[partner] for other in neighbours for partner in partners):
            continue
        if pair := next(filter(busy.isdisjoint, itertools.product(neighbours, partners)), None):
            busy.update(pair)
            pairs.append(pair)
    return pairs


def _rest_of_three(evidence: Evidence, absent: Collection[str]) -> list[Nodes]:
    """Of three nodes, one may be in every pair so far. If it is slow, they all look alike."""
    nodes = [node for node in {**evidence.passed, **evidence.spans} if node not in absent]
    if len(nodes) != 3:
        return []
    untried = (pair for pair in itertools.combinations(nodes, 2) if pair[1] not in evidence.tried[pair[0]])
    return list(itertools.islice(untried, 1))
