"""The verdict on the host. A part that nobody asked for never gives an error."""

from collections.abc import Iterator

from msgspec import Struct, field, structs

from checks import NO_RESULT, Case, Finding, Judgement, Metric, Remember, Skip, Summary
from checks.host import reasons
from checks.host.interfaces import judge_remembered, judge_required
from checks.host.probe import Observation, Scan
from checks.host.settings import Settings
from checks.host.versions import judge_versions
from checks.readers.host import Array, Blocked
from checks.readers.mounts import normal
from checks.rules.timers import Timers

_GIB = 1 << 30
_MEMORY_SLACK = 0.02  # what a new kernel or firmware may reserve; the loss of one DIMM in 32 is more
_OF_THE_TOTAL = 0.9  # a min_memory_gib this near to MemTotal was taken from it
_MAX_BLOCKED = 256

CPUS = Metric("host_cpus", "Logical CPUs online.")
MEMORY = Metric("host_memory_bytes", "Memory that the kernel manages, without that of GPUs.")
CLOCK = Metric("host_clock_synced", "Whether the kernel's clock is synchronised.")
RAID_MISSING = Metric("host_raid_missing_members", "Members that an md array lacks.")
BLOCKED = Metric("host_blocked_processes", "Processes that have been in state D for max_blocked_seconds.")


class Memory(Struct):
    most_cpus: int = 0
    most_memory_bytes: int = 0
    blocked: Timers = field(default_factory=Timers)
    without_gpus: bool = False  # most_memory_bytes is known to leave their memory out
    interfaces: dict[str, str] = {}


HostCase = Case[Settings, Observation, Memory]


def judge(case: HostCase) -> Judgement:
    settings, seen = case.settings, case.observation
    scan = (seen.scan.value if seen.scan else None) or Scan()
    yield from _cpus(case)
    yield from _memory(case)
    yield from _mounts(settings, seen)
    yield from judge_required(settings, seen)
    yield from judge_remembered(case, case.memory.interfaces)
    yield from _units(settings, seen)
    for module, version in seen.modules.items():
        if version is None:
            yield reasons.MODULE_MISSING(module, f"the kernel module {module} is not loaded")
    yield from judge_versions(settings, seen)
    yield from _users(settings, seen)
    yield from _clock(seen)
    for array in scan.arrays or ():
        yield from _raid(array)
    if scan.blocked is not None:
        yield from _blocked(case, scan.blocked)
    if seen.scan and seen.scan.end != "done":
        yield structs.replace(seen.scan.failure("the host"), status="warn")

    versions = settings.kernel_version or settings.bios_version
    parts = {
        "CPU count": settings.expected_cpus,
        "memory size": settings.min_memory_gib,
        "mounts": settings.mounts,
        "interfaces": settings.interfaces or case.memory.interfaces,
        "units": settings.units,
        "modules": settings.modules,
        "versions": versions or settings.driver_versions or settings.firmware_versions,
        "users": settings.users,
        "clock": settings.clock_sync,
        "RAID": scan.arrays is not None,
        "blocked processes": scan.blocked is not None,
    }
    if checked := ", ".join(part for part, on in parts.items() if on):
        yield Summary(f"checked {checked}")
        if unchecked := ", ".join(part for part, on in parts.items() if not on):
            yield Summary(f"not checked: {unchecked}")
    elif not seen.scan:
        yield Skip("no part of the host check is configured")
    yield Remember(case.memory)


def _cpus(case: HostCase) -> Judgement:
    count, expected, memory = case.observation.cpus, case.settings.expected_cpus, case.memory
    memory.most_cpus = max(count or 0, 0 if case.cleared("cpus") else memory.most_cpus)
    if count is None:
        if expected:
            yield NO_RESULT("cpus", "the list of online CPUs cannot be read")
        return
    yield CPUS(count)
    if expected and count != expected:
        status = "fail" if count < expected else "warn"
        yield reasons.CPU_COUNT("cpus", f"{count} CPUs are online; expected {expected}", status=status)
    elif not expected and count < memory.most_cpus:
        yield reasons.SHRUNK("cpus", f"{count} CPUs are online; there were {memory.most_cpus}")


def _memory(case: HostCase) -> Judgement:
    size, least, memory = case.observation.memory_bytes, case.settings.min_memory_gib, case.memory
    of_gpus = case.observation.gpu_memory_bytes
    if size and of_gpus and not memory.without_gpus:
        memory.without_gpus = True
        if memory.most_memory_bytes > size + of_gpus / 2:
            memory.most_memory_bytes -= of_gpus
    memory.most_memory_bytes = max(size or 0, 0 if case.cleared("memory") else memory.most_memory_bytes)
    if size is None:
        if least:
            yield NO_RESULT("memory", "MemTotal cannot be read from meminfo")
        return
    yield MEMORY(size)
    has = f"the node has {size / _GIB:.1f} GiB of memory"
    if least and size < least * _GIB and _OF_THE_TOTAL <= least * _GIB / (size + of_gpus) <= 1:
        detail = f"{has}; min_memory_gib ({least:g}) is met only with the GPUs' {of_gpus / _GIB:.1f} GiB"
        yield reasons.MEMORY_SIZE(
            "memory", detail, status="warn", action="Lower min_memory_gib to the host's own memory."
        )
    elif least and size < least * _GIB:
        yield reasons.MEMORY_SIZE("memory", f"{has}; expected at least {least:g}")
    elif not least and size < memory.most_memory_bytes * (1 - _MEMORY_SLACK):
        yield reasons.SHRUNK("memory", f"{has}; it had {memory.most_memory_bytes / _GIB:.1f}")


def _mounts(settings: Settings, seen: Observation) -> Iterator[Finding]:
    if seen.mounts_error:
        yield NO_RESULT("mounts", seen.mounts_error)
        return
    for wanted in settings.required_mounts():
        path, mount = wanted.path, seen.mounts.get(wanted.path)
        if not mount or mount.point != normal(path):
            yield reasons.NOT_MOUNTED(path, f"nothing is mounted on {path}")
        elif mount.fstype == "autofs":
            yield NO_RESULT(
                path, f"{path} is an idle automount, so what it would mount is unknown", status="warn"
            )
        elif wanted.fstype not in (None, mount.fstype):
            yield reasons.NOT_MOUNTED(
                path, f"{path} is {mount.fstype} from {mount.source}; expected {wanted.fstype}"
            )
        # The superblock's flag, since a service's sandbox can make a sound mount read-only for it alone.
        elif wanted.writable and mount.superblock_read_only:
            yield reasons.READ_ONLY(path, f"{path} ({mount.fstype} on {mount.source}) is read-only")
        elif seen.shut_down and mount.point in (seen.shut_down.value or ()):
            yield reasons.SHUT_DOWN(path, f"{path} ({mount.fstype} on {mount.source}) has shut down")
    if seen.shut_down and seen.shut_down.end != "done":
        yield structs.replace(seen.shut_down.failure("mounts"), status="warn")


def parse_units(text: str) -> list[dict[str, str]]:
    """The properties of each unit that `systemctl show` was asked about, in order."""
    blocks = (block.splitlines() for block in text.split("\n\n"))
    return [dict(line.partition("=")[::2] for line in block) for block in blocks if block]


def _units(settings: Settings, seen: Observation) -> Iterator[Finding]:
    if not (outcome := seen.units):
        return
    if outcome.end != "done":
        yield outcome.failure("systemd")
        return
    states = parse_units(outcome.stdout)
    if outcome.exit_code or len(states) != len(settings.units) or not all("ActiveState" in s for s in states):
        why = " ".join((outcome.stderr or outcome.stdout).split()) or f"exit code {outcome.exit_code}"
        yield NO_RESULT("systemd", f"systemctl did not show the units: {why}")
        return
    for unit, state in zip(settings.units, states, strict=True):
        if state["ActiveState"] in ("active", "reloading", "refreshing"):
            continue
        if state.get("LoadState") == "not-found":
            yield reasons.UNIT_INACTIVE(unit, f"systemd knows no unit {unit}")
        else:
            yield reasons.UNIT_INACTIVE(unit, f"{unit} is {state['ActiveState']} ({state.get('SubState')})")


def _users(settings: Settings, seen: Observation) -> Iterator[Finding]:
    if not (outcome := seen.unknown_users):
        return
    waited = outcome.step_seconds
    starved = outcome.diagnosis and outcome.diagnosis.state == "R"
    if outcome.end == "done":
        for user in outcome.value or ():
            yield reasons.USER_LOOKUP(user, f"the user {user} is unknown")
    elif outcome.hung and outcome.step and waited >= settings.probe_timeout_seconds / 2 and not starved:
        yield reasons.USER_LOOKUP("users", f"{outcome.step} gave no answer in {waited:.0f} s")
    else:
        yield outcome.failure("users")


def _clock(seen: Observation) -> Judgement:
    if not (outcome := seen.clock_synced):
        return
    if outcome.end != "done":
        yield outcome.failure("clock")
        return
    yield CLOCK(bool(outcome.value))
    if not outcome.value:
        yield reasons.CLOCK_UNSYNCED("clock", "the kernel's clock is not synchronised")


def _raid(array: Array) -> Judgement:
    # Inactive ones are firmware RAID containers, or leftovers on a reused drive.
    if array.state == "inactive":
        return
    lacking = array.wanted - array.working
    yield RAID_MISSING(lacking or (0 if array.wanted else len(array.faulty)), array=array.name)
    bearable = {"raid4": 1, "raid5": 1, "raid6": 2}.get(array.level, max(array.wanted - 1, 0))
    notes = [
        *([f"{array.working} of {array.wanted} members work"] if array.wanted else []),
        *([f"{', '.join(array.faulty)} failed"] if array.faulty else []),
        *([f"rebuilding, at {array.recovery}"] if array.recovery else []),
    ]
    what, how = f"{array.name} ({array.level})", f": {'; '.join(notes)}" if notes else ""
    if array.state == "broken" or lacking > bearable:
        yield reasons.RAID_BROKEN(array.name, f"{what} is broken{how}")
    elif lacking:
        yield reasons.RAID_DEGRADED(array.name, f"{what} is degraded{how}")


def _blocked(case: HostCase, processes: list[Blocked]) -> Judgement:
    timers = case.memory.blocked
    # A busy reader is nearly always in state D too, but its count of context switches moves.
    by_key = {f"{p.pid}:{p.started}:{p.switches}": p for p in processes}
    oldest = sorted(by_key, key=lambda key: timers.since.get(key, case.uptime))[:_MAX_BLOCKED]
    lasted = timers.advance(case, dict.fromkeys(oldest, 0))
    lasting = [key for key in oldest if lasted[key] >= case.settings.max_blocked_seconds]
    yield BLOCKED(len(lasting))
    if lasting:
        named = ", ".join(
            f"{p.name} (pid {p.pid}{f', in {p.wait_channel}' if p.wait_channel else ''})"
            for p in (by_key[key] for key in lasting[:3])
        )
        more = f" and {len(lasting) - 3} more" if len(lasting) > 3 else ""
        seconds = lasted[lasting[0]]
        yield reasons.BLOCKED_PROCESSES("processes", f"in state D for up to {seconds:.0f} s: {named}{more}")
