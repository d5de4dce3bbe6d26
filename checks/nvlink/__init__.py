"""NVLink: every GPU has its links up, and the fabric has taken it in and is healthy."""

import re

from msgspec import Struct, structs

from checks import (
    Case,
    Check,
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
from checks.nvlink.board import read_board
from checks.nvlink.health import fabric_faults
from checks.nvlink.reasons import (
    ABSENT,
    CODE,
    DETACHED,
    FABRIC_NOT_READY,
    LINK_DOWN,
    MANAGER,
    MANAGER_STOPPED,
    REPEAT_OFFENDER,
)
from checks.readers.nvml import Gpu, Gpus, observe_gpus, read_gpus
from checks.rules.gpus import (
    ALL_IGNORED,
    NO_GPU,
    GpuSettings,
    blame,
    blind_spots,
    gauges,
    in_rack_tray,
    not_offered,
    readable,
)
from checks.rules.offenders import FaultHistory, escalate, track_offenders


class Settings(GpuSettings, frozen=True):
    expected_links: Count | None = None
    require_fabric: bool | None = None


_SERVICE = "nvidia-fabricmanager"
_BOARD_LINKS = 6  # no GPU that an NVSwitch serves has fewer
_CARD = re.compile(r"(?i)PCIe|NVL\b")

LINKS_UP = Metric("nvlink_links_up", "Links that can carry traffic.")
LINKS_EXPECTED = Metric("nvlink_links_expected", "Links that should be up.")
FABRIC_STATE = Metric("nvlink_fabric_state", "Registration: 1 not started, 2 in progress, 3 completed.")
FABRIC_STATUS = Metric("nvlink_fabric_status", "NVML's return code for the registration; 0 is success.")
HEALTH_MASK = Metric("nvlink_fabric_health_mask", "NVML's fabric health mask, which is not 0 when healthy.")
HEALTH_SUMMARY = Metric("nvlink_fabric_health", "0 not offered, 1 healthy, 2 unhealthy, 3 limited.")
CLIQUE = Metric("nvlink_fabric_clique", "The NVLink partition that the GPU is in.")


class Memory(Struct):
    # The most links seen up, by model and address. A dead switch takes as many from every GPU.
    most_links: dict[str, dict[str, int]] = {}
    in_rack: list[str] = []  # the GPUs that have been in a fabric that spans nodes
    records: list[FaultHistory] = []
    managed_in: str = ""  # the boot in which a fabric manager was seen to run here


async def probe(context: Context, settings: Settings) -> Gpus:
    outcomes = await observe_gpus(context)
    # A rack's switches, and their manager, are not in the tray.
    gpus = [gpu for gpu in readable(outcomes) if _may_be_switched(gpu) and not _spans_nodes(gpu)]
    if not gpus:
        return outcomes
    board = await read_board(context, gpus)
    return outcomes | {
        gpu.address: structs.replace(outcomes[gpu.address], value=structs.replace(gpu, board=board))
        for gpu in gpus
    }


def judge(case: Case[Settings, Gpus, Memory]) -> Judgement:
    outcomes = case.settings.select(case.observation)
    gpus = readable(outcomes)
    linked = [gpu for gpu in gpus if gpu.links is not None and not _excused(gpu, gpus)]
    expected = _expected_links(case, linked, gpus)
    short = [gpu for gpu in linked if len(_up(gpu)) < expected[gpu.address]]
    switch = len(short) == len(linked) > 1
    down = [_link_down(gpu, expected[gpu.address], linked, switch) for gpu in short]
    identities = [gpu.identity for gpu in gpus]
    offenders = track_offenders(
        case, case.memory.records, REPEAT_OFFENDER, identities, [] if switch else down
    )
    detached = _detached(case, outcomes)
    managed = _managed(case, gpus)
    stopped = (
        [MANAGER_STOPPED(_SERVICE, "the node has NVSwitches, but nv-fabricmanager is not running")]
        if False in managed
        else []
    )
    yield Remember(case.memory)
    yield from escalate(offenders, [*stopped, *down, *detached, *fabric_faults(gpus)])
    unseen = list(blind_spots(outcomes, vital=("links", "fabric")))
    yield from unseen

    for gpu in gpus:
        if gpu.links:
            yield from gauges(gpu, [(LINKS_UP, len(_up(gpu))), (LINKS_EXPECTED, expected.get(gpu.address))])
        if fabric := gpu.fabric:
            health = [(HEALTH_MASK, fabric.health_mask), (HEALTH_SUMMARY, fabric.health_summary)]
            state = [(FABRIC_STATE, fabric.state), (FABRIC_STATUS, fabric.status), (CLIQUE, fabric.clique)]
            yield from gauges(gpu, state + health)

    if short or detached or stopped or any(_up(gpu) or gpu.fabric for gpu in gpus):
        links = counted(sum(len(_up(gpu)) for gpu in gpus), "link")
        lacking = {"links (MIG)": sum(bool(g.mig) for g in gpus), "fabric": sum(not g.fabric for g in gpus)}
        lacking["fabric manager"] = len(gpus) * (None in managed)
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


def _spans_nodes(gpu: Gpu) -> bool:
    return bool(gpu.fabric and gpu.fabric.cluster)


def _may_be_switched(gpu: Gpu) -> bool:
    return bool(gpu.fabric) or len(gpu.links or ()) >= _BOARD_LINKS


def _switched(gpu: Gpu, gpus: list[Gpu]) -> bool:
    """Whether its links lead to switches, which give every GPU as many. Direct links differ by design."""
    peers = [peer for peer in gpus if peer.name == gpu.name]
    if _CARD.search(gpu.name or "") or any(peer.linked_to == "gpu" for peer in peers):
        return False
    if any(p.fabric or p.linked_to == "switch" or (p.board and p.board.switches) for p in peers):
        return True
    # A virtual machine may not see the switches. From A100 on, only they join more than four modules.
    return len(peers) > 4 and len(gpu.links or ()) >= 12


def _managed(case: Case[Settings, Gpus, Memory], gpus: list[Gpu]) -> set[bool | None]:
    """Whether the fabric manager runs, if this host needs one. In some virtual machines it is the host's."""
    boards = [gpu.board for gpu in gpus if gpu.board and not gpu.mig]
    if any(board.manager_running for board in boards):
        case.memory.managed_in = case.boot_id
    elif case.cleared(_SERVICE):
        case.memory.managed_in = ""
    return {b.manager_running for b in boards if b.switches or case.memory.managed_in == case.boot_id}


def _excused(gpu: Gpu, gpus: list[Gpu]) -> bool:
    """Links train while a GPU registers. MIG switches them off, and with them the far end of a bridge."""
    if gpu.fabric:
        return bool(gpu.mig) or not gpu.fabric.completed
    return bool(gpu.mig) or (not _up(gpu) and any(other.mig for other in gpus))


def _expected_links(
    case: Case[Settings, Gpus, Memory], gpus: list[Gpu], everyone: list[Gpu]
) -> dict[str, int]:
    """By address: the setting, or else the most that this GPU has had or, behind switches, that a peer has."""
    memory = case.memory
    memory.most_links = {
        model: {address: links for address, links in most.items() if not case.cleared(address)}
        for model, most in memory.most_links.items()
    }
    expected = {}
    for gpu in gpus:
        most = memory.most_links.setdefault(gpu.name or "", {})
        most[gpu.address] = max(most.get(gpu.address, 0), len(_up(gpu)))
        usual = most[gpu.address]
        if _switched(gpu, everyone):
            usual = max(usual, *(len(_up(peer)) for peer in gpus if peer.name == gpu.name))
            # A virtual machine with one GPU of a board has its links switched off.
            if not usual and (_spans_nodes(gpu) or sum(peer.name == gpu.name for peer in everyone) > 1):
                usual = len(gpu.links or ()) or 1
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
    what = f"has {len(up)} of {expected} links up{which}" if gpu.links else "has no link up"
    if switch and _spans_nodes(gpu):  # the switch is the rack's: no reset here will mend it
        return blame(LINK_DOWN, gpu, what, scope="shared", repair="none")
    if switch and not wanted:  # links to an A100 board's switches come up only with the fabric manager
        return blame(LINK_DOWN, gpu, what, action=MANAGER, repair="none")
    return blame(LINK_DOWN, gpu, what)


def _detached(case: Case[Settings, Gpus, Memory], outcomes: Gpus) -> list[Finding]:
    """A tray that is cut off from its rack can claim to have no fabric at all, and then imex skips too."""
    gpus = readable({address: outcome for address, outcome in outcomes.items() if outcome.end == "done"})
    before = {address for address in case.memory.in_rack if not case.cleared(address)}
    case.memory.in_rack = sorted(before | {gpu.address for gpu in gpus if _spans_nodes(gpu)})
    findings = []
    for gpu in gpus:
        required = case.settings.require_fabric
        if required is None:
            required = gpu.address in before or in_rack_tray(gpu, readable(case.observation))
        if required and not (gpu.fabric or gpu.mig or "fabric" in gpu.failures):
            what = "was in a rack's fabric, and now" if gpu.address in before else "needs a fabric, but"
            findings.append(blame(FABRIC_NOT_READY, gpu, f"{what} reports none", action=DETACHED))
    return findings


CHECK = Check(
    description="NVLink: links, and the fabric's state and health.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    memory=Memory,
    autodetect=True,
    part="gpu",
    readers=(read_gpus,),
    probe_settings=(),
)
