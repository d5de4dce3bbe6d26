"""Nodes whose config, agent or driver is not the one that most nodes have."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.config.hostlist import compress
from agent.display.lines import Line
from checks import counted

_TITLES = {"config": "config", "healthctl": "agent", "nvidia_driver": "NVIDIA driver"}
_MOST_SHOWN = 5  # of one kind; JSON has all


class Drift(Struct):
    what: str  # a key of a report's `versions`
    nodes: str
    count: int
    version: str
    usual: str
    usual_count: int


def find(versions: Mapping[str, Mapping[str, str]]) -> list[Drift]:
    """From each node's `versions`. A node with no driver is not compared in that."""
    found = []
    for what in _TITLES:
        groups: dict[str, list[str]] = {}
        for node, its in versions.items():
            # An agent from before reports had versions differs by that alone.
            if version := its.get(what, "older" if what == "healthctl" else ""):
                groups.setdefault(version, []).append(node)
        ranked = sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))
        for version, nodes in ranked[1:]:
            found.append(Drift(what, compress(nodes), len(nodes), version, ranked[0][0], len(ranked[0][1])))
    return found


def lines(found: list[Drift]) -> Iterator[Line]:
    for what, title in _TITLES.items():
        drifts = [drift for drift in found if drift.what == what]
        for drift in drifts[:_MOST_SHOWN]:
            usual = f"{drift.usual} on {counted(drift.usual_count, 'other node')}"
            yield [("DIFFERS ", "warn"), (drift.nodes, "bold"), f": {title} {drift.version}, against {usual}"]
        if more := sum(drift.count for drift in drifts[_MOST_SHOWN:]):
            yield [("DIFFERS ", "warn"), f"{counted(more, 'more node')} in the {title}; --json lists them"]
