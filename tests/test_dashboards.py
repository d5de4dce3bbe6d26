"""What can be told of the dashboards and rules without Prometheus. tests/lab/test_monitoring.py runs them."""

import json
import re
import sys

import pytest
import yaml

import dashboards
from agent.tools import explain
from tests.node import REPOSITORY

RULES = [
    rule
    for path in sorted(REPOSITORY.glob("config/prometheus/rules/*.yml"))
    for group in yaml.safe_load(path.read_text())["groups"]
    for rule in group["rules"]
]
CASES = [
    case
    for test in yaml.safe_load((REPOSITORY / "tests/lab/alerts.yml").read_text())["tests"]
    for case in test.get("alert_rule_test", ())
]


def dashboard(name):
    return json.loads((dashboards.FOLDER / f"healthctl-{name}.json").read_text())


def panels(name):
    return [each for top in dashboard(name)["panels"] for each in top.get("panels", [top])]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Grafana's SDK needs Python 3.11")
def test_the_committed_dashboards_are_current():
    wanted = dashboards.files()
    stale = [
        path.name for path in {*wanted, *dashboards.FOLDER.iterdir()} if path.read_text() != wanted.get(path)
    ]
    assert stale == [], "run make dashboards"


@pytest.mark.parametrize("name", ["fleet", "node"])
def test_the_data_source_is_a_variable(name):
    source, *others = dashboard(name)["templating"]["list"]
    users = [*others, *panels(name), *(target for panel in panels(name) for target in panel["targets"])]
    assert (source["type"], source["name"]) == ("datasource", "datasource")
    assert {user["datasource"]["uid"] for user in users} == {"${datasource}"}


def test_fleet_panels_read_recording_rules_alone():
    queries = " ".join(target["expr"] for panel in panels("fleet") for target in panel["targets"])
    read = set(re.findall(r"[\w:]*healthctl[\w:]*|\bup\b", queries))
    assert read
    assert read <= {rule.get("record") for rule in RULES}


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES if "alert" in rule])
def test_each_alert_has_a_firing_and_a_quiet_case_and_links_to_a_remedy(alert):
    cases = [case.get("exp_alerts", []) for case in CASES if case["alertname"] == alert]
    assert {bool(fired) for fired in cases} == {True, False}
    anchors = {f"{r.code}-{r.name}".lower() for s in explain.sections(with_plugins=False) for r in s.reasons}
    for fired in (each for case in cases for each in case):
        assert fired["exp_annotations"]["runbook_url"].removeprefix("docs/reasons.md#") in anchors
