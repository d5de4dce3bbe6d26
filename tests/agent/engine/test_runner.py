import json
import time

import psutil
import pytest

from tests.node import eventually, markers
from tests.plugins import Puppet

MISBEHAVIOUR = {
    "raise": ("CRASHED", "RuntimeError: told to"),
    "segfault": ("CRASHED", "signal 11"),
    "exit": ("CRASHED", "no result"),
    "flood": ("CRASHED", "flooded"),
    "ignore": ("TIMEOUT", "timed out at probe"),
    "wait": ("TIMEOUT", ""),
    "judge raise": ("CRASHED", "the judge raised"),
    "judge ignore": ("TIMEOUT", "timed out at judge"),
    "nothing": ("NO_RESULT", "no finding"),
}


@pytest.mark.slow
def test_a_check_that_misbehaves_costs_only_its_own_result(node):
    puppets = {how: Puppet(node, how.replace(" ", "_")) for how in ["pass", *MISBEHAVIOUR]}
    tables = "".join(puppet.table for puppet in puppets.values())
    node.configure(tables + "[checks.disk]", agent="autodetect = false\nbudget_seconds = 10")
    node.serve()
    for how, puppet in puppets.items():
        puppet.do(how)

    started = time.monotonic()
    results = {c["name"]: c for c in json.loads(node.healthctl("check", "--json").stdout)["checks"]}

    assert time.monotonic() - started < 20, "three of them hang, and they must share one budget"
    assert results["pass"]["status"] == "pass"
    assert results["disk"]["status"] != "error"
    for how, (reason, words) in MISBEHAVIOUR.items():
        result = results[how.replace(" ", "_")]
        assert (result["status"], markers(result)) == ("error", [f"CHECK_ERROR[{reason}]"]), result
        assert words in result["findings"][0]["detail"]
    eventually(lambda: not any(psutil.pid_exists(puppet.runs()[-1]) for puppet in puppets.values()))
    assert node.request("/healthz") == (200, "ok\n")


@pytest.mark.slow
def test_a_plugin_that_cannot_be_imported_is_that_check_s_error(node):
    node.configure(Puppet(node, "good").table + "[checks.broken]\nanything = 1")
    done = node.healthctl("check")
    assert done.returncode == 3
    assert "ERROR broken: CHECK_ERROR[MISCONFIGURED]: cannot import tests.no_such_module" in done.stdout
    assert "PASS good" in done.stdout


def test_a_plugin_s_settings_are_checked_like_any_other(node):
    node.configure(Puppet(node, "p", more="foldr = 1").table)
    done = node.healthctl("config", "validate")
    assert done.returncode == 3
    assert f"{node.config}: checks.p.foldr: unknown key; did you mean folder?" in done.stderr


@pytest.mark.slow
def test_an_active_plugin_never_runs_as_a_passive_one(node):
    choosy, late = Puppet(node, "choosy", "choosy_puppet"), Puppet(node, "late", "late")
    entries = node.root / "site/puppets-1.dist-info/entry_points.txt"
    node.write(entries, entries.read_text() + "late = late:load_puppet\n")
    node.configure(choosy.table + late.table)
    node.serve()
    node.write("site/late.py", "from tests.plugins import load_puppet\n")
    assert "reload the agent" in node.check("late")["findings"][0]["detail"]
    assert choosy.runs() == late.runs() == []


@pytest.mark.slow
def test_an_event_during_a_plugin_s_probe_does_not_lose_what_that_probe_found(node):
    puppet = Puppet(node, "p")
    puppet.do("wait")
    node.configure(puppet.table)
    node.serve(settled=False)
    eventually(puppet.runs)
    node.request("/v1/burnin", "POST")  # which voids every result
    node.request("/healthz")
    puppet.do("latch once")
    assert node.gate() == "DENY PUPPET[LATCHED]: as told"
