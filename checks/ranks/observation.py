"""What the probe saw, and how far that says each rank got."""

from typing import Any, ClassVar, Generic, TypeVar

from msgspec import Struct

from checks import Outcome

# Loading libraries and kernels has taken a healthy node most of a minute, and the last process to leave a
# GPU waits for the driver to shut it down.
_SLOW_STAGES = ("", "import", "device", "exit")


class BaseReport(Struct):
    """What a rank says of itself."""

    library: str = ""
    error: str = ""


R = TypeVar("R", bound=BaseReport)


class BaseRank(Struct, Generic[R]):
    """A check's subclass says what its ranks report, and which stages they go through."""

    REPORT: ClassVar[type[Any]]
    STAGES: ClassVar[tuple[str, ...]]  # from "import" to "exit"
    SLOW_STAGES: ClassVar[tuple[str, ...]]  # besides those that are slow in any program
    SOLO_STAGES: ClassVar[tuple[str, ...]]  # in which a rank gets on without its peers

    number: int
    gpu: str  # its PCI address; empty where it is no NVIDIA GPU
    outcome: Outcome[R]
    log: str = ""
    outlived_kill: float = 0.0  # the seconds after SIGKILL at which it was still there

    def __str__(self) -> str:
        return f"rank {self.number} (GPU {self.gpu})" if self.gpu else f"rank {self.number}"

    @property
    def subject(self) -> str:
        return self.gpu or f"rank {self.number}"

    @property
    def report(self) -> R:
        return self.outcome.value or self.REPORT()

    @property
    def steps(self) -> list[str]:
        return [name for name, _ in self.outcome.steps if name != "failed"]

    @property
    def position(self) -> int:
        return len(self.steps)

    @property
    def step(self) -> str:
        return self.steps[-1] if self.steps else ""

    @property
    def stage(self) -> str:
        return self.step.partition(":")[0]

    @property
    def in_slow_step(self) -> bool:
        return self.stage in (*_SLOW_STAGES, *self.SLOW_STAGES)

    @property
    def finished(self) -> bool:
        return self.outcome.end == "done" and self.outcome.exit_code == 0 and self.stage == "exit"

    @property
    def lost(self) -> bool:
        """The agent could not start it or keep watching it, which says nothing about its GPU."""
        outcome = self.outcome
        return outcome.end not in ("done", "timeout") and not (outcome.end == "crashed" and outcome.exit_code)

    @property
    def broke(self) -> bool:
        """It gave up or died, rather than hang."""
        return bool(self.report.error) or not (self.outcome.hung or self.finished)


AnyRank = BaseRank[Any]
K = TypeVar("K", bound=AnyRank)


class Attempt(Struct, Generic[K]):
    ranks: list[K]
    seconds: float = 0.0
    stalled_seconds: float = 0.0  # for which no rank had moved when the attempt ended
    cut_short: bool = False  # the run's budget ended it, before the check's own limits did
    oom_killed: bool = False  # the kernel killed some process for memory meanwhile
    step_seconds: float = 0.0  # for which a rank stays in one step on purpose

    @property
    def finished(self) -> bool:
        return all(rank.finished for rank in self.ranks)


class Inventory(Struct):
    """The node's NVIDIA GPUs, before any rank starts."""

    gpus: dict[str, str] = {}  # each NVIDIA GPU's product name, by address
    mig: list[str] = []
    driver_error: str = ""
    ignored: list[str] = []  # GPUs that are in no other field
    uuids: dict[str, str] = {}  # by address
