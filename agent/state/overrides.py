"""What operators have laid over the checks' results."""

import contextlib

import msgspec
from msgspec import Struct, structs

from agent.clock import Moment, iso
from agent.reasons import DRILL, PAUSED
from agent.state import keys
from agent.state.silences import Silence
from agent.state.store import Store
from checks import Finding


class Term(Struct, frozen=True):
    until: Moment
    who: str
    why: str

    def __str__(self) -> str:
        return f"by {self.who} until {iso(self.until.wall)}" + (f": {self.why}" if self.why else "")

    def waiting(self) -> str:
        return f"by {self.who} once the jobs here have ended" + (f": {self.why}" if self.why else "")


class NarrowSilence(Struct, frozen=True):
    check: str
    reason: str | None
    subject: str | None
    term: Term


class Overrides(Struct):
    silences: dict[str, Term] = {}  # of whole checks
    pause: Term | None = None  # holds past its time, until `validate` has run
    drill: Term | None = None
    # Release 0.1.0 kept these here. They are read only to migrate them into the node's standing.
    repeat_offender: str = ""
    guarded: dict[str, Moment] = {}
    pause_when_idle: float = 0  # the length of a pause that only closes the gates until the jobs have ended
    narrow_silences: list[NarrowSilence] = []  # apart, so that an older release does not take them for whole

    @property
    def stops_probes(self) -> bool:
        return self.pause is not None and not self.pause_when_idle

    @classmethod
    def read(cls, store: Store) -> "Overrides":
        """If one field cannot be decoded, the others still apply, and the store reports the fact."""
        if whole := store.get(keys.OVERRIDES, cls):
            return whole
        salvaged, stored = cls(), store.get(keys.OVERRIDES)
        for field in structs.fields(cls) if isinstance(stored, dict) else ():
            with contextlib.suppress(KeyError, msgspec.ValidationError):
                setattr(salvaged, field.name, msgspec.convert(stored[field.encode_name], field.type))
        return salvaged

    def take_in(self, later: "Overrides") -> None:
        """Add what operators did while this state was out of sight."""
        self.silences |= later.silences
        narrow = {(s.check, s.reason, s.subject): s for s in (*self.narrow_silences, *later.narrow_silences)}
        self.narrow_silences = list(narrow.values())
        self.drill = later.drill or self.drill
        if later.pause:
            self.pause, self.pause_when_idle = later.pause, later.pause_when_idle

    def save(self, store: Store) -> None:
        store.put(keys.OVERRIDES, self)

    def silenced(self, name: str, now: Moment) -> bool:
        """As a whole."""
        return name in self.silences and not now.has_passed(self.silences[name].until)

    def silences_at(self, now: Moment) -> list[Silence]:
        whole = (NarrowSilence(check, None, None, term) for check, term in self.silences.items())
        return [
            Silence(
                each.check, each.reason, each.subject, iso(each.term.until.wall), each.term.who, each.term.why
            )
            for each in (*whole, *self.narrow_silences)
            if not now.has_passed(each.term.until)
        ]

    def holds(self, now: Moment, *, with_pause: bool = True) -> list[Finding]:
        """What closes every gate, whatever the checks say."""
        holds = []
        if self.pause and with_pause:
            detail = f"pausing {self.pause.waiting()}" if self.pause_when_idle else f"paused {self.pause}"
            holds.append(PAUSED("", detail))
        if self.drill and not now.has_passed(self.drill.until):
            holds.append(DRILL("", f"not a real fault: a drill {self.drill}"))
        return holds
