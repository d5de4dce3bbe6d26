"""What a ticket needs beyond a snapshot: the faults, their parts' labels and the kernel's records of them."""

import contextlib
import glob
import time

from msgspec import Struct

from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.record import drains
from agent.record.findings import Findings, blames_hardware
from agent.state.entries import About, HistoryEntry, Query
from agent.tasks import in_thread
from agent.text import serial_in
from checks import Finding
from checks.readers import labels
from checks.readers.labels import Label
from checks.readers.pci import nvidia_gpus
from checks.readers.sysfs import attribute

DAYS = 90  # how far back it looks for a fault, if none is open
_READING_SECONDS = 10.0
_MOST_PARTS = 4
_RECORDS = 8


class Fault(Struct):
    check: str
    about: About
    text: str
    action: str = ""
    since: float | None = None
    open: bool = True


class Part(Struct):
    subject: str
    faults: list[Fault]
    serial: str = ""  # when it failed
    label: Label | None = None  # None if it does not answer
    replaced_by: str = ""  # the serial of the part that is there now
    slot: str = ""
    history: list[HistoryEntry] = []
    records: list[str] = []
    evidence: str = ""


class Ticket(Struct):
    parts: list[Part]
    more_parts: list[str]
    place: dict[str, str]  # of the node
    unread: str = ""  # why the parts were not asked


async def gather(node: Node, monitor: Monitor, findings: Findings, unread: str) -> Ticket:
    """With `unread`, as in a pause, no part is touched."""
    history = await node.store.history(Query(kinds=("finding", "drain", "operator"), limit=5000))
    parts = _faulty_parts(node, monitor, findings, history)
    found = [] if unread else await read_labels(node)
    sysfs = node.services.paths.sysfs
    for part in parts[:_MOST_PARTS]:
        part.serial = next((fault.about.serial for fault in part.faults if fault.about.serial), "")
        names = {part.subject, drains.log_name(part.subject)} - {""}
        here = [label for label in found if names & {label.address, label.name}]
        same = [label for label in (*here, *found) if label.serial == part.serial != ""]
        part.label = next(iter(same or here), None)
        if part.label and part.serial and part.label.serial not in ("", part.serial):
            part.replaced_by, part.label = part.label.serial, None
        address = part.label.address if part.label else part.subject
        part.slot = await in_thread(labels.pci_slot, sysfs, address)
        part.history = [entry for entry in history if _concerns(entry, part)]
        part.evidence, kept = await in_thread(_kept_records, node.store.folder, part.subject)
        lines = (kept or await drains.excerpt(node, address)).split("\n")
        name = drains.log_name(address)
        part.records = [line for line in lines if name and name in line.lower() and line[0] != "#"][
            -_RECORDS:
        ]
    in_rack = next((label for label in found if label.chassis), Label("", ""))
    chassis = in_rack.chassis or await in_thread(attribute, f"{sysfs}/class/dmi/id/chassis_serial")
    more = [part.subject for part in parts[_MOST_PARTS:]]
    return Ticket(parts[:_MOST_PARTS], more, {"chassis": chassis, "tray": in_rack.tray}, unread)


def _faulty_parts(
    node: Node, monitor: Monitor, findings: Findings, history: list[HistoryEntry]
) -> list[Part]:
    """Those that fail now, then those that failed lately, since a reboot ends most findings, then warnings."""
    current = [
        _open_fault(latest.spec.name, finding, findings.since(latest.spec.name, finding))
        for latest in monitor.all_latest()
        for finding in latest.result.findings
        if blames_hardware(node, latest.spec.name, finding)
    ]
    past = [
        Fault(entry.check, entry.finding, entry.text, since=entry.at, open=False)
        for entry in reversed(history)
        if (entry.name, entry.status) == ("raised", "fail") and entry.at > time.time() - DAYS * 86400
        if entry.finding and entry.finding.hardware
    ]
    failing, warning = ([f for f in current if f.about.status == status] for status in ("fail", "warn"))
    subjects = dict.fromkeys(fault.about.subject for fault in failing or [*past, *warning])
    parts = {subject: Part(subject, []) for subject in subjects}
    for fault in (*failing, *past, *warning):
        if part := parts.get(fault.about.subject):
            first = part.faults[0].about if part.faults else fault.about
            repeated = any(
                (f.about.code, f.about.reason) == (fault.about.code, fault.about.reason) for f in part.faults
            )
            if not repeated and fault.about.serial in ("", first.serial or fault.about.serial):
                part.faults.append(fault)
    return list(parts.values())


def _open_fault(check: str, finding: Finding, since: float | None) -> Fault:
    return Fault(
        check, About.of(finding, True, serial_in(finding.detail)), str(finding), finding.action, since
    )


def _concerns(entry: HistoryEntry, part: Part) -> bool:
    """An earlier part in the same slot has its own history."""
    about = entry.finding
    if about is None:
        return entry.name == "clear" and any(entry.check == fault.check for fault in part.faults)
    return (
        about.subject == part.subject and about.hardware and about.serial in ("", part.serial or about.serial)
    )


async def read_labels(node: Node) -> list[Label]:
    sysfs = node.services.paths.sysfs
    children = node.children("ticket", _READING_SECONDS)
    try:
        others = await children.call(labels.read_others, sysfs, lease="labels", timeout=_READING_SECONDS / 2)
        gpus = await children.survey(labels.read_gpu, {f"nvml:{at}": at for at in nvidia_gpus(sysfs)})
    finally:
        children.close()
    return [*(gpu.value for gpu in gpus.values() if gpu.value and gpu.value.uuid), *(others.value or ())]


def _kept_records(state_dir: str | None, subject: str) -> tuple[str, str]:
    """The path and the text of what the latest drain for this part kept."""
    folder = glob.escape(f"{state_dir}/evidence/{drains.FOLDER}")
    for path in sorted(glob.glob(f"{folder}/*/{drains.FILE}"), reverse=True):
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            if file.readline().rstrip("\n").partition("] ")[2] == subject:
                return path, file.read()
    return "", ""
