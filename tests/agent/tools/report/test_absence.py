"""The lines are in the form that Slurm prints; tests/lab/test_burnin.py asks the real one."""

import json

import pytest

from agent.tools.report import absence
from tests.agent.tools.report.results import leave, stage

NODES = """\
n1|drained|hc: IMEX_NOT_READY[DOWN]: a|b
n2|allocated|none
n3|allocated|none
n4|idle|none
n5|down*|Not responding
n6|draining|fans
n7|idle|an old reason
"""
QUEUE = """\
11|PENDING|n1||ReqNodeNotAvail, UnavailableNodes:n1|burnin
12|PENDING|n[2,8]||Resources|accept-ab-1
13|RUNNING|n[3,6]|n[3,6]|None|burnin
14|RUNNING||n[2,4]|None|training|burn
"""


@pytest.mark.parametrize(
    ("node", "reason", "detail", "action"),
    [
        (
            "n1",
            "DRAINED",
            "job 11 cannot start: hc: IMEX_NOT_READY[DOWN]: a|b",
            "--output /r on the node itself (and scancel 11)",
        ),
        ("n2", "QUEUED", "job 12 is queued for n2: Resources", "squeue --start -j 12"),
        ("n3", "QUEUED", "job 13 is still running", "Wait"),
        ("n4", "NO_REPORT", "in service and no burn-in is queued", "log"),
        ("n5", "DRAINED", "n5 is not responding", "slurmd"),
        ("n6", "QUEUED", "job 13 is still running", "Wait"),
        ("n7", "NO_REPORT", "in service", "log"),
        ("n9", "NO_REPORT", "Slurm has no such node", "name"),
    ],
)
def test_a_drained_or_queued_node_is_not_lost(monkeypatch, node, reason, detail, action):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    found = absence.judge([node], NODES, QUEUE, "/r")[node]
    assert (found.reason, detail in found.detail, action in found.action) == (reason, True, True), found


def test_the_job_that_writes_the_report_is_not_one_to_wait_for(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "13")
    assert [f.reason for f in absence.judge(["n3", "n6"], NODES, QUEUE, "/r").values()] == [
        "NO_REPORT",
        "DRAINED",
    ]


@pytest.mark.slow
def test_expect_takes_a_host_list_and_a_slurm_that_fails_costs_no_report(node, tmp_path):
    for name, text in (("sinfo", NODES), ("squeue", QUEUE)):
        node.write(f"bin/{name}", f"#!/bin/sh\nprintf %s '{text}'")
        (node.root / "bin" / name).chmod(0o755)
    node.configure(f'[slurm]\nbin_dir = "{node.root}/bin"')
    (results := tmp_path / "results").mkdir()
    leave(results, "n1", stage("dcgm", fails="bad"))
    leave(results, "n3", stage("dcgm"))

    def report():
        done = node.healthctl("report", results, "--expect", "n[1-4]", "--json")
        return {row["node"]: (row["status"], row["findings"]) for row in json.loads(done.stdout)["nodes"]}

    assert {name: (status, [f["reason"] for f in found]) for name, (status, found) in report().items()} == {
        "n1": ("fail", ["DRAINED"]),
        "n2": ("error", ["QUEUED"]),
        "n3": ("pass", []),
        "n4": ("error", ["NO_REPORT"]),
    }
    node.write("bin/sinfo", "#!/bin/sh\necho no controller >&2; exit 1")
    (node.root / "bin/sinfo").chmod(0o755)
    assert (
        report()["n2"][1][0]["detail"]
        == "n2 left no result, and Slurm cannot say why: sinfo failed: no controller"
    )
