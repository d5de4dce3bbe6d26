"""The children of one probe: started under leases and its deadline, and gone when it ends."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from msgspec import Raw

from agent.children.allowance import Allowance
from agent.children.child import RunningChild
from agent.children.launcher import Launcher
from agent.children.leases import Holder, Lease, Leases, Note
from agent.children.protocol import Work
from checks import BUSY, MISCONFIGURED, Child, Outcome, ProbeError, Step
from checks.contract.children import End
from checks.contract.judging import encode
from checks.readers.processes import inspect

A = TypeVar("A")
T = TypeVar("T")

_STOPPING_SECONDS = 0.3  # a lease outlasts its child's deadline by this much before it counts as stuck
_LEAST_USEFUL_SECONDS = 0.1
_SURVEY_SIZE = 128  # devices to a child; one message can pass only so many leases
_TOGETHER_SHARE = 0.25  # of a survey's time, after which the devices not yet reached are probed apart


class ChildGroup:
    """Implements the half of `checks.Context` that starts children. Without `leases`, none is taken."""

    def __init__(
        self, launcher: Launcher, leases: Leases | None, name: str, job: str | None, time: Allowance | float
    ) -> None:
        """A number for `time` is a deadline that nothing moves."""
        self.name, self.job = name, job
        self.allowance = time if isinstance(time, Allowance) else Allowance(time, time)
        self.has_started = False  # any child
        self._launcher, self._leases = launcher, leases
        self._children: list[RunningChild[Any]] = []
        self._held: dict[str, Lease] = {}
        self._closed = False
        self.on_value: Callable[[Any], None] | None = None  # hears of each value that a child sends

    def remaining(self) -> float:
        return self._seconds(None)

    async def call(
        self, function: Callable[[Step, A], T], argument: A, *, lease: str = "", timeout: float | None = None
    ) -> Outcome[T]:
        child = RunningChild(function, _work(function, [argument]))
        return await self._run(child, lease, self._seconds(timeout))

    async def execute(
        self,
        argv: Sequence[str],
        *,
        lease: str = "",
        timeout: float | None = None,
        env: Mapping[str, str] | None = None,
        keep_bytes: int = 1 << 16,
        stdin: str | None = None,
    ) -> Outcome[Any]:
        work = Work(argv=list(argv), env=None if env is None else dict(env), stdin=stdin)
        return await self._run(RunningChild(None, work, keep_bytes), lease, self._seconds(timeout))

    async def start(self, function: Callable[[Step, A], T], argument: A) -> RunningChild[T]:
        return await self._start(RunningChild(function, _work(function, [argument])), [])

    async def launch(self, argv: Sequence[str], *, env: Mapping[str, str] | None = None) -> Child[Any]:
        work = Work(argv=list(argv), env=None if env is None else dict(env), keeps_channel=True)
        return await self._start(RunningChild(None, work), [])

    async def survey(
        self, function: Callable[[Step, A], T], devices: Mapping[str, A], *, timeout: float | None = None
    ) -> dict[str, Outcome[T]]:
        seconds = self._seconds(timeout)
        outcomes: dict[str, Outcome[T]] = {}
        leases: dict[str, Lease] = {}

        async def apart(resource: str) -> None:
            # A new lease, since the first child shares the old one; at once, since it is still our turn.
            leases[resource].release()
            taken = self._try_take(resource, time.monotonic() + seconds)
            child = RunningChild(function, _work(function, [devices[resource]]))
            if isinstance(taken, Lease):
                outcomes[resource] = await self._run_under(child, resource, taken, seconds)
            else:
                outcomes[resource] = await self._run(child, resource, seconds)

        async def together(resources: list[str]) -> None:
            now = time.monotonic()
            split_at = now + (self.allowance.window(seconds, now).end - now) * _TOGETHER_SHARE
            work = _work(function, [devices[resource] for resource in resources], split_at)
            child = await self._start(RunningChild(function, work), [leases[r] for r in resources])
            await child.wait(split_at + 0.05 - time.monotonic())
            reached = child.begun
            for resource in resources[: reached - 1]:
                leases[resource].release()
            await asyncio.gather(self._finish(child, seconds), *map(apart, resources[reached:]))
            outcomes.update({resource: child.outcome(i) for i, resource in enumerate(resources[:reached])})

        try:
            longest = min(seconds * (1 + _TOGETHER_SHARE), self._seconds(None) + self.allowance.slack)
            for resource, taken in (await self._take(devices, longest)).items():
                if isinstance(taken, Lease):
                    leases[resource] = taken
                else:
                    outcomes[resource] = _outcome_of_holder(taken)
            free = list(leases)
            await asyncio.gather(
                *(together(free[at : at + _SURVEY_SIZE]) for at in range(0, len(free), _SURVEY_SIZE))
            )
        finally:
            for resource, lease in leases.items():
                self._give_up(resource, lease, outcomes[resource].end if resource in outcomes else "cut")
        return {resource: outcomes[resource] for resource in devices}

    async def wait_for_turn(self, resources: Collection[str]) -> None:
        """Until no probe that is within its deadline has one of these. Our own clock stands still meanwhile."""
        assert self._leases
        with self.allowance.waiting():
            await self._leases.wait(resources, until=self.allowance.patience() - _LEAST_USEFUL_SECONDS)

    @contextlib.asynccontextmanager
    async def lease(self, resource: str) -> AsyncIterator[None]:
        taken = self._try_take(resource, self.allowance.deadline)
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
                left = any(child.may_live for child in self._children if child not in earlier)
                self._give_up(resource, taken, "timeout" if left else "done")

    def close(self) -> None:
        """Kill what is left. A probe that outlives its deadline can start nothing more."""
        self._closed = True
        for child in self._children:
            child.kill()

    def _seconds(self, timeout: float | None) -> float:
        left = 0.0 if self._closed else self.allowance.own_seconds()
        return left if timeout is None else min(left, timeout)

    async def _take(self, resources: Collection[str], seconds: float) -> dict[str, Lease | Holder]:
        """All at once, since devices that came free one by one would each need a child."""
        assert self._leases
        until = self.allowance.patience() - _LEAST_USEFUL_SECONDS
        waited = self._leases.has_queue(resources)
        while True:
            if waited:
                await self.wait_for_turn(resources)
            taken: dict[str, Lease | Holder] = {}
            with contextlib.ExitStack() as undo:
                for resource in resources:
                    taken[resource] = each = self._try_take(resource, time.monotonic() + seconds)
                    if isinstance(each, Lease):
                        undo.callback(each.release)
                holders = [each for each in taken.values() if isinstance(each, Holder)]
                # After a wait, only a process that was quicker than we is worth another.
                if not holders or (waited and (all(h.stuck for h in holders) or time.monotonic() >= until)):
                    undo.pop_all()
                    return taken
            waited = True

    def _try_take(self, resource: str, end: float) -> Lease | Holder:
        assert self._leases
        try:
            note = Note(self.name, self.job, time.monotonic())
            return self._leases.try_take(resource, note, end + _STOPPING_SECONDS)
        except OSError as error:
            problem = f"cannot take a lease in the runtime folder: {error}"
            raise ProbeError(MISCONFIGURED("", problem)) from None

    async def _start(self, child: RunningChild[T], leases: list[Lease]) -> RunningChild[T]:
        """`leases` has one for each of the child's arguments, or none."""
        if self._closed:
            raise asyncio.CancelledError
        held = list(self._held.values())

        def note_step() -> None:
            for lease in [*leases[child.begun - 1 : child.begun], *held]:
                lease.note(child.pid, child.step)

        child.on_step, child.on_value = note_step, self.on_value
        self._children = [*(other for other in self._children if other.may_live), child]
        self.has_started = True
        seconds = self.allowance.deadline + self.allowance.slack - time.monotonic()
        await child.start(self._launcher, seconds, [lease.descriptor for lease in leases + held])
        return child

    async def _finish(self, child: RunningChild[T], seconds: float) -> Outcome[T]:
        window = self.allowance.window(seconds, child.argument_started)
        await child.wait(window.end - time.monotonic())
        return await child.stop(cut=window.cut)

    async def _run(self, child: RunningChild[T], resource: str, seconds: float) -> Outcome[T]:
        if not (resource and self._leases) or resource in self._held:
            return await self._finish(await self._start(child, []), seconds)
        taken = (await self._take([resource], seconds))[resource]
        if isinstance(taken, Holder):
            return _outcome_of_holder(taken)
        return await self._run_under(child, resource, taken, seconds)

    async def _run_under(
        self, child: RunningChild[T], resource: str, taken: Lease, seconds: float
    ) -> Outcome[T]:
        try:
            return await self._finish(await self._start(child, [taken]), seconds)
        finally:
            child.kill()
            self._give_up(resource, taken, child.outcome().end)

    def _give_up(self, resource: str, lease: Lease, end: End) -> None:
        if end == "done":
            lease.release()
        elif self._leases:
            # A child that we stopped early is not stuck until it has had all of its time.
            lease.abandon(overdue=end != "cut")
            self._leases.suspect(resource)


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
        "stuck" if holder.stuck else "cut",
        error="" if holder.stuck else f"a probe of {holder.note.check or 'another check'} had its turn first",
        steps=[(holder.note.step, seconds)] if holder.note.step else [],
        seconds=seconds,
        diagnosis=holder.note.process(),
    )
