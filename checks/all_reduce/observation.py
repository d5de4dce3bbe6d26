"""What the probe saw, and how far that says each rank got."""

from msgspec import Struct

from checks import Outcome

STAGES = (
    "import",
    "device",
    "process_group",
    "tensor",
    "pre_collective",
    "collective",
    "verification",
    "teardown",
    "exit",
)
# Loading libraries and kernels has taken a healthy node most of a minute, and the last process to leave a
# GPU waits for the driver to shut it down.
_SLOW_STAGES = ("", "import", "device", "process_group", "exit")


class Mismatch(Struct):
    position: int
    found: str  # as text, since JSON has no NaN
    expected: str
    absent: int | None = None  # the rank whose share is exactly what the sum lacks


class Report(Struct):
    """What a rank says of itself."""

    library: str = ""
    error: str = ""
    seconds: float = 0.0  # of one timed all_reduce
    first_read: Mismatch | None = None
    second_read: Mismatch | None = None
    source: Mismatch | None = None


class Rank(Struct):
    number: int
    gpu: str  # its PCI address; empty where it is no NVIDIA GPU
    outcome: Outcome[Report]
    log: str = ""
    outlived_kill: float = 0.0  # the seconds after SIGKILL at which it was still there

    def __str__(self) -> str:
        return f"rank {self.number} (GPU {self.gpu})" if self.gpu else f"rank {self.number}"

    @property
    def subject(self) -> str:
        return self.gpu or f"rank {self.number}"

    @property
    def report(self) -> Report:
        return self.outcome.value or Report()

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
        return self.stage in _SLOW_STAGES or "first all_reduce" in self.step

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


class Attempt(Struct):
    ranks: list[Rank]
    seconds: float = 0.0
    stalled_seconds: float = 0.0  # for which no rank had moved when the attempt ended
    cut_short: bool = False  # the run's budget ended it, before the check's own limits did
    oom_killed: bool = False  # the kernel killed some process for memory meanwhile

    @property
    def finished(self) -> bool:
        return all(rank.finished for rank in self.ranks)

    @property
    def verified(self) -> bool:
        return self.finished and not any(r.report.first_read or r.report.second_read for r in self.ranks)


class Observation(Struct):
    gpus: dict[str, str] = {}  # each NVIDIA GPU's product name, by address
    mig: list[str] = []
    driver_error: str = ""
    attempts: list[Attempt] = []  # a second one follows a first that was too slow
    ignored: list[str] = []  # GPUs that are in no other field
    uuids: dict[str, str] = {}  # by address
