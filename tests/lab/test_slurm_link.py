"""Draining and returning nodes under real Slurm."""

import json
import re
import time

from tests.lab.slurm import HOOKS
from tests.node import eventually
from tests.plugins import Puppet
from tests.share import Share

PROLOG = {"Prolog": HOOKS / "prolog.sh", "Epilog": HOOKS / "epilog.sh"}


def manage(node, kind="puppet", slurm="", more="", agent="", serve=True):
    puppet = Puppet(node, "p", kind)
    slurm = slurm if "manage" in slurm else f"manage = true\n{slurm}"
    wait = "" if "undrain_after" in slurm else "undrain_after_seconds = 0.5"
    node.configure(f"{puppet.table}{more}\n[slurm]\n{slurm}\n{wait}", agent=f"autodetect = false\n{agent}")
    node.set_env(PYTHONPATH=node.env["PYTHONPATH"])
    if serve:
        node.serve()
    return puppet


def turn(puppet, what):
    puppet.do(what)
    puppet.node.request("/v1/check", "POST")


def moves(node):
    events = json.loads(node.request("/v1/history", "POST")[1].splitlines()[-1])["result"]
    return [event["name"] for event in events if event["kind"] == "slurm"]


def sync(node):
    return json.loads(node.request("/v1/slurm/sync", "POST")[1].splitlines()[-1])["result"]


def drained(node):
    return "DRAIN" in node.state()


def node_reads(cluster, request="REQUEST_NODE_INFO"):
    return sum(map(int, re.findall(rf"{request}.* count:(\d+)", cluster.run("sdiag").stdout)))


def test_a_fault_drains_an_idle_node_and_healing_returns_it(slurm):
    cluster = slurm(hooks=PROLOG)
    node = cluster.nodes[0]
    share = Share(node)
    node.configure(
        share.table + "[slurm]\nmanage = true\nundrain_after_seconds = 2",
        agent="autodetect = false\ninterval_seconds = 0.2",
    )
    node.serve()
    time.sleep(2)  # for the one look that a start takes
    reads = node_reads(cluster)
    assert cluster.runs_a_job(node)
    assert node_reads(cluster) == reads > 0, "a steady healthy node asks Slurm nothing"

    share.unmount()
    assert node.gate().startswith("DENY")
    closed = time.monotonic()
    assert eventually(node.reason).startswith("hc: VAST_NOT_READY[NOT_MOUNTED]: ")
    print(f"drained {time.monotonic() - closed:.3f} s after the gate closed")
    node.update("state=resume")
    eventually(lambda: drained(node))

    share.mount()
    opened = time.monotonic()
    eventually(lambda: node.state() == {"IDLE"})
    assert time.monotonic() - opened >= 2
    assert cluster.runs_a_job(node)
    assert moves(node) == ["drain", "drain", "undrain"]


def test_a_drain_a_down_node_and_a_reboot_that_are_not_ours_are_untouched(slurm):
    cluster = slurm(4, hooks={"RebootProgram": "true"})
    puppets = [manage(node, slurm="undrain_after_seconds = 0") for node in cluster.nodes]
    foreign, down, rebooting, down_with_ours = cluster.nodes
    foreign.update("state=drain", "reason=fan")
    down.update("state=down", "reason=power")
    job = cluster.sbatch("sleep 600", "-w", rebooting.name)
    eventually(lambda: cluster.job_state(job) == "RUNNING")
    cluster.scontrol("reboot", rebooting.name)
    down_with_ours.update("state=down", "reason=hc: PUPPET[BAD]: earlier")
    before = [(node.state(), node.reason()) for node in cluster.nodes]

    for what in ("fail", "pass"):
        for puppet in puppets:
            turn(puppet, what)
            assert sync(puppet.node)["move"] in ("wait", "leave")
        assert [(node.state(), node.reason()) for node in cluster.nodes] == before

    for node in (down, down_with_ours):
        node.stop()
        manage(node, slurm="resume_down = true")
    eventually(lambda: "DOWN" not in down_with_ours.state())
    assert (sync(down)["move"], down.reason()) == ("leave", "power")


def test_a_gpu_fault_gets_one_reboot_and_returns_only_through_validate(slurm):
    cluster = slurm(hooks={"RebootProgram": "true"}, conf="ResumeTimeout=300")
    node = cluster.nodes[0]
    node.set_hook("RebootProgram", f"echo >> {node.root}/reboots")
    load = Puppet(node, "load", "load_puppet")
    gpu = manage(node, "gpu_puppet", "reboot = true", load.table + '[gates.validate]\nrun = ["load"]')
    job = cluster.sbatch("sleep 600")
    eventually(lambda: cluster.job_state(job) == "RUNNING")
    turn(gpu, "reset")
    eventually(lambda: drained(node))
    assert sync(node)["move"] == "wait", "not while a job runs"
    cluster.run("scancel", job)
    eventually(lambda: sync(node) and (node.root / "reboots").exists(), 60)

    node.reboot()
    node.stop_slurmd()
    gpu.do("pass")
    load.do("raise")
    node.serve()
    node.start_slurmd("-b")
    eventually(lambda: sync(node) and load.runs())
    assert drained(node)
    assert node.reason().startswith("hc: PUPPET[RESET]")

    load.do("pass")
    node.request("/v1/epilog?job=99", "POST")
    eventually(lambda: node.state() == {"IDLE"})

    turn(gpu, "reset")
    eventually(lambda: drained(node))
    assert sync(node)["move"] == "wait"
    assert moves(node) == ["drain", "reboot", "undrain", "drain"]


def test_a_node_drained_again_and_again_for_hardware_stays_drained_until_cleared(slurm):
    node = slurm().nodes[0]
    gpu = manage(node, "gpu_puppet", "max_drains = 2")
    for _ in range(2):
        node.healthctl("drill", "--for", "1")
        eventually(lambda: moves(node)[-1:] == ["drain"])
        eventually(lambda: not drained(node))
    turn(gpu, "fail")
    assert eventually(node.reason).startswith("hc: PUPPET[BAD]")
    turn(gpu, "pass")
    eventually(lambda: not drained(node))

    turn(gpu, "fail")
    eventually(lambda: node.reason().startswith("hc: REPEAT_OFFENDER[DRAINS]: drained 2 times"))
    turn(gpu, "pass")
    node.reboot()
    node.serve()
    assert (sync(node)["move"], drained(node)) == ("wait", True)
    node.healthctl("clear", "node", "--why", "board replaced")
    eventually(lambda: not drained(node))


def test_the_fleet_guard_holds_when_every_node_errs_in_the_same_instant(slurm):
    cluster = slurm(6, hooks=PROLOG)
    puppets = [manage(node, more="[gates.prolog]\nerror_grace_seconds = 0") for node in cluster.nodes]
    for puppet in puppets:
        puppet.do("raise")
    for node in cluster.nodes:
        node.request("/v1/epilog", "POST")  # which starts the checks and does not wait

    def settled():
        guarded = [n for n in cluster.nodes if n.metric("finding", reason="FLEET_GUARD") and not drained(n)]
        return len(guarded) == 3 and guarded

    guarded = eventually(settled, 60)
    assert [n.reason()[:24] for n in cluster.nodes if n not in guarded] == ["hc: CHECK_ERROR[CRASHED]"] * 3
    assert "fleet guard" in guarded[0].log()
    assert cluster.runs_a_job(guarded[0])

    for puppet in puppets:
        turn(puppet, "fail")
    eventually(lambda: all(n.reason().startswith("hc: PUPPET[BAD]") for n in cluster.nodes))


def test_a_site_can_extend_the_guard_to_a_failure(slurm):
    cluster = slurm(4)
    for node in cluster.nodes[1:]:
        node.update("state=drain", "reason=hc: PUPPET[BAD]: there too")
    node = cluster.nodes[0]
    turn(manage(node, slurm='guard_codes = ["PUPPET"]'), "fail")
    eventually(lambda: node.gate() == "ADMIT")
    assert moves(node) == ["fleet_guard"]


def test_a_bare_prolog_error_is_ours_only_after_our_denial(slurm):
    cluster = slurm(hooks={"Prolog": "exit 1"})
    node = cluster.nodes[0]
    puppet = manage(node, slurm="manage = false\nundrain_after_seconds = 0")
    assert not cluster.runs_a_job(node)
    assert (sync(node)["move"], node.reason()) == ("leave", "Prolog error")

    node.update("state=resume")
    eventually(lambda: node.state() == {"IDLE"})
    node.set_hook(
        "Prolog", f"curl -sf -X POST --unix-socket {node.socket} localhost/gate/prolog?job=$SLURM_JOB_ID"
    )
    turn(puppet, "fail")
    assert not cluster.runs_a_job(node)
    assert eventually(node.reason) == "Prolog error"
    turn(puppet, "pass")
    assert sync(node)["move"] == "undrain"


def test_the_health_check_hook_drains_and_returns_a_node_with_no_agent(slurm):
    cluster = slurm(conf="HealthCheckInterval=2", hooks={"HealthCheckProgram": HOOKS / "healthcheck.sh"})
    node = cluster.nodes[0]
    node.set_env(SLURM_CONF=cluster.conf)
    puppet = manage(node, slurm="manage = false", serve=False)
    puppet.do("fail")
    assert re.fullmatch(r"hc: PUPPET\[BAD\]: (check p: )?as told", eventually(node.reason))
    puppet.do("pass")
    eventually(lambda: not drained(node), 60)


def test_an_agent_that_comes_back_lifts_agent_down_but_an_observer_only_logs(slurm):
    node = slurm().nodes[0]
    node.update("state=drain", "reason=hc: AGENT_DOWN: no answer")
    manage(node)
    eventually(lambda: not drained(node))
    node.stop()
    turn(manage(node, agent="enforce = false"), "fail")
    eventually(lambda: "would drain: PUPPET[BAD]" in node.log())
    assert not drained(node)


def test_a_frozen_controller_holds_up_no_gate_and_the_drain_follows_when_it_thaws(slurm):
    cluster = slurm()
    node = cluster.nodes[0]
    puppet = manage(node, slurm="timeout_seconds = 2")
    with cluster.frozen_controller():
        turn(puppet, "fail")
        assert node.gate(job=1).startswith("DENY PUPPET[BAD]")
        eventually(lambda: node.metric("finding", reason="SLURM_UNREACHABLE"))
    eventually(lambda: drained(node))
    eventually(lambda: "agent" not in node.report())


def test_a_job_that_is_allocated_and_has_started_nothing_keeps_a_load_away(slurm):
    cluster = slurm()
    node = cluster.nodes[0]
    load = manage(node, "load_puppet", "manage = false")
    node.write("proc/80/comm", "slurmd\n")
    cluster.run("salloc", "--no-shell")
    assert node.check("p")["findings"][0]["detail"] == "job 1 is on this node"
    assert not load.runs()
    node.env["SLURM_JOB_ID"] = "1"
    assert node.check("p")["status"] == "pass"
