"""What is remembered of each port that has been active: its best rate, its drops and its counters.

Times are uptimes of the present boot. Those of earlier boots are negative.
"""

from collections.abc import Iterator

from msgspec import Struct

from checks import Finding
from checks.rdma.reasons import CEILINGS, COUNTER_SATURATED, DROP_COUNTERS, ERROR_COUNTERS, FLAPPING
from checks.rdma.settings import Settings
from checks.readers.rdma import Port

_HOUR = 3600
_MAX_DROPS = 100
# The time of the last look only has to reveal long gaps, and each change of it is a write to disk.
_LOOK_GRAIN_SECONDS = 900


class Rise(Struct):
    """A counter's growth in the hour that began with its first increase."""

    since: float
    gained: int = 0


class Excess(Struct):
    at: float
    gained: int


class Record(Struct, omit_defaults=True):
    device: str
    number: int
    address: str = ""
    best_rate_gbps: float = 0.0
    up_this_boot: bool = False
    dropped: bool = False  # seen without a link since it was last active
    drops: list[float] = []
    looked_at: float = 0.0
    counters: dict[str, int] = {}
    rises: dict[str, Rise] = {}
    excesses: dict[str, Excess] = {}
    had_uverbs: bool = False

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


class Memory(Struct):
    boot_id: str = ""
    booted_at: float = 0.0
    records: list[Record] = []


def enter_boot(memory: Memory, boot_id: str, booted_at: float) -> None:
    """Keep findings across a reboot, but count nothing that the reboot itself did to the links."""
    if memory.boot_id == boot_id:
        return
    latest = max((max([r.looked_at, *r.drops]) for r in memory.records), default=0.0)
    shift = max(booted_at - memory.booted_at, latest)  # the clock may have been set back
    for record in memory.records:
        record.up_this_boot = record.dropped = False
        record.looked_at, record.counters, record.rises = 0.0, {}, {}
        record.drops = [at - shift for at in record.drops]
        for excess in record.excesses.values():
            excess.at = min(excess.at - shift, 0.0)
    memory.boot_id, memory.booted_at = boot_id, booted_at


def take_in(settings: Settings, record: Record, port: Port, now: float) -> None:
    if not port.active:
        record.dropped |= record.up_this_boot and not port.linked
        return
    # Below its last value, a counter was reset, and all that it holds is new.
    increases = {
        name: value - last if value >= last else value
        for name, value in port.counters.items()
        if (last := record.counters.get(name)) is not None
    }
    gap = now - record.looked_at
    # The counters see drops between our looks; we see those that a saturated counter cannot.
    drops = max(int(record.dropped), *(increases.get(name, 0) for name in DROP_COUNTERS))
    if drops:
        # The errors of losing and retraining a link belong to that drop.
        recent = _share(drops, settings.flap_window_seconds, gap)
        record.drops = [at for at in record.drops if now - at <= settings.flap_window_seconds]
        record.drops = [*record.drops, *[now] * min(recent, _MAX_DROPS)][-_MAX_DROPS:]
    else:
        for name in increases.keys() & ERROR_COUNTERS.keys():
            _add_errors(settings, record, name, _share(increases[name], _HOUR, gap), now)
    if gap >= _LOOK_GRAIN_SECONDS or not record.up_this_boot:
        record.looked_at = now
    record.counters |= port.counters
    record.best_rate_gbps = max(record.best_rate_gbps, port.rate_gbps)
    record.up_this_boot, record.dropped = True, False


def findings(settings: Settings, record: Record, port: Port, now: float) -> Iterator[Finding]:
    name = record.name
    if (
        len(record.drops) >= settings.flap_count
        and (quiet := now - record.drops[-1]) < settings.quiet_seconds
    ):
        hours = settings.flap_window_seconds / _HOUR
        detail = (
            f"{name} lost its link {len(record.drops)} times in {hours:g} h, last {quiet // 60:.0f} min ago"
        )
        yield FLAPPING(name, detail)
    record.excesses = {c: e for c, e in record.excesses.items() if now - e.at < settings.quiet_seconds}
    for reason in dict.fromkeys(counter.reason for counter in ERROR_COUNTERS.values()):
        grown = [
            f"{counter} grew by {excess.gained} (limit {_limit(settings, counter)})"
            for counter, rule in ERROR_COUNTERS.items()
            if rule.reason is reason and (excess := record.excesses.get(counter))
            if excess.gained > _limit(settings, counter)
        ]
        if grown:
            yield reason(name, f"on {name}, within an hour, {' and '.join(grown)}")
    if stuck := [f"{c} ({value})" for c, value in port.counters.items() if value == CEILINGS.get(c)]:
        yield COUNTER_SATURATED(name, f"{name} can count no more of {', '.join(stuck)}")


def _share(increase: int, window: float, gap: float) -> int:
    """The part of an increase that falls in one window, when nobody looked for longer than that."""
    return int(increase * window / gap) if gap > window + _LOOK_GRAIN_SECONDS else increase


def _limit(settings: Settings, counter: str) -> int:
    return settings.max_errors_per_hour.get(counter, ERROR_COUNTERS[counter].per_hour)


def _add_errors(settings: Settings, record: Record, counter: str, increase: int, now: float) -> None:
    if not increase:
        return
    rise = record.rises.get(counter)
    if not rise or now - rise.since > _HOUR:
        rise = record.rises[counter] = Rise(now)
    rise.gained += increase
    if rise.gained > _limit(settings, counter):
        record.excesses[counter] = Excess(now, rise.gained)
