"""Faults of the host that the kernel logs, and a site's own messages."""

import contextlib
import os
import re

from msgspec import structs

from checks import (
    NO_RESULT,
    Case,
    Check,
    Context,
    Finding,
    Judgement,
    KernelLog,
    Metric,
    Paths,
    Reason,
    Remember,
    Skip,
    Summary,
)
from checks.kernel.digest import HostDigest, recovery_key
from checks.kernel.reasons import CODE, FILESYSTEM_DOWN, GPU_WEDGED, NVME_DISABLED, RECORDS_LOST
from checks.kernel.settings import Settings, complete
from checks.readers.mounts import MountTableError, mount_holding, read_table
from checks.readers.nvme.controllers import list_controllers
from checks.readers.pci import integrated_gpus
from checks.rules.kernel_events import Entry, Events, Ledger, coverage, incidents

FAULTS = Metric("kernel_faults_total", "Faults in this boot's kernel log; a burst counts once.", "counter")


class Observation(KernelLog[Events]):
    """With what the node says of the devices in the log. A saved log is not about this node."""

    watched: dict[str, str] = {}  # by block device, a watched path on it
    volumes: list[str] = []  # NVMe controllers that are no drives of this node
    integrated: list[str] = []  # GPUs that are the processor's display; "" too, if all are


async def probe(context: Context, settings: Settings) -> Observation:
    log = await context.kernel_log(lambda: HostDigest(settings))
    seen = Observation(*structs.astuple(log))
    logged = set() if log.saved else {event.kind.reason for event in log.summary.events}
    if FILESYSTEM_DOWN.name in logged:
        seen.watched = _devices(context.paths, ("/",) if settings.paths is None else settings.paths)
    if NVME_DISABLED.name in logged:
        seen.volumes = [each.name for each in list_controllers(context.paths.sysfs) if not each.local]
    if GPU_WEDGED.name in logged and (gpus := integrated_gpus(context.paths.sysfs)):
        # Older drivers log a fault without naming the device.
        seen.integrated = [name for name, built_in in (gpus | {"": all(gpus.values())}).items() if built_in]
    return seen


def _devices(paths: Paths, watched: tuple[str, ...]) -> dict[str, str]:
    found: dict[str, str] = {}
    with contextlib.suppress(MountTableError):
        table = read_table(paths.procfs)
        for path in watched:
            if mount := mount_holding(table, path):
                # The log says dm-4 where the table says /dev/mapper/NAME. Btrfs has no device number.
                for name in (os.path.realpath(f"{paths.sysfs}/dev/block/{mount.device}"), mount.source):
                    found.setdefault(os.path.basename(name), path)
    return found


def judge(case: Case[Settings, Observation, Ledger]) -> Judgement:
    log, ledger, settings = case.observation, case.memory, case.settings
    own = {
        rule.reason: Reason(CODE.name, rule.reason, "", rule.action, rule.status, rule.scope)
        for rule in settings.patterns
    }

    def still_wanted(entry: Entry) -> bool:
        ignored = any(re.search(pattern, entry.event.text) for pattern in settings.ignore)
        return (entry.event.kind.reason in own or entry.event.kind.reason in CODE.reasons) and not ignored

    def describe(entry: Entry) -> Finding:
        kind, evidence = entry.event.kind, entry.evidence(log.saved)
        if kind.reason in own:
            return own[kind.reason](kind.subject, evidence)
        reason = CODE.reasons[kind.reason]
        if reason is FILESYSTEM_DOWN and (path := log.watched.get(kind.subject)):
            return reason(kind.subject, f"{path} is on {kind.subject}: {evidence}", status="fail")
        if reason is NVME_DISABLED and (kind.status == "warn" or kind.subject in log.volumes):
            detail, action = f"{kind.subject} is a cloud volume: {evidence}", "Attach the volume again."
            return reason(kind.subject, detail, status="warn", action=action, repair="none")
        if reason is GPU_WEDGED and kind.subject in log.integrated:
            action = "Look for missing firmware files in dmesg. If jobs use this GPU, reboot the node."
            detail = f"the processor's integrated GPU: {evidence}"
            return reason(kind.subject, detail, status="warn", action=action, repair="none")
        return reason(kind.subject, evidence, status=kind.status)

    # The settings may have changed since these were remembered.
    ledger.entries = list(filter(still_wanted, ledger.entries))
    ledger.take_in(case, log, log.summary)
    for entry in ledger.entries:
        kind = entry.event.kind
        if entry.event.last < log.summary.recovered.get(recovery_key(kind.reason, kind.subject), -1):
            entry.settle()
    ledger.clear(case.cleared)
    yield Remember(ledger)

    if log.error and not case.named and ledger.bookmark is None:
        yield Skip(log.error)
        return
    for _, finding in ledger.standing(case, describe, settings.warn_for_seconds):
        yield finding
    yield from ledger.losses(case, RECORDS_LOST, settings.warn_for_seconds)
    if log.error:
        yield NO_RESULT("", f"cannot see kernel faults: {log.error}")
    else:
        yield Summary(f"read {coverage(log, log.summary)}")
    for (_, reason, subject), count in incidents(ledger.entries).items():
        yield FAULTS(count, reason=reason, subject=subject)


CHECK = Check(
    description="Memory, PCIe, disk, network, lockup and AMD or Intel GPU faults in the kernel log.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Ledger,
    autodetect=True,
    part="device",
    complete=complete,
    probe_settings=("patterns", "ignore", "paths"),
    markers_for=lambda settings: [f"{CODE.name}[{pattern.reason}]" for pattern in settings.patterns],
    reads_kernel_log=True,
)
