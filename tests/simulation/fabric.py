"""Racks on a network, in which collectives take no time and faults are planted.

It shows how the search reasons, not how hardware behaves. docs/collective-search.md lists what it assumes.
"""

import random
from dataclasses import dataclass, field

from agent.tools.collective import planning, topology
from agent.tools.collective.conclusion import sum_up
from agent.tools.collective.model import PATHS, Gpu, Hint, Nic, NodeFacts, Options, Run, TrialResult
from agent.tools.collective.record import Record

RAILS = 4
NIC_GBPS = 96
NVLINK_GBPS = 932
OVER_NICS = ("nics", "rails", "default")
KINDS = ("wrong", "hung", "died", "slow")

TRAY = NodeFacts(
    gpus=tuple(Gpu(f"000{rail}:01:00.0", "NVIDIA GB300", serial=f"165{rail}") for rail in range(RAILS)),
    nics=tuple(Nic(f"mlx5_{rail}", rail, 800) for rail in range(RAILS)),
)


@dataclass
class Fault:
    """It strikes each trial that has one of `nodes`."""

    nodes: set
    kind: str
    paths: tuple = PATHS
    speed: float = 0.5  # what is left, if it is slow
    rail: int | None = None
    uplink: bool = False  # it spares a group that lies wholly within `nodes`
    chance: float = 1
    when: object = None  # a further condition on the trial
    hints: tuple = ()

    def strikes(self, trial, rng):
        if trial.path not in self.paths or self.nodes.isdisjoint(trial.nodes):
            return False
        if (self.uplink and self.nodes.issuperset(trial.nodes)) or (self.when and not self.when(trial)):
            return False
        return self.chance == 1 or rng.random() < self.chance


@dataclass
class Fabric:
    """`sizes` are the racks', each under a leaf of its own. With gloo the nodes have no GPUs."""

    sizes: tuple = (18,) * 16
    racks_in_pod: int = 4
    options: Options = field(default_factory=lambda: Options(message_mib=16384))
    noise: float = 0.05  # the standard deviation of each figure's logarithm
    seed: int = 0

    def __post_init__(self):
        self.rng, self.faults, self.results = random.Random(self.seed), [], []
        numbers = iter(range(1, sum(self.sizes) + 1))
        self.racks = [[f"gpu{next(numbers):03}" for _ in range(size)] for size in self.sizes]
        self.nodes = [node for rack in self.racks for node in rack]
        self.facts = {}
        for at, rack in enumerate(self.racks):
            tray = NodeFacts(gpus=TRAY.gpus, nics=TRAY.nics, clique=f"cluster.{at}")
            self.facts |= dict.fromkeys(rack, NodeFacts() if self.options.backend == "gloo" else tray)
        self.topology = topology.arrange(self.nodes, self.facts, topology.parse(self.topology_conf()))

    def topology_conf(self):
        lines = [f"SwitchName=leaf{at} Nodes={','.join(rack)}" for at, rack in enumerate(self.racks, 1)]
        count = len(self.racks)
        if count <= self.racks_in_pod:
            return "\n".join([*lines, f"SwitchName=spine Switches=leaf[1-{count}]"])
        firsts = range(1, count + 1, self.racks_in_pod)
        for at, first in enumerate(firsts, 1):
            lines.append(
                f"SwitchName=pod{at} Switches=leaf[{first}-{min(count, first + self.racks_in_pod - 1)}]"
            )
        return "\n".join([*lines, f"SwitchName=spine Switches=pod[1-{len(firsts)}]"])

    def plant(self, nodes, kind, **how):
        self.faults.append(Fault({nodes} if isinstance(nodes, str) else set(nodes), kind, **how))
        return self

    def plant_at_random(self, node):
        """Any kind of fault, in the whole node, its NVLink or one NIC. Half of them point at an innocent node."""
        rng = self.rng
        paths, rail = rng.choice(
            [(PATHS, None), (("nvlink", "default"), None), (OVER_NICS, rng.randrange(RAILS))]
        )
        hints = rng.choice([(), (Hint(rng.choice(self.nodes)),)])
        self.plant(node, rng.choice(KINDS), paths=paths, rail=rail, speed=rng.uniform(0.1, 0.6), hints=hints)

    def result_of(self, trial):
        struck = [fault for fault in self.faults if fault.strikes(trial, self.rng)]
        if broken := next((fault for fault in struck if fault.kind != "slow"), None):
            return TrialResult(trial, broken.kind, stage="collective", hints=broken.hints)
        speeds = [
            min((f.speed for f in struck if f.rail in (None, rail)), default=1) for rail in range(RAILS)
        ]
        if trial.path != "rails":  # a ring goes at the pace of its slowest link
            return TrialResult(trial, "completed", busbw_gbps=self._noisy(_healthy_gbps(trial) * min(speeds)))
        rails = {rail: self._noisy(NIC_GBPS * speed) for rail, speed in enumerate(speeds)}
        return TrialResult(trial, "completed", busbw_gbps=min(rails.values()), rail_gbps=rails)

    def _noisy(self, gbps):
        return gbps * self.rng.lognormvariate(0, self.noise)

    def run(self):
        """The conclusion. It follows the plan once, where `next_round` would replay it for each round."""
        record = Record(self.options, self.topology, self.facts)
        plan, results, self.named_in = planning.rounds(record), None, {}
        while True:
            trials = self._send(plan, results)
            for name in [blame.node for blame in record.blames] + [switch.name for switch in record.switches]:
                self.named_in.setdefault(name, record.rounds)
            if not trials:
                return sum_up(record, self.results, Run(), unfinished=False)
            nodes = [node for trial in trials for node in trial.nodes]
            assert len(nodes) == len(set(nodes)), "the groups of a round overlap"
            results = [self.result_of(trial) for trial in trials]
            self.results += results

    @staticmethod
    def _send(plan, results):
        try:
            return plan.send(results)
        except StopIteration:
            return []

    def rounds_to_name(self, name, nodes=None):
        """From the first run that the fault in this node, or in the switch above `nodes`, struck."""
        (fault,) = (fault for fault in self.faults if fault.nodes == set(nodes or [name]))
        first = next(result.trial for result in self.results if fault.strikes(result.trial, self.rng))
        return self.named_in[name] - first.round


def _healthy_gbps(trial):
    nodes = len(trial.nodes)
    if trial.path == "nvlink":
        return NVLINK_GBPS * (0.85 if nodes == 2 else 1)
    if trial.test == "all_reduce":
        return NIC_GBPS * RAILS
    return NIC_GBPS * nodes / (nodes - 1) * (1 - 1 / (nodes * RAILS))


def with_bad_nodes(seed, count):
    """288 nodes. The bad ones are neighbours, in one rack, or anywhere; racks are tested first, or not at all."""
    rng = random.Random(seed)
    scopes = rng.choice([("rack", "pod", "whole")] * 3 + [("pod", "whole")])
    fabric = Fabric(seed=seed, options=Options(message_mib=16384, scopes=scopes))
    start = rng.randrange(len(fabric.nodes) - count)
    among = rng.choice([fabric.nodes[start : start + count], rng.choice(fabric.racks), fabric.nodes])
    bad = sorted(rng.sample(among, count))
    for node in bad:
        fabric.plant_at_random(node)
    return fabric, bad


def with_bad_leaf(seed):
    """288 nodes, and the leaf's name and nodes. All of it is bad, or its uplinks, on one rail or on all."""
    fabric = Fabric(seed=seed)
    rng = fabric.rng
    at = rng.randrange(len(fabric.racks))
    how = {"uplink": rng.random() < 0.5, "rail": rng.choice([None, 2]), "speed": rng.uniform(0.1, 0.6)}
    fabric.plant(fabric.racks[at], rng.choice(KINDS), paths=OVER_NICS, **how)
    return fabric, f"leaf{at + 1}", fabric.racks[at]
