"""What both dashboards are made of."""

from collections.abc import Mapping
from typing import Any

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = options.DataSourceRef("prometheus", "${datasource}")
COLOURS = {
    "skip": "#808080",
    "pass": "green",
    "warn": "blue",
    "error": "yellow",
    "fail": "red",
    "silent": "purple",
}
# The recording rules' codes. A cell shows its word too, so that colour is never all there is.
STATUS_CODES = {str(code): (word, colour) for code, (word, colour) in enumerate(COLOURS.items())}
GATE_CODES = {"1": ("open", COLOURS["pass"]), "4": ("closed", COLOURS["fail"]), "5": STATUS_CODES["5"]}
STATUS_WORDS = {word: (word, colour) for word, colour in COLOURS.items()}
GATE = "prolog gate"  # beside the checks' names, none of which has a space
PAINTED = {"type": "color-background", "mode": "basic"}


def frame(name: str, description: str) -> dashboard.Dashboard:
    return (
        dashboard.Dashboard(f"healthctl: {name}")
        .uid(f"healthctl-{name}")
        .description(description)
        .tags(["healthctl"])
        .refresh("1m")
        .time("now-6h", "now")
        .timezone("browser")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(
            dashboard.DashboardLink("healthctl")
            .type(model.DashboardLinkType.DASHBOARDS)
            .tags(["healthctl"])
            .include_vars(True)
            .keep_time(True)
        )
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )


def variable(label: str, series: str, *, many: bool) -> dashboard.QueryVariable:
    built = (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(SOURCE)
        .query(f"label_values({series}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if many:
        built.multi(True).include_all(True).all_value(".*").current(
            model.VariableOption(True, "All", "$__all")
        )
    return built


def now(expression: str, *, as_table: bool = False) -> prometheus.Dataquery:
    query = prometheus.Dataquery().ref_id("A").datasource(SOURCE).expr(expression).instant()
    return query.format(PromQueryFormat.TABLE) if as_table else query


def over_time(expression: str, legend: str = "__auto", ref: str = "A") -> prometheus.Dataquery:
    return (
        prometheus.Dataquery().ref_id(ref).datasource(SOURCE).expr(expression).range().legend_format(legend)
    )


def words(codes: Mapping[str, tuple[str, str]]) -> list[model.ValueMapping]:
    results = {
        code: model.ValueMappingResult(word, colour, index=index)
        for index, (code, (word, colour)) in enumerate(codes.items())
    }
    return [model.ValueMap(results)]


def settings(values: Mapping[str, object]) -> list[model.DynamicConfigValue]:
    return [model.DynamicConfigValue(key, value) for key, value in values.items()]


def transform(name: str, **how: Any) -> model.DataTransformerConfig:
    return model.DataTransformerConfig(name, options=how)


def steps(*colours: tuple[float | None, str]) -> dashboard.ThresholdsConfig:
    thresholds = [model.Threshold(start, colour) for start, colour in colours]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(thresholds)


def node_link() -> list[model.DynamicConfigValue]:
    url = "/d/healthctl-node?var-node=${__value.raw}&${datasource:queryparam}&${__url_time_range}"
    return settings({"links": [{"title": "This node", "url": url}]})


def number(title: str, description: str, expression: str, colour: str) -> stat.Panel:
    """Coloured unless it is 0."""
    return (
        stat.Panel()
        .title(title)
        .description(description)
        .datasource(SOURCE)
        .with_target(now(expression))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .color_mode(options.BigValueColorMode.VALUE)
        .graph_mode(options.BigValueGraphMode.NONE)
        .thresholds(steps((None, "text"), (1, colour)))
        .span(4)
        .height(4)
    )


def listing(
    title: str, expression: str, labels: list[str], value: str = "", empty: str = "None"
) -> table.Panel:
    """A row for each series, with these labels. `value` heads a column of the values, largest first."""
    columns = [*labels, "Value"]
    organise = transform(
        "organize",
        excludeByName={"Time": True, "Value": not value},
        indexByName={name: index for index, name in enumerate(columns)},
        renameByName={"Value": value} if value else {},
    )
    panel = (
        table.Panel()
        .title(title)
        .datasource(SOURCE)
        .with_target(now(expression, as_table=True))
        .with_transformation(organise)
        .filterable(True)
        .no_value(empty)
        .span(12)
        .height(8)
    )
    if value:
        panel.sort_by([common.TableSortByFieldState().display_name(value).desc(True)])
    if "node" in labels:
        panel.override_by_name("node", node_link())
    if "status" in labels:
        panel.override_by_name(
            "status", settings({"mappings": words(STATUS_WORDS), "custom.cellOptions": PAINTED})
        )
    return panel


def graph(
    title: str, query: prometheus.Dataquery, colours: Mapping[str, str] | None = None
) -> timeseries.Panel:
    panel = (
        timeseries.Panel()
        .title(title)
        .datasource(SOURCE)
        .with_target(query)
        .line_interpolation(options.LineInterpolation.STEP_AFTER)
        .show_points(options.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(True).placement(options.LegendPlacement.BOTTOM))
        .tooltip(common.VizTooltipOptions().mode(options.TooltipDisplayMode.MULTI))
        .span(12)
        .height(8)
    )
    for name, colour in (colours or {}).items():
        panel.override_by_name(name, settings({"color": {"mode": "fixed", "fixedColor": colour}}))
    return panel
