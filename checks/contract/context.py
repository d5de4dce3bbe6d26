"""What a probe may use. It runs on the agent's event loop: whatever can block goes in a child."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from msgspec import Struct

from checks.contract.children import Child, Outcome, Step

A = TypeVar("A")
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

Reader = Callable[["Context"], Awaitable[T]]


class Paths(Struct, frozen=True):
    procfs: str = "/proc"
    sysfs: str = "/sys"
    kmsg: str = "/dev/kmsg"
    devfs: str = "/dev"


class KernelRecord(NamedTuple):
    """A record of the kernel log. `text` is unescaped, so it can hold newlines."""

    sequence: int
    uptime: float
    text: str


class Digest(Protocol[T_co]):
    """Folds the kernel log into a summary whose size does not grow with the log.

    Records that a program wrote to /dev/kmsg never reach `add`. A digest that wants them defines
    `add_injected`, which is called in the same way.
    """

    def add(self, record: KernelRecord) -> bool:
        """Take in a record, quickly. True voids the check's result and runs it again."""

    def summary(self) -> T_co: ...


class KernelLog(Struct, Generic[T]):
    summary: T
    error: str = ""  # why the log cannot be read
    lost: int = 0  # records overwritten after we began to read, before we saw them
    first_sequence: int = 0  # above 0 when the start of the boot was gone before we began
    saved: bool = False  # from a file, not from this node


class Context(Protocol):
    """Functions run in children are module-level and annotated; argument and result travel as JSON.

    A child's `timeout` is cut to `remaining()`. Its `lease` names the resource that it touches: a probe
    that has the lease is waited for, and if that one is stuck the outcome is `stuck` and nothing starts.
    The timeout runs from the moment that the child has its turn.
    """

    @property
    def name(self) -> str:
        """The check's name in the config."""

    @property
    def named(self) -> bool:
        """By the config or the command. In a shared reader: any of the checks that it serves is."""

    @property
    def paths(self) -> Paths: ...

    @property
    def urgent(self) -> bool:
        """An event started this probe, so a gate may be waiting: leave out what is slow and optional."""

    def remaining(self) -> float:
        """Seconds left for children. Time to stop them and judge is already set aside."""

    async def call(
        self, function: Callable[[Step, A], T], argument: A, *, lease: str = "", timeout: float | None = None
    ) -> Outcome[T]:
        """Run `function(step, argument)` in a child."""

    async def execute(
        self,
        argv: Sequence[str],
        *,
        lease: str = "",
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        keep_bytes: int = 1 << 16,
    ) -> Outcome[Any]:
        """Run a program, with no shell. `env` replaces the environment."""

    async def survey(
        self, function: Callable[[Step, A], T], devices: Mapping[str, A], *, timeout: float | None = None
    ) -> dict[str, Outcome[T]]:
        """Call `function` for each device in one child, until one hangs or crashes; then each apart.

        The keys of `devices` are their leases, such as `nvme:0000:01:00.0`. With none, no child starts.
        """

    async def start(self, function: Callable[[Step, A], T], argument: A) -> Child[T]:
        """Like `call`, without waiting."""

    async def launch(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None) -> Child[Any]:
        """Like `execute`, without waiting, for a program of ours.

        It may write lines of JSON to descriptor 3: `{"step": NAME}`, optionally with `"value"`. Once it
        has named a step, SIGUSR1 asks it for a stack, which `faulthandler` prints to standard error.
        """

    def lease(self, resource: str) -> AbstractAsyncContextManager[None]:
        """Hold a resource, for this probe and the children that it starts meanwhile, or raise `BUSY`."""

    async def shared(self, reader: Reader[T]) -> T:
        """The reader's value, read once for all the checks of this run."""

    def last(self, reader: Reader[T]) -> T | None:
        """The reader's latest value from any run, without waiting."""

    async def kernel_log(self, digest: Callable[[], Digest[T]]) -> KernelLog[T]:
        """The digest of this boot's log up to now. `digest` is called once; the agent keeps feeding it."""

    def watch_mount(self, path: str) -> None:
        """Run again when the mount that holds `path` changes."""

    def watch_devices(self, subsystem: str) -> None:
        """Run again on a udev event of this subsystem."""

    def finished_jobs(self) -> Mapping[str, float]:
        """Recent Slurm jobs whose epilog has run here, with the uptime at which it did."""

    def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
        """Tell a watching operator what is going on; one bar per subject."""

    def checkpoint(self, kind: type[T]) -> T | None:
        """What an interrupted run of this active check saved."""

    async def save_checkpoint(self, value: object) -> None:
        """Store durably. The agent resumes the check after a restart, and drops this with its verdict."""

    async def keep(self, filename: str, content: bytes) -> str:
        """Store evidence in this run's own folder. Gives the path, or "" if it cannot be written."""
