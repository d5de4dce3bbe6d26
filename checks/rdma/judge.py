"""The verdict on the RDMA ports: which are watched, and whether each is there, up and fast."""

from collections.abc import Iterator

from msgspec import Struct

from checks import NO_RESULT, Case, Finding, Judgement, Metric, Remember, Sample, Skip, Summary, counted
from checks.rdma import history, reasons
from checks.rdma.history import Memory, Record
from checks.rdma.probe import Observation
from checks.rdma.settings import Settings
from checks.readers.rdma import Access, Device, Port

ACTIVE = Metric("rdma_port_active", "Whether a watched port is active.")
RATE = Metric("rdma_port_rate_bytes_per_second", "A watched port's link rate; 0 without a link.")
DROPS = Metric("rdma_port_recent_drops", "Times that the port lost its link within flap_window_seconds.")
EVENTS = Metric("rdma_port_events_total", "The port's error and link counters, as read.", "counter")
INFO = Metric("rdma_port_info", "The card behind a watched port.")

_LOAD_DRIVER = "Load the RDMA driver, such as mlx5_ib. After a kernel upgrade it may need to be rebuilt."

RdmaCase = Case[Settings, Observation, Memory]


class Link(Struct):
    device: Device
    port: Port
    access: Access | None = None
    record: Record | None = None  # once it has been active

    @property
    def name(self) -> str:
        return f"{self.device.name}:{self.port.number}"

    @property
    def kind(self) -> tuple[str, str]:
        """Ports of one kind are siblings. Those of an unknown board have none."""
        return self.device.board or self.device.name, self.port.link_layer


def judge(case: RdmaCase) -> Judgement:
    memory = case.memory
    history.enter_boot(memory, case.boot_id, case.now - case.uptime)
    links, unread = [], []
    for reading in case.observation.readings:
        if reading.outcome and reading.outcome.end == "done":
            links += [Link(reading.device, port, reading.access) for port in reading.outcome.value or ()]
        elif reading.outcome:
            unread.append(reading.device)
            yield reading.outcome.failure(reading.device.name)
    lost = _match_records(case, links, unread)
    watched = _watched(case, links)
    missing = list(_missing(case, links, unread, lost))
    yield from missing
    for link in watched:
        yield from _judge_link(case, link, watched)
        yield from _samples(case, link)
    if not unread:
        yield from _shortfall(case, watched, len(missing))

    if watched or missing or unread or case.named:
        active = sum(link.port.active for link in watched)
        others = len(links) - len(watched)
        left_out = sum(reading.outcome is None for reading in case.observation.readings)
        yield Summary(f"{active} of {len(watched)} watched ports are active")
        if unsure := sum(link.access == "unknown" for link in watched):
            yield Summary(f"not checked: whether jobs can open {counted(unsure, 'port')}")
        if others or left_out:
            yield Summary(
                f"not watched: {counted(others, 'other port')}, and {counted(left_out, 'device')} left out"
            )
    elif case.observation.readings:
        yield Skip("no RDMA port has been active, virtual functions and management devices aside")
    else:
        yield Skip("this node has no RDMA device")
    yield Remember(memory)


def _match_records(case: RdmaCase, links: list[Link], unread: list[Device]) -> list[Record]:
    """Give each link its record, brought up to date, and return the records of ports that are gone."""
    spare = [r for r in case.memory.records if not (case.cleared(r.name) or case.cleared(r.device))]
    # By address first, since udev renames devices and numbers shift when a card is lost.
    for link in links:
        if link.device.address:
            link.record = _take(spare, link, "address", link.device.address)
    renumbered = not any(link.record for link in links)
    for link in links:
        # An uncabled port can be given the name of a lost card.
        if not link.record and (link.port.linked or renumbered or not link.device.address):
            link.record = _take(spare, link, "name", link.name)
    for link in links:
        if link.port.active and not link.record:
            link.record = Record(link.device.name, link.port.number)
        if link.record and link.port.state:
            link.record.device = link.device.name
            if link.port.active:
                link.record.address = link.device.address
                link.record.had_uverbs |= link.access in ("open", "root_only")
            history.take_in(case.settings, link.record, link.port, case.uptime)

    left_out = [reading.device for reading in case.observation.readings if reading.outcome is None]
    # A bond takes the place of both functions of its card.
    bonded = {link.device.slot for link in links if "bond" in link.device.name and link.device.slot}
    spare = [
        record
        for record in spare
        if not (_among(record, left_out) or case.settings.ignores(record.device))
        and record.address.rpartition(".")[0] not in bonded
    ]
    case.memory.records = [*(link.record for link in links if link.record), *spare]
    return [record for record in spare if not _among(record, unread)]


def _take(records: list[Record], link: Link, field: str, value: str) -> Record | None:
    record = next((r for r in records if getattr(r, field) == value and r.number == link.port.number), None)
    if record:
        records.remove(record)
    return record


def _among(record: Record, devices: list[Device]) -> bool:
    # A sub-device has its parent's address.
    return any(
        d.address == record.address if record.address and not d.sub_device else d.name == record.device
        for d in devices
    )


def _expected(case: RdmaCase) -> int:
    return int(case.named) if case.settings.expected_count is None else case.settings.expected_count


def _watched(case: RdmaCase, links: list[Link]) -> list[Link]:
    if listed := case.settings.listed():
        return [k for k in links if {(k.device.name, None), (k.device.name, k.port.number)} & set(listed)]
    known = [link for link in links if link.record]
    # On a first boot without a subnet manager, blame the fabric rather than report ports missing.
    short = len(_counted(case.settings, known)) < _expected(case)
    return [link for link in links if link.record or (short and link.port.linked)]


def _counted(settings: Settings, links: list[Link]) -> list[Link]:
    """The ports that count towards `expected_count`, be they well or not: those of the fast kind."""
    rate = settings.expected_rate_gbps or 0
    fast = {
        k.kind for k in links if max(k.port.rate_gbps, k.record.best_rate_gbps if k.record else 0) >= rate
    }
    return [link for link in links if link.kind in fast or not fast]


def _missing(
    case: RdmaCase, links: list[Link], unread: list[Device], lost: list[Record]
) -> Iterator[Finding]:
    settings = case.settings
    # Cards do not all die at once. Their modules load late in a boot, and not at all after some upgrades.
    unloaded = len(lost) > 1 and not case.observation.readings
    remedy = {"action": _LOAD_DRIVER, "repair": "none"} if unloaded else {}
    for record in () if settings.ports else lost:
        at = f" at {record.address}" if record.address else ""
        yield reasons.MISSING(record.name, f"{record.name}{at} was active before, and is gone", **remedy)
    for device, number in settings.listed():
        present = any(k.device.name == device and number in (None, k.port.number) for k in links)
        if not (present or any(each.name == device for each in unread)):
            name = device if number is None else f"{device}:{number}"
            yield reasons.MISSING(name, f"{name} is in the config, but not on this node", repair="none")


def _shortfall(case: RdmaCase, watched: list[Link], missing: int) -> Iterator[Finding]:
    """Ports that are expected, and that no other finding accounts for."""
    fast, expected = _counted(case.settings, watched), _expected(case)
    if len(fast) + missing < expected:
        found = sum(link.port.linked for link in fast)
        detail = f"found {counted(found, 'RDMA port')} with a link; expected at least {expected}"
        yield reasons.MISSING(
            "", detail, action="Find the ports that are down or gone with ibstat.", repair="none"
        )


def _judge_link(case: RdmaCase, link: Link, watched: list[Link]) -> Iterator[Finding]:
    name, port = link.name, link.port
    if not port.state:
        yield NO_RESULT(name, f"the state of {name} cannot be read")
    elif not port.linked:
        yield reasons.DOWN(
            name, f"{name} is {port.state} ({port.physical_state or 'physical state unknown'})"
        )
    elif not port.active:
        yield reasons.NO_SUBNET_MANAGER(name, f"{name} has a link, but stays in state {port.state}")
    else:
        yield from _judge_access(link)
    if port.linked:
        yield from _judge_rate(case.settings, link, watched)
    if link.record:
        yield from history.findings(case.settings, link.record, port, case.uptime)


def _judge_access(link: Link) -> Iterator[Finding]:
    active = f"{link.name} is active, but"
    if link.access == "no_uverbs":
        yield reasons.CANNOT_OPEN(link.name, f"{active} has no uverbs device")
    elif link.access == "no_node":
        yield reasons.CANNOT_OPEN(link.name, f"{active} its uverbs device is not in /dev/infiniband")
    elif link.access == "root_only":
        yield reasons.CANNOT_OPEN(link.name, f"{active} only root can open its uverbs device", status="warn")
    # A node that uses RDMA only in the kernel, for storage, may never load ib_uverbs.
    elif link.access == "unknown" and link.record and link.record.had_uverbs:
        yield reasons.CANNOT_OPEN(link.name, f"{active} the uverbs device that it had is gone")


def _judge_rate(settings: Settings, link: Link, watched: list[Link]) -> Iterator[Finding]:
    name, rate, expected = link.name, link.port.rate_gbps, settings.expected_rate_gbps
    runs = f"{name} runs at {rate:g} Gb/s"
    if expected and _held_to_rate(settings, link, watched):
        if not rate:
            yield NO_RESULT(name, f"the rate of {name} cannot be read")
        elif rate < expected:
            yield reasons.SLOW(name, f"{runs}; expected {expected:g}")
        return
    siblings = 0.0 if expected else max(other.port.rate_gbps for other in watched if other.kind == link.kind)
    best = link.record.best_rate_gbps if link.record else 0.0
    # One kind of card can serve two networks, so being slower than its siblings proves nothing alone.
    if 0 < rate < min(siblings, best):
        yield reasons.SLOW(name, f"{runs}; it ran at {best:g} before, and its siblings run at {siblings:g}")
    elif 0 < rate < siblings:
        yield reasons.RATE_DIFFERS(name, f"{runs}; its siblings run at {siblings:g}")
    elif 0 < rate < best:
        yield reasons.RATE_DIFFERS(name, f"{runs}; it ran at {best:g} before")


def _held_to_rate(settings: Settings, link: Link, watched: list[Link]) -> bool:
    """With a count, the rate is asked of that many ports, and not of slower kinds beside them."""
    if settings.ports or not settings.expected_count:
        return True
    rate = settings.expected_rate_gbps or 0
    enough = sum(other.port.rate_gbps >= rate for other in watched) >= settings.expected_count
    was_fast = link.record is not None and link.record.best_rate_gbps >= rate
    return was_fast or (not enough and any(other is link for other in _counted(settings, watched)))


def _samples(case: RdmaCase, link: Link) -> Iterator[Sample]:
    name, device, port = link.name, link.device, link.port
    yield INFO(
        1,
        port=name,
        address=device.address,
        board=device.board,
        firmware=device.firmware,
        layer=port.link_layer,
    )
    if port.state:
        yield ACTIVE(port.active, port=name)
        yield RATE(port.rate_gbps * 1e9 / 8, port=name)
    drops = link.record.drops if link.record else []
    yield DROPS(sum(case.uptime - at <= case.settings.flap_window_seconds for at in drops), port=name)
    for counter, value in port.counters.items():
        yield EVENTS(value, port=name, counter=counter)
