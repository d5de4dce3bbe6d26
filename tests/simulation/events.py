"""What happens to a fleet. Each event is a story: a generator that yields the seconds to wait."""

import math

from tests.simulation import troubles
from tests.simulation.rules import TO_RETURN_SECONDS, TO_SEE_OTHERS_SECONDS
from tests.simulation.timeline import DAY, HOUR, MINUTE
from tests.simulation.troubles import LOAD, STORAGE, WRONG_SUMS, XID

SWITCH_PORTS = 8


def between(fleet, least, most):
    """Short times are as likely as long ones, on a scale of ratios."""
    return math.exp(fleet.random.uniform(math.log(least), math.log(most)))


def lasting(node, trouble, seconds):
    node.begin(trouble)
    yield seconds
    node.end(trouble)


# One node.


def hardware_fault(fleet, node):
    story = fleet.random.choices([xid, worn_gpu, passing_fault], [4, 1, 5])[0]
    yield from story(fleet, node)


def xid(fleet, node):
    node.begin(XID)
    if corrupts := fleet.random.random() < 0.2:
        node.begin(WRONG_SUMS)
    yield between(fleet, 5 * MINUTE, 2 * HOUR)
    while XID in node.troubles:
        if fleet.random.random() < 0.2 and node.agent.running and not node.agent.paused:
            node.clear("xid")  # after a reset of the GPU
        else:
            yield from reboot(fleet, node)
        yield HOUR
    if corrupts:
        yield between(fleet, 10 * MINUTE, HOUR)
        node.end(WRONG_SUMS)
        while LOAD in node.referee.unfit:
            if node.agent.running and fleet.random.random() < 0.5:
                node.clear(LOAD)
            elif node.agent.running:
                yield from node.agent.validate()
            yield 5 * MINUTE


def worn_gpu(fleet, node):
    """The node may first come back with a part missing."""
    yield from lasting(node, troubles.WORN_GPU, between(fleet, 30 * MINUTE, 4 * HOUR))
    node.power_cycle(seconds=20 * MINUTE, valid=fleet.random.random() < 0.5)
    yield 40 * MINUTE
    while "INVALID_REG" in node.record.flags:
        node.power_cycle(**fleet.draw_boot())
        yield 10 * MINUTE


def passing_fault(fleet, node):
    trouble = fleet.random.choice([troubles.HEAT, troubles.PORT, troubles.POWER_SUPPLY])
    yield from lasting(node, trouble, between(fleet, 20, 2 * HOUR))


def reboot(fleet, node):
    how = fleet.random.choice(["resume", "resume", "asap", "when idle", "by hand"])
    if how == "by hand":
        node.power_cycle(**fleet.draw_boot())
    else:
        node.scontrol("reboot", asap=how != "when idle", resume=how == "resume")
    yield 0


def blip(fleet, node):
    """One node's check or mount falters, for less than its grace."""
    trouble = fleet.random.choice([STORAGE, troubles.broken(fleet.random.choice(troubles.PASSIVE))])
    yield from lasting(node, trouble, between(fleet, 1, 25 if trouble == STORAGE else 240))


def agent_crash(fleet, node):
    yield from node.crash(between(fleet, 2, 20 * MINUTE))


def administrators_drain(fleet, node):
    node.scontrol(fleet.random.choice(["drain", "drain", "drain", "down"]), "fan 3")
    yield between(fleet, MINUTE, 2 * HOUR)
    node.scontrol("resume")


def administrators_resume(fleet, node):
    """Of a node that we took out, if there is one, whatever it was out for."""
    ours = [other for other in fleet.awake.values() if other.owner == "us" and other.powered]
    fleet.random.choice(ours or [node]).scontrol("resume")
    yield 0


def power_request(fleet, node):
    """It is withdrawn before the node goes off."""
    node.scontrol("power_down_asap")
    yield between(fleet, MINUTE, HOUR)
    node.record.flags.discard("POWER_DOWN")
    node.scontrol("resume")


def failed_epilog(fleet, node):
    node.wake()
    if node.running_jobs:
        node.end_job("Epilog")
    yield 0


def pause(fleet, node):
    if node.agent.running and not node.agent.paused:
        yield from node.pause(between(fleet, MINUTE, HOUR))


def switch_outage(fleet, node):
    first = node.group.index(node.name) // SWITCH_PORTS * SWITCH_PORTS
    seconds = between(fleet, 2 * MINUTE, 20 * MINUTE)
    for name in node.group[first : first + SWITCH_PORTS]:
        fleet.timeline.start(lasting(fleet.by_name[name], troubles.SWITCH, seconds))
    yield 0


# Every node.


def everywhere(fleet, trouble_of, seconds, at_once=False):
    pairs = [(node, trouble_of(node)) for node in fleet.nodes]
    fleet.note(f"{pairs[0][1].cause} of {pairs[0][1].check} for {seconds:.0f} s")
    fleet.disturbed_until = max(fleet.disturbed_until, fleet.timeline.now + seconds + TO_RETURN_SECONDS)
    if pairs[0][1] != STORAGE:
        fleet.timeline.start(fleet.watch_guard(seconds))
    for node, trouble in pairs:
        node.begin(trouble, at_once)
    yield seconds
    for node, trouble in pairs:
        node.end(trouble)


def storage_outage(fleet, seconds=None):
    yield from everywhere(fleet, lambda _: STORAGE, seconds or between(fleet, 3 * MINUTE, HOUR))


def storage_blip(fleet):
    yield from everywhere(fleet, lambda _: STORAGE, between(fleet, 3, 25))


def broken_check(fleet, seconds=None):
    """In the same instant everywhere, as when a large job ends, or at each node's next run."""
    random = fleet.random
    check = random.choice(troubles.PASSIVE)
    errors = [troubles.broken(check, error) for error in troubles.ERRORS]
    seconds = seconds or between(fleet, 10 * MINUTE, HOUR)
    yield from everywhere(fleet, lambda _: random.choice(errors), seconds, random.random() < 0.5)


def bad_config(fleet, seconds=None):
    mistake = fleet.random.choice([troubles.WRONG_PATH, troubles.WRONG_PORT])
    if not any(trouble.cause == "config" for trouble in fleet.nodes[0].troubles):
        yield from everywhere(fleet, lambda _: mistake, seconds or between(fleet, 5 * MINUTE, HOUR))


def controller_trouble(fleet, seconds=None, mood=None):
    if fleet.slurm.mood == "well":
        mood = mood or fleet.random.choice(["slow", "frozen", "dead"])
        fleet.upset_slurm(mood, seconds or between(fleet, 20, 10 * MINUTE))
    yield 0


ON_A_NODE = [
    hardware_fault,
    reboot,
    blip,
    agent_crash,
    administrators_drain,
    administrators_resume,
    power_request,
    failed_epilog,
    pause,
    switch_outage,
]
ON_THE_FLEET = [storage_outage, storage_blip, broken_check, bad_config, controller_trouble]


def at_random(fleet, event, per_day):
    """A story that starts `event` so often, in the whole fleet."""
    while True:
        yield fleet.random.expovariate(per_day / DAY)
        fleet.tally[event.__name__] += 1
        where = [] if event in ON_THE_FLEET else [fleet.random.choice(fleet.nodes)]
        fleet.timeline.start(event(fleet, *where))


def operator(fleet):
    """Does what a healthy node that stays out asks for, but only after rule 2 has had its time."""
    while True:
        yield 10 * MINUTE
        for node in list(fleet.awake.values()):
            standing, referee = node.agent.standing, node.referee
            patience = TO_RETURN_SECONDS if node.owner == "us" else TO_SEE_OTHERS_SECONDS
            if not referee.is_healthy() or referee.quiet_seconds() < patience + 2 * MINUTE:
                continue
            if standing.repeat_offender:
                fleet.tally["repeat offenders"] += 1
                node.clear()
            elif standing.obstacle in ("down", "foreign"):
                fleet.tally["resumed by hand"] += 1
                node.scontrol("resume")
