import concurrent.futures
import json
import signal
import subprocess
import time

import pytest

from agent.children.leases import Leases, Note
from agent.tools import client
from tests.node import eventually, markers
from tests.plugins import Puppet
from tests.share import Share
from tests.standins.nvml import DRIVER, install_gpus


def actions(node):
    events = json.loads(node.healthctl("history", "--json").stdout)
    return [(event["name"], event["who"], event["text"]) for event in events if event["kind"] == "operator"]


@pytest.mark.slow
def test_a_restart_neither_forgets_a_fault_nor_revives_a_cleared_one(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table)
    puppet.do("latch")
    node.serve()
    assert node.healthctl("clear", "p", "--why", "too soon").returncode == 2, "the hardware still reports it"
    puppet.do("pass")
    node.stop(signal.SIGKILL)
    assert node.serve().gate() == "DENY PUPPET[LATCHED]: as told"
    assert "changed no finding" in node.healthctl("clear", "p", "--subject", "other", "--why", "typo").stdout

    node.env["SUDO_USER"] = "oncall"
    assert node.healthctl("clear", "p", "--why", "reseated").returncode == 0
    node.stop(signal.SIGKILL)
    assert node.serve().gate() == "ADMIT"
    assert actions(node)[-1] == ("clear", "oncall", "reseated: cleared p; now pass: as told")


@pytest.mark.slow
def test_a_clear_works_with_no_agent_and_is_refused_if_the_check_cannot_look(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table)
    puppet.do("latch")
    node.serve().stop()
    puppet.do("raise")
    refused = node.healthctl("clear", "p", "--why", "x")
    assert (refused.returncode, "nothing was cleared" in refused.stderr) == (3, True)
    puppet.do("pass")
    assert node.healthctl("clear", "p", "--why", "x").returncode == 0
    assert node.healthctl("gate", "prolog", "--local").stdout == "ADMIT\n"


@pytest.mark.slow
def test_a_silence_and_a_drill_end_by_themselves(node):
    share = Share(node)
    node.configure(share.table)
    node.serve()
    node.healthctl("drill", "--for", "1h")
    assert node.gate().startswith("DENY MAINTENANCE[DRILL]: not a real fault")
    node.healthctl("drill", "--for", "0.5s")
    eventually(lambda: node.gate() == "ADMIT")

    share.unmount()
    assert "needs --why" in node.healthctl("silence", "vast", "--for", "2h").stderr
    assert "did you mean vast?" in node.healthctl("silence", "vst", "--for", "2h", "--why", "x").stderr
    node.healthctl("silence", "vast", "--for", "2h", "--why", "migration")
    assert (node.gate(), node.report()["vast"]["status"]) == ("ADMIT", "fail")
    node.healthctl("silence", "vast", "--for", "0.5", "--why", "nearly done")
    eventually(lambda: node.gate().startswith("DENY VAST_NOT_READY"))
    assert [name for name, _, _ in actions(node)] == ["drill", "drill", "silence", "silence"]


@pytest.mark.slow
def test_a_pause_stops_probes_everywhere_outlasts_a_reboot_and_ends_with_validate(node):
    passive, load = Puppet(node, "passive"), Puppet(node, "load", "load_puppet")
    node.configure(
        passive.table + load.table + '[gates.validate]\nrun = ["load"]',
        agent="autodetect = false\ninterval_seconds = 1",
    )
    node.serve()
    assert node.healthctl("pause", "--for", "1h", "--why", "driver").returncode == 0
    runs = passive.runs()
    assert markers(node.check("passive", "--local")) == ["CHECK_ERROR[BUSY]"]
    node.reboot()
    node.serve(settled=False)
    assert node.gate().startswith("DENY MAINTENANCE[PAUSED]")
    assert passive.runs() == runs

    load.do("fail")
    resumed = node.healthctl("resume")
    assert (resumed.returncode, resumed.stdout) == (2, "resumed; validate denies: PUPPET[BAD]: as told\n")
    load.do("pass")
    node.healthctl("pause", "--for", "0.2")
    eventually(lambda: node.gate() == "ADMIT")
    assert len(load.runs()) == 2


@pytest.mark.slow
def test_bytes_that_are_not_utf_8_are_spelt_out_with_no_agent(node):
    assert node.healthctl("drill", "--for", "1h", "--why", "caf\udce9").returncode == 0
    assert actions(node)[0][2].count("caf\\udce9") == 1
    done = node.healthctl("history", "--check", "\udcff", "--job", "\udcff")
    assert (done.returncode, done.stdout.partition(":")[0], done.stderr) == (0, "job \\udcff", "")


def test_an_action_that_the_command_gave_up_on_never_happens(node, monkeypatch):
    node.serve()
    monkeypatch.setenv("HEALTHCTL_SOCKET", str(node.socket))
    monkeypatch.setattr(client, "_FIRST_ANSWER_SECONDS", 0.2)
    node.agent.send_signal(signal.SIGSTOP)
    try:
        for action in ("drill", "pause"):
            with pytest.raises(client.UnreachableError):
                client.post(None, f"/v1/{action}", {"seconds": 600})
    finally:
        node.agent.send_signal(signal.SIGCONT)
    monkeypatch.setattr(client, "_FIRST_ANSWER_SECONDS", 30)
    assert [entry for entry in client.post(None, "/v1/history") if entry["kind"] == "operator"] == []
    assert node.gate() == "ADMIT"


@pytest.mark.slow
def test_a_clear_spares_what_is_logged_after_it_and_a_pause_keeps_reading_the_log(node):
    gpus = install_gpus(node, count=2)
    first, second = (address.removesuffix(".0") for address in gpus.addresses)
    node.configure("[checks.xid]\n[checks.gpu]")
    node.serve()
    node.log_kernel(f"NVRM: Xid (PCI:{first}): 48, An uncorrectable double bit error")
    assert first in node.gate()
    gpus.hang(DRIVER, "Init")  # so the clear's probe waits a second
    clients = len(gpus.clients())
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        cleared = pool.submit(node.request, "/v1/clear", "POST", body='{"check": "xid"}')
        eventually(lambda: len(gpus.clients()) > clients)
        node.log_kernel(f"NVRM: Xid (PCI:{second}): 48, An uncorrectable double bit error")
    gpus.heal(DRIVER)
    assert "now fail" in cleared.result()[1]
    assert [finding["subject"] for finding in node.report()["xid"]["findings"]] == gpus.addresses[1:]

    node.request("/v1/pause", "POST", body='{"seconds": 600}')
    clients = len(gpus.clients())
    node.log_kernel(f"NVRM: Xid (PCI:{first}): 79, GPU has fallen off the bus.")
    eventually(lambda: "XID_ERROR[79]" in markers(node.report()["xid"]))
    assert "XID_ERROR[79]" in markers(node.check("xid"))
    assert len(gpus.clients()) == clients, "nothing may open a GPU during a pause"
    assert node.report()["gpu"]["summary"].startswith("not checked for ")


@pytest.mark.slow
def test_a_pause_names_a_running_job_and_can_wait_for_it(node):
    share = Share(node)
    node.configure(share.table)
    node.write("proc/90/comm", "slurmstepd\n")
    node.write("proc/90/cmdline", "slurmstepd: [5.extern]\0")
    node.serve()
    assert "but job 5 is on this node" in node.request("/v1/pause", "POST", body='{"seconds": 600}')[1]
    node.request("/v1/resume", "POST")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        paused = pool.submit(node.healthctl, "pause", "--for", "10m", "--when-idle")
        try:
            eventually(lambda: "once the jobs here have ended" in node.gate())
            share.unmount()
            assert node.check("vast")["status"] == "fail", "the job's node is still checked"
            assert not paused.done()
        finally:
            node.request("/v1/epilog?job=5", "POST")
    assert paused.result().stdout.startswith("paused by ")
    assert "but" not in paused.result().stdout
    assert markers(node.check("vast")) == ["CHECK_ERROR[BUSY]"]


@pytest.mark.slow
def test_a_hold_names_its_process_and_an_operator_can_lift_it(node):
    node.configure('[checks.site]\ntype = "command"\ncommand = ["true"]\nactive = true')
    lease = Leases(str(node.root / "run/leases")).try_take("load", Note("site"), time.monotonic() - 60)
    with subprocess.Popen(["sleep", "600"], pass_fds=[lease.descriptor]) as stuck:
        try:
            lease.note(stuck.pid, "")
            lease.abandon()
            assert f"[STUCK]: a process of site will not end (pid {stuck.pid}," in node.serve().gate(job=1)
            node.request("/v1/silence", "POST", body='{"check": "site", "seconds": 600}')
            assert node.gate(job=1) == "ADMIT"
            node.request("/v1/silence", "POST", body='{"check": "site"}')
            assert f"pid {stuck.pid}" in node.request("/v1/clear", "POST", body='{"check": "site"}')[1]
            assert node.gate(job=1) == "ADMIT"
        finally:
            stuck.kill()
