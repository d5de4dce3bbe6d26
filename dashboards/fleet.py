"""Which nodes are out, why, and whether it is one node or the storage. Every query reads recording rules."""

from grafana_foundation_sdk.builders import common, table
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards import parts
from dashboards.parts import COLOURS, graph, listing, number, over_time

RACK = 'rack=~"$rack"'
RACK_AND_CHECK = f'{RACK}, check=~"$check"'
_REASON = ["check", "status", "code", "reason", "scope"]


def dashboard() -> Dashboard:
    board = (
        parts.frame("fleet", "Which nodes are out, why, and whether it is one node or something shared.")
        .with_variable(parts.variable("rack", "rack:healthctl_nodes:count", many=True))
        .with_variable(parts.variable("check", f"node_check:healthctl_status:code{{{RACK}}}", many=True))
    )
    panels = [
        number("Open", "Nodes whose prolog gate admits.", _nodes("open"), COLOURS["pass"]),
        number("Closed", "Nodes whose prolog gate denies.", _nodes("closed"), COLOURS["fail"]),
        number("Silent", "Agents that do not answer.", _nodes("silent"), COLOURS["silent"]),
        number("Node faults", "Nodes with a fault of their own.", _faulty("node"), COLOURS["fail"]),
        number(
            "Shared faults",
            "Nodes that fail for storage, the fabric or a peer.",
            _faulty("shared"),
            COLOURS["fail"],
        ),
        number(
            "Waived",
            "Nodes that are open only by grace, a silence, the fleet guard or enforce = false.",
            _or_zero(f"sum(rack:healthctl_waived_nodes:count{{{RACK}}})"),
            COLOURS["warn"],
        ),
        listing(
            "Top reasons",
            f"topk(20, sum by ({', '.join(_REASON)}) (rack_reason:healthctl_nodes:count{{{RACK_AND_CHECK}}}))",
            _REASON,
            "nodes",
        ).description("healthctl explain 'CODE[REASON]' gives the remedy."),
        listing(
            "Closed nodes",
            f"topk(1000, node_reason:healthctl_denial:weight{{{RACK_AND_CHECK}}})",
            ["node", "rack", *_REASON],
        ).description("Each reason for which a prolog gate denies, up to 1,000; a node's own faults first."),
        _grid(),
        graph(
            "Gates",
            over_time(f"sum by (state) (rack:healthctl_nodes:count{{{RACK}}})", "{{state}}"),
            {"open": COLOURS["pass"], "closed": COLOURS["fail"], "silent": COLOURS["silent"]},
        )
        .min(0)
        .decimals(0),
        graph(
            "Shared against node faults",
            over_time(f"sum by (scope) (rack_scope:healthctl_faulty_nodes:count{{{RACK}}})", "{{scope}}"),
            {"node": COLOURS["fail"], "shared": "orange", "agent": COLOURS["error"]},
        )
        .description("Nodes with a failure or an error, by whose problem it is.")
        .no_value("0")
        .min(0)
        .decimals(0),
        listing(
            "Silent agents",
            f"max by (node, rack) (node:healthctl_gate:code{{{RACK}}} == 5 "
            f"or node:healthctl_result_age:seconds{{{RACK}}} > scalar(healthctl:stale_seconds:min))",
            ["node", "rack"],
        ).description("Agents that do not answer, or whose checks have stopped."),
        listing(
            "Worst nodes",
            f"topk(10, sum by (node, rack) (sum_over_time(node:healthctl_hardware_drains:new{{{RACK}}}[30d])))",
            ["node", "rack"],
            "hardware drains",
        ).description(
            "Drains for a node's own parts in 30 days. healthctl fleet --since 30d names the parts."
        ),
        listing(
            "Most worn drives",
            f"topk(10, max by (node, rack, drive) (node_drive:healthctl_endurance_used:top10{{{RACK}}}))",
            ["node", "rack", "drive"],
            "endurance used",
        ).override_by_name("endurance used", parts.settings({"unit": "percentunit"})),
        listing(
            "Most remapped GPUs",
            f"topk(10, max by (node, rack, gpu) (node_gpu:healthctl_remapped_rows:top10{{{RACK}}}))",
            ["node", "rack", "gpu"],
            "remapped rows",
        ),
    ]
    for panel in panels:
        board.with_panel(panel)
    return board


def _nodes(state: str) -> str:
    return f'sum(rack:healthctl_nodes:count{{{RACK}, state="{state}"}})'


def _faulty(scope: str) -> str:
    return _or_zero(f'sum(rack_scope:healthctl_faulty_nodes:count{{{RACK}, scope="{scope}"}})')


def _or_zero(expression: str) -> str:
    """Zero only where the rules see nodes: a broken scrape must not read as a healthy fleet."""
    return f"{expression} or 0 * sum(rack:healthctl_nodes:count{{{RACK}}})"


def _grid() -> table.Panel:
    # "All" is `.*`, which every name matches: then this selects nothing, at no cost.
    chosen = f'{RACK}, __name__!~"$rack"'
    gates = (
        f'label_replace({{__name__="node:healthctl_gate:code", {chosen}}}, "check", "{parts.GATE}", "", "")'
    )
    cells = (
        f'max by (node, check) (node_check:healthctl_status:top200{{{RACK}, check=~"$check|{parts.GATE}"}} '
        f'or {{__name__="node_check:healthctl_status:code", {chosen}, check=~"$check"}} or {gates})'
    )
    corner = "node\\check"  # as the transformation names its first column
    painted = {"custom.cellOptions": parts.PAINTED, "custom.align": "center", "custom.minWidth": 70}
    return (
        table.Panel()
        .title("Nodes by check")
        .description("The 200 nodes in most trouble. Choose racks to see all of their nodes.")
        .datasource(parts.SOURCE)
        .with_target(parts.now(cells, as_table=True))
        .with_transformation(parts.transform("sortBy", sort=[{"field": "node"}]))
        .with_transformation(
            parts.transform(
                "groupingToMatrix",
                rowField="node",
                columnField="check",
                valueField="Value",
                emptyValue="null",
            )
        )
        .with_transformation(parts.transform("organize", indexByName={corner: 0, parts.GATE: 1}))
        .sort_by([common.TableSortByFieldState().display_name(parts.GATE).desc(True)])
        .thresholds(parts.steps((None, "transparent")))
        .override_by_regexp(
            r"/^[^\\]+$/", parts.settings({"mappings": parts.words(parts.STATUS_CODES), **painted})
        )
        .override_by_name(parts.GATE, parts.settings({"mappings": parts.words(parts.GATE_CODES)}))
        .override_by_name(corner, parts.node_link())
        .span(24)
        .height(14)
    )
