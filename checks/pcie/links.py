"""Each hop against its two ends and its own past, and each part's path against its siblings'."""

from collections.abc import Iterator

from msgspec import Struct

from checks import Case, Finding
from checks.pcie import reasons
from checks.pcie.probe import GpuState, Observation
from checks.pcie.settings import Settings
from checks.pcie.tree import Link, Part, Rate, Tree, describe_speed, speed_of
from checks.rules.gpus import is_desktop_card

_NAMES = {"gpu": "GPU", "nic": "RDMA card", "dma": "Data Direct function", "nvme": "NVMe drive"}
_MAX_REMEMBERED = 512


class Widest(Struct, frozen=True, array_like=True):
    lower_end: str  # what it was, so that another kind of card starts afresh
    upper_end: str
    width: int


class Memory(Struct):
    widest: dict[str, Widest] = {}  # by the address of a link's lower end


class Hop(Struct):
    lower: str
    upper: str
    link: Link
    parts: list[Part]  # that it leads to
    may_idle: bool  # its speed may be lowered to save power

    @property
    def is_own(self) -> bool:
        return self.lower == self.parts[0].address

    def __str__(self) -> str:
        part = self.parts[0]
        if self.is_own:
            return f"the link of {name_of(part)}" + (f" to {self.upper}" if self.upper else "")
        more = f" and {len(self.parts) - 1} more" if self.parts[1:] else ""
        return f"the link from {self.upper} to the switch at {self.lower}, above {name_of(part)}{more},"


PcieCase = Case[Settings, Observation, Memory]


def name_of(part: Part) -> str:
    return f"{_NAMES[part.model.kind]} {part.address}"


def list_hops(case: PcieCase, tree: Tree, parts: list[Part]) -> list[Hop]:
    hops: dict[str, Hop] = {}
    for part in parts:
        gpu = case.observation.gpus.get(part.address)
        # On Grace's own root port, data goes over C2C, and the link is narrow by design.
        for lower, upper in () if gpu and gpu.c2c and len(part.bridges) < 2 else part.hops:
            own = lower == part.address
            link = tree.links.get(lower) or (_as_nvml_says(gpu) if own and gpu else None)
            if link and not case.settings.ignores(lower):
                # An AMD or Intel card has a switch of its own, so the link that it slows is further up.
                idle = part.model.kind == "gpu" and (_is_foreign(part) or (own and not (gpu and gpu.loaded)))
                hop = hops.setdefault(lower, Hop(lower, upper, link, [], idle))
                hop.parts.append(part)
                hop.may_idle &= idle
    return list(hops.values())


def _is_foreign(part: Part) -> bool:
    return part.model.kind == "gpu" and not part.model.id.startswith("10de")


def _as_nvml_says(gpu: GpuState) -> Link | None:
    """Where sysfs shows no link. NVML's highest generation allows for the slot, but its widest link does not."""
    now, most = Rate(speed_of(gpu.generation), gpu.width or 0), Rate(speed_of(gpu.max_generation))
    return None if now == Rate() else Link(now, most, most)


def judge_links(case: PcieCase, hops: list[Hop], parts: list[Part]) -> Iterator[Finding]:
    findings = [finding for hop in hops for finding in _judge_hop(case, hop)]
    yield from findings
    explained = {finding.subject for finding in findings}
    paths = {part.address: [hop for hop in hops if part in hop.parts] for part in parts}
    for part in parts:
        path = paths[part.address]
        if path and explained.isdisjoint(hop.lower for hop in path):
            # One chip is sold on cards of several widths.
            siblings = [
                theirs
                for other in parts
                if other.model == part.model and other != part and (theirs := paths[other.address])
                if theirs[0].link.lower_max.width == path[0].link.lower_max.width
            ]
            if finding := _compare(path, siblings):
                explained.add(finding.subject)
                yield finding


def _judge_hop(case: PcieCase, hop: Hop) -> Iterator[Finding]:
    now, lower, upper = hop.link.now, hop.link.lower_max, hop.link.upper_max
    if now.width < (widest := _remember(case, hop)):
        status = "warn" if _may_give_up_lanes(case, hop) else "fail"
        yield reasons.LANES_LOST(hop.lower, f"{hop} is x{now.width}; it was x{widest}", status=status)
    elif 0 < now.width < (width := min(lower.width, upper.width)):
        yield reasons.NARROW(hop.lower, f"{hop} is x{now.width}; both ends support x{width}")
    if not hop.may_idle and 0 < now.speed < (speed := min(lower.speed, upper.speed)):
        detail = f"{hop} runs at {describe_speed(now.speed)}; both ends support {describe_speed(speed)}"
        yield reasons.SLOW(hop.lower, detail)


def _may_give_up_lanes(case: PcieCase, hop: Hop) -> bool:
    """Power management can take lanes from an idle GPU, as nvidia-smi's manual says too."""
    gpu = case.observation.gpus.get(hop.lower)
    return all(map(_is_foreign, hop.parts)) or bool(hop.may_idle and gpu and is_desktop_card(gpu.name))


def _remember(case: PcieCase, hop: Hop) -> int:
    """The most lanes that the link has had, or 0 if its width is not known now."""
    widest, width = case.memory.widest, hop.link.now.width
    if not width:
        return 0
    # For a switch, its port's width stands in for its model.
    end = hop.parts[0].model.id if hop.is_own else f"x{hop.link.lower_max.width}"
    before = widest.get(hop.lower)
    if before and (before.lower_end, before.upper_end) == (end, hop.upper):
        width = max(width, before.width)
    if before or len(widest) < _MAX_REMEMBERED:
        widest[hop.lower] = Widest(end, hop.upper, width)
    return width


def _compare(path: list[Hop], siblings: list[list[Hop]]) -> Finding | None:
    """A slot that is itself set too low shows only here. One better sibling among many proves nothing."""
    awake = [hop for hop in path if not hop.may_idle]
    for hops, measure, words in ((path, _width, _describe_width), (awake, _speed, describe_speed)):
        if not (ours := min(map(measure, hops), default=0)):
            continue
        theirs = sorted(filter(None, (min(map(measure, other)) for other in siblings)))
        better = [value for value in theirs if value > ours]
        if better and 2 * len(better) > len(theirs):
            hop = min(hops, key=measure)
            detail = f"{hop} is {words(ours)}; {len(better)} like it have {words(better[0])} or more"
            return reasons.DIFFERS(hop.lower, detail)
    return None


def _describe_width(lanes: float) -> str:
    return f"x{lanes:g}"


def _width(hop: Hop) -> float:
    return hop.link.now.width


def _speed(hop: Hop) -> float:
    """A link that may idle is taken at the speed that its ends allow."""
    now, lower, upper = hop.link.now.speed, hop.link.lower_max.speed, hop.link.upper_max.speed
    return max(now, min(lower, upper)) if hop.may_idle else now
