"""A ticket as plain text, to paste into a vendor's form."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from agent.clock import iso
from agent.state.entries import HistoryEntry
from agent.text import printable
from agent.tools.ticket.gathering import DAYS, Fault, Part, Ticket
from checks import counted
from checks.readers.labels import Label

_FAULTS, _EVENTS = 4, 10


def render(content: dict[str, Any]) -> str:
    """`content` is a snapshot with its `ticket`."""
    return "".join(printable(line).rstrip() + "\n" for line in _lines(content))


def _lines(content: dict[str, Any]) -> Iterator[str]:
    ticket, versions = msgspec.convert(content["ticket"], Ticket), content["versions"]
    yield f"Hardware ticket for {content['node']}, written {content['taken_at']}"
    yield from content["note"].splitlines()
    yield ""
    yield "Node"
    yield from _fields(
        ("Product", versions.get("product")),
        ("Serial", versions.get("product_serial")),
        ("Chassis", ticket.place["chassis"]),
        ("In the chassis", ticket.place["tray"]),
        ("BIOS", versions.get("bios")),
        ("System", ", ".join(filter(None, map(versions.get, ("os", "kernel", "machine"))))),
        ("NVIDIA driver", versions.get("nvidia_driver")),
        ("healthctl", versions["healthctl"]),
    )
    for part in ticket.parts:
        yield ""
        yield from _part(part, ticket.unread)
    if ticket.more_parts:
        yield from ("", f"Also at fault: {', '.join(ticket.more_parts)}. healthctl snapshot has them all.")
    if not ticket.parts:
        yield from (
            "",
            f"No finding blames a part of this node, and none has failed in the last {DAYS} days of its history.",
        )


def _part(part: Part, unread: str) -> Iterator[str]:
    label = part.label or Label("Part", part.subject)
    yield f"{label.kind} {part.subject or 'not named by the fault'}"
    slot = ", ".join(filter(None, [label.slot, part.slot and f"PCI slot {part.slot}"]))
    yield from _fields(
        ("Model", label.model),
        ("Serial", part.serial or label.serial or "not known"),
        ("Part number", label.part_number or "not known"),
        ("Firmware", label.firmware or "not known"),
        ("UUID" if label.kind == "GPU" else "GUID", label.uuid),
        ("PCI address", label.address if label.address != part.subject else ""),
        ("Slot", slot or "not known"),
    )
    if part.replaced_by:
        yield f"  This part has been replaced. Serial {part.replaced_by} is in its place now."
    elif not part.label:
        yield f"  The part was not asked: {unread}." if unread else "  The part did not identify itself."
    for fault in part.faults[:_FAULTS]:
        yield ""
        yield from _fault(fault)
    if part.history:
        drains = sum(entry.kind == "drain" for entry in part.history)
        yield from ("", f"  History ({counted(drains, 'drain')} of the node for this part)")
        yield from [f"    and {len(part.history) - _EVENTS} before these"] * (len(part.history) > _EVENTS)
        yield from (f"    {iso(entry.at)} {_event(entry)}" for entry in part.history[-_EVENTS:])
    if part.records:
        yield from ("", f"  Kernel log (more in {part.evidence})" if part.evidence else "  Kernel log")
        yield from (f"    {record[:300]}" for record in part.records)


def _fault(fault: Fault) -> Iterator[str]:
    when = f"raised {iso(fault.since)}, " if fault.since else ""
    kind = "Fault" if fault.about.status == "fail" else "Warning"
    yield f"  {kind} ({when}{'still open' if fault.open else 'no longer shown'})"
    yield f"    {fault.text}"
    if fault.action:
        yield f"    Remedy: {fault.action}"


def _event(entry: HistoryEntry) -> str:
    """Without who acted, which is the site's own business."""
    if not entry.finding:
        return f"an operator cleared {entry.check}"
    what = "node drained for" if entry.kind == "drain" else entry.name
    under = f" under {counted(len(entry.jobs), 'job')}" if entry.jobs and entry.name == "raised" else ""
    return f"{what} {entry.finding.code}[{entry.finding.reason}]{under}"


def _fields(*fields: tuple[str, str | None]) -> Iterable[str]:
    return (f"  {name + ':':16}{value}" for name, value in fields if value)
