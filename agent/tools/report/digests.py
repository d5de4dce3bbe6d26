"""Nodes that computed other bits than their like did, from the same data."""

from collections import Counter
from collections.abc import Iterator, Mapping

from agent.reasons import OUTLIER
from agent.tools.burnin.figures import declared
from agent.tools.burnin.results import StageResult
from checks import Finding

_ACTION = (
    "Run no job here until it is explained: results may be silently wrong. Repeat the stage on these nodes."
)
_Subject = tuple[
    str, tuple[tuple[str, str], ...]
]  # a check's metric, and the labels under which it is comparable


def find(stages: Mapping[str, StageResult]) -> Iterator[tuple[str, Finding]]:
    """Compare one stage, given by node. Each node has one vote for each digest that it gave."""
    seen: dict[_Subject, dict[str, dict[float, list[str]]]] = {}  # by node and digest, the parts that gave it
    for node, stage in stages.items():
        for run in stage.runs:
            for each in run.measurements:
                if (metric := declared().get(each.name)) and metric.digest:
                    labels = tuple(sorted(item for item in each.labels.items() if item[0] != metric.per))
                    by_digest = seen.setdefault((f"{run.result.name}:{each.name}", labels), {}).setdefault(
                        node, {}
                    )
                    by_digest.setdefault(each.value, []).append(each.labels.get(metric.per, node))
    for (name, labels), nodes in seen.items():
        votes = Counter(digest for digests in nodes.values() for digest in digests)
        winners = [digest for digest, count in votes.items() if 2 * count > len(nodes)]
        usual = winners[0] if len(winners) == 1 else None
        others = f"{votes[usual]} of {len(nodes)} nodes have {int(usual):012x}" if usual is not None else ""
        for node, digests in nodes.items() if len(nodes) > 1 else ():
            odd = [
                f"{int(d):012x} on {', '.join(dict.fromkeys(on))}" for d, on in digests.items() if d != usual
            ]
            if odd:
                where = "; ".join(f"{key} {value}" for key, value in reversed(labels))
                detail = f"digest {' and '.join(odd)}, but {others or f'the {len(nodes)} like nodes differ'}"
                yield node, OUTLIER(name, f"{detail} ({where})", action=_ACTION)
