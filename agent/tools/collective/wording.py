"""Trials and culprits in words."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from agent import reasons
from agent.config.hostlist import compress
from agent.tools.collective.bandwidth import Yardstick, gbps_text
from agent.tools.collective.model import Blame, NodeFacts, Path, SwitchBlame, Test, TrialResult
from agent.tools.collective.proof import Culprit
from checks import counted
from checks.rules.hangs import WORDS

_OVER: dict[Path, str] = {
    "nvlink": " over NVLink",
    "nics": " over the NICs",
    "rails": " by rail",
    "default": "",
}
_ENDED = {"wrong": "gave wrong data", "hung": "hung", "died": "died", "error": "could not run"}
_REASONS = {"wrong": reasons.WRONG_DATA, "died": reasons.DIED, "hung": reasons.HUNG}
_MOST_EVIDENCE = 4


def title(test: Test, path: Path) -> str:
    return test + _OVER[path]


def ending(result: TrialResult, yardstick: Yardstick | None = None) -> str:
    """Such as `hung in collective (spinning)` or `reached 24.1 GB/s on rail 2`."""
    if result.outcome != "completed":
        stage = f" in {result.stage}" if result.stage and result.outcome != "wrong" else ""
        hang = next((f" ({words})" for name, words in WORDS.items() if name == result.hang), "")
        return _ENDED[result.outcome] + stage + hang + (f": {result.detail}" if result.detail else "")
    if result.busbw_gbps is None:
        return "completed"
    rail = f" on rail {_slowest_rail(result)}" if result.rail_gbps else ""
    shortfall = yardstick.shortfall(result) if yardstick else ""
    return f"reached {gbps_text(result.busbw_gbps)} GB/s{rail}" + (f", {shortfall}" if shortfall else "")


def pointed_at(results: Iterable[TrialResult]) -> str:
    """The end of a sentence about failures that prove nothing, if the ranks had a suspect."""
    nodes = [hint.node for result in results for hint in result.hints]
    return f"; the ranks point at {compress(nodes)}" if nodes else ""


def node_blame(culprit: Culprit, facts: Mapping[str, NodeFacts], yardstick: Yardstick) -> Blame:
    (node,), failures = culprit.nodes, culprit.failures
    trial, worst = failures[0].trial, _worst(failures)
    part, subject = _part(node, facts[node], failures)
    others = [[other for other in result.trial.nodes if other != node] for result in failures]
    partners = compress(other for each in others for other in each)
    detail = f"{title(trial.test, trial.path)} {_verb(worst)} with each of {partners}, which pass elsewhere"
    evidence = [
        f"with {compress(each)}: {ending(r, yardstick)}" for each, r in zip(others, failures, strict=True)
    ]
    evidence += dict.fromkeys(
        hint.detail for r in failures for hint in r.hints if hint.node == node and hint.detail not in r.detail
    )
    reason = _REASONS.get(worst.outcome, reasons.SLOW_NODE)
    return Blame(
        node=node,
        test=trial.test,
        path=trial.path,
        how="slow" if worst.outcome in ("completed", "error") else worst.outcome,
        part=part,
        evidence=evidence,
        finding=reason(subject, f"{node}{part and ', '}{part}: {detail}"),
    )


def switch_blame(culprit: Culprit, yardstick: Yardstick, **changes: str) -> SwitchBlame:
    failures = culprit.failures
    trial, rail = failures[0].trial, _rail(failures)
    detail = (
        f"{culprit.switch}{'' if rail is None else f', rail {rail}'}: {title(trial.test, trial.path)} "
        f"{_verb(_worst(failures))} in {counted(len(failures), 'run')} through it, and passes elsewhere; "
        f"below it are {compress(culprit.nodes)}"
    )
    return SwitchBlame(
        name=culprit.switch,
        nodes=list(culprit.nodes),
        test=trial.test,
        path=trial.path,
        evidence=[f"{compress(r.trial.nodes)}: {ending(r, yardstick)}" for r in failures[:_MOST_EVIDENCE]],
        finding=reasons.SWITCH(culprit.switch, detail, **changes),
    )


def _worst(failures: Sequence[TrialResult]) -> TrialResult:
    return min(failures, key=lambda result: [*_REASONS, result.outcome].index(result.outcome))


def _verb(failure: TrialResult) -> str:
    return _ENDED.get(failure.outcome, "was slow")


def _part(node: str, facts: NodeFacts, failures: Sequence[TrialResult]) -> tuple[str, str]:
    """The part that the failures agree on, in words and as a finding's subject."""
    hints = [[hint for hint in result.hints if hint.node == node] for result in failures]
    address = _agreed([{hint.gpu for hint in each if hint.gpu} for each in hints])
    nic = _agreed([{hint.nic for hint in each if hint.nic} for each in hints])
    rail = _rail(failures)
    for each in facts.nics:
        if each.name == nic or (nic is None and rail is not None and each.rail == rail):
            nic, rail = each.name, each.rail if rail is None else rail
    serial = next(
        (f" (serial {gpu.serial})" for gpu in facts.gpus if gpu.address == address and gpu.serial), ""
    )
    # A rank that fails has a GPU and a NIC, and either may be the cause.
    parts = " or ".join(filter(None, [address and f"GPU {address}{serial}", nic and f"NIC {nic}"]))
    return " on ".join(filter(None, [parts, "" if rail is None else f"rail {rail}"])), address or nic or ""


def _rail(failures: Sequence[TrialResult]) -> int | None:
    """The one rail that the ranks named, or that was far behind the fastest, in these failures."""
    rails = []
    for result in failures:
        fastest = max(result.rail_gbps.values(), default=0)
        behind = {rail for rail, gbps in result.rail_gbps.items() if gbps < 0.7 * fastest}
        rails.append(
            {str(rail) for rail in behind | {hint.rail for hint in result.hints} if rail is not None}
        )
    rail = _agreed(rails)
    return None if rail is None else int(rail)


def _agreed(named: Sequence[set[str]]) -> str | None:
    """What each failure that names anything names, if that is one thing."""
    counts = Counter(name for names in named for name in names)
    common = [name for name, count in counts.items() if count == sum(map(bool, named))]
    return common[0] if len(common) == 1 else None


def _slowest_rail(result: TrialResult) -> int:
    return min(result.rail_gbps, key=result.rail_gbps.__getitem__)
