"""What the probe saw."""

from collections.abc import Callable, Hashable, Iterable

from msgspec import Struct

from checks.compute.matrices import KNOWN
from checks.ranks.observation import Attempt, BaseRank, BaseReport, Inventory


class Element(Struct, frozen=True):
    position: int
    found: str  # as text, since JSON has no NaN
    expected: str


class Tally(Struct, omit_defaults=True):
    """One rank's products of one data set in one type."""

    kind: str
    data_set: str
    products: int
    wrong: int  # those that differed from the known answer, or else from the rank's first product
    first: Element | None = None  # of the first wrong one, if the host found it too
    digest: str = ""  # of the first product, where there is no known answer
    tflops: float = 0.0  # in the last round

    def __str__(self) -> str:
        return self.kind.upper() if self.known else f"{self.kind.upper()} ({self.data_set})"

    @property
    def known(self) -> bool:
        return self.data_set == KNOWN


class Report(BaseReport):
    model: str = ""
    near: bool = True  # it ran on the CPUs next to its GPU, or all are equally near
    lacking: dict[str, str] = {}  # data types, each with the reason
    tallies: list[Tally] = []
    gbps: dict[str, float] = {}  # memory, to_host and to_gpu


class Rank(BaseRank[Report]):
    REPORT = Report
    STAGES = ("import", "device", "setup", "load", "bandwidth", "teardown", "exit")
    SLOW_STAGES = ("setup",)
    SOLO_STAGES = ("setup", "load")


class Conditions(Struct, omit_defaults=True):
    """What NVML said of a GPU while the ranks ran."""

    power_limit_milliwatts: int | None = None
    clock_events: int = 0  # all that were seen
    processes: int = 0  # the most at one time
    slot: tuple[int | None, int | None] = (None, None)  # the greatest PCIe generation and width


class Run(Struct):
    attempt: Attempt[Rank]
    conditions: dict[str, Conditions] = {}  # by address


class Checkpoint(Struct):
    attempt: Attempt[Rank]
    uuids: dict[str, str]


class Observation(Inventory):
    runs: list[Run] = []  # a second one follows a first in which a GPU was far too slow
    interrupted: Attempt[Rank] | None = None  # an earlier run that found a mismatch, then gave way to a job


def grouped(ranks: Iterable[Rank], trait: Callable[[Rank], Hashable]) -> list[list[Rank]]:
    groups: dict[Hashable, list[Rank]] = {}
    for rank in ranks:
        groups.setdefault(trait(rank), []).append(rank)
    return list(groups.values())


def by_model(ranks: Iterable[Rank]) -> list[list[Rank]]:
    return grouped(ranks, lambda rank: rank.report.model)
