"""Judging a site's workload, and storage_bench, that ran across the nodes of a group."""

from collections.abc import Sequence

from agent.reasons import DIGEST_CHANGED, NO_VERDICT
from agent.tools.accept.allocation import Answers
from agent.tools.accept.jobs import stops
from agent.tools.accept.verdict import Verdict
from agent.tools.burnin.groups import Figure
from agent.tools.burnin.results import CheckRun
from checks import counted, storage_bench
from checks.command import nagios
from checks.command.workload import DIGEST

_UNITS = {nagios.SECONDS.name: "s", nagios.BYTES.name: "B"}


def judge_command(runs: Sequence[CheckRun], nodes: Sequence[str]) -> Verdict:
    """A finding is a node's if the command gives that node as its subject."""
    result = runs[-1].result
    verdict = Verdict(summary=result.summary)
    found = [finding for run in runs for finding in run.result.findings]
    verdict.add({node: [finding for finding in found if finding.subject == node] for node in nodes}, nodes)
    verdict.add_shared([finding for finding in found if finding.subject not in nodes])
    if result.status == "skip" or runs[-1].proves_nothing:
        verdict.add_shared([NO_VERDICT(result.name, f"{result.name} did not run: {result.headline}")])
    digests = [
        f"{int(each.value):012x}" for run in runs for each in run.measurements if each.name == DIGEST.name
    ]
    if len(set(digests)) > 1:
        detail = f"two runs of {result.name} printed different digests: {' and '.join(digests)}, as hashed"
        action = (
            "Results may be silently wrong. Run it on fewer nodes, and see that it repeats on sound ones."
        )
        verdict.add_shared([DIGEST_CHANGED(result.name, detail, action=action)])
    elif len(digests) > 1:
        verdict.summary = f"{verdict.summary}; its digest repeated".lstrip("; ")
    verdict.figures = [
        Figure(each.labels["label"], each.value, _UNITS.get(each.name) or each.labels.get("unit", ""))
        for each in runs[-1].measurements
        if "label" in each.labels
    ]
    return verdict


def judge_storage(answers: Answers, settings: storage_bench.Settings, nodes: Sequence[str]) -> Verdict:
    verdict = Verdict()
    # A node's own floors are for a share that it has to itself.
    slow = (storage_bench.SLOW_WRITE.name, storage_bench.SLOW_READ.name)
    found = {node: [f for f in each if f.reason not in slow] for node, each in answers.findings.items()}
    verdict.add(found, nodes)
    if any(map(stops, verdict.every_finding)):
        return verdict
    rates = []
    for direction, floor, reason in (
        ("write", settings.min_group_write_mb_per_second, storage_bench.SLOW_WRITE),
        ("read", settings.min_group_read_mb_per_second, storage_bench.SLOW_READ),
    ):
        measured = {
            node: each.value / 1e6
            for node, runs in answers.runs.items()
            for each in runs[0].measurements
            if each.name == storage_bench.RATES[direction].name
        }
        if missing := [node for node in nodes if node not in measured]:
            verdict.add(
                {node: [NO_VERDICT(node, f"{node} measured no {direction}")] for node in missing}, nodes
            )
            return verdict
        # All move the same bytes. A sum would count the time that a fast node had the servers alone.
        slowest = min(measured, key=measured.__getitem__)
        total = measured[slowest] * len(nodes)
        verdict.figures.append(Figure(direction, round(total, 1), "MB/s"))
        rates.append(f"{direction} {total:.0f} MB/s" + ("" if floor else " (no floor set)"))
        if floor and total < floor:
            detail = (
                f"{counted(len(nodes), 'node')} {direction} {total:.0f} MB/s together, below {floor:.0f}; "
                f"the slowest is {slowest}, at {measured[slowest]:.0f}"
            )
            action = (
                "If one node is much slower than the rest, check its storage links. Otherwise call storage."
            )
            verdict.add_shared([reason(settings.data_dir or "", detail, action=action)])
    verdict.summary = f"from {counted(len(nodes), 'node')} at once: {', '.join(rates)}"
    return verdict
