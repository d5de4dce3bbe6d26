"""What is known of the nodes, what is run on them, and what is concluded."""

from typing import Literal

from msgspec import Struct

from checks import Finding, Status

Test = Literal["all_reduce", "all_to_all"]
# `nvlink` is multi-node NVLink. `nics` and `rails` have it off; `rails` has a communicator for each rail.
# `default` is whatever the library picks: all that gloo has, and NVLink and NICs together across racks.
Path = Literal["nvlink", "nics", "rails", "default"]
Scope = Literal["rack", "pod", "whole"]
# `error` says nothing about the hardware: a rank could not start, or the data took another path.
Outcome = Literal["completed", "wrong", "hung", "died", "error"]
Verdict = Literal["pass", "slow", "wrong", "hung", "died", "error"]

TESTS: tuple[Test, ...] = ("all_reduce", "all_to_all")
PATHS: tuple[Path, ...] = ("nvlink", "nics", "rails", "default")
SCOPES: tuple[Scope, ...] = ("rack", "pod", "whole")
BROKEN: tuple[Verdict, ...] = ("wrong", "died", "hung")  # the worst first


class Options(Struct, frozen=True, kw_only=True):
    tests: tuple[Test, ...] = TESTS
    paths: tuple[Path, ...] = ()  # none means all that the nodes have
    scopes: tuple[Scope, ...] = SCOPES
    message_mib: int = 256
    min_busbw_gbps: float | None = None
    backend: Literal["nccl", "xccl", "gloo"] = "nccl"  # the library, whether or not PyTorch calls it
    beside_load: bool = False  # other work shares the GPUs, so no published figure holds


class Gpu(Struct, frozen=True, omit_defaults=True):
    address: str
    model: str = ""
    uuid: str = ""
    serial: str = ""


class Nic(Struct, frozen=True, omit_defaults=True):
    name: str
    rail: int | None = None  # the local rank of the GPU that it serves
    gbits: float | None = None  # the port's rate in Gb/s


class NodeFacts(Struct, frozen=True, kw_only=True, omit_defaults=True):
    gpus: tuple[Gpu, ...] = ()  # those that get a rank, in the order of the ranks; none with gloo
    clique: str = ""  # the same text on all nodes that share multi-node NVLink
    nics: tuple[Nic, ...] = ()  # the RDMA NICs that collectives can use
    versions: dict[str, str] = {}  # such as those of the driver, the library and healthctl
    error: str = ""  # why no rank can start here; such a node is left out, and never blamed


class Trial(Struct, frozen=True, kw_only=True):
    """One collective on one group of nodes. The groups of a round are disjoint, and run at once."""

    name: str  # unique in its round
    nodes: tuple[str, ...]
    test: Test
    path: Path
    scope: Scope | Literal["search"]
    round: int = 1


class Hint(Struct, frozen=True, omit_defaults=True):
    """Where the ranks' own evidence points. With the outcome `error`, a node whose rank could not start."""

    node: str
    gpu: str = ""  # its address
    nic: str = ""
    rail: int | None = None
    detail: str = ""


class TrialResult(Struct, frozen=True, omit_defaults=True):
    trial: Trial
    outcome: Outcome
    stage: str = ""
    hang: str = ""  # its class, as in `checks.rules.hangs`
    busbw_gbps: float | None = None  # on the path `rails`, that of the slowest rail
    rail_gbps: dict[int, float] = {}
    hints: tuple[Hint, ...] = ()
    detail: str = ""
    seconds: float = 0.0


class Blame(Struct, frozen=True, kw_only=True):
    node: str
    test: Test
    path: Path
    how: Literal["wrong", "hung", "died", "slow"]
    part: str  # such as `GPU 0000:1b:00.0 (serial 1654)` or `NIC mlx5_2 on rail 2`; empty if unknown
    evidence: list[str]
    finding: Finding


class SwitchBlame(Struct, frozen=True, kw_only=True):
    name: str
    nodes: list[str]  # those below it
    test: Test
    path: Path
    evidence: list[str]
    finding: Finding


class Figure(Struct, frozen=True, kw_only=True):
    """The last word on one test and path in one group."""

    test: Test
    path: Path
    status: Status
    outcome: Outcome | Literal["slow", "not run"]
    nodes: int = 0  # how many took part
    busbw_gbps: float | None = None
    rail_gbps: dict[int, float] = {}
    like_gbps: float | None = None  # what like groups reached
    published_gbps: float | None = None


class Row(Struct, frozen=True, kw_only=True):
    scope: Scope
    name: str
    nodes: list[str]
    status: Status
    size: int = 0  # how many nodes it has when it is whole; 0 if unknown
    without: list[str] = []  # the nodes that had to be left out
    figures: list[Figure] = []
    findings: list[Finding] = []  # those of the conclusion that concern this group


class Run(Struct, frozen=True, kw_only=True):
    """What only the command can know."""

    job: str | None = None
    started_at: str = ""
    finished_at: str = ""
    stopped: str = ""  # why it ended early


class Conclusion(Struct, frozen=True, kw_only=True):
    """What `--json` prints. It holds all that a report needs."""

    schema: Literal[1] = 1
    kind: Literal["collective"] = "collective"
    status: Status
    blamed: list[str]
    passed: list[str]  # nodes that are not blamed, and passed all that was asked of them
    unproven: list[str]  # the rest
    blames: list[Blame] = []
    switches: list[SwitchBlame] = []
    rows: list[Row] = []
    findings: list[Finding] = []  # all of them, the worst first
    notes: list[str] = []
    next_steps: list[str] = []
    run: Run = Run()
    rounds: int = 0
    options: Options = Options()
    topology: str = ""  # where it was read
    versions: dict[str, list[str]] = {}  # each version that some node has
    nodes: dict[str, NodeFacts] = {}
    results: list[TrialResult] = []
