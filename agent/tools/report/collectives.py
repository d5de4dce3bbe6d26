"""The saved output of `healthctl collective --json`, as results of groups."""

from collections.abc import Iterable, Iterator

from msgspec import structs

from agent.clock import iso
from agent.reasons import NO_VERDICT
from agent.tools.burnin.groups import Figure, Group, GroupResult, Kind
from agent.tools.burnin.results import Inventory
from agent.tools.collective import model
from agent.tools.collective.model import Conclusion
from checks import Finding
from checks.contract.findings import worst
from checks.readers.labels import Label

COLUMN = "collective"  # in a node's row, all tests and paths together
_KINDS: dict[model.Scope, Kind] = {"rack": "rack", "pod": "pod", "whole": "all"}


def groups(conclusion: Conclusion) -> list[Group]:
    return [Group(_KINDS[row.scope], row.name, row.nodes) for row in conclusion.rows]


def results(conclusion: Conclusion, started: float) -> list[GroupResult]:
    """One for each test and path, so that a rerun of one does not replace another's failure."""
    # It may have failed before there was any group.
    everyone = [*conclusion.passed, *conclusion.blamed, *conclusion.unproven]
    whole = model.Row(
        scope="whole", name="all", nodes=everyone, status=conclusion.status, findings=conclusion.findings
    )
    tried = {node for result in conclusion.results for node in result.trial.nodes}
    found = []
    for row in conclusion.rows or [whole]:
        each = [_result(conclusion, row, figure, started) for figure in _figures(conclusion, row)]
        # Where no rank started, the paths are not known, so a rerun would have other tests than these.
        found += [structs.replace(each[0], test=COLUMN)] if tried.isdisjoint(row.nodes) else each
    return found


def inventory(facts: model.NodeFacts) -> Inventory:
    gpus = [
        Label("GPU", gpu.address, model=gpu.model, serial=gpu.serial, uuid=gpu.uuid) for gpu in facts.gpus
    ]
    return Inventory(gpus, facts.versions)


def without_repeated(result: GroupResult, others: Iterable[GroupResult]) -> GroupResult:
    """A collective that never started counts only for the nodes that no later one has tested."""
    if result.test != COLUMN or result.status != "error":
        return result
    later = (each for each in others if each.started > result.started and each.test.startswith(f"{COLUMN}:"))
    repeated = {node for each in later for node in each.group.nodes}
    return structs.replace(
        result,
        group=structs.replace(result.group, nodes=[n for n in result.group.nodes if n not in repeated]),
        by_node={node: found for node, found in result.by_node.items() if node not in repeated},
    )


def _figures(conclusion: Conclusion, row: model.Row) -> list[model.Figure]:
    return row.figures or [
        model.Figure(test=test, path="default", status=row.status, outcome="not run")
        for test in conclusion.options.tests
    ]


def _result(conclusion: Conclusion, row: model.Row, figure: model.Figure, started: float) -> GroupResult:
    by_node: dict[str, list[Finding]] = {}
    for node, finding in _of_nodes(conclusion, row, figure):
        by_node.setdefault(node, []).append(finding)
    blames = [blame.finding for blame in conclusion.blames]
    findings = [finding for finding in row.findings if finding not in blames]
    shown, gravest = (worst(each.status for each in parts) for parts in (row.figures, findings))
    # What is wrong with the row, and shows in none of its figures, is wrong with them all.
    status = figure.status if worst([shown, gravest]) == shown else worst([figure.status, gravest])
    findings = [] if status == "pass" else findings
    status = worst([status, *(finding.status for found in by_node.values() for finding in found)])
    path = "" if figure.path == "default" else f"/{figure.path}"
    return GroupResult(
        test=f"{COLUMN}:{figure.test}{path}",
        group=Group(
            _KINDS[row.scope], row.name, [n for n in row.nodes if n in by_node or n not in row.without]
        ),
        job=conclusion.run.job,
        started=started,
        started_at=iso(started),
        finished_at=conclusion.run.finished_at,
        status=status,
        summary=figure.outcome,
        findings=findings,
        by_node=by_node,
        passed=conclusion.passed,
        figures=[] if figure.busbw_gbps is None else [Figure("bus bandwidth", figure.busbw_gbps, "GB/s")],
    )


def _of_nodes(conclusion: Conclusion, row: model.Row, figure: model.Figure) -> Iterator[tuple[str, Finding]]:
    for blame in conclusion.blames:
        # A pod that ran without a node does not answer for what its rack found.
        here = blame.finding in row.findings or not any(blame.finding in r.findings for r in conclusion.rows)
        if here and blame.node in row.nodes and (blame.test, blame.path) == (figure.test, figure.path):
            yield blame.node, blame.finding
    for node in row.without:
        if node in conclusion.unproven:
            named = [finding for finding in conclusion.findings if finding.subject == node]
            left_out = NO_VERDICT(
                node, f"{node} was left out of the collective", action="Run it again with this node."
            )
            yield from ((node, finding) for finding in named or [left_out])
