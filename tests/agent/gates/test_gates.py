import concurrent.futures
import json
import signal
import time

import pytest

from tests.node import eventually, markers
from tests.plugins import Puppet
from tests.share import Share


@pytest.mark.slow
def test_grace_runs_from_the_first_error_across_restarts_and_local_gates(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table + "[gates.brief]\nerror_grace_seconds = 0.5")
    node.serve()
    puppet.do("raise")
    assert node.check("p")["status"] == "error"
    assert node.gate() == "ADMIT"
    assert node.metric("gate_waived", gate="prolog", waiver="grace") == 1
    eventually(lambda: node.gate("brief").startswith("DENY CHECK_ERROR[CRASHED]"))

    node.stop(signal.SIGKILL)
    assert node.healthctl("gate", "brief", "--local").returncode == 2
    node.serve()
    assert (node.gate(), node.gate("brief")[:4]) == ("ADMIT", "DENY")

    node.reboot()
    node.serve()
    assert node.gate().startswith("DENY"), "a node that was never verified in this boot takes no job"


@pytest.mark.slow
def test_grace_ends_for_a_node_that_only_local_gates_have_looked_at(node):
    puppet = Puppet(node, "p")
    node.configure(puppet.table + "[gates.prolog]\nshared_grace_seconds = 0.3")
    assert node.healthctl("gate", "prolog", "--local").stdout == "ADMIT\n"
    puppet.do("outage")
    first = node.healthctl("gate", "prolog", "--local")
    assert (first.stdout, first.stderr) == ("ADMIT\n", "waived (grace): PUPPET[OUTAGE]: as told\n")
    assert node.healthctl("gate", "prolog", "--local").returncode == 2
    assert not node.state_dir.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "agent", "status", "exit_code"),
    [
        ("enforce = false", "", "fail", 2),
        ("", "enforce = false", "fail", 2),
        ('severity = { NOT_MOUNTED = "warn" }', "", "warn", 1),
    ],
)
def test_only_severity_changes_a_status_while_all_three_open_the_gate(node, more, agent, status, exit_code):
    share = Share(node, more)
    share.unmount()
    node.configure(share.table, agent=f"autodetect = false\n{agent}")
    answer = json.loads(node.healthctl("gate", "prolog", "--local", "--json").stdout)
    assert (answer["verdict"], answer["reason"], answer["status"]) == ("admit", None, status)
    assert [o["waived"] for o in answer["objections"]] == ["observe_only"] * (status == "fail")
    assert node.healthctl("check").returncode == exit_code


@pytest.mark.slow
def test_a_gate_answers_within_its_own_budget_and_sees_only_its_own_checks(node):
    slow, share = Puppet(node, "slow"), Share(node)
    slow.do("wait")
    gates = '[gates.quick]\nbudget_seconds = 0.3\n[gates.storage]\nchecks = ["vast"]'
    node.configure(
        slow.table + share.table + gates,
        agent="autodetect = false\nbudget_seconds = 100\nper_check_timeout_seconds = 100",
    )
    node.serve(settled=False)
    assert node.gate("storage") == "ADMIT"
    assert node.gate("quick") == "DENY CHECK_ERROR[NO_RESULT]: slow has no result yet"


@pytest.mark.slow
def test_a_failed_active_check_denies_until_it_passes_across_reboots(node):
    load = Puppet(node, "load", "load_puppet")
    node.configure(load.table)
    node.serve()
    assert (node.gate(), node.gate("validate"), load.runs()) == ("ADMIT", "ADMIT", [])
    load.do("fail")
    assert node.check("load")["status"] == "fail"
    node.reboot()
    assert node.healthctl("gate", "prolog", "--local").stdout == "DENY PUPPET[BAD]: as told\n"
    node.serve()
    load.do("raise")
    assert node.check("load")["status"] == "error"
    assert node.gate() == "DENY PUPPET[BAD]: as told"
    load.do("pass")
    node.check("load")
    load.do("raise")
    node.check("load")
    assert node.gate() == "ADMIT", "one that could not run does not deny"


@pytest.mark.slow
def test_a_required_check_must_have_passed_in_this_boot_and_only_a_post_runs_it(node):
    load = Puppet(node, "load", "load_puppet", "required = true")
    node.configure(load.table + '[gates.validate]\nrun = ["load"]')
    node.serve()
    assert node.gate("validate").startswith("DENY CHECK_ERROR[NO_RESULT]: load is required")
    assert not load.runs()
    assert node.healthctl("gate", "validate").stdout == "ADMIT\n"
    assert node.gate() == "ADMIT"
    node.reboot()
    assert node.serve().gate().startswith("DENY")


@pytest.mark.slow
def test_a_load_waits_for_the_passive_checks_and_gives_way_to_a_job(node):
    passive, load = Puppet(node, "passive"), Puppet(node, "load", "boot_puppet")
    passive.do("fail")
    load.do("wait")
    node.configure(passive.table + load.table + '[gates.validate]\nrun = ["load"]')
    node.serve()
    assert not load.runs()
    passive.do("pass")
    node.check("passive")
    (pid,) = eventually(load.runs)

    assert node.gate(job=1) == "ADMIT"
    with pytest.raises(FileNotFoundError):
        open(f"/proc/{pid}/fd/3")  # noqa: SIM115
    load.do("pass")
    assert markers(node.check("load")) == ["CHECK_ERROR[BUSY]"]
    assert node.healthctl("gate", "validate").stdout == "DENY CHECK_ERROR[BUSY]: job 1 is on this node\n"
    assert node.report()["load"]["status"] == "skip", "BUSY is no verdict"

    node.request("/v1/epilog?job=1", "POST")
    eventually(lambda: node.report()["load"]["status"] == "pass")


def test_the_job_that_asks_does_not_make_the_node_busy_but_its_neighbour_does(node):
    load = Puppet(node, "load", "load_puppet")
    node.configure(load.table + '[gates.prolog]\nrun = ["load"]')
    node.write("proc/90/comm", "slurmstepd\n")
    node.write("proc/90/cmdline", "slurmstepd: [5.extern]\0")
    node.serve()
    load.do("fail")
    assert (node.gate(job=6), load.runs()) == ("ADMIT", [])
    node.request("/v1/epilog?job=6", "POST")
    assert node.gate(job=5) == "DENY PUPPET[BAD]: as told"


@pytest.mark.slow
def test_a_required_check_that_skipped_has_not_passed(node):
    load = Puppet(node, "load", "load_puppet", "required = true")
    node.configure(load.table)
    node.serve()
    load.do("skip")
    assert node.check("load")["status"] == "skip"
    assert node.gate().startswith("DENY CHECK_ERROR[NO_RESULT]: load is required")


@pytest.mark.slow
def test_a_waiting_gate_waits_too_for_a_check_that_a_reload_adds(node):
    slow, added = Puppet(node, "slow"), Puppet(node, "added")
    slow.do("wait")
    added.do("wait")
    node.configure(slow.table)
    node.serve(settled=False)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        answer = pool.submit(node.gate)
        eventually(slow.runs)
        node.configure(slow.table + added.table)
        node.agent.send_signal(signal.SIGHUP)
        eventually(added.runs)
        slow.do("pass")
        eventually(lambda: node.report()["slow"]["status"] == "pass")
        added.do("pass")
    assert answer.result() == "ADMIT"


@pytest.mark.slow
def test_a_stored_verdict_survives_an_odd_sample_and_follows_a_new_severity(node):
    load = Puppet(node, "load", "load_puppet")
    load.do("fail", "nan")  # a sample that JSON cannot hold
    node.configure(load.table)
    assert markers(node.serve().check("load")) == ["PUPPET[BAD]"]
    node.stop()
    assert node.healthctl("gate", "prolog", "--local").returncode == 2
    node.configure(load.table + 'severity = { BAD = "warn" }')
    assert node.healthctl("gate", "prolog", "--local").returncode == 0


@pytest.mark.slow
def test_a_prolog_that_always_looks_afresh_is_open_between_runs_and_closed_during_a_resume(node):
    share, load = Share(node, "timeout_seconds = 2"), Puppet(node, "load", "load_puppet")
    gates = '[gates.prolog]\nmax_age_seconds = 0\nerror_grace_seconds = 0\n[gates.validate]\nrun = ["load"]'
    node.configure(share.table + load.table + gates, agent="autodetect = false\ninterval_seconds = 9e6")
    node.serve()
    eventually(lambda: node.gate() == "ADMIT")
    time.sleep(2.1)
    assert node.metric("gate_open", gate="prolog") == 1

    load.do("wait")
    node.healthctl("pause", "--for", "0.1")
    eventually(load.runs)
    assert node.gate().startswith("DENY MAINTENANCE[PAUSED]")
