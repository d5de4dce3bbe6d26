import json
import signal

from tests.node import eventually, markers
from tests.plugins import Puppet
from tests.share import Share


def actions(node):
    events = json.loads(node.healthctl("history", "--json").stdout)
    return [(event["name"], event["who"], event["text"]) for event in events if event["kind"] == "operator"]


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


def test_bytes_that_are_not_utf_8_are_spelt_out_with_no_agent(node):
    assert node.healthctl("drill", "--for", "1h", "--why", "caf\udce9").returncode == 0
    assert actions(node)[0][2].count("caf\\udce9") == 1
    done = node.healthctl("history", "--check", "\udcff", "--job", "\udcff")
    assert (done.returncode, done.stdout.partition(":")[0], done.stderr) == (0, "job \\udcff", "")
