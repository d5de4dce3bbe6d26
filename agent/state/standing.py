"""The node's standing with Slurm. The drain controller writes it, and the gates read it."""

from typing import Literal

from msgspec import Struct

from agent.clock import Moment
from agent.state import keys
from agent.state.overrides import Overrides
from agent.state.store import Store
from checks import Finding

# What keeps a node out of service though its checks pass.
Obstacle = Literal["", "down", "foreign", "reboot", "power", "registration", "validate"]


class NodeState(Struct, frozen=True):
    """A node as Slurm shows it."""

    flags: frozenset[str]  # the base state among them
    reason: str = ""
    reason_at: float | None = None
    partitions: tuple[str, ...] = ()

    @property
    def is_out(self) -> bool:
        """Slurm 23.11 to 25.11 can keep the reason of a node that has returned, so a reason proves nothing."""
        return not self.flags.isdisjoint(("DRAIN", "DOWN", "FAIL"))


class Fault(Struct, frozen=True):
    """A check's failure that blames this node. It stands until the check has passed."""

    finding: Finding
    of_gpu: bool = False
    needs_validate: bool = False  # once it is gone
    counts: bool = False  # toward REPEAT_OFFENDER
    excusable: bool = False  # the fleet guard may yet find that it is not the node's
    since: Moment | None = None


class Count(Struct, frozen=True):
    """What the fleet guard last found for one cause on one check."""

    check: str
    cause: str  # CHECK_ERROR for all of the runner's errors, else a `CODE[REASON]`
    at: Moment
    tripped: bool
    next_after: float | None = None  # seconds from `at` to the next count; None if none is planned
    out_since: Moment | None = None  # when the node was first seen out for this cause
    sampled: bool = False


class Episode(Struct, frozen=True):
    """From the gate closing until the node is back in service."""

    open_since: float | None = None  # uptime
    markers: tuple[str, ...] = ()  # every `CODE[REASON]` that has denied
    counted: bool = False  # toward REPEAT_OFFENDER
    rebooted: bool = False
    # Someone returned the node while it owed `validate`, so it need not wait afterwards.
    resumed: bool = False


class ProvisionalDrain(Struct, frozen=True):
    """A drain that was counted toward REPEAT_OFFENDER, while neighbours may yet show the same fault."""

    marker: str
    at: Moment
    looks: int = 0
    failed_looks: int = 0
    delay: float = 0.0  # seconds from the fault to the drain


class Standing(Struct, omit_defaults=True):
    """The controller copies this shallowly, so it replaces a container and never changes one."""

    boot_id: str = ""
    name: str = ""  # the node's in Slurm, as a hook gave it
    hooked: bool = False  # Slurm has called one of the hooks

    # Why the node is out, and what it owes.
    faults: dict[str, Fault] = {}
    owes_validate: str = ""  # why; empty if it does not
    validate_denial: Finding | None = None  # of the last try
    paused: bool = False
    episode: Episode | None = None

    # What tells a fault of the hardware from a late start or a config's mistake.
    worked: tuple[str, ...] = ()  # checks that have passed in this boot, with the config that they have now
    configs: dict[str, int] = {}  # a digest of each check's config
    unproven: dict[str, tuple[str, ...] | None] = {}  # changed checks yet to pass: what their first run found
    closed: bool = False  # the gate denied when all checks last had results

    # Drains and reboots, until `healthctl clear node`.
    drains: tuple[Moment, ...] = ()
    doubt: ProvisionalDrain | None = None
    rebooted_for: tuple[str, ...] = ()
    repeat_offender: str = ""

    counts: tuple[Count, ...] = ()

    # Slurm's state of the node, and which reasons are ours.
    seen: NodeState | None = None
    seen_at: float = 0.0  # wall clock, as are `denied_at`
    ours: bool = False  # it is out, and by our doing
    denied_at: tuple[float, ...] = ()  # when jobs were denied since the node last returned
    adopted: str = ""  # Slurm's reason that replaced ours
    outlived: tuple[str, float | None] | None = None  # our reason and its time, left in Slurm after a return
    move: str = "leave"
    why: str = ""
    obstacle: Obstacle = ""
    unreachable: str = ""  # why the last call failed

    # When to act next, by uptime.
    gist: str = ""  # a summary of the gate at the last step; when it changes, Slurm is read again
    look_at: float = 0.0  # a look is a reading of the node's state in Slurm
    look_wait: float = 0.0
    validate_at: float = 0.0
    validate_wait: float = 0.0

    @property
    def is_unfit(self) -> bool:
        """Whether the node has trouble of its own. The fleet guard in `prolog.sh` must then not admit it."""
        return bool(self.faults or self.owes_validate or self.repeat_offender or self.paused)


class _ReleasedEpisode(Struct):
    needs_validate: bool = False
    counted: bool = False
    rebooted: bool = False


class _ReleasedRecord(Struct):
    drains: tuple[Moment, ...] = ()
    rebooted_for: tuple[str, ...] = ()


GUARD_SECONDS = 3600.0  # how long a count serves if Slurm stops answering


class StoredStanding:
    def __init__(self, store: Store, overrides: Overrides, checks: list[str]) -> None:
        self._store = store
        self.current = store.get(keys.STANDING, Standing) or Standing()
        self.validating = False  # the agent is running the `validate` that the node owes
        self._take_over(overrides, checks)

    def save(self, standing: Standing) -> None:
        if standing != self.current:
            self.current = standing
            self._store.put(keys.STANDING, standing)

    def _take_over(self, overrides: Overrides, checks: list[str]) -> None:
        """Release 0.1.0 kept the same facts in three places. It may have run again since our last start."""
        store, standing = self._store, self.current
        episode = store.get(keys.EPISODE, _ReleasedEpisode)
        record = store.get(keys.DRAIN_HISTORY, _ReleasedRecord)
        if not (episode or record or overrides.repeat_offender or overrides.guarded):
            return
        if episode:
            standing.episode = Episode(counted=episode.counted, rebooted=episode.rebooted)
            if episode.needs_validate:
                standing.owes_validate = "a GPU fault, a reboot or a pause"
            store.put(keys.EPISODE, None)
        if record:
            standing.drains += record.drains
            standing.rebooted_for += record.rebooted_for
            store.put(keys.DRAIN_HISTORY, None)
        standing.repeat_offender = overrides.repeat_offender or standing.repeat_offender
        standing.counts += tuple(
            Count(check, cause_of(marker), until.later(-GUARD_SECONDS), True, 0.0)
            for marker, until in overrides.guarded.items()
            for check in checks
        )
        overrides.repeat_offender, overrides.guarded = "", {}
        overrides.save(store)
        store.put(keys.STANDING, standing)


def cause_of(marker: str) -> str:
    """What the fleet guard counts. One broken check times out on one node and is stale or crashes on the next."""
    return "CHECK_ERROR" if marker.startswith("CHECK_ERROR[") else marker
