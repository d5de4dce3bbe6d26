"""From what a group's ranks did to the trial's result, by the local check's rules of blame."""

import re
from collections.abc import Iterable, Sequence

from msgspec import Struct, field, structs

from agent.config import hostlist
from agent.tools.collective.model import Hint, Outcome, Trial, TrialResult
from agent.tools.collective.paths import Route, wrong_path
from agent.tools.collective.settings import Settings
from checks.all_reduce.bandwidth import bus_gbps
from checks.all_reduce.observation import Rank
from checks.all_reduce.reasons import HARNESS
from checks.all_reduce.sums import wrong_sums
from checks.ranks.blame import Fault, faults, hang_of
from checks.ranks.observation import AnyRank, Attempt
from checks.ranks.verdict import broken_protocol, explain

_FAILED_NIC = re.compile(r"NET/IB.*\bhca (\S+)")
_MOST_NAMED = 3


class NodeRank(Rank):
    """`number` counts through the whole group, and `local` through the node."""

    node: str = ""
    local: int = 0
    route: Route = field(default_factory=Route)

    def __str__(self) -> str:
        return f"{self.node} GPU {self.gpu}" if self.gpu else f"{self.node} rank {self.local}"


class Seen(Struct):
    trial: Trial
    attempt: Attempt[NodeRank]
    unstarted: dict[str, str] = {}  # nodes whose ranks could not start, or whose healthctl broke; and why
    lost: dict[str, str] = {}  # nodes whose step ended under their ranks
    silent: dict[str, str] = {}  # nodes that no longer answer
    down: dict[str, dict[int, str]] = {}  # by node and rail, a NIC that is down there and up on most nodes
    has_nics: bool = False


def result_of(seen: Seen, settings: Settings) -> TrialResult:
    result = _of_nodes(seen) or _of_faults(seen) or _of_paths(seen, settings) or _completed(seen, settings)
    return structs.replace(result, seconds=round(seen.attempt.seconds, 2))


def _of_nodes(seen: Seen) -> TrialResult | None:
    troubles: list[tuple[Outcome, dict[str, str]]] = [
        ("error", seen.unstarted),
        ("died", seen.lost),
        ("hung", seen.silent),
    ]
    for outcome, nodes in troubles:
        if nodes:
            hints = tuple(Hint(node, detail=why) for node, why in nodes.items())
            return TrialResult(seen.trial, outcome, hints=hints, detail=_said(hints))
    return None


def _of_faults(seen: Seen) -> TrialResult | None:
    trial, attempt = seen.trial, seen.attempt
    wrong = [fault for ranks in _communicators(seen) for fault in wrong_sums(ranks)]
    if not (found := faults(attempt, wrong)):
        broken = broken_protocol(attempt, HARNESS)
        return TrialResult(trial, "error", detail=broken[0].detail) if broken else None
    errors = [fault for fault in found if _is_error(fault, attempt)]
    # NCCL gives a rank whose NIC failed the same error as those who merely lost a peer.
    nics = [fault for fault in found if _FAILED_NIC.search(fault.ranks[0].outcome.stdout)]
    found = errors or nics or found
    first = found[0]
    outcome: Outcome = "hung" if first.hung else "died" if first.ended else "wrong"
    if errors:
        outcome = "error"
    hints = _hints(found, trial)
    ran_out = outcome == "error" and first.hung and attempt.cut_short
    # What all nodes share points at none of them. Nor does a run that was only short of time.
    if ran_out or (outcome != "error" and len(hints) == len(trial.nodes)):
        hints = ()
    detail = f"{_who(first.ranks, attempt)} {first.what}"
    detail += "; the trial's timeout_seconds ended it" if ran_out else ""
    hang = hang_of(first.ranks[0]) if first.hung else ""
    return TrialResult(trial, outcome, first.stage, hang, hints=hints, detail=detail)


def _is_error(fault: Fault, attempt: Attempt[NodeRank]) -> bool:
    cause = explain(fault, attempt)
    return fault.ranks[0].lost or fault.stage in ("", "import") or bool(cause and not cause.unfit)


def _hints(found: Sequence[Fault], trial: Trial) -> tuple[Hint, ...]:
    """One for each node. It names a GPU only if the node's other ranks are not suspects too."""
    by_node: dict[str, list[tuple[NodeRank, Fault]]] = {}
    for fault in found:
        for rank in fault.ranks:
            assert isinstance(rank, NodeRank)
            by_node.setdefault(rank.node, []).append((rank, fault))
    hints = []
    for node, ((rank, fault), *others) in by_node.items():
        failed = _FAILED_NIC.search(rank.outcome.stdout)
        if others:
            hints.append(Hint(node, nic=failed[1] if failed else "", detail=fault.what))
        elif trial.path == "rails":
            nic = failed[1] if failed else ",".join(rank.route.nics)
            hints.append(Hint(node, rank.gpu, nic, rank.local, fault.what))
        else:
            hints.append(Hint(node, rank.gpu, failed[1] if failed else "", detail=fault.what))
    return tuple(hints)


def _of_paths(seen: Seen, settings: Settings) -> TrialResult | None:
    """A run that took another path proves nothing about the one that it names."""
    if not settings.on_nvidia:
        return None
    trial, hints = seen.trial, {}
    allowed = not seen.has_nics or bool(settings.env.keys() & {"NCCL_NET", "NCCL_IB_DISABLE"})
    for ranks in _communicators(seen):
        routes: dict[str, list[Route]] = {}
        for rank in ranks:
            routes.setdefault(rank.node, []).append(rank.route)
        rail = ranks[0].local if trial.path == "rails" else None
        for node, own in routes.items():
            if why := wrong_path(trial.path, own, sockets_allowed=allowed):
                hints[node] = Hint(node, rail=rail, detail=why)
            elif rail is not None and (nic := seen.down.get(node, {}).get(rail)):
                why = f"{nic} is down, so rail {rail} took another NIC"
                hints[node] = Hint(node, nic=nic, rail=rail, detail=why)
    if not hints:
        return None
    detail = f"{_said(hints.values())}, so the path {trial.path} was not tested"
    return TrialResult(trial, "error", hints=tuple(hints.values()), detail=detail)


def _completed(seen: Seen, settings: Settings) -> TrialResult:
    trial = seen.trial
    figures = [
        bus_gbps(Attempt(list(ranks)), settings.message_mib, trial.test) or 0.0
        for ranks in _communicators(seen)
    ]
    rounded = [float(f"{figure:.4g}") for figure in figures]
    rails = dict(enumerate(rounded)) if trial.path == "rails" else {}
    return TrialResult(trial, "completed", busbw_gbps=min(rounded), rail_gbps=rails)


def _communicators(seen: Seen) -> list[list[NodeRank]]:
    ranks = seen.attempt.ranks
    rails = len(ranks) // len(seen.trial.nodes) if seen.trial.path == "rails" else 1
    return [ranks[rail::rails] for rail in range(rails)]


def _who(ranks: Sequence[AnyRank], attempt: Attempt[NodeRank]) -> str:
    if len(ranks) == len(attempt.ranks):
        return f"all {len(ranks)} ranks"
    more = f" and {len(ranks) - _MOST_NAMED} more" if len(ranks) > _MOST_NAMED else ""
    return ", ".join(map(str, ranks[:_MOST_NAMED])) + more


def _said(hints: Iterable[Hint]) -> str:
    alike: dict[str, list[str]] = {}
    for hint in hints:
        alike.setdefault(hint.detail, []).append(hint.node)
    return "; ".join([f"{hostlist.compress(nodes)}: {why}" for why, nodes in alike.items()][:_MOST_NAMED])
