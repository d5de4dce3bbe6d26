"""The verdict on the node's drives: which are there, which answer, and what has changed."""

import errno
from collections import Counter
from collections.abc import Iterator

from msgspec import Struct

from checks import MISCONFIGURED, Case, Finding, Judgement, Remember, Skip, Summary, counted
from checks.nvme import metrics, reasons
from checks.nvme.probe import Drive, Health, Observation, Refused
from checks.nvme.settings import Settings
from checks.nvme.smart import judge_log
from checks.readers.nvme.admin import Refusal, unanswered
from checks.readers.nvme.controllers import Controller

_EMERGENCY_FIRMWARE = "ERRORMOD"  # Samsung's; such a drive sets no warning bit
_MAX_RECORDS = 256


class Memory(Struct):
    slots: dict[str, str] = {}  # PCI address to the serial last seen there
    media_errors: dict[str, int] = {}  # serial to the count when first seen, or cleared
    boot_id: str = ""  # that `resetting` belongs to
    resetting: dict[str, float] = {}  # PCI address to the uptime when first seen so


NvmeCase = Case[Settings, Observation, Memory]


def judge(case: NvmeCase) -> Judgement:
    drives, memory = case.observation.drives, case.memory
    records = _record_names(drives)
    rebooted = memory.boot_id != case.boot_id
    _forget(case, records)
    yield from _presence(case, rebooted)
    barrier = "" if case.named else _barrier(case)
    read = 0
    for drive in drives:
        controller, health = drive.controller, _value(drive)
        yield from metrics.of_controller(controller)
        if controller.firmware == _EMERGENCY_FIRMWARE:
            yield reasons.FIRMWARE_FAILED(
                controller.address, f"{controller} runs firmware {controller.firmware}"
            )
        if isinstance(health, Health):
            read += 1
            memory.resetting.pop(controller.address, None)
            yield from judge_log(case.settings, controller, health)
            yield from _media_errors(case, controller, records[controller.name], health.smart.media_errors)
            yield from metrics.of_log(controller.address, health.identity, health.smart)
        elif not (barrier and health):
            yield _unread(case, drive)
    if barrier:
        yield Skip(barrier)
    elif drives or case.named or memory.slots:
        yield metrics.DRIVES(len(drives))
        yield Summary(f"read the SMART log of {read} of {counted(len(drives), 'drive')}")
    else:
        yield Skip("this node has no local NVMe drive")
    yield Remember(memory)


def _value(drive: Drive) -> Health | Refused | None:
    return drive.outcome.value if drive.outcome and drive.outcome.end == "done" else None


def _refusal(drive: Drive) -> Refusal | None:
    value = _value(drive)
    return value.refusal if isinstance(value, Refused) else None


def _record_names(drives: list[Drive]) -> dict[str, str]:
    """Each controller's key in `media_errors`: its serial, unless virtual drives share it."""
    controllers = [drive.controller for drive in drives]
    uses = Counter(each.serial for each in controllers)
    return {
        each.name: each.serial if each.serial and uses[each.serial] == 1 else f"{each.serial}@{each.address}"
        for each in controllers
    }


def _forget(case: NvmeCase, records: dict[str, str]) -> None:
    memory = case.memory
    addresses = {
        records[drive.controller.name]: drive.controller.address for drive in case.observation.drives
    }
    slot_of = {serial: address for address, serial in memory.slots.items()} | addresses
    kept = [
        name
        for name in memory.media_errors
        if not (case.cleared(name) or case.cleared(slot_of.get(name, name)))
    ]
    if len(kept) > _MAX_RECORDS:  # else a new order would have a removal's denial wait for the disk
        kept.sort(key=addresses.__contains__)  # the records of drives that are gone are the first to go
    memory.media_errors = {name: memory.media_errors[name] for name in kept[-_MAX_RECORDS:]}
    memory.slots = {
        address: serial
        for address, serial in memory.slots.items()
        if not (case.cleared(address) or case.cleared(serial))
    }
    same_boot = memory.boot_id == case.boot_id
    memory.resetting = {
        at: since for at, since in memory.resetting.items() if same_boot and at in addresses.values()
    }
    memory.boot_id = case.boot_id


def _presence(case: NvmeCase, rebooted: bool) -> Iterator[Finding]:
    # Only a drive that we have seen is worth a reboot: the config itself may be what is wrong.
    gone = [reasons.MISSING(each.subject, each.detail, repair="none") for each in case.observation.absent]
    if not case.settings.devices:
        gone += _empty_slots(case, rebooted)
    yield from gone
    found = len(case.observation.drives)
    expected = int(case.named) if case.settings.expected_count is None else case.settings.expected_count
    if found + len(gone) < expected:
        yield reasons.MISSING(
            "", f"found {counted(found, 'NVMe drive')}; expected at least {expected}", repair="none"
        )


def _empty_slots(case: NvmeCase, rebooted: bool) -> Iterator[Finding]:
    slots = case.memory.slots
    controllers = [drive.controller for drive in case.observation.drives]
    # One that is still starting has not said what it is, and may be a cloud volume.
    present = {
        each.address: each.serial or slots.get(each.address, "")
        for each in controllers
        if each.serial or each.state == "live" or each.address in slots
    }
    empty = [address for address in slots if address not in present]
    # A new card or BIOS can renumber the bus: then as many addresses are new as are empty.
    renumbered = len(present.keys() - slots.keys()) >= len(empty)
    # A virtual machine that was stopped comes back with other drives, and on Azure at other addresses.
    other_host = rebooted and set(slots.values()).isdisjoint(present.values())
    for address in empty:
        if renumbered and (other_host or slots[address] in present.values()):
            del slots[address]
        else:
            yield reasons.MISSING(address, f"the drive at {address} (serial {slots[address]}) is gone")
    slots.update(present)


def _barrier(case: NvmeCase) -> str:
    """Why this process can read no drive at all, if that is so."""
    refusals = [_refusal(drive) for drive in case.observation.drives if drive.outcome]
    if refusals and all(refusal and refusal.denied for refusal in refusals):
        return "reading NVMe SMART logs needs root"
    # A container sees the host's drives in sysfs. If we once read them, losing them is an error.
    unseen = refusals and all(refusal and refusal.errno == errno.ENOENT for refusal in refusals)
    return "the NVMe drives have no device nodes here" if unseen and not case.memory.media_errors else ""


def _unread(case: NvmeCase, drive: Drive) -> Finding:
    controller, refusal = drive.controller, _refusal(drive)
    address = controller.address
    if drive.outcome and not refusal:
        if silence := unanswered(drive.outcome, case.settings.probe_timeout_seconds):
            return reasons.HUNG(address, f"{controller} {silence}")
        return drive.outcome.failure(address)
    if refusal and refusal.denied:
        return MISCONFIGURED(address, f"reading the SMART log of {controller} needs root: {refusal}")
    if refusal and not refusal.resetting:
        # Every real drive has the log. One that was merely discovered without it is a virtual drive.
        harmless = refusal.unsupported and not case.named
        return reasons.UNREADABLE(address, f"{controller}: {refusal}", status="warn" if harmless else "error")
    # Away from the PCI bus, a controller that is not live points at the network.
    scope = "node" if controller.transport == "pcie" else "shared"
    state = str(refusal) if refusal else f"its state is {controller.state}"
    if controller.dead:
        return reasons.CONTROLLER_DEAD(address, f"{controller} is out of service: {state}", scope=scope)
    lasted = case.uptime - case.memory.resetting.setdefault(address, case.uptime)
    if lasted > case.settings.reset_grace_seconds:
        detail = f"{controller} has not been live for {lasted:.0f} s: {state}"
        return reasons.CONTROLLER_DEAD(address, detail, scope=scope)
    return reasons.RESETTING(address, f"{controller} is not live: {state}", scope=scope)


def _media_errors(case: NvmeCase, controller: Controller, record: str, count: int) -> Iterator[Finding]:
    accepted = case.memory.media_errors[record] = min(count, case.memory.media_errors.get(record, count))
    if count - accepted > case.settings.max_new_media_errors:
        detail = f"the media errors of {controller} have grown from {accepted} to {count}"
        yield reasons.MEDIA_ERRORS_GROWING(controller.address, detail)
    elif count:
        yield reasons.MEDIA_ERRORS(
            controller.address, f"{controller} has had {counted(count, 'media error')} in its life"
        )
