import concurrent.futures
import json
import signal
import socket

import psutil
import pytest

from tests.node import eventually, markers
from tests.plugins import Puppet
from tests.share import Share

NOT_MOUNTED = "DENY VAST_NOT_READY[NOT_MOUNTED]"


def reload(node):
    seen = node.log().count("\n")
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: node.log().count("\n") > seen)


@pytest.mark.slow
def test_the_gate_follows_the_mount_and_the_log_has_one_line_per_change(node):
    share = Share(node)
    node.configure(share.table, agent="autodetect = false\ninterval_seconds = 0.2")
    node.serve()
    assert node.request("/gate/prolog") == (200, "ADMIT\n")
    first = node.report()["vast"]["run_id"]
    eventually(lambda: node.report()["vast"]["run_id"] != first)

    share.unmount()
    status, text = node.request("/gate/prolog?job=7", "POST")
    assert (status, text.startswith(NOT_MOUNTED), text.count("\n")) == (503, True, 1)
    share.mount()
    assert node.gate() == "ADMIT"

    changes = [line.split()[3] for line in node.log().splitlines() if line.split()[2] == "vast"]
    assert changes == ["pass:", "fail:", "pass:"]
    history = json.loads(node.healthctl("history", "--job", "7", "--json").stdout)
    (denial,) = [event for event in history if event["kind"] == "gate"]
    assert f"run={denial['run_id']} job=7" in node.log()
    assert node.stop() == 0
    assert not node.socket.exists()
    assert node.healthctl("history", "--check", "vast", "--since", "1h").stdout.count("\n") == 4


@pytest.mark.slow
def test_scrapes_and_fresh_gates_start_no_probe_and_concurrent_requests_share_one(node):
    puppet = Puppet(node, "p")
    node.configure(
        puppet.table + "[gates.prolog]\nmax_age_seconds = 9e6",
        agent="autodetect = false\ninterval_seconds = 9e6",
    )
    node.serve()
    for route in ["/metrics", "/gate/prolog", "/v1/report", "/healthz"]:
        assert node.request(route, tcp=True)[0] == 200
    assert len(puppet.runs()) == 1

    puppet.do("wait")
    with concurrent.futures.ThreadPoolExecutor(20) as pool:
        answers = [pool.submit(node.gate, "validate") for _ in range(20)]
        eventually(lambda: len(psutil.Process(node.agent.pid).net_connections("unix")) >= 22)
        node.request("/healthz")
        puppet.do("fail")
    assert {answer.result() for answer in answers} == {"DENY PUPPET[BAD]: as told"}
    assert len(puppet.runs()) == 2


@pytest.mark.slow
def test_a_reload_takes_effect_and_a_bad_config_changes_nothing_even_across_a_restart(node):
    share = Share(node)
    share.unmount()
    node.configure("[checks.disk]\nmin_free_percent = 0")
    node.serve()
    node.configure(share.table)
    reload(node)
    assert node.gate().startswith(NOT_MOUNTED)
    assert list(node.report()) == ["vast"]
    assert node.metric("check_status", check="disk", status="pass") is None

    node.configure(share.table + "oops = [")
    reload(node)
    for _ in range(2):
        assert node.gate().startswith(NOT_MOUNTED)
        assert markers(node.report()["agent"]) == ["AGENT[CONFIG_REJECTED]"]
        assert node.metric("finding", reason="CONFIG_REJECTED") == 1
        node.stop()
        local = node.healthctl("gate", "prolog", "--local")
        assert (local.returncode, "last good config" in local.stderr) == (2, True)
        node.serve()

    node.configure(share.table)
    reload(node)
    assert "agent" not in node.report()


def test_a_bad_config_with_no_good_one_before_it_stops_the_start(node):
    node.configure("[checks.vast]\npth = 1")
    done = node.healthctl("serve")
    assert (done.returncode, "did you mean path?" in done.stderr) == (3, True)


@pytest.mark.slow
def test_a_token_file_that_is_missing_at_a_start_is_a_bad_config_like_any_other(node):
    node.serve().stop()
    node.configure(agent='autodetect = false\ntoken_file = "/no/such/token"')
    assert markers(node.serve().report()["agent"]) == ["AGENT[CONFIG_REJECTED]"]


@pytest.mark.slow
def test_a_second_agent_is_refused_and_harms_nothing(node):
    node.serve()
    done = node.healthctl("serve")
    assert (done.returncode, "another healthctl agent" in done.stderr) == (3, True)
    assert node.request("/healthz")[0] == 200


def test_a_taken_port_does_not_cost_the_node_its_gate(node):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        port = squatter.getsockname()[1]
        node.write(node.config, node.config.read_text().replace("127.0.0.1:0", f"127.0.0.1:{port}"))
        node.start()
        eventually(lambda: "NOT_LISTENING" in node.log())
        assert node.gate() == "ADMIT"


@pytest.mark.slow
def test_children_end_with_an_agent_that_is_killed(node):
    puppet = Puppet(node, "p")
    puppet.do("ignore")
    node.configure(puppet.table)
    node.serve(settled=False)
    (child,) = eventually(puppet.runs)
    family = psutil.Process(node.agent.pid).children(recursive=True)
    assert child in [process.pid for process in family]
    node.stop(signal.SIGKILL)
    eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in family))
