"""The context behind `Bench.run`: as much of `Context` as makes sense in one process."""

import contextlib
import subprocess
import typing
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import msgspec

from checks.contract.children import Outcome
from checks.contract.context import Paths
from checks.contract.findings import ProbeError
from checks.contract.judging import encode


class InlineContext:
    name = "bench"
    urgent = False

    def __init__(self, paths: Paths, named: bool) -> None:
        self.paths, self.named = paths, named
        self._checkpoint: object = None

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Bench.run has no context.{name}; give Bench.judge the observation instead")

    def remaining(self) -> float:
        return 10.0

    async def call(self, function: Callable[..., Any], argument: object, **limits: object) -> Outcome[Any]:
        if not function.__qualname__.isidentifier():
            raise TypeError(f"{function.__qualname__} is not at module level, so a child could not find it")
        hints = typing.get_type_hints(function)
        outcome: Outcome[Any] = Outcome("done", exit_code=0)

        def step(name: str, so_far: object = None) -> None:
            outcome.steps.append((name, 0.0))
            if so_far is not None:
                outcome.value = _via_json(so_far, hints.get("return", Any))

        argument = _via_json(argument, hints.get(function.__code__.co_varnames[1], Any))
        try:
            value = function(step, argument)
        except Exception as error:
            outcome.end, outcome.error = "raised", f"{type(error).__name__}: {error}"
            outcome.finding = error.finding if isinstance(error, ProbeError) else None
        else:
            outcome.value = _via_json(value, hints.get("return", Any))
        return outcome

    async def survey(
        self, function: Callable[..., Any], devices: Mapping[str, object], **limits: object
    ) -> dict[str, Outcome[Any]]:
        return {lease: await self.call(function, argument) for lease, argument in devices.items()}

    async def execute(
        self, argv: Sequence[str], *, env: Mapping[str, str] | None = None, **limits: object
    ) -> Outcome[Any]:
        return _execute(argv, env)

    @contextlib.asynccontextmanager
    async def lease(self, resource: str) -> AsyncIterator[None]:
        yield

    async def shared(self, reader: Callable[..., Any]) -> Any:
        return await reader(self)

    def last(self, reader: object) -> None:
        return None

    def watch_mount(self, path: str) -> None:
        """Nothing happens between a bench's runs."""

    def watch_devices(self, subsystem: str) -> None:
        """Nothing happens between a bench's runs."""

    def finished_jobs(self) -> Mapping[str, float]:
        return {}

    def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
        """Nobody watches."""

    def checkpoint(self, kind: type) -> Any:
        return None if self._checkpoint is None else _via_json(self._checkpoint, kind)

    async def save_checkpoint(self, value: object) -> None:
        self._checkpoint = value

    async def keep(self, filename: str, content: bytes) -> str:
        return ""


def _via_json(value: object, kind: Any) -> Any:
    return msgspec.json.decode(encode(value), type=kind)


def _execute(argv: Sequence[str], env: Mapping[str, str] | None) -> Outcome[Any]:
    try:
        done = subprocess.run(
            argv, env=env, cwd="/", stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        return Outcome("unstarted", error=f"{argv[0]}: {error.strerror}")
    code = done.returncode
    if code < 0:
        return Outcome("crashed", error=f"killed by signal {-code}", exit_code=code, stdout=done.stdout)
    return Outcome("done", exit_code=code, stdout=done.stdout, stderr=done.stderr)
