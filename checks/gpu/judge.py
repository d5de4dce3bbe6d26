"""Whether the node has all its GPUs and each of them answers. condition.py judges the answers."""

from collections.abc import Iterator

from msgspec import Struct, field

from checks import Case, Finding, Judgement, Metric, Outcome, Remember, Skip, Summary, counted
from checks.contract.subjects import pci_address
from checks.gpu import condition, reasons, slowdown
from checks.gpu.probe import Observation
from checks.gpu.settings import Settings
from checks.readers.nvml import Gpu, Gpus, Return
from checks.readers.nvml.readings import INIT_STEP, Identity
from checks.rules.gpus import ALL_IGNORED, NO_GPU, blame, blind_spots, not_offered, readable
from checks.rules.offenders import FaultHistory, escalate, track_offenders
from checks.rules.timers import Storms, Timers

PRESENT = Metric("gpus_present", "GPUs on the PCI bus.")
EXPECTED = Metric("gpus_expected", "GPUs that should be on the PCI bus.")


class Memory(Struct):
    known: dict[str, Identity] = {}  # by address; a GPU that is lost cannot say who it is
    records: list[FaultHistory] = []
    hangs: Timers = field(default_factory=Timers)
    strains: Timers = field(default_factory=Timers)
    slowdowns: slowdown.Slowdowns = field(default_factory=slowdown.Slowdowns)
    replays: Storms = field(default_factory=Storms)


GpuCase = Case[Settings, Observation, Memory]

_DRIVER_FAULTS = {
    Return.DRIVER_NOT_LOADED.value: (reasons.DRIVER_MISSING, "the driver is not loaded"),
    Return.LIBRARY_NOT_FOUND.value: (reasons.DRIVER_MISSING, "libnvidia-ml.so.1 cannot be loaded"),
    Return.LIB_RM_VERSION_MISMATCH.value: (reasons.DRIVER_MISMATCH, "the library and the module differ"),
}


def judge(case: GpuCase) -> Judgement:
    settings, memory = case.settings, case.memory
    outcomes = settings.select(case.observation.gpus)
    gpus = readable(outcomes)
    gone = _take_stock(case, outcomes)
    expected = _expected(case, gpus)

    driver = _driver_faults(outcomes)
    unreachable = [*_lost(outcomes, memory.known), *_hung(case, outcomes)]
    faults = [
        *_missing(case, len(outcomes), expected, gone),
        *unreachable,
        *condition.faults(case, gpus, memory.strains, memory.slowdowns),
        *condition.replay_storms(case, gpus, memory.replays),
        *_leftovers(case, gpus),
    ]
    own = [fault for fault in faults if fault.repair == "reset"]
    offenders = track_offenders(case, memory.records, reasons.REPEAT_OFFENDER, memory.known.values(), own)
    yield Remember(memory)
    yield from driver
    yield from escalate(offenders, faults)
    if not driver:
        explained = {finding.subject for finding in unreachable}
        yield from blind_spots(
            {address: outcome for address, outcome in outcomes.items() if address not in explained},
            vital=("recovery action", *(["PCIe width"] if settings.expected_pcie_width else [])),
            minor=("clock events", "temperature", "processes"),
        )

    if not (outcomes or expected):
        yield Skip(ALL_IGNORED if case.observation.gpus else NO_GPU)
        return
    yield PRESENT(len(outcomes))
    yield EXPECTED(expected)
    for gpu in gpus:
        yield from condition.samples(gpu)
    if gpus:
        models = ", ".join(sorted({gpu.name or "unnamed" for gpu in gpus}))
        gaps = not_offered(gpus, condition.lacking(gpus, settings))
        if ignored := sorted(case.observation.gpus.keys() - outcomes.keys()):
            gaps += f"; ignored: {', '.join(ignored)}"
        yield Summary(f"{counted(len(gpus), 'GPU')} ({models}), driver {gpus[0].driver_version}{gaps}")


def _take_stock(case: GpuCase, outcomes: Gpus) -> list[Identity]:
    """Remember the GPUs that are here, and give those that were and are not."""
    before = case.memory.known
    here = {
        address: outcome.value.identity
        if outcome.value and outcome.value.uuid
        else before.get(address, Identity(address))
        for address, outcome in outcomes.items()
    }
    kept = [
        gpu
        for address, gpu in before.items()
        if not (case.cleared(address) or case.settings.ignores(address))
    ]
    # Firmware can renumber the bus, so only a smaller count is a loss. The UUID tells best which GPU it is.
    uuids = {gpu.uuid for gpu in here.values() if gpu.uuid}
    vacated = sorted((gpu for gpu in kept if gpu.address not in here), key=lambda gpu: gpu.uuid in uuids)
    arrived = len(here.keys() - before.keys())
    vacated = vacated[: max(0, len(vacated) - arrived)]
    case.memory.known = here | {gpu.address: gpu for gpu in vacated}
    return [Identity(gpu.address) if gpu.uuid in uuids else gpu for gpu in vacated]


def _expected(case: GpuCase, gpus: list[Gpu]) -> int:
    """How many GPUs should be in use. Those that the node ignores are among `expected_count`."""
    count, on_bus, known = case.settings.expected_count, case.observation.gpus, len(case.memory.known)
    if count is None:
        return max(known, int(case.named and not on_bus))
    ignored = set(case.settings.ignore_gpus) - set(map(pci_address, case.settings.ignore))
    models = {gpu.name for gpu in gpus}
    answering = readable({address: on_bus[address] for address in ignored & on_bus.keys()})
    display_cards = sum(bool(gpu.name and models) and gpu.name not in models for gpu in answering)
    # An address that is not on the bus may be a typo, which must not excuse a GPU that was seen and is gone.
    return max(count - len(ignored) + display_cards, min(known, count))


def _missing(case: GpuCase, present: int, expected: int, gone: list[Identity]) -> Iterator[Finding]:
    if present >= expected:
        return
    count = f"{present} of {counted(expected, 'GPU')}"
    if aside := len(case.observation.gpus) - present:
        count = (
            f"{counted(present + aside, 'GPU')}; without the {aside} ignored, that is {present} of {expected}"
        )
    for gpu in gone:
        yield reasons.MISSING(gpu.address, gpu.describe(f"is gone from the PCI bus, which shows {count}"))
    if not gone:
        yield reasons.MISSING("", f"the PCI bus shows {count}" if present + aside else NO_GPU)


def _driver_faults(outcomes: Gpus) -> list[Finding]:
    for outcome in outcomes.values():
        failure = outcome.value and outcome.value.failures.get("init")
        if failure and failure.code in _DRIVER_FAULTS:
            reason, what = _DRIVER_FAULTS[failure.code]
            return [reason("", f"the PCI bus shows {counted(len(outcomes), 'GPU')}, but {what}")]
    return []


def _lost(outcomes: Gpus, known: dict[str, Identity]) -> Iterator[Finding]:
    fatal = {Return.GPU_IS_LOST, Return.INSUFFICIENT_POWER, Return.IRQ_ISSUE}
    # A container can make every GPU give "unknown error"; it blames one only if others answer.
    unopenable = {Return.NOT_FOUND, *([Return.UNKNOWN] if readable(outcomes) else [])}
    for address, outcome in outcomes.items():
        failures = outcome.value.failures if outcome.value else {}
        for query, failure in failures.items():
            if query == "init":
                break
            if failure.code == Return.RESET_REQUIRED:
                if not (outcome.value and outcome.value.recovery_action):
                    yield reasons.RECOVERY_ACTION(address, known[address].describe("needs a reset"))
                break
            if failure.code in fatal or (query == "handle" and failure.code in unopenable):
                yield reasons.LOST(address, known[address].describe(f"does not answer: {failure.text}"))
                break


def _hung(case: GpuCase, outcomes: Gpus) -> Iterator[Finding]:
    hanging = {address: outcome.seconds for address, outcome in outcomes.items() if _unanswered(outcome)}
    for address, seconds in case.memory.hangs.advance(case, hanging).items():
        if seconds >= case.settings.hung_seconds:
            outcome = outcomes[address]
            where = "".join(f", {part}" for part in (outcome.step, outcome.diagnosis) if part)
            what = f"has given no answer for {seconds:.0f} s{where}"
            yield reasons.HUNG(address, case.memory.known[address].describe(what))


def _unanswered(outcome: Outcome[Gpu]) -> bool:
    """Whether NVML stopped answering, rather than answered too slowly for the time that it had."""
    if outcome.end != "timeout":
        return outcome.end == "stuck"
    # Without persistence mode, starting the GPUs and closing them after the last query can each take a
    # healthy node longer than the timeout. There, only a process that will not die shows a hang.
    querying = outcome.step not in ("", INIT_STEP) and not (outcome.value and outcome.value.links is not None)
    return querying and outcome.step_seconds >= outcome.seconds / 2


def _leftovers(case: GpuCase, gpus: list[Gpu]) -> Iterator[Finding]:
    lookup, finished = case.observation.jobs, case.observation.finished
    if lookup is None:
        return
    ended = {pid: (job, finished[job]) for pid, job in (lookup.value or {}).items() if job in finished}
    for gpu in gpus:
        # By when the GPU was read: a process seen within the grace period may have left since.
        overdue = gpu.uptime - case.settings.leftover_grace_seconds
        if pids := [pid for pid in gpu.pids or () if pid in ended and ended[pid][1] <= overdue]:
            job, when = ended[pids[0]]
            others = f", and by {len(pids) - 1} more" if pids[1:] else ""
            what = f"is held by pid {pids[0]} of job {job}, which ended {gpu.uptime - when:.0f} s ago{others}"
            yield blame(reasons.LEFTOVER_PROCESS, gpu, what)
    if lookup.end != "done":
        yield lookup.failure("the GPUs' processes")
