"""A burn-in's own folder. It may lie on the share under test, so no write is waited for without limit."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Callable

import msgspec

from agent.config import secrets
from agent.engine.results import Record
from agent.errors import UsageError
from agent.tasks import in_thread
from agent.tools.burnin import junit
from agent.tools.burnin.results import FILE, NodeResult
from checks.contract.judging import encode, plain

_PATIENCE_SECONDS = 30.0


class Folder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.problem = ""  # why the result on disk is not the latest
        self._writing: asyncio.Task[None] | None = None

    async def create(self) -> None:
        if problem := await self._attempt(lambda: os.makedirs(self.path)):
            raise UsageError(f"cannot create {self.path}: {problem}; name another place with --output")

    def raw(self, stage: str, number: int) -> str:
        return f"{self.path}/raw/round-{number}/{stage}"

    async def keep(self, raw_folder: str, record: Record) -> None:
        """What the probe saw and the judge was given. Secrets are removed, since other users read it."""
        if record.case:
            case = plain(record.case)
            case["settings"] = secrets.masked(case["settings"])
            if scrub := secrets.of_check(record.case.settings):
                case = secrets.each_string(case, scrub)
            content = msgspec.json.format(encode(case))
            await self._attempt(lambda: _replace(f"{raw_folder}/{record.result.name}.json", content))

    async def discard(self, stage: str, number: int) -> None:
        def remove() -> None:
            shutil.rmtree(raw := self.raw(stage, number), ignore_errors=True)
            with contextlib.suppress(OSError):  # another stage still keeps this round
                os.rmdir(os.path.dirname(raw))

        await self._attempt(remove)

    async def save(self, result: NodeResult) -> None:
        def write() -> None:
            _replace(f"{self.path}/junit.xml", junit.render(result))
            _replace(f"{self.path}/{FILE}", msgspec.json.format(encode(result)) + b"\n")

        self.problem = await self._attempt(write)

    async def _attempt(self, write: Callable[[], None]) -> str:
        # One at a time, or a write that hung could later overwrite a newer result.
        if self._writing and not (await asyncio.wait([self._writing], timeout=1))[0]:
            return "an earlier write has not ended"
        self._writing = asyncio.create_task(in_thread(write))
        if not (await asyncio.wait([self._writing], timeout=_PATIENCE_SECONDS))[0]:
            return f"no answer in {_PATIENCE_SECONDS:.0f} s"
        try:
            self._writing.result()
        except OSError as error:
            return str(error.strerror)
        return ""


def _replace(path: str, content: bytes) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(draft := f"{path}.draft", "wb") as file:
        file.write(content)
    os.replace(draft, path)
