"""The shipped scrape config, rules and dashboards, in a real Prometheus that scrapes real agents.

| Rack | Node | State |
| r1 | well | a healthy tray that has run its active checks |
| r1 | sick | a tray with bad memory and a worn drive |
| r2 | out1, out2, out3 | their share hangs |
| r3 | odd | a stuck probe, no new results, a repeat offender, the fleet guard, a rejected config |
| r3 | node6 | no agent |
"""

import asyncio
import contextlib
import http.server
import json
import re
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from agent.clock import Moment
from agent.state.overrides import Overrides
from agent.state.store import Store
from tests.lab.hung_mount import HungMount
from tests.node import REPOSITORY, Node, eventually
from tests.share import ROOT
from tests.standins.benchmarks import Tool
from tests.standins.cuda import install_cuda
from tests.standins.dcgm import Dcgm
from tests.standins.nvme import devices_key
from tests.standins.tray import install_tray
from tests.test_dashboards import RULES, dashboard, panels

ADDRESS = "127.0.0.1:20901"
ALERTMANAGER = "127.0.0.1:20902"
DOCS = "https://wiki.example/healthctl"
OUT = ["out1", "out2", "out3"]
RACKS = {"well": "r1", "sick": "r1", **dict.fromkeys(OUT, "r2"), "odd": "r3"}
OFTEN = "interval_seconds = 4"
GPU, DRIVE = "0018:06:00.0", "0000:c1:00.0"


def api(route, **parameters):
    body = urllib.parse.urlencode(parameters).encode() or None
    with urllib.request.urlopen(f"http://{ADDRESS}/api/v1/{route}", body, timeout=30) as reply:
        return json.load(reply)["data"]


def query(expression, *labels):
    """Each series' value, by these of its labels."""
    found = api("query", query=expression)["result"]
    values = {" ".join(s["metric"].get(label, "") for label in labels): float(s["value"][1]) for s in found}
    assert len(values) == len(found), f"{labels} do not tell apart {found}"
    return values


def filled(expression, **variables):
    """As Grafana would send it."""
    variables = {"rack": ".*", "check": ".*", "__interval": "2s", "__rate_interval": "1m", **variables}
    return re.sub(r"\$([a-z_]+)", lambda name: variables[name[1]], expression)


def panel(board, title, *labels, target=0, **variables):
    (found,) = (each for each in panels(board) if each["title"] == title)
    return query(filled(found["targets"][target]["expr"], **variables), *labels)


def settles(read, expected):
    deadline = time.monotonic() + 60
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.3)
    assert found == expected


def alerts():
    """The link of each alert, pending or firing, by its name and its node."""
    links = {}
    for alert in api("alerts")["alerts"]:
        name = " ".join(filter(None, map(alert["labels"].get, ("alertname", "node"))))
        assert name not in links, f"{name} was raised twice"
        link = alert["annotations"]["runbook_url"].removeprefix(f"{DOCS}/reasons.md#")
        links[name] = link.replace("xid_error-64", "hbm_remap-failed")  # equal in weight, so either will do
    return links


def start_well(node):
    """Between them, this node and the sick one give every reading that a check declares."""
    tray = install_tray(node)
    tray.gpus.set_all(name="NVIDIA GB200")  # for which there is a published bandwidth
    install_cuda(node, tray.gpus).install_cublas()
    Dcgm(node, gpus=4)
    Tool(node, "fio")
    node.write("proc/mdstat", "md0 : active raid1 nvme0n1[0] nvme1n1[1]\n      100 blocks [2/2] [UU]\n")
    drive = devices_key(tray.drives[:1])
    node.configure(
        f"{tray.share.table}[checks.disk]\nwarn_free_percent = 0\nmin_free_percent = 0\n"
        '[checks.host]\nclock_sync = true\nseverity = { CLOCK_UNSYNCED = "pass" }\n'
        "[checks.all_reduce]\nmessage_mib = 1\nseverity.SLOW = 'pass'\n[checks.dcgm]\n"
        "[checks.compute]\nseconds = 0.01\nmatrix_size = 32\nranks = 1\n"
        f"[checks.nvme_selftest]\n{drive}\npoll_seconds = 0.01\n[checks.nvme_fio]\n{drive}\n"
        f'[checks.storage_bench]\ndata_dir = "{tray.share.path}"\ntool = "fio"\nthreads = 1\nfile_mib = 4\n'
        '[checks.site]\ntype = "command"\ncommand = ["/bin/echo", "OK|t=1s b=1B p=1% n=1 digest=ab"]\n'
        "digest = true",
        agent=OFTEN,
    )
    node.serve()
    eventually(lambda: node.report()["all_reduce"]["status"] != "skip", 90)
    done = node.healthctl("check", "nvme_selftest", "nvme_fio", "storage_bench", "dcgm", "compute")
    assert done.returncode == 0, done.stdout


def start_sick(node):
    tray = install_tray(node)
    tray.configure(agent=OFTEN)
    tray.drives[1].set(percentage_used=95, available_spare=15)
    tray.break_memory(2)
    tray.gpus.set(3, remap_pending=None, retirement_pending=0, retired_single_bit=0, retired_double_bit=0)
    node.log_kernel("nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 22013, Non-fatal, Link 4")
    node.log_kernel("mce: [Hardware Error]: Machine check events logged")
    node.serve(settled=False)


def start_out(node, hung):
    node.write("proc/self/mountinfo", f"{ROOT}2 1 0:60 / {hung} rw - nfs server:/fleet rw\n")
    node.configure(
        f'[checks.vast]\npath = "{hung}"\nprobe_timeout_seconds = 1', f"autodetect = false\n{OFTEN}"
    )
    node.serve(settled=False)


def start_odd(node, hung):
    async def as_the_first_release_stored_it():
        store = Store(str(node.state_dir), writable=True)
        guarded = {"DISK_UNHEALTHY[NO_SPACE]": Moment(time.time(), time.monotonic(), "boot-1").later(3600)}
        Overrides(repeat_offender="drained 3 times", guarded=guarded).save(store)
        await store.flush()

    asyncio.run(as_the_first_release_stored_it())
    # A copy, since this process keeps its lock on the folder.
    shutil.copytree(node.state_dir.rename(node.root / "locked"), node.state_dir)
    node.configure(
        f'[checks.disk]\npaths = ["{hung}"]\ntimeout_seconds = 2\n[gates.prolog]\nmax_age_seconds = 1e7\n'
        '[checks.full]\ntype = "disk"\npaths = ["/"]\nwarn_free_percent = 100\nmin_free_percent = 100\n'
        '[slurm]\nguard_codes = ["DISK_UNHEALTHY"]',
        "autodetect = false\ninterval_seconds = 1e7",
    )
    node.serve()
    node.configure("[misspelt]")
    node.agent.send_signal(signal.SIGHUP)


def start_prometheus(programs, folder, nodes):
    """The shipped files, with a quicker clock and what a site would set."""
    shutil.copytree(REPOSITORY / "config/prometheus", folder)
    for name, changes in (
        ("prometheus.yml", {"30s": "1s", "# alerting:": "alerting:", "localhost:9093": ALERTMANAGER}),
        ("rules/recording.yml", {"interval: 2m": "interval: 1s"}),
        ("rules/alerts.yml", {"interval: 2m": "interval: 1s"}),
        ("rules/site.yml", {"url: docs": f"url: {DOCS}", "vector(600)": "vector(15)"}),
    ):
        for old, new in changes.items():
            (folder / name).write_text((folder / name).read_text().replace(old, new))
    targets = [
        {"targets": [f"127.0.0.1:{nodes[n].port}"], "labels": {"node": n, "rack": RACKS[n]}} for n in nodes
    ]
    (folder / "targets/nodes.yml").write_text(
        json.dumps([*targets, {"targets": ["node6"], "labels": {"rack": "r3"}}])
    )
    return subprocess.Popen(
        [
            programs / "prometheus",
            "--config.file=prometheus.yml",
            f"--web.listen-address={ADDRESS}",
            "--storage.tsdb.path=data",
            "--rules.alert.resend-delay=2s",
        ],
        cwd=folder,
    )


ALERTS = {
    "HealthctlSharedOutage": "vast_not_ready-hung",
    "HealthctlPartitionClosed": "vast_not_ready-hung",
    "HealthctlFleetGuardTripped": "agent-fleet_guard",
    "HealthctlAgentWarning": "agent-config_rejected",
    "HealthctlNodeClosed sick": "hbm_remap-failed",
    "HealthctlNodeClosed odd": "repeat_offender-drains",
    "HealthctlRepeatOffender odd": "repeat_offender-drains",
    "HealthctlProbeStuck odd": "check_error-timeout",
    "HealthctlAgentStale odd": "check_error-stale",
    "HealthctlAgentDown node6": "agent_down-prolog",
    "HealthctlSpareRowsRunningOut sick": "hbm_remap-spares_exhausted",
    "HealthctlDriveWearingOut sick": "nvme_unhealthy-worn",
    "HealthctlDriveSpareRunningOut sick": "nvme_unhealthy-spare_low",
}
LATER_ALERTS = {"HealthctlCheckBroken", "HealthctlManyAgentsDown", "HealthctlHealthyButOut"}


@pytest.fixture(scope="module")
def fleet(prometheus):
    with contextlib.ExitStack() as stack:

        def folder():
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hc-")))

        nodes = {name: stack.enter_context(contextlib.closing(Node(folder()))) for name in RACKS}
        hung = HungMount(folder())
        stack.callback(hung.release)
        start_odd(nodes["odd"], hung.path)
        start_well(nodes["well"])
        start_sick(nodes["sick"])
        for name in OUT:
            start_out(nodes[name], hung.path)
        server = stack.enter_context(start_prometheus(prometheus, folder() / "prometheus", nodes))
        stack.callback(server.kill)

        def all_are_scraped():
            with contextlib.suppress(OSError):  # Still starting.
                return query("count(count_over_time(healthctl_build_info[1m]) > 3)") == {"": len(nodes)}

        eventually(all_are_scraped, 90)
        yield nodes


@pytest.mark.parametrize(
    "command", ["check config config/prometheus/prometheus.yml", "test rules tests/lab/alerts.yml"]
)
def test_promtool_accepts_the_config_and_every_alert_fires_and_stays_quiet(prometheus, command):
    subprocess.run([prometheus / "promtool", *command.split()], cwd=REPOSITORY, check=True)


def test_each_trouble_raises_its_alert_with_the_sites_link_and_the_outage_only_one(fleet):
    settles(alerts, ALERTS)
    assert {name.split()[0] for name in ALERTS} | LATER_ALERTS == {r["alert"] for r in RULES if "alert" in r}
    assert query('up{node="node6"}', "instance") == {"node6:19400": 0}
    assert query('healthctl_probes_stuck{rack="r2"}', "node") == dict.fromkeys(OUT, 1)


@pytest.fixture
def webhook():
    """A server that keeps the alerts posted to it, in `alerts`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            server.alerts += json.loads(self.rfile.read(int(self.headers["Content-Length"])))["alerts"]
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.alerts = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def alertmanager(prometheus_3, webhook, tmp_path):
    config = {
        "route": {"receiver": "site", "group_by": ["alertname"], "group_wait": "0s", "group_interval": "1s"},
        "receivers": [
            {"name": "site", "webhook_configs": [{"url": f"http://127.0.0.1:{webhook.server_port}"}]}
        ],
    }
    (tmp_path / "config.yml").write_text(json.dumps(config))
    # Debian's build reads its templates from a fixed path.
    script = f"""mount --bind {prometheus_3}/usr/share/prometheus /usr/share/prometheus &&
        exec {prometheus_3}/usr/bin/prometheus-alertmanager --config.file=config.yml --storage.path=data \\
        --web.listen-address={ALERTMANAGER} --cluster.listen-address="""
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", script], cwd=tmp_path) as server:
        yield
        server.kill()


@pytest.mark.full
def test_alerts_reach_a_webhook_through_alertmanager(fleet, alertmanager, webhook):
    """These two fire at once. Others may follow, as their time passes."""
    expected = {
        "HealthctlRepeatOffender": (
            "warning odd r3",
            "odd keeps failing, and needs repair: REPEAT_OFFENDER[DRAINS]",
            f"{DOCS}/reasons.md#repeat_offender-drains",
        ),
        "HealthctlFleetGuardTripped": (
            "critical",
            "So many nodes are drained for DISK_UNHEALTHY[NO_SPACE] that 1 more keep taking jobs",
            f"{DOCS}/reasons.md#agent-fleet_guard",
        ),
    }

    def received():
        return {
            alert["labels"]["alertname"]: (
                " ".join(filter(None, map(alert["labels"].get, ("severity", "node", "rack")))),
                alert["annotations"]["summary"],
                alert["annotations"]["runbook_url"],
            )
            for alert in webhook.alerts
            if alert["status"] == "firing" and alert["labels"]["alertname"] in expected
        }

    settles(received, expected)


def test_every_rule_evaluates_and_returns_series(fleet):
    assert [rule["health"] for group in api("rules")["groups"] for rule in group["rules"]] == ["ok"] * len(
        RULES
    )
    empty = {
        rule["record"]
        for rule in RULES
        if "record" in rule and not api("query", query=rule["record"])["result"]
    }
    assert empty == {
        "job:healthctl_mass_silence:nodes",
        "check:healthctl_broken:nodes",
        "rack:healthctl_waived_nodes:count",  # these three until the last test
        "node:healthctl_hardware_drains:new",  # alerts.yml tests this
    }


FLEET_PANELS = {
    "Open": ([], {"": 1}),
    "Closed": ([], {"": 5}),
    "Silent": ([], {"": 1}),
    "Node faults": ([], {"": 2}),
    "Shared faults": ([], {"": 3}),
    "Waived": ([], {"": 0}),
    "Top reasons": (
        ["check", "reason"],
        {
            "vast HUNG": 3,
            **dict.fromkeys(
                ["hbm FAILED", "hbm SPARES_EXHAUSTED", "xid 64", "xid 22013", "kernel MACHINE_CHECK"], 1
            ),
            **dict.fromkeys(
                [
                    "disk TIMEOUT",
                    "full NO_SPACE",
                    "agent DRAINS",
                    "agent FLEET_GUARD",
                    "agent CONFIG_REJECTED",
                ],
                1,
            ),
        },
    ),
    "Closed nodes": (
        ["node", "reason"],
        {"odd DRAINS": 4, "sick FAILED": 3, "sick 64": 3, **{f"{n} HUNG": 2 for n in OUT}, "odd TIMEOUT": 1},
    ),
    "Gates": (["state"], {"open": 1, "closed": 5, "silent": 1}),
    "Shared against node faults": (["scope"], {"node": 2, "shared": 3, "agent": 1}),
    "Silent agents": (["node"], {"node6": 5, "odd": pytest.approx(500, abs=500)}),
    "Worst nodes": (["node"], {}),  # none is drained here; alerts.yml tests the rule
    "Most worn drives": (
        ["node", "drive"],
        {f"{node} 0000:c{n}:00.0": 0.02 for node in ("well", "sick") for n in range(4)}
        | {f"sick {DRIVE}": 0.95},
    ),
    "Most remapped GPUs": (["node", "gpu"], {f"sick {GPU}": 8}),
}


@pytest.mark.parametrize("title", sorted({each["title"] for each in panels("fleet")} - {"Nodes by check"}))
def test_each_fleet_panel_shows_the_fleet(fleet, title):
    labels, expected = FLEET_PANELS[title]
    settles(lambda: panel("fleet", title, *labels), expected)


def test_the_grid_agrees_with_every_agent_and_follows_the_filters(fleet):
    codes = {"skip": 0, "pass": 1, "warn": 2, "error": 3, "fail": 4}
    expected = {"node6 prolog gate": 5}
    for name, node in fleet.items():
        expected[f"{name} prolog gate"] = 1 if name == "well" else 4
        expected |= {f"{name} {check}": codes[result["status"]] for check, result in node.report().items()}
    settles(lambda: panel("fleet", "Nodes by check", "node", "check"), expected)
    assert panel("fleet", "Nodes by check", "node", "check", rack="r1", check="(hbm|vast)") == {
        f"{node} {check}": expected[f"{node} {check}"]
        for node in ("well", "sick")
        for check in ("prolog gate", "hbm", "vast")
    }
    assert panel("fleet", "Closed", rack="r2") == {"": 3}
    assert panel("fleet", "Top reasons", "reason", check="vast") == {"HUNG": 3}
    assert panel("fleet", "Node faults", rack="r2") == {"": 0}
    assert panel("fleet", "Node faults", rack="no such rack") == {}


def test_the_variables_offer_the_racks_checks_and_nodes(fleet):
    offered = {}
    for variable in (v for board in ("fleet", "node") for v in dashboard(board)["templating"]["list"][1:]):
        series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        offered[variable["name"]] = set(query(f"group by ({label}) ({filled(series, rack='r3')})", label))
    assert offered == {
        "rack": {"r1", "r2", "r3"},
        "check": {"agent", "disk", "full"},
        "node": {*RACKS, "node6"},
    }


def test_the_node_dashboard_tells_one_nodes_story(fleet):
    checks = fleet["sick"].report()
    assert panel("node", "Prolog gate", node="sick") == {"": 4}
    assert panel("node", "Findings", "reason", "subject", node="sick") == {
        f"{finding['reason']} {finding['subject']}": 1 for c in checks.values() for finding in c["findings"]
    }
    assert panel("node", "Status over time", node="node6") == {"": 5}
    timeline = panel("node", "Status over time", "check", target=1, node="sick")
    assert timeline == dict.fromkeys(checks, 1) | {"hbm": 4, "xid": 4, "kernel": 2}
    for title in ("Time to run", "Age of the result"):
        assert panel("node", title, "check", node="sick").keys() == checks.keys()
    assert panel("node", "Stuck probes", "check", node="odd") == {"disk": 1, "full": 0}


def test_each_reading_of_a_node_is_on_one_panel(fleet):
    """By range queries, where Grafana sends those. The last panel takes what no other does."""
    *readings, others = (each for row in dashboard("node")["panels"] for each in row.get("panels", ()))
    shown = set()
    for name in ("well", "sick"):
        served = {}
        for family in text_string_to_metric_families(fleet[name].request("/metrics")[1]):
            for sample in family.samples:
                served.setdefault(sample.name, set()).add(
                    frozenset(pair for pair in sample.labels.items() if pair[1])
                )
        for reading in readings:
            expression, now = filled(reading["targets"][0]["expr"], node=name), time.time()
            found = api("query_range", query=expression, start=now - 1, end=now, step=1)["result"]
            metric = re.search(r"healthctl_\w+", expression)[0]
            assert {frozenset(s["metric"].items()) for s in found} == served.pop(metric, set()), metric
            shown |= {reading["id"]} if found else set()
        assert all(
            re.match(r"healthctl_(build|check|finding|gate|hardware_drains|probes)", left) for left in served
        ), served
        assert panel("node", others["title"], "metric", node=name) == {}
    assert [reading["title"] for reading in readings if reading["id"] not in shown] == []
    forgotten = filled(others["targets"][0]["expr"], node="well").replace("|vast_peers|", "|")
    assert query(forgotten, "metric") == {"vast_peers": 1}


def test_a_broken_rollout_and_then_a_mass_silence_are_one_alert_each(fleet):
    """Last, since it changes the fleet."""
    for name in OUT:
        fleet[name].configure('[checks.command]\ncommand = ["/absent"]', f"autodetect = false\n{OFTEN}")
        fleet[name].agent.send_signal(signal.SIGHUP)
    for check in ("hbm", "xid"):
        fleet["sick"].request("/v1/silence", "POST", body=json.dumps({"check": check, "seconds": 600}))
    rest = {
        name: link
        for name, link in ALERTS.items()
        if name not in ("HealthctlSharedOutage", "HealthctlNodeClosed sick")
    }
    broken = dict.fromkeys(["HealthctlCheckBroken", "HealthctlPartitionClosed"], "check_error-misconfigured")
    settles(alerts, rest | broken)
    assert panel("fleet", "Waived") == {"": 1}

    for name in OUT:
        fleet[name].stop()
    del rest["HealthctlAgentDown node6"], rest["HealthctlPartitionClosed"]
    settles(alerts, rest | {"HealthctlManyAgentsDown": "agent_down-prolog"})
