"""Nodes, their slurmctld and the referees, on one clock."""

import copy
import random
from collections import Counter, deque

from agent.config.schema import SlurmTable
from tests.simulation.node import Node
from tests.simulation.rules import WATCH_SECONDS, GroupReferee
from tests.simulation.slurmctld import Slurmctld
from tests.simulation.timeline import HOUR, MINUTE, Timeline
from tests.simulation.troubles import LATE_DRIVER, LATE_LINK, PASSIVE


class Group(list):
    """The names of a partition's nodes, found without a search."""

    def __init__(self, name, size):
        super().__init__(f"{name}{number:05}" for number in range(size))
        self.name, self._places = name, {member: place for place, member in enumerate(self)}

    def __contains__(self, member):
        return member in self._places

    def index(self, member):
        return self._places[member]


class Fleet:
    """`sizes` are those of the partitions. With `churn`, jobs come and go. `slurm` are keys of `[slurm]`."""

    EPOCH = 1_800_000_000.0

    def __init__(self, *sizes, seed=0, version="24.11", return_to_service=0, churn=False, **slurm):
        self.seed, self.version, self.return_to_service, self.churn = seed, version, return_to_service, churn
        self.timeline, self.random = Timeline(), random.Random(seed)
        self.table, self.slurm = SlurmTable(manage=True, **slurm), Slurmctld(self.timeline, self.random)
        self.trace, self.tally, self.steps = deque(maxlen=6), Counter(), 0
        self.broken = None  # a dict here collects each node's broken rules, which otherwise end the run
        self.disturbed_until = 0.0  # by a fleet-wide event
        self.awaited, self.back_at = set(), []  # nodes whose return is timed
        self.groups = [Group(chr(ord("a") + number), size) for number, size in enumerate(sizes)]
        self.referees = {group.name: GroupReferee(self, group) for group in self.groups}
        self.nodes = [Node(self, name, group) for group in self.groups for name in group]
        self.by_name = {node.name: node for node in self.nodes}
        self.awake = dict(self.by_name)
        self._start_at_rest()
        self.timeline.start(self._sweep())

    def _start_at_rest(self):
        """One agent really starts. The others take its standing, with hourly looks of their own."""
        first = self.nodes[0]
        first.agent.start()
        self.timeline.run(10)
        for node in self.nodes:
            if node is not first:
                node.agent.probe(PASSIVE)
                node.agent.standing, node.agent.running = copy.copy(first.agent.standing), True
                node.agent.standing.look_at = node.agent.now().uptime + self.random.uniform(0, HOUR)
            node.rest()

    def wall(self):
        return self.EPOCH + self.timeline.now

    def run(self, seconds):
        self.timeline.run(seconds)

    def note(self, what):
        self.trace.append((self.timeline.now, f"FLEET: {what}"))

    def note_broken(self, error):
        if self.broken is None:
            raise error
        self.broken.setdefault((error.rule, error.node), error)

    def note_service(self, node):
        if node.name in self.awaited and not node.record.is_out:
            self.awaited.remove(node.name)
            self.back_at.append(self.timeline.now)

    def upset_slurm(self, mood, seconds):
        self.note(f"slurmctld is {mood} for {seconds:.0f} s")
        self.slurm.suffer(mood, seconds)
        for node in self.nodes:
            if node.name not in self.awake and node.next_hourly_look() < seconds:
                node.wake(seconds)

    def draw_boot(self):
        late = [trouble for trouble in (LATE_LINK, LATE_DRIVER) if self.random.random() < 0.25]
        return {
            "seconds": self.random.uniform(120, 420),
            "late": late,
            "late_seconds": self.random.uniform(3, 60),
        }

    def watch_guard(self, seconds):
        """A story: judge rule 3 while a cause that it limits lasts."""
        for _ in range(int(seconds // WATCH_SECONDS)):
            yield WATCH_SECONDS
            for name, referee in self.referees.items():
                referee.check([n for n in self.awake.values() if n.owner == "us" and n.group.name == name])
        for referee in self.referees.values():
            referee.check([])

    def _sweep(self):
        """A rule can also be broken by a step that never comes."""
        while True:
            yield MINUTE
            for node in list(self.awake.values()):
                node.referee.check()
                if node.referee.is_at_rest():
                    node.rest()
