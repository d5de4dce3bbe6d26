"""What the probe saw."""

from msgspec import Struct

from checks.ranks.observation import Attempt, BaseRank, BaseReport, Inventory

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


class Mismatch(Struct):
    position: int
    found: str  # as text, since JSON has no NaN
    expected: str
    absent: int | None = None  # the rank whose share is exactly what the sum lacks
    senders: list[int] = []  # in an all_to_all, the first few ranks whose chunks were wrong


class Report(BaseReport):
    seconds: float = 0.0  # of one timed all_reduce
    first_read: Mismatch | None = None
    second_read: Mismatch | None = None
    source: Mismatch | None = None


class Rank(BaseRank[Report]):
    REPORT = Report
    STAGES = STAGES
    SLOW_STAGES = ("process_group",)
    SOLO_STAGES = ("tensor",)

    @property
    def in_slow_step(self) -> bool:
        return super().in_slow_step or "first all_" in self.step


def verified(attempt: Attempt[Rank]) -> bool:
    return attempt.finished and not any(r.report.first_read or r.report.second_read for r in attempt.ranks)


class Observation(Inventory):
    attempts: list[Attempt[Rank]] = []  # a second one follows a first that was too slow
