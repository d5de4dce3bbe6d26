"""When to stop waiting for ranks, whether they are on one node or on many."""

import time
from collections.abc import Sequence

from checks.ranks.observation import AnyRank, Attempt, K
from checks.ranks.settings import RankSettings

_SETTLE_SECONDS = 0.5  # after one rank broke, for the others to show whether they break too


class Watch:
    def __init__(self, settings: RankSettings, step_seconds: float = 0.0) -> None:
        self._settings, self._step_seconds = settings, step_seconds
        self._start = self._moved = self._looked = time.monotonic()
        self._state: object = None
        self.over = False  # all ranks have ended, or none has moved for too long

    def look(self, ranks: Sequence[AnyRank], meetings: int = 0) -> bool:
        """Whether they have moved. A meeting that is no step counts too."""
        self._looked = time.monotonic()
        state = meetings, [(rank.position, rank.broke, rank.finished) for rank in ranks]
        if moved := state != self._state:
            self._state, self._moved = state, self._looked
        running = [rank for rank in ranks if rank.outcome.hung]
        self.over = not running or self._looked - self._moved >= self._patience(ranks, running)
        return moved

    def attempt(self, ranks: list[K]) -> Attempt[K]:
        """As of the last look."""
        seconds, stalled = self._looked - self._start, self._looked - self._moved
        return Attempt(ranks, seconds, stalled, cut_short=not self.over, step_seconds=self._step_seconds)

    def _patience(self, ranks: Sequence[AnyRank], running: list[AnyRank]) -> float:
        last = min(running, key=lambda rank: rank.position)
        broken = [rank.position for rank in ranks if rank.broke]
        # A rank that is still on its way, and needs no peer for it, may yet show that all GPUs fail alike.
        if broken and not (
            last.position <= min(broken) and last.stage in ("", "import", "device", *last.SOLO_STAGES)
        ):
            return _SETTLE_SECONDS
        if last.in_slow_step:
            return self._settings.startup_timeout_seconds
        return self._step_seconds + self._settings.stall_timeout_seconds
