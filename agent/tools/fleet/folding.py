"""Many nodes' reports as one, in which whatever is the same on several nodes is said once."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.config.hostlist import compress
from agent.display import is_planned
from agent.gates.policy import denies
from agent.reasons import MAINTENANCE
from agent.state.silences import Silence
from agent.tools.fleet import drift
from agent.tools.fleet.asking import NodeReport
from agent.tools.fleet.drift import Drift
from checks import Finding, Status
from checks.contract.findings import STATUSES, worst

IN_SERVICE = "in service"


class Row(Struct):
    """Nodes on which the gate and every check stand alike."""

    nodes: str
    count: int
    verdict: str
    checks: dict[str, Status]
    slurm: str = ""  # "in service" or the state of a node that is out; empty if its agent has not asked Slurm
    planned: bool = False  # a pause, a burn-in or a drill is all that the agent has against these nodes
    waived: bool = False  # the gate would deny but for a waiver


class Folded(Struct):
    nodes: str
    count: int
    check: str
    finding: Finding
    waived: str  # why it does not close the gate
    example: str  # the node whose detail this is, if the others' differ in a figure or a name
    planned: bool = False


class Waiver(Struct):
    """What keeps a failure on these nodes from denying, whether or not they have one."""

    nodes: str
    count: int
    waiver: str  # observe_only or silenced
    what: str  # a check, or a silence's target; empty for the whole node
    silence: Silence | None = None  # the first node's


class Unreachable(Struct):
    nodes: str
    count: int
    why: str


class Overview(Struct, kw_only=True):
    schema: int = 1
    gate: str
    status: Status
    admit: int
    deny: int
    grid: list[Row]
    findings: list[Folded]
    drift: list[Drift]
    waivers: list[Waiver]
    unreachable: list[Unreachable]


def fold(answers: Mapping[str, NodeReport | str], gate: str) -> Overview:
    rows: dict[tuple[str, tuple[tuple[str, Status], ...], str, bool, bool], list[str]] = {}
    alike: dict[tuple[str, str, bool, tuple[str, ...]], dict[str, Finding]] = {}
    silent: dict[str, str] = {}
    for node, report in answers.items():
        if isinstance(report, str) or gate not in report.gates:
            silent[node] = report if isinstance(report, str) else f"it has no gate {gate}"
            continue
        statuses = {check.name: check.status for check in report.checks}
        found = list(_findings(report, gate))
        in_work = any(f.code == MAINTENANCE.name for _, f, _ in found)
        planned = {f for _, f, _ in found if is_planned({"code": f.code, "reason": f.reason}, in_work)}
        for check, f, waived in found:
            statuses[check] = worst([statuses.get(check, "skip"), f.status])
            key = check, waived, f in planned, (f.status, f.marker, f.subject, f.scope)
            alike.setdefault(key, {}).setdefault(node, f)
        verdict = "admit" if report.gates[gate] == "admit" else "deny"
        slurm = "" if not report.slurm else IN_SERVICE if report.slurm.in_service else report.slurm.state
        only_planned = in_work and all(
            f in planned for check, f, _ in found if check == "agent" and denies(f)
        )
        by_waiver = verdict == "admit" and bool(report.objections.get(gate))
        rows.setdefault(
            (verdict, tuple(sorted(statuses.items())), slurm, only_planned, by_waiver), []
        ).append(node)

    grid = [
        Row(compress(nodes), len(nodes), verdict, dict(cells), slurm, is_work, is_waived)
        for (verdict, cells, slurm, is_work, is_waived), nodes in rows.items()
    ]
    grid.sort(
        key=lambda row: (row.verdict == "admit", -STATUSES.index(worst(row.checks.values())), -row.count)
    )
    findings = [_folded(*key[:3], by_node) for key, by_node in alike.items()]
    findings.sort(key=lambda folded: (folded.planned, -STATUSES.index(folded.finding.status), -folded.count))
    status = worst(status for row in grid for status in row.checks.values())
    return Overview(
        gate=gate,
        status=worst([status, "error"]) if silent else status,
        admit=sum(row.count for row in grid if row.verdict == "admit"),
        deny=sum(row.count for row in grid if row.verdict == "deny"),
        drift=drift.find({node: r.versions for node, r in answers.items() if not isinstance(r, str)}),
        grid=grid,
        findings=findings,
        waivers=_waivers({node: r for node, r in answers.items() if not isinstance(r, str)}),
        unreachable=unreachable(silent),
    )


def unreachable(why_by_node: Mapping[str, str]) -> list[Unreachable]:
    alike: dict[str, list[str]] = {}
    for node, why in why_by_node.items():
        alike.setdefault(why, []).append(node)
    return [Unreachable(compress(nodes), len(nodes), why) for why, nodes in alike.items()]


def _findings(report: NodeReport, gate: str) -> Iterator[tuple[str, Finding, str]]:
    """The gate's objections too, since no check says of itself that it is stale."""
    objections = {(o.check, o.finding): o.waived for o in report.objections.get(gate, ())}
    found = {(c.name, f): "" for c in report.checks for f in c.findings if f.status not in ("pass", "skip")}
    return ((check, finding, waived) for (check, finding), waived in (found | objections).items())


def _folded(check: str, waived: str, planned: bool, by_node: dict[str, Finding]) -> Folded:
    node, finding = next(iter(by_node.items()))
    differ = any(other.detail != finding.detail for other in by_node.values())
    return Folded(compress(by_node), len(by_node), check, finding, waived, node if differ else "", planned)


def _waivers(reports: Mapping[str, NodeReport]) -> list[Waiver]:
    alike: dict[tuple[str, str], dict[str, Silence | None]] = {}
    for node, report in reports.items():
        for check in report.observed if report.enforce else [""]:
            alike.setdefault(("observe_only", check), {})[node] = None
        for silence in report.silences:
            alike.setdefault(("silenced", silence.target), {})[node] = silence
    return [Waiver(compress(on), len(on), *key, next(iter(on.values()))) for key, on in sorted(alike.items())]
