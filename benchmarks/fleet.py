"""A simulated fleet for a month. docs/simulation.md says what is assumed and what is left out."""

import math
import sys
from collections import Counter

from benchmarks.figures import Figure
from tests.simulation import events, rules, troubles
from tests.simulation.fleet import Fleet
from tests.simulation.slurmctld import COMMAND_BYTES, NODE_BYTES
from tests.simulation.timeline import DAY, HOUR, MINUTE

# In 1,000 node-days.
RATES = {
    events.hardware_fault: 5,
    events.blip: 10,
    events.reboot: 2,
    events.agent_crash: 1,
    events.administrators_drain: 1,
    events.pause: 0.5,
    events.administrators_resume: 0.2,
    events.failed_epilog: 0.2,
    events.power_request: 0.1,
    events.switch_outage: 0.05,
}


def simulated_month(size=10_000, days=30):
    small = size // 50
    fleet = Fleet(size - small, small, seed=1, churn=True, resume_down=True)
    fleet.broken = {}
    thousands = size * days / 1000
    for event, rate in RATES.items():
        fleet.timeline.start(events.at_random(fleet, event, rate * size / 1000))
    fleet.timeline.start(events.operator(fleet))
    spans = {}
    fleet.timeline.start(_fleet_wide_events(fleet, days * DAY / 8, spans))
    fleet.run(days * DAY)

    for error in list(fleet.broken.values())[:3]:
        print(error, file=sys.stderr)
    broken = Counter(rule for rule, _ in fleet.broken)
    tally, jobs = fleet.tally, sum(node.started for node in fleet.nodes)
    faults = f"{tally['hardware_fault']:,} faults, {jobs:,} jobs judged"
    yield Figure("Simulated: wrong admits", broken[1], "nodes", 0, detail=faults)
    said = f"{tally['resumed by hand']:,} said why and were resumed by hand"
    yield Figure("Simulated: stranded without saying why", broken[2], "nodes", 0, detail=said)
    yield Figure("Simulated: another rule broken", broken.total() - broken[1] - broken[2], "nodes", 0)
    late = f"{tally['drains for a late link or driver'] / thousands:.2g} more while a link or driver was late"
    healthy = tally["drains of a healthy node"] / thousands
    yield Figure("Simulated: drains of a healthy node", healthy, "in 1,000 node-days", 0.1, detail=late)
    back = fleet.back_at[math.ceil(0.99 * (len(fleet.back_at) + len(fleet.awaited))) - 1]
    yield Figure(
        "Simulated: end of a storage outage until 99% are back", back - spans["storage outage"][1], "s"
    )
    excess = max(referee.longest_excess for referee in fleet.referees.values())
    yield Figure("Simulated: longest time past the guard's limit", excess, "s", rules.TO_SETTLE_SECONDS)
    yield from _load(fleet, spans)


def _fleet_wide_events(fleet, gap, spans):
    licence = troubles.broken("licence")
    stories = {
        "storage outage": (30 * MINUTE, lambda seconds: _timed_outage(fleet, seconds)),
        "storage blip": (20, lambda seconds: events.storage_outage(fleet, seconds)),
        "broken check": (20 * MINUTE, lambda seconds: events.everywhere(fleet, lambda _: licence, seconds)),
        "bad config": (10 * MINUTE, lambda seconds: events.bad_config(fleet, seconds)),
        **{
            f"{mood} controller": (5 * MINUTE, lambda s, mood=mood: events.controller_trouble(fleet, s, mood))
            for mood in ("slow", "frozen", "dead")
        },
    }
    for name, (seconds, story) in stories.items():
        yield gap
        spans[name] = fleet.timeline.now, fleet.timeline.now + seconds
        fleet.timeline.start(story(seconds))


def _timed_outage(fleet, seconds):
    yield from events.storage_outage(fleet, seconds)
    fleet.awaited = {node.name for node in fleet.nodes if node.owner == "us" and not node.troubles}


def _load(fleet, spans):
    """The hourly looks of nodes at rest are not simulated, so their average is added."""
    looks = len(fleet.nodes) / HOUR
    for unit, counts, scale, steady in [
        ("commands/s", fleet.slurm.commands, 1, looks),
        ("MB/s", fleet.slurm.bytes, 1e6, looks * (COMMAND_BYTES + NODE_BYTES)),
    ]:
        mean = (counts.total() / fleet.timeline.now + steady) / scale
        yield Figure("Simulated: load on slurmctld, mean", mean, unit)
        for name in ("storage outage", "broken check", "bad config"):
            start, end = spans[name]
            seconds = [counts[second] + steady for second in range(int(start), int(end) + 10 * MINUTE)]
            minute = max(sum(seconds[at : at + MINUTE]) for at in range(len(seconds))) / MINUTE
            detail = f"{minute / scale:,.1f} over the worst minute"
            yield Figure(f"Simulated: its peak in the {name}", max(seconds) / scale, unit, detail=detail)
        yield Figure("Simulated: its peak in the month", (max(counts.values()) + steady) / scale, unit)
