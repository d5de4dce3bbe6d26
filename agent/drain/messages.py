"""What the controller is told, and what it asks for."""

from typing import Literal

from msgspec import Struct

from agent.config.schema import SlurmTable
from agent.events.kinds import Event
from agent.gates.policy import Decision
from agent.state.standing import NodeState
from checks import Finding, Status

Move = Literal["leave", "wait", "drain", "reboot", "undrain", "resume"]


class ReadNode(Struct, frozen=True):
    pass


class ReadPeers(Struct, frozen=True):
    """The nodes like this one, for the fleet guard; or its `neighbours`, for a fault that they may share."""

    partitions: tuple[str, ...]
    neighbours: bool = False


class Update(Struct, frozen=True):
    move: Move
    why: str  # for a drain, its reason
    check: str = ""


class Validate(Struct, frozen=True):
    pass


SlurmCall = ReadNode | ReadPeers | Update
Action = SlurmCall | Validate | Event  # an event is to be published


class LookNow(Struct, frozen=True):
    """Read Slurm's state now: the agent has started, or `slurm sync` asks."""


class Hooked(Struct, frozen=True):
    """Slurm has called a hook, which may have given the node's name."""

    name: str = ""


class NodeRead(Struct, frozen=True):
    node: NodeState


class PeersRead(Struct, frozen=True):
    asked: ReadPeers
    nodes: dict[str, NodeState]
    sampled: bool = False  # they stand for a group that is too large to list


class Updated(Struct, frozen=True):
    asked: Update


class CallFailed(Struct, frozen=True):
    asked: SlurmCall
    cause: str
    unknown_node: bool = False


class RebootNotSaved(Struct, frozen=True):
    """Slurm was not asked, since a node that forgot its reboot would reboot for ever."""


class Validated(Struct, frozen=True):
    """The `validate` gate has run, for whoever asked."""

    denial: Finding | None


class JobDenied(Struct, frozen=True):
    at: float  # wall clock


class JobFinished(Struct, frozen=True):
    pass


class Cleared(Struct, frozen=True):
    check: str | None  # None for `clear node`


class Silenced(Struct, frozen=True):
    pass


News = (
    LookNow
    | Hooked
    | NodeRead
    | PeersRead
    | Updated
    | CallFailed
    | RebootNotSaved
    | Validated
    | JobDenied
    | JobFinished
    | Cleared
    | Silenced
)


class CheckState(Struct, frozen=True):
    part: str
    codes: frozenset[str]
    config: int  # a digest
    status: Status | None  # None: a passive check's first result has yet to come
    void: bool = False  # the status is from before an event or a change of config


class Observation(Struct, frozen=True, kw_only=True):
    """The node now, and at most one piece of news."""

    name: str
    slurm: SlurmTable
    enforce: bool
    decision: Decision  # of the prolog gate, without the node's standing
    checks: dict[str, CheckState]  # those that the prolog gate covers
    validate_runs: tuple[str, ...]
    may_call: bool  # Slurm is ours to manage, and no call is in flight
    may_validate: bool  # this process may start `validate`, and has none running
    validating: bool = False
    news: News | None = None

    @property
    def awaits_results(self) -> bool:
        return any(check.status is None for check in self.checks.values())
