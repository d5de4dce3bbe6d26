"""A real Prometheus and promtool read the agent's metrics."""

import json
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import pytest

from tests.node import eventually

# Every character that a label value must escape.
SHARE = 'va"st\\ é'


@pytest.fixture
def share(node):
    """The node's agent runs, and watches this mount and the root file system."""
    share = node.root / SHARE
    subprocess.run(["mount", "--mkdir", "-t", "tmpfs", "vast:/fleet-slurm", share], check=True)
    node.procfs = Path("/proc")
    node.configure(f"[checks.disk]\n[checks.vast]\npath = '{share}'\nexpected_fstypes = ['tmpfs']")
    node.serve()
    yield share
    subprocess.run(["umount", "--lazy", "--quiet", share])


@pytest.fixture
def query(prometheus, node, share, tmp_path):
    """A function that gives the labels of each series that a PromQL expression finds."""
    job = {"job_name": "healthctl", "static_configs": [{"targets": [f"127.0.0.1:{node.port}"]}]}
    config = tmp_path / "prometheus.yml"
    config.write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    address = "127.0.0.1:20900"
    server = subprocess.Popen(
        [
            prometheus / "prometheus",
            f"--config.file={config}",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
        ],
        cwd=tmp_path,
    )

    def query(expression):
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        try:
            with urllib.request.urlopen(url, timeout=30) as reply:
                return [series["metric"] for series in json.load(reply)["data"]["result"]]
        except OSError:  # Still starting.
            return None

    yield query
    server.kill()
    server.wait()


def test_prometheus_sees_a_mount_go_and_its_finding_vanish_when_it_is_back(share, query):
    eventually(lambda: query('healthctl_check_status{check="vast",status="pass"} == 1'), 90)

    subprocess.run(["umount", share], check=True)
    (finding,) = eventually(lambda: query('healthctl_finding{check="vast",reason="NOT_MOUNTED"}'))
    assert (finding["subject"], finding["scope"]) == (str(share), "node")
    eventually(lambda: query('healthctl_gate_open{gate="prolog"} == 0'))

    subprocess.run(["mount", "-t", "tmpfs", "vast:/fleet-slurm", share], check=True)
    eventually(lambda: query('healthctl_finding{check="vast"}') == [])
    assert query("min_over_time(up[5m]) == 1")


def test_promtool_accepts_the_metrics_of_a_healthy_and_of_a_failing_node(prometheus, node, share):
    def complaints():
        node.gate()
        page = node.request("/metrics", tcp=True)[1]
        assert 'check="vast"' in page
        done = subprocess.run(
            [prometheus / "promtool", "check", "metrics"], input=page, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    assert complaints() == (0, "")
    subprocess.run(["umount", share], check=True)
    assert complaints() == (0, "")
