"""Which tests an acceptance has, in which order, and on which groups of nodes."""

from collections.abc import Sequence
from typing import Literal, cast

from msgspec import Struct

from agent.config.schema import Config
from agent.tools.burnin.groups import Group, Kind
from agent.tools.burnin.plan import across_nodes
from agent.tools.collective.topology import Topology

Phase = Literal["nodes", "racks", "pods", "soak", "workloads"]
Program = Literal["burnin", "collective", "nvloom", "soak", "command", "storage_bench"]

_OWN_NAMES = ("burnin", "collective", "nvloom", "soak")


class Test(Struct, frozen=True):
    phase: Phase
    program: Program
    check: str = ""  # the name of a site's workload in the config

    @property
    def name(self) -> str:
        return f"site_{self.check}" if self.check in _OWN_NAMES else self.check or self.program

    def __str__(self) -> str:
        return f"the {self.phase}' collective" if self.program == "collective" else self.name


class Step(Struct, frozen=True):
    test: Test
    groups: list[Group]
    seconds: float = 0.0  # how long a burn-in or a soak is asked to last, or a workload may take
    scopes: str = ""  # of a collective

    @property
    def needs_partners(self) -> bool:
        return self.test.program in ("collective", "nvloom")

    @property
    def in_one_job(self) -> bool:
        """A collective tests its groups at once by itself, and compares each with its like."""
        return self.test.program == "collective"


def workload(check: str) -> Test:
    """One that is known by its name alone."""
    return Test("workloads", "command", check)


def groups_of(topology: Topology, nodes: Sequence[str]) -> list[Group]:
    racks = [Group("rack", rack.name, [*rack.nodes]) for rack in topology.racks]
    pods = [Group("pod", pod.name, [*pod.nodes]) for pod in topology.pods]
    placed = {node for pod in pods for node in pod.nodes}
    if pods and (rest := [node for node in nodes if node not in placed]):
        pods.append(Group("pod", "unplaced", rest))
    return [*racks, *pods, Group("all", "all", [*nodes])]


def plan(groups: Sequence[Group], config: Config, burnin_seconds: float, soak_seconds: float) -> list[Step]:
    def of(kind: Kind) -> list[Group]:
        return [group for group in groups if group.kind == kind] or [groups[-1]]

    racks, whole = of("rack"), of("all")
    several = len(racks) > 1
    return [
        Step(
            Test("nodes", "burnin"), [Group("node", node, [node]) for node in whole[0].nodes], burnin_seconds
        ),
        # What looks like one rack from here may be several NVLink cliques, which only the job can see.
        Step(Test("racks", "collective"), racks, scopes="rack" if several else "rack,pod,whole"),
        Step(Test("racks", "nvloom"), racks),
        *([Step(Test("pods", "collective"), whole, scopes="pod,whole")] if several else []),
        Step(Test("soak", "soak"), whole, soak_seconds),
        *(
            Step(
                Test("workloads", cast(Program, spec.type), spec.name),
                of(spec.settings.across),
                spec.timeout_seconds,
            )
            for spec in across_nodes(config)
        ),
    ]
