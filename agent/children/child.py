"""One child, as the agent sees it: its messages, its output, and stopping it without waiting for ever."""

import asyncio
import contextlib
import functools
import os
import re
import signal
import time
import typing
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, structs

from agent.children import sessions
from agent.children.launcher import Launcher
from agent.children.protocol import Message, Reply, Work
from agent.children.server import signal_group
from checks import Diagnosis, Outcome
from checks.contract.children import End
from checks.contract.judging import encode
from checks.readers.processes import inspect
from decoding import decode

T = TypeVar("T")

FLOOD_BYTES = 32 << 20
FLOOD_MESSAGES = 50_000
_MAX_STEPS = 200
_SIGNAL_PATIENCE = 0.04
_STACK = re.compile(r"^(Current thread|Thread|Stack) .*\(most recent call first\):$", re.MULTILINE)


@functools.cache
def _result_type(function: object) -> Any:
    return typing.get_type_hints(function).get("return", Any) if function else Any


class _Transcript(msgspec.Struct):
    """What the child has said about one argument."""

    started: float
    steps: list[tuple[str, float]] = []
    value: Raw = Raw()
    last: Message | None = None  # the one that ended it


class RunningChild(Generic[T]):
    """Implements `checks.Child`."""

    def __init__(self, function: Callable[..., T] | None, work: Work, keep_bytes: int = 1 << 16) -> None:
        self.pid: int | None = None
        self.on_step: Callable[[], None] = lambda: None
        self.on_value: Callable[[T], None] | None = None
        self._function, self._work, self._keep = function, work, keep_bytes
        self._transcripts = [_Transcript(time.monotonic())]
        self._ended = asyncio.Event()
        self._ended_at: float | None = None
        self._forced_end: tuple[End, str] | None = None  # set when we end the child; overrides its exit code
        self._exit_code: int | None = None
        self._diagnosis: Diagnosis | None = None
        self._gives_stack = False
        self._pipes: dict[int, Callable[[bytes], None]] = {}
        self._stdout, self._stderr, self._partial_line = bytearray(), bytearray(), bytearray()
        self._bytes = self._messages = 0

    async def start(self, launcher: Launcher, seconds: float, leases: list[int]) -> None:
        self._transcripts[0].started = time.monotonic()
        theirs: list[int] = []
        try:
            theirs.append(os.memfd_create("work"))
            os.write(theirs[0], encode(self._work))
            for take in (self._take_stdout, self._take_stderr, self._take_messages):
                ours, write_end = os.pipe()
                theirs.append(write_end)
                os.set_blocking(ours, False)
                self._pipes[ours] = take
                asyncio.get_running_loop().add_reader(ours, self._read, ours)
            await launcher.spawn(self._work.function, seconds, theirs + leases, self._on_reply)
        except OSError as error:
            self._abandon("unstarted", str(error.strerror))
        finally:
            for descriptor in theirs:
                os.close(descriptor)

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    @property
    def begun(self) -> int:
        """How many arguments it has taken up."""
        return len(self._transcripts)

    @property
    def argument_started(self) -> float:
        """When it took up its latest argument."""
        return self._transcripts[-1].started

    @property
    def may_live(self) -> bool:
        """Whether it, or something that it started other than a daemon, may still be there."""
        return self.running or bool(self.pid and (self._forced_end or sessions.has_group(self.pid)))

    @property
    def step(self) -> str:
        steps = self._transcripts[-1].steps
        return steps[-1][0] if steps else ""

    async def wait(self, timeout: float) -> bool:
        if self.running:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ended.wait(), max(timeout, 0.001))
        return not self.running

    async def diagnose(self, window: float = 0.03) -> None:
        if not (self.running and self.pid and (before := inspect(self.pid))):
            return
        began = time.monotonic()
        self._diagnosis = before
        await self.wait(window)
        if self.running and (after := inspect(self.pid)):
            busy = (after.cpu_seconds - before.cpu_seconds) / (time.monotonic() - began)
            self._diagnosis = structs.replace(after, busy=round(busy, 2))
        # Only now, since the signal wakes it and so changes its state.
        if self.running and self._gives_stack:
            with contextlib.suppress(OSError):
                os.kill(self.pid, signal.SIGUSR1)
            await self.wait(max(window / 2, 0.03))

    async def stop(self, *, cut: bool = False) -> Outcome[T]:
        """With `cut`, it has not had all of its time."""
        if self.running and self._diagnosis is None:
            await self.diagnose()
        if self.running and self.pid:
            self._forced_end = self._forced_end or ("cut" if cut else "timeout", "")
        for number in (signal.SIGTERM, signal.SIGKILL):
            if self.running and self.pid:
                signal_group(self.pid, number)
                await self.wait(_SIGNAL_PATIENCE)
        self.kill()
        return self.outcome()

    def kill(self) -> None:
        """Send KILL and forget it."""
        if self.running:
            if self.pid:
                self._abandon("cut", "")
            else:
                self._abandon("unstarted", "the probe launcher did not answer in time")

    def outcome(self, argument: int = 0) -> Outcome[T]:
        transcript = self._transcripts[argument]
        # The last argument answers for the exit too: a hang there still holds the resource.
        settled = argument < self.begun - 1
        end, error = self._end(transcript.last, settled)
        finished = (transcript.last and settled and transcript.last.at) or self._ended_at or time.monotonic()
        times = [at for _, at in transcript.steps[1:]] + [finished]
        outcome: Outcome[T] = Outcome(
            end,
            steps=[
                (name, round(to - at, 6)) for (name, at), to in zip(transcript.steps, times, strict=False)
            ],
            seconds=round(finished - transcript.started, 6),
            error=error,
            finding=transcript.last.finding if transcript.last else None,
        )
        if len(transcript.value):
            try:
                outcome.value = decode(bytes(transcript.value), _result_type(self._function))
            except ValueError as wrong:
                outcome.end, outcome.error = "crashed", f"its result does not fit its annotation: {wrong}"
        if not settled:
            self._add_process(outcome)
        return outcome

    def _end(self, last: Message | None, settled: bool) -> tuple[End, str]:
        if last and last.unstarted:
            return "unstarted", last.unstarted
        if last and last.raised:
            return "raised", last.raised
        if settled:
            return "done", ""
        if self._forced_end or self._exit_code is None:
            return self._forced_end or ("timeout", "")
        if self._exit_code < 0:
            return "crashed", f"killed by signal {-self._exit_code} ({signal.strsignal(-self._exit_code)})"
        if self._function and not last:
            return "crashed", f"exited with code {self._exit_code} and no result"
        return "done", ""

    def _add_process(self, outcome: Outcome[T]) -> None:
        outcome.exit_code = self._exit_code
        outcome.stdout = self._stdout.decode(errors="replace")
        outcome.stderr = self._stderr.decode(errors="replace")
        if self._diagnosis:
            stack = _STACK.search(outcome.stderr)
            text = outcome.stderr[stack.start() :][:4000] if stack else ""
            outcome.diagnosis = structs.replace(self._diagnosis, stack=text)

    def _on_reply(self, reply: Reply) -> None:
        if reply.pid:
            self.pid = reply.pid
            if self.running:
                self.on_step()
            else:
                signal_group(reply.pid, signal.SIGKILL)
        elif self.running and reply.error:
            self._abandon("crashed" if self.pid else "unstarted", reply.error)
        elif self.running:
            self._exit_code = reply.exit_code
            for pipe in list(self._pipes):
                self._read(pipe, 1 << 20)  # one read empties a pipe, whoever else still holds it
            self._finish()

    def _abandon(self, end: End, error: str) -> None:
        self._forced_end = self._forced_end or (end, error)
        if self.pid and self._exit_code is None:
            signal_group(self.pid, signal.SIGKILL)
        self._finish()

    def _finish(self) -> None:
        # A function may have put a process in a group of its own so that it can clean up, as for dcgmi.
        if self._forced_end and self.pid and self.running and self._work.argv:
            sessions.kill(self.pid)
        for pipe in list(self._pipes):
            self._close(pipe)
        self._ended_at = self._ended_at or time.monotonic()
        self._ended.set()

    def _close(self, pipe: int) -> None:
        asyncio.get_running_loop().remove_reader(pipe)
        os.close(pipe)
        del self._pipes[pipe]

    def _read(self, pipe: int, size: int = 1 << 16) -> None:
        if pipe not in self._pipes:
            return
        try:
            data = os.read(pipe, size)
        except BlockingIOError:
            return
        self._bytes += len(data)
        if not data:
            self._close(pipe)
        elif self._bytes > FLOOD_BYTES or self._messages > FLOOD_MESSAGES:
            self._abandon("flooded", "it flooded its output")
        else:
            self._pipes[pipe](data)

    def _take_stdout(self, data: bytes) -> None:
        self._stdout += data[: self._keep - len(self._stdout)]

    def _take_stderr(self, data: bytes) -> None:
        self._stderr += data
        del self._stderr[: -self._keep]

    def _take_messages(self, data: bytes) -> None:
        self._partial_line += data
        if b"\n" not in data:
            return
        *lines, self._partial_line = self._partial_line.split(b"\n")
        self._messages += len(lines)
        try:
            for line in lines:
                self._take(decode(bytes(line), Message))
        except ValueError:
            self._abandon("crashed", "it wrote garbage to its channel")
        else:
            self.on_step()

    def _take(self, message: Message) -> None:
        self._gives_stack = True
        at = message.at or time.monotonic()
        if message.argument and self.begun < len(self._work.arguments):
            self._transcripts.append(_Transcript(at))
        transcript = self._transcripts[-1]
        if message.step is not None:
            transcript.steps[_MAX_STEPS - 1 :] = []
            transcript.steps.append((message.step[:200], at))
        if len(message.value):
            transcript.value = message.value
            if self.on_value:
                self.on_value(decode(bytes(message.value), _result_type(self._function)))
        if message.returned or message.raised or message.unstarted:
            transcript.last = message
