"""An aid for testing a check, with no agent, child or hardware."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

import msgspec

from checks.contract.check import Case, Check, Clear
from checks.contract.context import Context, Paths
from checks.contract.findings import ProbeError, Status
from checks.contract.inline import InlineContext
from checks.contract.judging import Verdict, decide, plain

__all__ = ["Bench", "Verdict"]


class Bench:
    """A node on which one check is judged again and again, keeping its memory as the agent would."""

    def __init__(self, check: Check[Any, Any, Any], /, *, named: bool = False, **settings: object) -> None:
        self.check = check
        self.settings = msgspec.convert(settings, check.settings)
        self.named = named or bool(settings)
        self.severity: dict[str, Status] = {}
        self.memory: Any = None
        self.now = 1_800_000_000.0
        self.uptime = 3600.0
        self.boots = 1

    def judge(self, observation: object, *, after: float = 30, clears: Iterable[Clear] = ()) -> Verdict:
        """Judge `observation`, passed through JSON, `after` seconds later than the last one."""
        self.now += after
        self.uptime += after
        case = Case(
            self.settings,
            plain(observation),
            self.memory,
            self.now,
            self.uptime,
            f"boot-{self.boots}",
            self.named,
            tuple(clears),
            self.severity,
        )
        verdict = decide(self.check, case).rated(self.severity)
        if verdict.memory is not None:
            self.memory = verdict.memory
        return verdict

    def run(self, paths: Paths | None = None, *, after: float = 30, clears: Iterable[Clear] = ()) -> Verdict:
        """Probe `paths`, calling child functions in this process and with no deadline, then judge."""

        async def probe() -> object:
            context = InlineContext(paths or Paths(), self.named)
            return await self.check.probe(cast(Context, context), self.settings)

        try:
            observation = asyncio.run(probe())
        except ProbeError as error:
            return Verdict([error.finding]).rated(self.severity)
        return self.judge(observation, after=after, clears=clears)

    def reboot(self) -> None:
        self.boots += 1
        self.now += 300
        self.uptime = 0.0
