"""What a burn-in shows while it runs: a line for each stage, and on a terminal live bars as well."""

import contextlib
import sys
import time
from collections.abc import Iterator

from msgspec import structs

from agent import display
from agent.events.kinds import Progress
from agent.text import printable, span
from agent.tools.burnin.plan import Stage
from agent.tools.burnin.results import StageResult


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # a lost terminal must not cost hours of testing
        print(time.strftime("%H:%M:%S"), printable(text), file=sys.stderr, flush=True)


class ProgressDisplay:
    """`rounds` is None where a duration decides how many there are."""

    def __init__(self, stages: list[Stage], rounds: int | None, *, as_json: bool) -> None:
        self._names = [stage.name for stage in stages if stage.runs]
        self._rounds, self._as_json = rounds, as_json
        self._watch: display.Watch | None = None
        self._title = ""

    @contextlib.contextmanager
    def showing(self, stage: Stage, number: int) -> Iterator[None]:
        total = f"/{self._rounds}" if self._rounds else ""
        of_rounds = f"round {number}{total}, " if self._rounds != 1 else ""
        self._title = f"[{of_rounds}{self._names.index(stage.name) + 1}/{len(self._names)}] {stage.name}"
        if self._as_json or not display.on_terminal():
            say(f"{self._title}: started")
        with display.Watch(as_json=self._as_json) as watch:
            watch({"checks": [self._title]})
            self._watch = watch
            try:
                yield
            finally:
                self._watch = None

    def update(self, progress: Progress) -> None:
        if self._watch:
            self._watch({"progress": [structs.asdict(progress) | {"check": self._title}]})

    def finished(self, result: StageResult) -> None:
        say(f"{self._title}: {result.status.upper()} in {span(result.duration_seconds)}")
