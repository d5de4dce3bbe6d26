import json
import re
import stat
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from tests.plugins import Puppet


def test_whatever_acts_is_a_post_on_the_root_only_socket(node):
    node.serve()
    assert stat.S_IMODE(node.socket.stat().st_mode) == 0o600
    for route in [
        "/gate/prolog",
        "/v1/check",
        "/v1/drill",
        "/v1/pause",
        "/v1/clear",
        "/v1/epilog",
        "/v1/slurm/sync",
    ]:
        assert node.request(route, "POST", tcp=True, body='{"seconds": 60}')[0] == 405
    assert node.request("/v1/drill?seconds=60")[0] == 405
    assert node.request("/gate/prolog", tcp=True) == (200, "ADMIT\n")
    assert node.request("/gate/night") == (404, "no gate named night; there are: prolog, validate\n")
    assert node.request("/nothing")[0] == 404
    assert node.request("/gate/prolog?job=1%0a2", "POST") == (400, "job must be a Slurm job id\n")
    assert node.request("/v1/drill", "POST", body="{")[0] == 400


@pytest.mark.slow
def test_replies_and_metrics_keep_the_node_s_text_as_text(node):
    puppet = Puppet(node, "p")
    puppet.do("fail", 'a "b"\nADMIT')
    node.configure(puppet.table)
    node.serve()
    assert node.request("/gate/prolog") == (503, 'DENY PUPPET[BAD]: a "b"\\nADMIT\n')
    status, text = node.request("/gate/prolog", headers={"Accept": "application/json"})
    answer = json.loads(text)
    assert (status, answer["gate"], answer["verdict"], answer["schema"]) == (503, "prolog", "deny", 1)
    assert answer["reason"] == 'PUPPET[BAD]: a "b"\nADMIT'
    assert node.request("/healthz")[0] == 200

    page = re.sub(
        r'(_seconds\{.*\}) .*|(?<=version=")[^"]*|(?<=python=")[^"]*', r"\1", node.request("/metrics")[1]
    )
    assert page == Path(__file__).with_name("metrics.txt").read_text()
    negotiated = node.request("/metrics", headers={"Accept": "application/openmetrics-text"})[1]
    assert "healthctl_gate_requests" in [family.name for family in text_string_to_metric_families(negotiated)]

    puppet.do("pass")
    node.check("p")
    assert (node.metric("finding"), node.metric("gate_open", gate="prolog")) == (None, 1)
