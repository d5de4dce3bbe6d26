"""What a test of a group has found, while its job puts that together."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, structs

from agent.config.hostlist import compress
from agent.tools.accept.jobs import stops
from agent.tools.burnin.groups import Figure
from agent.tools.burnin.results import Inventory
from checks import Finding


class Verdict(Struct, kw_only=True):
    summary: str = ""
    findings: list[Finding] = []
    by_node: dict[str, list[Finding]] = {}
    figures: list[Figure] = []
    inventories: dict[str, Inventory] = {}
    soaked_seconds: float = 0.0
    skipped: bool = False

    @property
    def every_finding(self) -> list[Finding]:
        return [*self.findings, *(finding for found in self.by_node.values() for finding in found)]

    def add(self, by_node: Mapping[str, Sequence[Finding]], nodes: Sequence[str]) -> None:
        """What stops all the nodes at once, or lies outside a node, is the group's and blames none of them."""
        everywhere = len(nodes) > 1 and all(any(map(stops, by_node.get(node, ()))) for node in nodes)
        shared: dict[tuple[str, str], dict[str, Finding]] = {}
        for node, found in by_node.items():
            for finding in (finding for finding in found if finding.status != "pass"):
                if stops(finding) and (everywhere or finding.scope == "shared"):
                    shared.setdefault((finding.status, finding.marker), {}).setdefault(node, finding)
                else:
                    _add_once(self.by_node.setdefault(node, []), finding)
        for seen in shared.values():
            first = next(iter(seen.values()))
            _add_once(self.findings, structs.replace(first, detail=f"on {compress(seen)}: {first.detail}"))

    def add_shared(self, findings: Sequence[Finding]) -> None:
        for finding in (finding for finding in findings if finding.status != "pass"):
            _add_once(self.findings, finding)


def _add_once(found: list[Finding], new: Finding) -> None:
    """A warning may come in each of a soak's rounds."""
    if all((old.status, old.marker, old.subject) != (new.status, new.marker, new.subject) for old in found):
        found.append(new)
