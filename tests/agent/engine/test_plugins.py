import signal
import socket

import pytest

from checks.readers.processes import inspect
from tests.agent.plugin_checks import install
from tests.node import eventually, markers
from tests.share import ROOT


@pytest.mark.slow
def test_a_plugin_s_own_children_are_contained_and_judged(node):
    install(node)
    node.configure(f'[checks.parts]\nfolder = "{node.root}"\nprobe_timeout_seconds = 2')
    result = node.serve().report()["parts"]
    assert [finding["detail"] for finding in result["findings"]] == ["hung at reading bad"]
    assert result["summary"] == "good; hello\n"
    assert (node.metric("site_value", part="7"), node.metric("site_value", part="unread")) == (1, None)


def test_a_watch_holds_from_the_first_probe_and_overlapping_runs_lose_no_memory(node):
    install(node)
    hold = node.write("hold", "")
    node.configure(
        f'[checks.mount]\nfolder = "{node.root}"\n[gates.prolog]\nmax_age_seconds = 9000000',
        agent="autodetect = false\ninterval_seconds = 9000000",
    )
    node.serve(settled=False)
    eventually((node.root / "runs").exists)
    node.request("/healthz")  # by its answer, the agent has read what the child told it before
    node.write("proc/self/mountinfo", f"{ROOT}40 1 0:60 / /data rw - xfs /dev/sdb rw\n")
    with socket.socket(socket.AF_UNIX) as gate:
        gate.connect(str(node.socket))
        gate.sendall(b"GET /gate/prolog HTTP/1.0\r\n\r\n")
        node.request("/healthz")
        hold.unlink()
        assert b"200 OK" in gate.recv(4096)
    assert node.report()["mount"]["summary"] == "run 2"


@pytest.mark.slow
def test_an_active_plugin_shows_progress_dies_with_the_agent_and_resumes(node):
    install(node)
    node.configure(f'[checks.long]\nfolder = "{node.root}"\nload = true')
    assert node.serve().report()["long"]["status"] == "skip"
    body = b'{"names": ["long"]}'
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(node.socket))
        client.sendall(b"POST /v1/check HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))
        assert any(b'"burning"' in line for line in client.makefile("rb"))
        eventually((node.root / "pid").exists)
        pid = int((node.root / "pid").read_text())
        assert [file.read_text() for file in node.state_dir.glob("evidence/long/*/log.txt")] == ["so far"]
        eventually(lambda: any(b'{"at":5}' in file.read_bytes() for file in node.state_dir.glob("*.*")))
        node.stop(signal.SIGKILL)
    eventually(lambda: not inspect(pid))
    node.serve()
    eventually(lambda: node.report()["long"]["summary"] == "resumed at 5")


@pytest.mark.slow
def test_a_broken_active_plugin_is_its_own_error_and_never_runs_as_a_passive_one(node):
    install(node, late="raise SystemExit('no licence')", dies="import os; os.abort()")
    node.configure(
        f'[checks.late]\nfolder = "{node.root}"\nload = true\n'
        '[checks.dies]\nrequired = true\ntimeout_seconds = 900\n[gates.burn]\nrun = ["late", "dies"]\n'
        '[slurm]\nguard_codes = ["ITS_OWN"]'
    )
    [finding] = node.serve().report()["late"]["findings"]
    assert finding["detail"] == "cannot import late: SystemExit: no licence"
    node.write("site/late.py", "from tests.agent.plugin_checks import long as CHECK")
    assert node.gate("burn", job=7).startswith("DENY CHECK_ERROR")
    assert markers(node.check("dies")) == ["CHECK_ERROR[CRASHED]"]
    assert "loads the hardware, which the agent did not know" in node.check("late")["findings"][0]["detail"]
