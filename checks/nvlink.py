"""NVLink: every GPU has its links up, and the fabric has taken it in and is healthy."""

from collections.abc import Iterator

from msgspec import Struct

from checks import (
    Case,
    Check,
    Code,
    Context,
    Count,
    Finding,
    Judgement,
    Metric,
    Remember,
    Skip,
    Summary,
    counted,
)
from checks.readers.nvml import Fabric, Gpu, Gpus, observe_gpus, read_gpus
from checks.rules.gpus import (
    ALL_IGNORED,
    NO_GPU,
    GpuSettings,
    blame,
    blind_spots,
    gauges,
    not_offered,
    readable,
)
from checks.rules.offenders import FaultHistory, declare_offender, escalate, track_offenders


class Settings(GpuSettings, frozen=True):
    expected_links: Count | None = None


_MANAGER = "Look at the fabric manager: nvidia-fabricmanager on this node, or NMX on the rack's switches."
_DETACHED = f"{_MANAGER} If the tray left its rack on purpose, run healthctl clear nvlink."

CODE = Code("NVLINK_DEGRADED")
LINK_DOWN = CODE.reason(
    "LINK_DOWN",
    "A GPU has fewer links up than is expected, than the node's other GPUs have, or than it had before.",
    action="Reset the GPU or reboot; if all GPUs lost links, look at the switch. "
    "If the links are gone by design, set expected_links or run healthctl clear nvlink.",
    repair="reset",
)
FABRIC_NOT_READY = CODE.reason(
    "FABRIC_NOT_READY", "A GPU has not registered with the fabric, so CUDA cannot start.", action=_MANAGER
)
FABRIC_FAILED = CODE.reason(
    "FABRIC_FAILED",
    "A GPU's registration with the fabric ended in an error.",
    action=f"{_MANAGER} Then reset the GPU.",
    repair="reset",
)
FABRIC_UNHEALTHY = CODE.reason(
    "FABRIC_UNHEALTHY", "The fabric reports a bad route or a wrong configuration for a GPU.", action=_MANAGER
)
BANDWIDTH_DEGRADED = CODE.reason(
    "BANDWIDTH_DEGRADED",
    "The fabric gives a GPU less than its full bandwidth. If all GPUs are alike, it is a shared warning.",
    action="Look at the GPU's links and the switches with nvidia-smi nvlink -s and the fabric manager's log.",
)
FABRIC_RECOVERING = CODE.reason(
    "FABRIC_RECOVERING",
    "The fabric is rerouting, or has lost touch with its manager.",
    action=_MANAGER,
    status="warn",
    scope="shared",
)
ABSENT = CODE.reason(
    "NO_NVLINK",
    "The check is named, but the node has no GPU with a link up.",
    action="If the node has no NVLink by design, drop the check from its config.",
)
REPEAT_OFFENDER = declare_offender(CODE)

LINKS_UP = Metric("nvlink_links_up", "Links that can carry traffic.")
LINKS_EXPECTED = Metric("nvlink_links_expected", "Links that should be up.")
FABRIC_STATE = Metric("nvlink_fabric_state", "Registration: 1 not started, 2 in progress, 3 completed.")
FABRIC_STATUS = Metric("nvlink_fabric_status", "NVML's return code for the registration; 0 is success.")
HEALTH_MASK = Metric("nvlink_fabric_health_mask", "NVML's fabric health mask, which is not 0 when healthy.")
HEALTH_SUMMARY = Metric("nvlink_fabric_health", "0 not offered, 1 healthy, 2 unhealthy, 3 limited.")
CLIQUE = Metric("nvlink_fabric_clique", "The NVLink partition that the GPU is in.")

# Fields of the health mask, by their lowest bit. In a two-bit field 0 is "not offered", 1 true and 2 false.
_DEGRADED, _REROUTING, _BAD_ROUTE, _ACCESS_TIMEOUT, _CONFIGURATION = 0, 2, 4, 6, 8
_PARTITION_ASSIGNED, _MANAGER_CONNECTED = 12, 14
_TRUE, _FALSE = 1, 2
_UNHEALTHY, _LIMITED = 2, 3  # of the summary
_WRONG_CONFIGURATIONS = {
    2: "wrong system GUID",
    3: "wrong chassis serial",
    4: "no partition",
    5: "too few links",
    6: "incompatible GPU firmware",
    7: "invalid location",
    8: "invalid GPU state",
    9: "fabric out of sync",
}


class Memory(Struct):
    # The most links seen up, by model and address. A dead switch takes as many from every GPU.
    most_links: dict[str, dict[str, int]] = {}
    in_rack: list[str] = []  # the GPUs that have been in a fabric that spans nodes
    records: list[FaultHistory] = []


async def probe(context: Context, settings: Settings) -> Gpus:
    return await observe_gpus(context)


def judge(case: Case[Settings, Gpus, Memory]) -> Judgement:
    outcomes = case.settings.select(case.observation)
    gpus = readable(outcomes)
    linked = [gpu for gpu in gpus if gpu.links is not None and not _excused(gpu, gpus)]
    expected = _expected_links(case, linked)
    short = [gpu for gpu in linked if len(_up(gpu)) < expected[gpu.address]]
    switch = len(short) == len(linked) > 1
    down = [_link_down(gpu, expected[gpu.address], linked, switch) for gpu in short]
    identities = [gpu.identity for gpu in gpus]
    offenders = track_offenders(
        case, case.memory.records, REPEAT_OFFENDER, identities, [] if switch else down
    )
    detached = _detached(case, outcomes)
    yield Remember(case.memory)
    yield from escalate(offenders, [*down, *detached, *_fabric_faults(gpus)])
    unseen = list(blind_spots(outcomes, vital=("links", "fabric")))
    yield from unseen

    for gpu in gpus:
        if gpu.links:
            yield from gauges(gpu, [(LINKS_UP, len(_up(gpu))), (LINKS_EXPECTED, expected.get(gpu.address))])
        if fabric := gpu.fabric:
            health = [(HEALTH_MASK, fabric.health_mask), (HEALTH_SUMMARY, fabric.health_summary)]
            state = [(FABRIC_STATE, fabric.state), (FABRIC_STATUS, fabric.status), (CLIQUE, fabric.clique)]
            yield from gauges(gpu, state + health)

    if short or detached or any(_up(gpu) or gpu.fabric for gpu in gpus):
        links = counted(sum(len(_up(gpu)) for gpu in gpus), "link")
        lacking = {"links (MIG)": sum(bool(g.mig) for g in gpus), "fabric": sum(not g.fabric for g in gpus)}
        yield Summary(f"{links} up on {counted(len(gpus), 'GPU')}{not_offered(gpus, lacking)}")
    elif not unseen:
        yield _absent(case, gpus)


def _absent(case: Case[Settings, Gpus, Memory], gpus: list[Gpu]) -> Finding | Skip:
    if case.observation and not gpus:
        return Skip(ALL_IGNORED)
    if any(gpu.mig for gpu in gpus):
        return Skip("MIG has switched NVLink off")
    why = "no GPU has an NVLink up" if case.observation else NO_GPU
    return ABSENT("", why) if case.named and case.settings.expected_links != 0 else Skip(why)


def _up(gpu: Gpu) -> set[int]:
    return {link for link, usable in (gpu.links or {}).items() if usable}


def _excused(gpu: Gpu, gpus: list[Gpu]) -> bool:
    """Links train while a GPU registers. MIG switches them off, and with them the far end of a bridge."""
    if gpu.fabric:
        return bool(gpu.mig) or not gpu.fabric.completed
    return bool(gpu.mig) or (not _up(gpu) and any(other.mig for other in gpus))


def _expected_links(case: Case[Settings, Gpus, Memory], gpus: list[Gpu]) -> dict[str, int]:
    """By address: the setting, or else the most that this GPU has had or another of its model has now."""
    memory = case.memory
    memory.most_links = {
        model: {address: links for address, links in most.items() if not case.cleared(address)}
        for model, most in memory.most_links.items()
    }
    expected = {}
    for gpu in gpus:
        most = memory.most_links.setdefault(gpu.name or "", {})
        most[gpu.address] = max(most.get(gpu.address, 0), len(_up(gpu)))
        usual = max(most[gpu.address], *(len(_up(peer)) for peer in gpus if peer.name == gpu.name))
        expected[gpu.address] = (
            usual if case.settings.expected_links is None else case.settings.expected_links
        )
    return expected


def _link_down(gpu: Gpu, expected: int, peers: list[Gpu], switch: bool) -> Finding:
    up = _up(gpu)
    # A bridged card leaves some links unused, so a peer tells best which ones should be up.
    wanted = max((_up(peer) for peer in peers if peer.name == gpu.name), key=len)
    down = sorted((wanted if len(wanted) >= expected else set(gpu.links or ())) - up)
    which = f"; down: {', '.join(map(str, down))}" if down else ""
    what = f"has {len(up)} of {expected} links up{which}"
    if switch and gpu.fabric and gpu.fabric.cluster:  # the switch is the rack's: no reset here will mend it
        return blame(LINK_DOWN, gpu, what, scope="shared", repair="none")
    if switch and not wanted:  # links to an A100 board's switches come up only with the fabric manager
        return blame(LINK_DOWN, gpu, what, action=_MANAGER, repair="none")
    return blame(LINK_DOWN, gpu, what)


def _detached(case: Case[Settings, Gpus, Memory], outcomes: Gpus) -> list[Finding]:
    """A tray that is cut off from its rack can claim to have no fabric at all, and then imex skips too."""
    gpus = readable({address: outcome for address, outcome in outcomes.items() if outcome.end == "done"})
    before = {address for address in case.memory.in_rack if not case.cleared(address)}
    case.memory.in_rack = sorted(before | {gpu.address for gpu in gpus if gpu.fabric and gpu.fabric.cluster})
    return [
        blame(FABRIC_NOT_READY, gpu, "was in a rack's fabric, and now reports none", action=_DETACHED)
        for gpu in gpus
        if gpu.address in before and not (gpu.fabric or gpu.mig or "fabric" in gpu.failures)
    ]


def _fabric_faults(gpus: list[Gpu]) -> Iterator[Finding]:
    # With its links off, a GPU in MIG mode may never register.
    fabrics = [(gpu, gpu.fabric) for gpu in gpus if gpu.fabric and (gpu.fabric.completed or not gpu.mig)]
    all_degraded = all(_degraded(fabric) for _, fabric in fabrics)
    for gpu, fabric in fabrics:
        if not fabric.completed:
            state = {1: "has not started", 2: "is in progress"}.get(
                fabric.state, f"is in state {fabric.state}"
            )
            yield blame(FABRIC_NOT_READY, gpu, f"is not in the fabric: registration {state}")
        elif fabric.status:
            yield blame(FABRIC_FAILED, gpu, f"failed to register with the fabric: NVML error {fabric.status}")
        elif faults := list(_ill_health(fabric)):
            yield blame(FABRIC_UNHEALTHY, gpu, f"reports {', '.join(faults)}")
        elif _degraded(fabric):
            shared = {"status": "warn", "scope": "shared"} if all_degraded else {}
            yield blame(BANDWIDTH_DEGRADED, gpu, "has less than its full fabric bandwidth", **shared)
        elif _field(fabric, _REROUTING) == _TRUE:
            yield blame(FABRIC_RECOVERING, gpu, "reports a route recovery in progress")
        elif _field(fabric, _MANAGER_CONNECTED) == _FALSE:
            yield blame(FABRIC_RECOVERING, gpu, "reports that the fabric manager is disconnected")


def _ill_health(fabric: Fabric) -> Iterator[str]:
    if fabric.health_summary == _UNHEALTHY:
        yield "an unhealthy fabric"
    if _field(fabric, _BAD_ROUTE) == _TRUE:
        yield "an unhealthy route"
    if _field(fabric, _ACCESS_TIMEOUT) == _TRUE:
        yield "recovery from an access timeout"
    if (wrong := _field(fabric, _CONFIGURATION, bits=4)) > 1:
        yield _WRONG_CONFIGURATIONS.get(wrong, f"wrong configuration {wrong}")
    if _field(fabric, _PARTITION_ASSIGNED) == _FALSE:
        yield "no partition assigned"


def _degraded(fabric: Fabric) -> bool:
    return fabric.health_summary == _LIMITED or _field(fabric, _DEGRADED) == _TRUE


def _field(fabric: Fabric, shift: int, bits: int = 2) -> int:
    return fabric.health_mask >> shift & (1 << bits) - 1


CHECK = Check(
    description="NVLink: links, and the fabric's state and health.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    memory=Memory,
    autodetect=True,
    part="gpu",
    readers=(read_gpus,),
    probe_settings=(),
)
