"""What an acceptance leaves beside its nodes' burn-ins: its racks and pods, and their results."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from agent.tools.burnin.results import Inventory
from checks import Finding, Status

ACCEPTANCE_FILE = "acceptance.json"
GROUP_FILE = "group.json"

Kind = Literal["node", "rack", "pod", "all"]


class Group(Struct, frozen=True):
    kind: Kind
    name: str
    nodes: list[str]


class Figure(Struct, frozen=True):
    name: str
    value: float
    unit: str = ""


class GroupResult(Struct, frozen=True, kw_only=True):
    """One test that ran on the nodes of a group together."""

    schema: Literal[1] = 1
    test: str  # collective, nvloom, soak, or the name of a site's check
    group: Group  # with the nodes that took part
    job: str | None
    started: float
    started_at: str
    finished_at: str | None  # None while it runs, and if it was killed
    status: Status  # the worst of all its findings; `skip` if the test is not installed
    summary: str = ""
    findings: list[Finding] = []  # those that name no node
    by_node: dict[str, list[Finding]] = {}
    figures: list[Figure] = []
    soaked_seconds: float = 0.0  # in the rounds of a soak that passed
    passed: list[str] = []  # nodes that passed, even if the group did not
    inventories: dict[str, Inventory] = {}  # by node, if the test saw its parts


class Acceptance(Struct, kw_only=True):
    schema: Literal[1] = 1
    id: str
    nodes: list[str]
    groups: Annotated[list[Group], Meta(min_length=1)]  # racks, then pods, then the whole
    tests: list[str] = []  # those across nodes that each node must have a result of
    notes: dict[str, list[Finding]] = {}  # why a node is not through yet
