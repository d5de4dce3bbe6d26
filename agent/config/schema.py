"""The config's tables, typed."""

import os
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from agent.config.files import split_address, user_runtime_folder
from checks import AbsolutePath, BaseSettings, Check, Paths, Seconds, Status
from checks.contract.programs import require_command
from checks.contract.settings import PciAddress

PROLOG, VALIDATE = "prolog", "validate"  # the gates that every config has

Duration = Annotated[float, Meta(ge=0, le=366 * 86400)]


class AgentTable(BaseSettings, frozen=True):
    preset: str | None = None
    listen: str = "127.0.0.1:19400"
    interval_seconds: Seconds = 30
    budget_seconds: Seconds = 15
    per_check_timeout_seconds: Seconds = 12
    autodetect: bool = True
    enforce: bool = True
    tls_cert_file: AbsolutePath | None = None
    tls_key_file: AbsolutePath | None = None
    token_file: AbsolutePath | None = None
    ignore_gpus: tuple[PciAddress, ...] = ()

    def __post_init__(self) -> None:
        if self.listen:
            split_address(self.listen)
        if bool(self.tls_cert_file) != bool(self.tls_key_file):
            raise ValueError("tls_cert_file and tls_key_file go together; set both or neither")


class PathsTable(BaseSettings, frozen=True):
    socket: AbsolutePath
    state_dir: AbsolutePath
    procfs: AbsolutePath = "/proc"
    sysfs: AbsolutePath = "/sys"
    kmsg: AbsolutePath = "/dev/kmsg"
    devfs: AbsolutePath = "/dev"

    def __post_init__(self) -> None:
        if len(os.fsencode(self.socket)) > 107:
            raise ValueError("socket is longer than the 107 bytes that a Unix socket's path may have")

    @property
    def runtime(self) -> str:
        """The folder of leases: beside the socket, unless this user cannot write there."""
        folder = existing = os.path.dirname(self.socket)
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        return folder if os.geteuid() == 0 or os.access(existing, os.W_OK) else user_runtime_folder()

    def for_checks(self) -> Paths:
        return Paths(*(os.path.normpath(path) for path in (self.procfs, self.sysfs, self.kmsg, self.devfs)))


class CheckTable(BaseSettings, frozen=True):
    """The keys that every check takes, beside its own settings."""

    type: str | None = None
    enabled: bool = True
    enforce: bool = True
    required: bool = False
    interval_seconds: Seconds | None = None
    timeout_seconds: Seconds | None = None
    severity: dict[str, Status] = {}
    after_job: bool | None = None  # None: as the check declares


class GateTable(BaseSettings, frozen=True):
    checks: tuple[str, ...] | None = None  # None: all
    run: tuple[str, ...] = ()
    budget_seconds: Seconds = 15
    max_age_seconds: Duration = 90  # 0: every check runs afresh
    error_grace_seconds: Duration = 300
    shared_grace_seconds: Duration = 60

    @property
    def afresh(self) -> bool:
        """Every request runs the checks again, as for `validate`. The fleet guard does not apply to such a gate."""
        return self.max_age_seconds == 0


class SlurmTable(BaseSettings, frozen=True):
    manage: bool = False
    node: str | None = None
    bin_dir: AbsolutePath | None = None
    conf: AbsolutePath | None = None
    timeout_seconds: Seconds = 15
    undrain_after_seconds: Duration = 120
    resume_down: bool = False
    reboot: bool = False
    max_drains: Annotated[int, Meta(ge=1)] = 3
    drain_window_seconds: Seconds = 86400
    max_drained_fraction: Annotated[float, Meta(gt=0, le=1)] = 0.25
    min_drained_nodes: Annotated[int, Meta(ge=1)] = 3
    guard_among: Literal["partitions", "cluster"] = "partitions"
    guard_codes: tuple[str, ...] = ()

    def node_name(self, from_hook: str = "") -> str:
        return (
            self.node
            or os.environ.get("SLURMD_NODENAME")
            or from_hook
            or os.uname().nodename.partition(".")[0]
        )


Notified = Literal["failure", "warning", "error", "gone", "denial", "drain", "return", "reboot", "operator"]


class NotifyTable(BaseSettings, frozen=True):
    command: tuple[str, ...] = ()
    events: tuple[Notified, ...] = ("failure", "drain", "return")
    timeout_seconds: Seconds = 30
    max_per_minute: Annotated[int, Meta(ge=1, le=600)] = 10

    def __post_init__(self) -> None:
        if self.command:
            require_command(self.command)


class Spec(Struct, frozen=True):
    """One check, ready to run."""

    name: str
    type: str
    check: Check[Any, Any, Any]
    settings: Any
    named: bool
    enforce: bool
    required: bool
    severity: dict[str, Status]
    interval_seconds: float | None  # None for an active check that does not repeat
    timeout_seconds: float
    plugin: str = ""  # the entry point of a third-party check, whose code only children import
    unloadable: bool = (
        False  # a plugin that could not be imported, so that it is not even known if it is active
    )
    in_every_gate: bool = True  # that lists no checks

    ignored: tuple[str, ...] = ()  # subjects whose findings count for nothing

    @property
    def key(self) -> str:
        """Its name in stored state, which a check of another type must not inherit."""
        return f"{self.type}.{self.name}"


class Source(Struct, frozen=True):
    """What is known of a config's files beyond their meaning here. The last good config has none of it."""

    digest: str = ""  # of all files, so that nodes can be compared
    left_out: tuple[str, ...] = ()  # the files that are only for other nodes
    choice: str = ""  # what `preset = "auto"` picked, and why


class Config(Struct, frozen=True):
    agent: AgentTable
    paths: PathsTable
    slurm: SlurmTable
    checks: dict[str, Spec]
    gates: dict[str, GateTable]
    documents: list[tuple[str, dict[str, Any]]]
    source: Source = Source()
    notify: NotifyTable = NotifyTable()

    def passive(self) -> list[Spec]:
        return [spec for spec in self.checks.values() if not spec.check.active]

    def covered_by(self, gate: GateTable) -> list[Spec]:
        unlisted = [name for name, spec in self.checks.items() if spec.in_every_gate]
        names = {*(unlisted if gate.checks is None else gate.checks), *gate.run}
        return [spec for spec in self.checks.values() if spec.name in names]
