"""What operators and the Slurm link have laid over the checks' results."""

from msgspec import Struct

from agent.clock import Moment, iso
from agent.reasons import DRILL, PAUSED, REPEAT_OFFENDER
from agent.state.store import Store
from checks import Finding

_KEY = "overrides"
NODE_RECORD = "slurm/record"  # the drains and reboots that `repeat_offender` rests on


class Term(Struct, frozen=True):
    until: Moment
    who: str
    why: str

    def __str__(self) -> str:
        return f"by {self.who} until {iso(self.until.wall)}" + (f": {self.why}" if self.why else "")


class Overrides(Struct):
    silences: dict[str, Term] = {}
    pause: Term | None = None  # holds past its time, until `validate` has run
    drill: Term | None = None
    repeat_offender: str = ""
    guarded: dict[str, Moment] = {}  # markers for which the fleet guard has tripped, and until when

    @classmethod
    def load(cls, store: Store) -> "Overrides":
        return store.get(_KEY, cls) or cls()

    def save(self, store: Store) -> None:
        store.put(_KEY, self)

    def silenced(self, name: str, now: Moment) -> bool:
        return name in self.silences and not now.has_passed(self.silences[name].until)

    def guarded_markers(self, now: Moment) -> frozenset[str]:
        return frozenset(marker for marker, until in self.guarded.items() if not now.has_passed(until))

    def holds(self, now: Moment) -> list[Finding]:
        """What closes every gate, whatever the checks say."""
        holds = []
        if self.repeat_offender:
            holds.append(REPEAT_OFFENDER("", self.repeat_offender))
        if self.pause:
            holds.append(PAUSED("", f"paused {self.pause}"))
        if self.drill and not now.has_passed(self.drill.until):
            holds.append(DRILL("", f"not a real fault: a drill {self.drill}"))
        return holds
