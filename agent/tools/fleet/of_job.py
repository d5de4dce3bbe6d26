"""Was it the hardware? What the history of each of a job's nodes says of it."""

from collections.abc import Collection, Iterator, Mapping

from msgspec import Struct

from agent.config.hostlist import compress
from agent.display import local_time
from agent.display.lines import Line
from agent.record import verdict
from agent.record.verdict import VERDICTS, Event
from agent.tools.fleet.folding import Unreachable, unreachable
from agent.tools.fleet.grid import unreachable_lines
from checks import Status, counted

_SHOWN = 20


class Hit(Struct):
    """One thing that happened under the job, on each of these nodes."""

    nodes: str
    count: int
    event: Event  # the first
    example: str  # the node whose event that is


class Group(Struct):
    verdict: str
    nodes: str
    count: int


class JobOverview(Struct, kw_only=True):
    schema: int = 1
    job: str
    status: Status
    verdict: str
    running: bool
    groups: list[Group]  # the worst first
    hits: list[Hit]  # the worst first, then the earliest, since a cause comes before its effects
    unreachable: list[Unreachable]


def fold(job: str, answers: Mapping[str, list[Event] | str], its_nodes: Collection[str]) -> JobOverview:
    """Slurm says that it ran on `its_nodes`. Any other node had a part in it only if it has a record of it."""
    judged = {
        node: verdict.judge(events)
        for node, events in answers.items()
        if not isinstance(events, str) and (events or node in its_nodes)
    }
    groups = [
        Group(name, compress(nodes), len(nodes))
        for name in VERDICTS
        if (nodes := [node for node, each in judged.items() if each.verdict == name])
    ]
    alike: dict[tuple[object, ...], dict[str, Event]] = {}
    ordered = ((node, event) for node, each in judged.items() for event in each.events)
    for node, event in sorted(ordered, key=lambda pair: (verdict.rank(pair[1]), pair[1].at)):
        about = event.finding and (
            event.finding.status,
            event.finding.code,
            event.finding.reason,
            event.finding.subject,
        )
        alike.setdefault((event.status == "deny", event.check, about), {}).setdefault(node, event)
    hits = [Hit(compress(on), len(on), next(iter(on.values())), next(iter(on))) for on in alike.values()]
    silent = unreachable({node: why for node, why in answers.items() if isinstance(why, str)})
    found = {group.verdict for group in groups} | ({"unknown"} if silent or not groups else set())
    worst = next(name for name in VERDICTS if name in found)
    return JobOverview(
        job=job,
        status=VERDICTS[worst][0],
        verdict=worst,
        running=any(each.running for each in judged.values()),
        groups=groups,
        hits=hits,
        unreachable=silent,
    )


def lines(overview: JobOverview) -> Iterator[Line]:
    for hit in overview.hits[:_SHOWN]:
        yield from _hit(hit, overview.job)
    if len(overview.hits) > _SHOWN:
        yield [f"and {len(overview.hits) - _SHOWN} more, which --json gives"]
    yield from unreachable_lines(overview.unreachable)
    if overview.hits or overview.unreachable:
        yield []
    for group in overview.groups:
        yield [
            (f"{group.verdict:10}", VERDICTS[group.verdict][0]),
            (group.nodes, "bold"),
            f": {VERDICTS[group.verdict][1]}",
        ]
    yield [f"job {overview.job}: ", (overview.verdict.upper(), overview.status), _conclusion(overview)]


def _hit(hit: Hit, job: str) -> Iterator[Line]:
    event = hit.event
    status = event.finding.status if event.finding else event.status
    when = f"at {local_time(event.at)}"
    if event.kind == "gate":
        when = f"{'denied' if event.status == 'deny' else 'admitted despite it'} {when}"
    elif job in event.ended_jobs:
        when += ", just after the job ended"
    remarks = [counted(hit.count, "node"), when]
    yield [
        (f"{status.upper()} ", status),
        (hit.nodes, "bold"),
        f" {event.check or 'job'} ({', '.join(remarks)})",
    ]
    yield ["  ", (event.text, status), (f" (as on {hit.example})" if hit.count > 1 else "", "dim")]


def _conclusion(overview: JobOverview) -> str:
    still = "; it is still running" if overview.running else ""
    if overview.verdict == "clean":
        return f" on {counted(overview.groups[0].count, 'node')}{still}"
    if overview.verdict != "unknown":
        return f" on {overview.groups[0].nodes}{still}"
    if overview.groups:
        return f": not every node can tell{still}"
    return ": no node that answered has a record of it"
