"""What a report holds. `healthctl report --json` prints it as it is."""

from collections.abc import Iterable

from msgspec import Struct

from agent.tools.burnin.results import Inventory
from checks import Finding, Status


class Cell(Struct):
    """The run of a stage or a test that counts."""

    status: Status
    outlier: bool
    summary: str
    findings: list[Finding]
    figures: dict[str, float]
    folder: str
    started_at: str = ""
    readable: dict[str, str] = {}  # the figures for people, such as {"bus bandwidth": "480 GB/s"}
    left_out: bool = False  # no burn-in chose the stage
    void: bool = False
    runs: int = 0
    earlier_failures: int = 0
    note: str = ""  # such as "run 2; failed once"


class Run(Struct):
    """One burn-in of a node, or one test of a group."""

    started_at: str
    what: str
    status: Status
    job: str | None
    folder: str
    void: bool


class Failure(Struct):
    """One that no longer counts, since a later run has replaced it or it is void."""

    started_at: str
    stage: str
    findings: list[Finding]
    folder: str
    void: bool


class BaseRow(Struct, kw_only=True):
    status: Status = "skip"
    stages: dict[str, Cell] = {}
    findings: list[Finding] = []  # of no stage
    note: str = ""
    runs: list[Run] = []
    earlier_failures: list[Failure] = []

    def troubles(self) -> list[tuple[str, Finding]]:
        """Its findings, each with its stage."""
        staged = [(name, finding) for name, cell in self.stages.items() for finding in cell.findings]
        return [each for each in [*(("", f) for f in self.findings), *staged] if each[1].status != "pass"]


class Row(BaseRow):
    node: str
    rack: str = ""
    swaps: list[str] = []
    inventory: Inventory = Inventory()  # the latest

    @property
    def title(self) -> str:
        return self.node

    def versions(self) -> dict[str, str]:
        """Of its software, and of the firmware of each model of part."""
        firmware: dict[str, set[str]] = {}
        for part in self.inventory.parts:
            if part.firmware:
                firmware.setdefault(f"firmware of {part.model or part.kind}", set()).add(part.firmware)
        software = {name: each for name, each in self.inventory.versions.items() if name != "product_serial"}
        return software | {name: ", ".join(sorted(each)) for name, each in firmware.items()}


class GroupRow(BaseRow):
    """Its status is the worst of its tests and of its nodes."""

    kind: str
    name: str
    nodes: list[str]

    @property
    def title(self) -> str:
        return (
            self.name if self.name.startswith(self.kind) or self.kind == "all" else f"{self.kind} {self.name}"
        )


class Table(Struct, kw_only=True):
    schema: int = 1
    status: Status
    stages: list[str]
    nodes: list[Row]
    not_covered: list[str]  # on at least one node
    tests: list[str] = []  # the columns of `groups`
    groups: list[GroupRow] = []


def columns(names: Iterable[str], rows: Iterable[BaseRow]) -> list[str]:
    """Without the stages that every burn-in left out, as in the report of a retest."""
    chosen = {name for row in rows for name, cell in row.stages.items() if not cell.left_out}
    return [name for name in names if name in chosen]
