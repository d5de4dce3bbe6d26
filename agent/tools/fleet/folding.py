"""Many nodes' reports as one, in which whatever is the same on several nodes is said once."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from agent.hostlist import compress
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


class Folded(Struct):
    nodes: str
    count: int
    check: str
    finding: Finding
    waived: str  # why it does not close the gate
    example: str  # the node whose detail this is, if the others' differ in a figure or a name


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
    unreachable: list[Unreachable]


def fold(answers: Mapping[str, NodeReport | str], gate: str) -> Overview:
    rows: dict[tuple[str, tuple[tuple[str, Status], ...], str], list[str]] = {}
    alike: dict[tuple[str, ...], dict[str, Finding]] = {}
    silent: dict[str, str] = {}
    for node, report in answers.items():
        if isinstance(report, str) or gate not in report.gates:
            silent[node] = report if isinstance(report, str) else f"it has no gate {gate}"
            continue
        statuses = {check.name: check.status for check in report.checks}
        for check, f, waived in _findings(report, gate):
            statuses[check] = worst([statuses.get(check, "skip"), f.status])
            alike.setdefault((check, waived, f.status, f.marker, f.subject, f.scope), {}).setdefault(node, f)
        verdict = "admit" if report.gates[gate] == "admit" else "deny"
        slurm = "" if not report.slurm else IN_SERVICE if report.slurm.in_service else report.slurm.state
        rows.setdefault((verdict, tuple(sorted(statuses.items())), slurm), []).append(node)

    grid = [
        Row(compress(nodes), len(nodes), verdict, dict(cells), slurm)
        for (verdict, cells, slurm), nodes in rows.items()
    ]
    grid.sort(
        key=lambda row: (row.verdict == "admit", -STATUSES.index(worst(row.checks.values())), -row.count)
    )
    findings = [_folded(key[0], key[1], by_node) for key, by_node in alike.items()]
    findings.sort(key=lambda folded: (-STATUSES.index(folded.finding.status), -folded.count))
    status = worst(status for row in grid for status in row.checks.values())
    return Overview(
        gate=gate,
        status=worst([status, "error"]) if silent else status,
        admit=sum(row.count for row in grid if row.verdict == "admit"),
        deny=sum(row.count for row in grid if row.verdict == "deny"),
        drift=drift.find({node: r.versions for node, r in answers.items() if not isinstance(r, str)}),
        grid=grid,
        findings=findings,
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


def _folded(check: str, waived: str, by_node: dict[str, Finding]) -> Folded:
    node, finding = next(iter(by_node.items()))
    differ = any(other.detail != finding.detail for other in by_node.values())
    return Folded(compress(by_node), len(by_node), check, finding, waived, node if differ else "")
