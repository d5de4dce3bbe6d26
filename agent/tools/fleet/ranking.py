"""The nodes that were drained most often for their own hardware, and for which parts."""

import collections
from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.display import local_time
from agent.display.lines import Line
from agent.record.verdict import Event
from agent.text import span
from agent.tools.fleet.folding import Unreachable, unreachable
from agent.tools.fleet.grid import unreachable_lines
from checks import Status, counted


class Part(Struct):
    subject: str
    serial: str
    drains: int
    reasons: dict[str, int]
    last: str


class Ranked(Struct):
    node: str
    drains: int
    last: str
    parts: list[Part]


class Ranking(Struct, kw_only=True):
    schema: int = 1
    since_seconds: float
    status: Status
    nodes: list[Ranked]  # the worst first; only those with a drain
    without_drains: int
    unreachable: list[Unreachable]


def fold(answers: Mapping[str, list[Event] | str], seconds: float) -> Ranking:
    heard = {node: events for node, events in answers.items() if not isinstance(events, str)}
    nodes = [
        Ranked(node, len(events), events[-1].at, _parts(events)) for node, events in heard.items() if events
    ]
    nodes.sort(key=lambda ranked: (ranked.drains, ranked.last), reverse=True)
    silent = unreachable({node: why for node, why in answers.items() if isinstance(why, str)})
    return Ranking(
        since_seconds=seconds,
        status="error" if silent else "pass",
        nodes=nodes,
        without_drains=len(heard) - len(nodes),
        unreachable=silent,
    )


def _parts(events: list[Event]) -> list[Part]:
    """A part that was replaced and its successor are two."""
    drains: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for event in events:
        if about := event.finding:
            drains.setdefault((about.subject, about.serial), []).append(
                (f"{about.code}[{about.reason}]", event.at)
            )
    parts = [
        Part(
            *part, len(its), dict(collections.Counter(marker for marker, _ in its).most_common()), its[-1][1]
        )
        for part, its in drains.items()
    ]
    return sorted(parts, key=lambda part: -part.drains)


def lines(ranking: Ranking) -> Iterator[Line]:
    rows = [("node", "drains", "part", "serial", "last", "for")]
    for ranked in ranking.nodes:
        for at, part in enumerate(ranked.parts):
            reasons = ", ".join(marker if n == 1 else f"{marker} x{n}" for marker, n in part.reasons.items())
            node, drains = ("", "") if at else (ranked.node, str(ranked.drains))
            rows.append(
                (node, drains, part.subject or "-", part.serial or "-", local_time(part.last), reasons)
            )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for at, row in enumerate(rows if ranking.nodes else ()):
        yield [("  ".join(map(str.ljust, row, widths)).rstrip(), "" if at else "bold")]
    yield from unreachable_lines(ranking.unreachable)
    if ranking.nodes or ranking.unreachable:
        yield []
    silent = sum(each.count for each in ranking.unreachable)
    drains = counted(sum(ranked.drains for ranked in ranking.nodes), "hardware drain")
    yield [
        f"{drains} in {span(ranking.since_seconds)}: {counted(len(ranking.nodes), 'node')} with any, "
        f"{ranking.without_drains} with none, ",
        (f"{silent} unreachable", "error" if silent else ""),
    ]
