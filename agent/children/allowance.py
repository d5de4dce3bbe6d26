"""A probe's time. Its own clock stands still while it waits for us, so only the hardware can run it out."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

_RESERVE_SECONDS = 0.5  # of a check's time, for stopping children and judging
_FULL_SHARE = 0.95  # a child that gets less of its timeout than this is cut short
_TURNS = 3  # how many probes as long as itself one waits for


class Window(NamedTuple):
    """The time of one child."""

    end: float
    cut: bool  # it ends early, so running out of it says nothing about the hardware


class Allowance:
    """`deadline` is the probe's own. `limit` is the caller's, which nothing moves.

    `slack` is how much longer the probe may take for devices that had to wait for a slow one.
    """

    def __init__(self, deadline: float, limit: float, slack: float = 0.0) -> None:
        now = time.monotonic()
        self.limit, self.slack = limit, slack
        self._deadline, self._seconds = deadline, deadline - now
        self._reserve = min(_RESERVE_SECONDS, self._seconds / 4)
        self.limit_cutoff = limit - min(_RESERVE_SECONDS, (limit - now) / 4)
        self._waited = self._stretched = self._waiting_since = 0.0
        self._waiters = 0
        self._followed: set[Allowance] = set()

    @property
    def deadline(self) -> float:
        return min(self.limit, self._deadline + self._delay())

    @property
    def is_waiting(self) -> bool:
        return self._waiters > 0

    def own_seconds(self) -> float:
        """What is left for children, were there no limit."""
        return max(0.0, self._deadline + self._delay() - self._reserve - time.monotonic())

    def patience(self) -> float:
        """Until when to wait for a turn."""
        return min(self.limit_cutoff, time.monotonic() + _TURNS * self._seconds)

    def window(self, seconds: float, started: float) -> Window:
        """For a child that is due `seconds` from `started` on."""
        now = time.monotonic()
        lacking = started + seconds - now - self.own_seconds()
        self._stretched = min(self.slack, self._stretched + max(0.0, lacking))
        end = min(started + seconds, now + self.own_seconds(), self.limit_cutoff)
        return Window(end, end - started < _FULL_SHARE * seconds)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        if not self._waiters:
            self._waiting_since = time.monotonic()
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1
            if not self._waiters:
                self._waited += time.monotonic() - self._waiting_since

    def follow(self, other: "Allowance") -> None:
        """This probe waits for `other`'s work, and so for whatever holds that up."""
        self._followed.add(other)

    def _delay(self) -> float:
        waiting = time.monotonic() - self._waiting_since if self._waiters else 0.0
        return self._waited + waiting + self._stretched + sum(other._delay() for other in self._followed)
