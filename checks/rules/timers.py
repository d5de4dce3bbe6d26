"""For a judge's memory: conditions that count only once they have lasted."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from checks import Case


class Timers(Struct):
    """Since when, in this boot, each condition has been seen at every look."""

    boot_id: str = ""
    since: dict[str, float] = {}

    def advance(self, case: Case[Any, Any, Any], conditions: Mapping[str, float]) -> dict[str, float]:
        """How long each has lasted. `conditions` are those that hold now, with the seconds known already."""
        before = self.since if self.boot_id == case.boot_id else {}
        self.boot_id = case.boot_id if conditions else ""
        self.since = {name: before.get(name, case.uptime - known) for name, known in conditions.items()}
        return {name: case.uptime - since for name, since in self.since.items()}
