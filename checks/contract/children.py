"""What a probe sees of its child processes."""

from typing import Generic, Literal, Protocol, TypeVar

from msgspec import Struct

from checks.contract.findings import CRASHED, NO_RESULT, TIMEOUT, Finding, ProbeError

T = TypeVar("T")

End = Literal[
    "done",  # the function returned, or the program exited with any code
    "raised",
    "crashed",  # died by a signal, or a function exited without returning
    "flooded",
    "timeout",  # stopped at its deadline, or by `Child.stop`
    "stuck",  # never started, since an earlier probe of the resource has not ended
    "unstarted",  # fork or exec failed
    "cut",  # stopped early or never started, for lack of time on our side; it says nothing of the resource
]


class Step(Protocol):
    """A child function's first argument: call it before each thing that could block or crash."""

    def __call__(self, name: str, so_far: object = None) -> None:
        """Name the next step. `so_far` becomes the outcome's value if the function never returns."""


class Diagnosis(Struct, frozen=True):
    """A process as `/proc` showed it. `busy` is the share of one CPU that it used while watched."""

    pid: int
    state: str
    wait_channel: str
    cpu_seconds: float
    busy: float = 0.0
    stack: str = ""

    def __str__(self) -> str:
        waiting = f" in {self.wait_channel}" if self.wait_channel else ""
        return f"pid {self.pid}, state {self.state}{waiting}"


class Outcome(Struct, Generic[T]):
    """How a child ended, as plain data."""

    end: End
    value: T | None = None
    steps: list[tuple[str, float]] = []  # each step in order, with the seconds it took
    seconds: float = 0.0
    error: str = ""
    exit_code: int | None = None  # negative for a signal; None if it never ran or would not die
    stdout: str = ""  # the start of it
    stderr: str = ""  # the end of it
    diagnosis: Diagnosis | None = None
    finding: Finding | None = None  # of a `ProbeError` that the function raised

    @property
    def step(self) -> str:
        """The last step named."""
        return self.steps[-1][0] if self.steps else ""

    @property
    def step_seconds(self) -> float:
        """How long the last step took, or has lasted."""
        if self.end == "stuck":
            return self.seconds
        return self.steps[-1][1] if self.steps else 0.0

    @property
    def hung(self) -> bool:
        return self.end in ("timeout", "stuck")

    def failure(self, subject: str) -> Finding:
        """The `CHECK_ERROR` for a child that did not finish, where the judge has no better reason."""
        if self.finding:
            return self.finding
        probe = f"the probe of {subject}" if subject else "the probe"
        at = f" at {self.step}" if self.step else ""
        process = f" ({self.diagnosis})" if self.diagnosis else ""
        if self.end == "stuck":
            return TIMEOUT(subject, f"{probe} has been stuck{at} for {self.seconds:.0f} s{process}")
        if self.end == "timeout":
            return TIMEOUT(subject, f"{probe} timed out{at} after {self.seconds:.1f} s{process}")
        if self.end == "cut" and self.error:
            return TIMEOUT(subject, f"{probe} never started, since {self.error}{process}")
        if self.end == "cut":
            return TIMEOUT(subject, f"{probe} was cut short{at} after {self.seconds:.1f} s{process}")
        if self.end == "unstarted":
            return NO_RESULT(subject, f"{probe} could not start: {self.error}")
        return CRASHED(subject, f"{probe} broke{at}: {self.error or 'it gave no result'}")

    def result(self, subject: str = "") -> T:
        """The returned value; raises `ProbeError` if there is none."""
        if self.end != "done" or self.value is None:
            raise ProbeError(self.failure(subject))
        return self.value


class Child(Protocol[T]):
    """A running child, for a probe that watches several at once. It is stopped when the probe ends."""

    @property
    def running(self) -> bool: ...

    def outcome(self) -> Outcome[T]:
        """All that is known now; `end` is `timeout` while it runs."""

    async def wait(self, timeout: float) -> bool:
        """Whether it ended within `timeout`. Sends no signal."""

    async def diagnose(self, window: float = 0.03) -> None:
        """Watch it for `window` seconds and ask for its stack, filling the outcome's diagnosis."""

    async def stop(self) -> Outcome[T]:
        """Diagnose it if not yet done, send TERM, then KILL, and stop waiting."""
