"""This tray's place in the IMEX domain: is it the odd one out, or is the trouble elsewhere?"""

import ipaddress
from collections.abc import Iterable, Sequence

from checks.imex.output import READY, Domain

_MISMATCHES = ("version", "node list", "authentication")


def find_local(domain: Domain, names: Iterable[str]) -> int | None:
    """By the tool's mark, which older releases and JSON lack, or else by this host's names."""
    ours = set(map(_comparable, names)) - {""}
    marked = [index for index, member in domain.members.items() if member.local]
    found = marked or [
        index
        for index, member in domain.members.items()
        if ours & {_comparable(member.host), _comparable(member.hostname)}
    ]
    return found[0] if len(found) == 1 else None


def _comparable(name: str) -> str:
    try:
        address = ipaddress.ip_address(name)
    except ValueError:
        return name.partition(".")[0].lower()
    return "" if address.is_loopback else str(address)  # unused slots of a node list hold these


def connected(domain: Domain, a: int, b: int) -> bool:
    """A listing can be trimmed, so only what it says counts against a pair."""
    members = domain.members
    return members[a].links.get(b, "connected") == members[b].links.get(a, "connected") == "connected"


def mismatch(domain: Domain, a: int, b: int) -> str | None:
    """What the two refuse each other over. Versions that differ and still connect are no mismatch."""
    if refusal := next((link for link in _between(domain, a, b) if link in _MISMATCHES), None):
        return refusal
    versions = {domain.members[index].version for index in (a, b)}
    return (
        "version"
        if len(versions - {""}) == 2 and _both_ready(domain, a, b) and not connected(domain, a, b)
        else None
    )


def _between(domain: Domain, a: int, b: int) -> list[str]:
    links = (domain.members[a].links.get(b), domain.members[b].links.get(a))
    return [link for link in links if link]


def _both_ready(domain: Domain, a: int, b: int) -> bool:
    return domain.members[a].state == domain.members[b].state == READY


def outvoted_by(domain: Domain, local: int) -> list[int]:
    """The peers that refuse this tray and agree among themselves, if they outnumber its side."""
    peers = [index for index in domain.members if index != local]
    rivals = [peer for peer in peers if mismatch(domain, local, peer)]
    side = 1 + sum(peer not in rivals and domain.members[peer].state == READY for peer in peers)
    groups = (
        [other for other in rivals if other == one or not mismatch(domain, one, other)] for one in rivals
    )
    largest: list[int] = max(groups, key=len, default=[])
    return largest if len(largest) > side else []


def cut_off_from(domain: Domain, local: int) -> list[int]:
    """The ready peers, if this tray reaches none of them while they reach one another."""
    peers = [index for index, member in domain.members.items() if index != local and member.state == READY]
    if any(connected(domain, local, peer) for peer in peers):
        return []
    talking = any(domain.members[a].links.get(b) == "connected" for a in peers for b in peers if a != b)
    return peers if talking else []


def troubles(domain: Domain, local: int | None) -> list[str]:
    """What is wrong anywhere in the domain, each kind with the members that it concerns."""
    kinds: dict[str, list[int]] = {}
    ready = [index for index, member in domain.members.items() if member.state == READY]
    for index, member in domain.members.items():
        if member.state != READY:
            kinds.setdefault(member.state, []).append(index)
    apart = {a: [b for b in ready if a != b and not connected(domain, a, b)] for a in ready}
    if local is not None and apart.get(local):
        suspects = [(peer, local) for peer in apart[local]]
    else:  # of a broken pair, the one with more broken links is the likelier cause
        worst = max(map(len, apart.values()), default=0)
        suspects = [(index, others[0]) for index, others in apart.items() if len(others) == worst > 0]
    for index, other in suspects:
        refusal = mismatch(domain, index, other)
        kinds.setdefault(f"{refusal} mismatch" if refusal else "not connected", []).append(index)
    return [f"{kind}: {listed(domain, members)}" for kind, members in kinds.items()]


def listed(domain: Domain, members: Sequence[int], most: int = 18) -> str:
    names = ", ".join(domain.members[index].name for index in members[:most])
    return names + (f" and {len(members) - most} more" if len(members) > most else "")
