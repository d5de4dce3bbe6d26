"""The children of one probe: started under leases and its deadline, and gone when it ends."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Raw

from agent.children.child import RunningChild
from agent.children.launcher import Launcher
from agent.children.leases import Holder, Lease, Leases, Note
from agent.children.protocol import Work
from checks import BUSY, MISCONFIGURED, Child, Outcome, ProbeError, Step
from checks.contract.judging import encode
from checks.readers.processes import inspect

A = TypeVar("A")
T = TypeVar("T")

_RESERVE_SECONDS = 0.5  # of a check's time, for stopping children and judging
_STOPPING_SECONDS = 0.3  # a lease outlasts its child's deadline by this much before it counts as stuck
_LEAST_USEFUL_SECONDS = 0.1
_SURVEY_SIZE = 128  # devices to a child; one message can pass only so many leases


class ChildGroup:
    """Implements the half of `checks.Context` that starts children. Without `leases`, none is taken."""

    def __init__(
        self, launcher: Launcher, leases: Leases | None, name: str, job: str | None, deadline: float
    ) -> None:
        self.name, self.job, self.deadline = name, job, deadline
        self._launcher, self._leases = launcher, leases
        self._cutoff = deadline - min(_RESERVE_SECONDS, (deadline - time.monotonic()) / 4)
        self._children: list[RunningChild[Any]] = []
        self._held: dict[str, Lease] = {}
        self._closed = False
        self.on_value: Callable[[Any], None] | None = None  # hears of each value that a child sends

    def remaining(self) -> float:
        return 0.0 if self._closed else max(0.0, self._cutoff - time.monotonic())

    async def call(
        self, function: Callable[[Step, A], T], argument: A, *, lease: str = "", timeout: float | None = None
    ) -> Outcome[T]:
        return await self._run(RunningChild(function, _work(function, [argument])), lease, self._end(timeout))

    async def execute(
        self,
        argv: Sequence[str],
        *,
        lease: str = "",
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        keep_bytes: int = 1 << 16,
    ) -> Outcome[Any]:
        work = Work(argv=list(argv), env=None if env is None else dict(env))
        return await self._run(RunningChild(None, work, keep_bytes), lease, self._end(timeout))

    async def start(self, function: Callable[[Step, A], T], argument: A) -> RunningChild[T]:
        return await self._start(RunningChild(function, _work(function, [argument])), [])

    async def launch(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None) -> Child[Any]:
        work = Work(argv=list(argv), env=None if env is None else dict(env), keeps_channel=True)
        return await self._start(RunningChild(None, work), [])

    async def survey(
        self, function: Callable[[Step, A], T], devices: Mapping[str, A], *, timeout: float | None = None
    ) -> dict[str, Outcome[T]]:
        assert self._leases
        end = self._end(timeout)
        outcomes: dict[str, Outcome[T]] = {}
        leases: dict[str, Lease] = {}

        async def apart(resource: str) -> None:
            child = RunningChild(function, _work(function, [devices[resource]]))
            outcomes[resource] = await self._run(child, resource, end)

        async def together(resources: list[str]) -> None:
            split_at = time.monotonic() + (end - time.monotonic()) / 3
            work = _work(function, [devices[resource] for resource in resources], split_at)
            child = await self._start(RunningChild(function, work), [leases[r] for r in resources])
            await child.wait(split_at + 0.05 - time.monotonic())
            reached = child.begun
            for resource in resources[: reached - 1] + resources[reached:]:
                leases[resource].release()
            await asyncio.gather(self._finish(child, end), *map(apart, resources[reached:]))
            outcomes.update({resource: child.outcome(i) for i, resource in enumerate(resources[:reached])})

        try:
            for resource in devices:
                with _runtime_folder():
                    taken = self._leases.try_take(resource, self._note(), end + _STOPPING_SECONDS)
                if isinstance(taken, Lease):
                    leases[resource] = taken
            free = list(leases)
            await asyncio.gather(
                *(together(free[at : at + _SURVEY_SIZE]) for at in range(0, len(free), _SURVEY_SIZE)),
                *(apart(resource) for resource in devices if resource not in leases),
            )
        finally:
            for resource, lease in leases.items():
                self._give_up(resource, lease, resource not in outcomes or outcomes[resource].end != "done")
        return {resource: outcomes[resource] for resource in devices}

    @contextlib.asynccontextmanager
    async def lease(self, resource: str) -> AsyncIterator[None]:
        assert self._leases
        with _runtime_folder():
            taken = self._leases.try_take(resource, self._note(), self.deadline + _STOPPING_SECONDS)
        if isinstance(taken, Holder):
            doing = "is stuck on" if taken.stuck else "is using"
            raise ProbeError(BUSY(resource, f"{taken.note.check or 'another check'} {doing} {resource}"))
        self._held[resource] = taken
        earlier = set(self._children)
        try:
            yield
        finally:
            try:
                await asyncio.gather(*(child.stop() for child in self._children if child not in earlier))
            finally:
                del self._held[resource]
                self._give_up(resource, taken, True)

    def close(self) -> None:
        """Kill what is left. A probe that outlives its deadline can start nothing more."""
        self._closed = True
        for child in self._children:
            child.kill()

    def _end(self, timeout: float | None) -> float:
        return time.monotonic() + min(self.remaining(), self.remaining() if timeout is None else timeout)

    def _note(self) -> Note:
        return Note(self.name, self.job, time.monotonic())

    async def _start(self, child: RunningChild[T], leases: list[Lease]) -> RunningChild[T]:
        """`leases` has one for each of the child's arguments, or none."""
        if self._closed:
            raise asyncio.CancelledError
        held = list(self._held.values())

        def note_step() -> None:
            for lease in [*leases[child.begun - 1 : child.begun], *held]:
                lease.note(child.pid, child.step)

        child.on_step, child.on_value = note_step, self.on_value
        self._children = [*(other for other in self._children if other.running), child]
        seconds = self.deadline - time.monotonic()
        await child.start(self._launcher, seconds, [lease.descriptor for lease in leases + held])
        return child

    async def _finish(self, child: RunningChild[T], end: float) -> Outcome[T]:
        await child.wait(end - time.monotonic())
        return await child.stop()

    async def _run(self, child: RunningChild[T], resource: str, end: float) -> Outcome[T]:
        if not (resource and self._leases) or resource in self._held:
            return await self._finish(await self._start(child, []), end)
        with _runtime_folder():
            taken = await self._leases.take(
                resource, self._note(), end + _STOPPING_SECONDS, until=end - _LEAST_USEFUL_SECONDS
            )
        if isinstance(taken, Holder):
            return _outcome_of_holder(taken)
        try:
            return await self._finish(await self._start(child, [taken]), end)
        finally:
            child.kill()
            self._give_up(resource, taken, child.outcome().end != "done")

    def _give_up(self, resource: str, lease: Lease, may_live: bool) -> None:
        if may_live and self._leases:
            lease.abandon()
            self._leases.suspect(resource)
        else:
            lease.release()


def run_alone(name: str, seconds: float, work: Callable[[ChildGroup], Awaitable[T]]) -> T:
    """Block while `work` uses children, in a process that has no event loop or fork server yet."""

    async def main() -> T:
        launcher = Launcher()
        try:
            return await work(ChildGroup(launcher, None, name, None, time.monotonic() + seconds))
        finally:
            await launcher.shut_down()

    return asyncio.run(main())


def _work(function: Callable[..., Any], arguments: list[Any], split_at: float | None = None) -> Work:
    name = f"{function.__module__}:{function.__qualname__}"
    return Work(name, [Raw(encode(argument)) for argument in arguments], split_at=split_at)


def _outcome_of_holder(holder: Holder) -> Outcome[Any]:
    """Our outcome when another probe has the lease: that probe's step and state."""
    seconds = round(time.monotonic() - holder.note.since, 3)
    if not holder.note.process() and holder.note.owner and (owner := inspect(holder.note.owner)):
        # No child waits on the resource; its healthctl was suspended, say, before it could let go.
        return Outcome(
            "unstarted", error=f"healthctl process {owner.pid}, in state {owner.state}, has its lease"
        )
    return Outcome(
        "stuck" if holder.stuck else "timeout",
        steps=[(holder.note.step, seconds)] if holder.note.step else [],
        seconds=seconds,
        diagnosis=holder.note.process(),
    )


@contextlib.contextmanager
def _runtime_folder() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ProbeError(MISCONFIGURED("", f"cannot take a lease in the runtime folder: {error}")) from None
