"""What the results add up to: a status, the culprits, and a row for each rack, each pod and the whole."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from agent import reasons
from agent.config.hostlist import compress
from agent.tools.collective import planning
from agent.tools.collective.bandwidth import is_noisy
from agent.tools.collective.model import (
    SCOPES,
    Conclusion,
    Figure,
    NodeFacts,
    Options,
    Path,
    Row,
    Run,
    Scope,
    Test,
    TrialResult,
)
from agent.tools.collective.published import judged_size_mib
from agent.tools.collective.record import Issue, Record, Step
from agent.tools.collective.topology import Group, Topology
from agent.tools.collective.wording import title
from checks import Finding, counted
from checks.contract.findings import STATUSES, worst

Plan = dict[frozenset[str], list[tuple[Step, Group]]]  # what is run on each set of nodes


def conclude(
    options: Options,
    topology: Topology,
    facts: Mapping[str, NodeFacts],
    results: Sequence[TrialResult],
    run: Run | None = None,
) -> Conclusion:
    record = Record(options, topology, facts)
    unfinished = bool(planning.replay(record, results))
    return sum_up(record, results, run or Run(), unfinished=unfinished)


def sum_up(record: Record, results: Sequence[TrialResult], run: Run, *, unfinished: bool) -> Conclusion:
    options, topology, facts = record.options, record.topology, record.facts
    plan: Plan = defaultdict(list)
    for step, groups in planning.steps(record):
        for group in groups:
            plan[frozenset(group.nodes)].append((step, group))
    blamed = [blame.node for blame in record.blames]
    issues = [issue for issue in record.issues if not _explained_later(issue, record)]
    if unfinished:
        why = f"the run ended after {counted(record.rounds, 'round')}: {run.stopped or 'it was stopped'}"
        issues.append(Issue(reasons.NOT_TESTED("", why), frozenset(topology.nodes)))
    else:
        issues += _in_no_group(record, plan)
        issues += _without_partner(record, plan, results)
    issues.sort(key=lambda issue: -STATUSES.index(issue.finding.status))
    findings = [issue.finding for issue in issues]
    troubled = {node for issue in issues if issue.finding.status != "warn" for node in issue.nodes}
    rows = [
        _row(record, scope, group, plan[frozenset(group.nodes)], issues)
        for scope in SCOPES
        if scope in options.scopes
        for group in planning.groups_of(topology, scope)
    ]
    return Conclusion(
        status=worst((finding.status for finding in findings), "pass"),
        blamed=sorted(blamed),
        passed=[node for node in topology.nodes if node not in troubled],
        unproven=[node for node in topology.nodes if node in troubled and node not in blamed],
        blames=record.blames,
        switches=record.switches,
        rows=rows,
        findings=findings,
        notes=[*_notes(record), *record.notes],
        next_steps=_next_steps(issues),
        run=run,
        rounds=max((result.trial.round for result in results), default=0),
        options=options,
        topology=topology.source,
        versions=_versions(facts),
        nodes={node: facts[node] for node in topology.nodes if node in facts},
        results=list(results),
    )


def _explained_later(issue: Issue, record: Record) -> bool:
    """Whether it is a fault that came and went, on a node that was then proven to break collectives."""
    broken = (blame.node for blame in record.blames if blame.how != "slow")
    return issue.finding.reason == reasons.NOT_REPEATED.name and not issue.nodes.isdisjoint(broken)


def _in_no_group(record: Record, plan: Plan) -> Iterator[Issue]:
    planned = {step.path for steps in plan.values() for step, _ in steps}
    if "nvlink" in record.options.paths and "nvlink" not in planned:
        why = (
            "the path nvlink runs only in a rack of two nodes or more, and no group here is one; see --scopes"
        )
        yield Issue(reasons.NOT_TESTED("", why), frozenset(record.topology.nodes))


def _without_partner(record: Record, plan: Plan, results: Sequence[TrialResult]) -> Iterator[Issue]:
    """Nodes of which nothing bad is known, but which missed a test that was planned for them, or had none."""
    owed: dict[str, set[tuple[Test, Path]]] = {}
    for nodes, steps in plan.items():
        for node in nodes:
            owed.setdefault(node, set()).update((step.test, step.path) for step, _ in steps)
    over_nvlink = {each for tests in owed.values() for each in tests if each[1] == "nvlink"}
    for node, tests in owed.items():
        if node in record.facts and record.facts[node].clique:
            tests |= over_nvlink  # it may be alone in its clique
    for result in results:
        if result.outcome == "completed":
            for node in result.trial.nodes:
                owed[node].discard((result.trial.test, result.trial.path))
    known = {node for issue in record.issues if issue.finding.status != "warn" for node in issue.nodes}
    lone = defaultdict(list)
    for node in record.topology.nodes:
        if node not in known and owed.get(node, True):
            lone[", ".join(title(*each) for each in sorted(owed.get(node, ()))) or "any test"].append(node)
    for missed, names in lone.items():
        yield Issue(
            reasons.NOT_TESTED("", f"{compress(names)} had no partner for {missed}"), frozenset(names)
        )


def _row(
    record: Record, scope: Scope, group: Group, steps: Sequence[tuple[Step, Group]], issues: Sequence[Issue]
) -> Row:
    nodes, scopes = set(group.nodes), {step.scope for step, _ in steps}
    issues = [issue for issue in issues if not issue.nodes.isdisjoint(nodes)]
    figures, without = [], set()
    for step, planned in steps:
        figures.append(_figure(record, step, planned, issues))
        measure = record.measures.get((step, planned.name))
        absent = nodes - set(measure.result.trial.nodes) if measure else nodes
        without |= absent & record.left_out[step.test, step.path]
    # A rack answers for its nodes wherever they failed, but not for a failure of the pod that it is in.
    findings = [
        issue.finding
        for issue in issues
        if (issue.step and issue.step.scope in scopes)
        or (scope == "rack" and (not issue.step or issue.nodes <= nodes))
    ]
    statuses = [figure.status for figure in figures] + [finding.status for finding in findings]
    return Row(
        scope=scope,
        name=group.name,
        nodes=list(group.nodes),
        size=group.size,
        status=worst([*statuses, "warn"] if without else statuses),
        without=[node for node in group.nodes if node in without],
        figures=figures,
        findings=findings,
    )


def _figure(record: Record, step: Step, group: Group, issues: Sequence[Issue]) -> Figure:
    if not (measure := record.measures.get((step, group.name))):
        return Figure(test=step.test, path=step.path, status="error", outcome="not run")
    result = measure.result
    explanations = (issue.finding.status for issue in issues if issue.step == step)
    return Figure(
        test=step.test,
        path=step.path,
        status="pass" if measure.verdict == "pass" else worst(explanations, "error"),
        outcome="slow" if measure.verdict == "slow" else result.outcome,
        nodes=len(result.trial.nodes),
        busbw_gbps=result.busbw_gbps,
        rail_gbps=result.rail_gbps,
        like_gbps=measure.like_gbps,
        published_gbps=measure.published_gbps,
    )


def _notes(record: Record) -> Iterator[str]:
    options, topology = record.options, record.topology
    if not topology.source:
        yield "No topology is known, so the nodes count as one rack and no switch can be named."
    for kind, group in topology.partial():
        yield f"The {kind} {group.name} is partial: {len(group.nodes)} of its {group.size} nodes are here."
    planned = {step[1:] for step, _ in planning.steps(record)}
    paths = {path for _, path in planned}
    if options.backend == "gloo":
        yield "gloo runs on CPUs, so no GPU, NVLink or RDMA NIC was tested."
    elif paths and not options.paths and "nics" not in paths:
        yield "No RDMA NIC was tested by itself."
    if not options.paths and "nvlink" not in paths and any(node.clique for node in record.facts.values()):
        yield "Multi-node NVLink was not tested by itself."
    floor_at = planning.floor_holds_for(record) if options.min_busbw_gbps else None
    if floor_at:
        unused = "" if floor_at in planned else ", which did not run"
        yield f"min_busbw_gbps = {options.min_busbw_gbps:g} holds for {title(*floor_at)} alone{unused}."
    if is_noisy(options):
        yield "Figures from CPU ranks or small messages are noisy: only a group many times slower is slow."
    unpublished = dict.fromkeys(
        title(step.test, step.path) + (" across racks" if step.path == "default" and len(paths) > 1 else "")
        for (step, _), measure in record.measures.items()
        if measure.verdict == "pass" and not measure.published_gbps and step[1:] != floor_at
    )
    if unpublished:
        size = judged_size_mib(record.facts.values())
        better = f" There are some at message_mib = {size}." if size and size != options.message_mib else ""
        tests = ", ".join(unpublished)
        yield f"With no floor or published figure, groups that are all slow would pass: {tests}.{better}"
    for part, versions in _versions(record.facts).items():
        if len(versions) > 1:
            yield f"The nodes differ in {part}: {', '.join(versions)}."


def _next_steps(issues: Sequence[Issue]) -> list[str]:
    """Each remedy once, with all that it is for."""
    targets: dict[str, list[str]] = defaultdict(list)
    for finding, nodes, _ in issues:
        targets[finding.action] += _targets(finding, nodes)
    return [f"{compress(names)}: {action}" for action, names in targets.items()]


def _targets(finding: Finding, nodes: frozenset[str]) -> list[str]:
    return [finding.subject] if finding.reason == reasons.SWITCH.name else sorted(nodes)


def _versions(facts: Mapping[str, NodeFacts]) -> dict[str, list[str]]:
    found = defaultdict(set)
    for node in facts.values():
        for part, version in node.versions.items():
            found[part].add(version)
    return {part: sorted(versions) for part, versions in found.items()}
