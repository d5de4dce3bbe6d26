"""One node: its statuses over time, and a panel for every metric that a built-in check declares."""

import sys
from collections.abc import Iterator

from grafana_foundation_sdk.builders import common, prometheus, statetimeline, table, timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard, FieldColor, Row
from grafana_foundation_sdk.models.dashboard import FieldColorModeId

from checks import Metric
from checks.catalog import built_in, built_in_types
from dashboards import parts
from dashboards.parts import COLOURS, graph, listing, number, over_time

NODE = 'node="$node"'
_UNITS = {
    "_bytes_per_second": "Bps",
    "_bytes": "bytes",
    "_seconds": "s",
    "_celsius": "celsius",
    "_ratio": "percentunit",
    "_watts": "watt",
}
_THE_AGENTS = ("build", "check", "finding", "gate", "hardware_drains", "probes", "slurm")


def dashboard() -> Dashboard:
    board = (
        parts.frame("node", "One node's statuses over time, and every check's readings.")
        .time("now-24h", "now")
        .with_variable(parts.variable("node", "node:healthctl_gate:code", many=False))
    )
    labels = ["check", "status", "code", "reason", "subject", "scope"]
    panels = [
        number("Prolog gate", "May a job start here?", f"node:healthctl_gate:code{{{NODE}}}", COLOURS["pass"])
        .mappings(parts.words(parts.GATE_CODES))
        .height(6),
        listing(
            "Findings",
            f"group by ({', '.join(labels)}) (healthctl_finding{{{NODE}}} "
            f'or ignoring (gate, subject) healthctl_gate_denial{{{NODE}, gate="prolog"}})',
            labels,
            empty="-",
        )
        .description("healthctl explain 'CODE[REASON]' gives the remedy.")
        .span(20)
        .height(6),
        _timeline(),
        graph("Time to run", _by_check("healthctl_check_duration_seconds")).unit("s").span(8),
        graph("Age of the result", _by_check("time() - healthctl_check_last_run_timestamp_seconds"))
        .unit("s")
        .span(8),
        graph("Stuck probes", _by_check("healthctl_probes_stuck")).min(0).decimals(0).span(8),
    ]
    for panel in panels:
        board.with_panel(panel)

    shown: set[str] = set()
    for check_type in built_in_types():
        if metrics := [metric for metric in metrics_of(check_type) if metric.name not in shown]:
            row = Row(check_type)
            for metric in metrics:
                row.with_panel(_reading(metric))
            board.with_row(row)
            shown.update(metric.name for metric in metrics)
    return board.with_row(Row("Site commands and plugins").with_panel(_others(shown)))


def metrics_of(check_type: str) -> list[Metric]:
    built_in(check_type)
    modules = [
        module for name, module in sys.modules.items() if f"{name}.".startswith(f"checks.{check_type}.")
    ]
    found = {metric.name: metric for module in modules for metric in _metrics_in(vars(module))}
    return [found[name] for name in sorted(found)]


def _metrics_in(value: object, depth: int = 3) -> Iterator[Metric]:
    if isinstance(value, Metric):
        yield value
    elif isinstance(value, dict | tuple | list) and depth:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _metrics_in(item, depth - 1)


def _by_check(series: str) -> prometheus.Dataquery:
    return over_time(f"{series}{{{NODE}}}", "{{check}}")


def _own_labels(expression: str) -> str:
    return f"max without (job, instance, node, rack) ({expression})"


def _timeline() -> statetimeline.Panel:
    def worst(series: str) -> str:
        """So that a short failure still shows in a long range."""
        return f"max_over_time({series}{{{NODE}}}[$__interval]) or {series}{{{NODE}}}"

    return (
        statetimeline.Panel()
        .title("Status over time")
        .datasource(parts.SOURCE)
        .with_target(over_time(f"max({worst('node:healthctl_gate:code')})", parts.GATE))
        .with_target(
            over_time(f"max by (check) ({worst('node_check:healthctl_status:code')})", "{{check}}", "B")
        )
        .interval("30s")
        # With thresholds, the default, the panel would merge the statuses into their bands.
        .color_scheme(FieldColor().mode(FieldColorModeId.FIXED).fixed_color(COLOURS["skip"]))
        .mappings(parts.words(parts.STATUS_CODES))
        .override_by_name(parts.GATE, parts.settings({"mappings": parts.words(parts.GATE_CODES)}))
        .merge_values(True)
        .legend(common.VizLegendOptions().show_legend(False))
        .span(24)
        .height(12)
    )


def _reading(metric: Metric) -> table.Panel | timeseries.Panel:
    series, title = f"healthctl_{metric.name}{{{NODE}}}", metric.name
    if metric.name.endswith("_info"):
        return listing(title, _own_labels(series), [], empty="-").description(metric.help).span(8)
    unit = next((u for end, u in _UNITS.items() if metric.name.removesuffix("_total").endswith(end)), "none")
    # Traffic reads best as a rate. Faults are rare, and their total is what matters.
    if metric.name.endswith(("_bytes_total", "_commands_total")):
        series, title = f"rate({series}[$__rate_interval])", f"{title}, per second"
        unit = "Bps" if unit == "bytes" else "ops"
    return graph(title, over_time(_own_labels(series))).description(metric.help).unit(unit).span(8)


def _others(shown: set[str]) -> timeseries.Panel:
    known = "|".join([*(f"{prefix}(_.+)?" for prefix in _THE_AGENTS), *sorted(shown)])
    series = f'{{{NODE}, __name__=~"healthctl_.+", __name__!~"healthctl_({known})"}}'
    named = f'label_replace({series}, "metric", "$1", "__name__", "healthctl_(.+)")'
    return (
        graph("Other readings", over_time(_own_labels(named)))
        .description("Every series that no panel above shows, such as a command's performance data.")
        .span(24)
    )
