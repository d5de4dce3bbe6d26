"""What a node owes before it returns, and what could strand it, under real Slurm."""

import json
import re
import shutil
import subprocess
import time

import pytest

from tests.lab.slurm import HOOKS
from tests.lab.test_doctor import doctor
from tests.lab.test_slurm_link import PROLOG, drained, manage, moves, sync, turn
from tests.node import eventually
from tests.plugins import Puppet

pytestmark = pytest.mark.full

XID = "NVRM: Xid (PCI:0000:3b:00): 48, pid=1, An uncorrectable double bit error has been detected"
VALIDATE = '[gates.validate]\nrun = ["load"]\n'


def with_load(node, slurm=""):
    """A check of a GPU, and the load that `validate` runs."""
    load = Puppet(node, "load", "load_puppet")
    return manage(node, "gpu_puppet", slurm, load.table + VALIDATE), load


def in_service(node):
    return node.state() == {"IDLE"}


def slurm_report(node):
    return json.loads(node.request("/v1/report")[1])["slurm"]


def start_job(cluster, script="sleep 600"):
    job = cluster.sbatch(script)
    eventually(lambda: cluster.job_state(job) == "RUNNING")
    return job


@pytest.mark.every_slurm
def test_after_a_reboot_with_nextstate_resume_no_job_starts_before_validate(slurm):
    cluster = slurm(hooks=PROLOG | {"RebootProgram": "true"}, conf="ResumeTimeout=300")
    (node,) = cluster.nodes
    gpu, load = with_load(node)
    turn(gpu, "reset")
    eventually(lambda: drained(node))
    proof = cluster.root / "ran"
    cluster.sbatch(f"touch {proof}")
    cluster.scontrol("reboot", "ASAP", "nextstate=resume", node.name)
    eventually(lambda: "REBOOT_ISSUED" in node.state(), 60)
    node.reboot()
    node.stop_slurmd()
    gpu.do("pass")
    load.do("wait")
    node.serve()
    eventually(load.runs)
    node.start_slurmd("-b")
    eventually(lambda: node.reason().startswith("hc: VALIDATION[OWED]") and drained(node), 60)
    load.do("fail")
    eventually(lambda: node.reason().startswith("hc: PUPPET[BAD]"))
    assert not proof.exists()


def test_a_node_that_is_resumed_while_it_owes_validate_is_taken_out_and_returns_at_once(slurm):
    cluster = slurm(hooks=PROLOG)
    (node,) = cluster.nodes
    gpu, load = with_load(node, "undrain_after_seconds = 3600")
    load.do("raise")
    turn(gpu, "reset")
    eventually(lambda: drained(node))
    turn(gpu, "pass")
    eventually(lambda: slurm_report(node)["obstacle"] == "validate")
    assert "gate validate: deny" in node.healthctl("status").stdout
    load.do("wait")
    node.update("state=resume")
    eventually(lambda: moves(node) == ["drain", "drain"])
    assert node.gate().startswith("DENY VALIDATION[OWED]")
    load.do("pass")
    eventually(lambda: in_service(node))
    assert cluster.runs_a_job(node)


def test_a_shared_node_returns_from_a_fault_that_healed_by_itself_without_emptying(slurm):
    cluster = slurm(hooks=PROLOG)
    (node,) = cluster.nodes
    gpu, load = with_load(node)
    start_job(cluster)
    turn(gpu, "fail")
    eventually(lambda: drained(node))
    turn(gpu, "pass")
    eventually(lambda: not drained(node))
    assert not load.runs()


@pytest.mark.every_slurm
def test_a_reason_that_slurm_keeps_after_a_return_misleads_neither_way(slurm):
    cluster = slurm(hooks={"Epilog": "exit 1"})
    (node,) = cluster.nodes
    job = start_job(cluster)
    node.update("state=drain", "reason=fan 3")
    node.update("state=resume")
    puppet = manage(node)
    turn(puppet, "fail")
    eventually(lambda: drained(node) and node.reason().startswith("hc: PUPPET[BAD]"))
    turn(puppet, "pass")
    eventually(lambda: not drained(node))
    cluster.run("scancel", job)
    eventually(lambda: drained(node))  # by Slurm, for the epilog
    assert [sync(node)["move"] for _ in range(2)] == ["leave", "leave"]
    assert slurm_report(node)["obstacle"] == "foreign"


@pytest.mark.every_slurm
def test_an_invalid_registration_neither_forgives_validate_nor_strands_the_node(slurm):
    cluster = slurm()
    (node,) = cluster.nodes
    gpu, load = with_load(node)
    turn(gpu, "reset")
    eventually(lambda: drained(node))

    def register(memory):
        cluster.conf.write_text(
            re.sub(r"CPUs=1( RealMemory=\d+)?", f"CPUs=1 RealMemory={memory}", cluster.conf.read_text())
        )
        node.stop_slurmd()
        cluster.stop_controller()
        cluster.start_controller()
        node.start_slurmd()

    register(10**8)
    eventually(lambda: "INVALID_REG" in node.state())
    sync(node)
    register(1)
    eventually(lambda: "INVALID_REG" not in node.state())
    turn(gpu, "pass")
    eventually(lambda: sync(node) and not drained(node))
    assert len(load.runs()) == 1


def test_an_xid_that_only_the_fallback_saw_is_remembered(slurm):
    cluster = slurm(hooks=PROLOG)
    (node,) = cluster.nodes
    node.configure("[checks.xid]\n[slurm]\nmanage = true\nundrain_after_seconds = 0")
    node.serve().stop()
    node.log_kernel(XID)  # the fallback takes it out of the FIFO, as a ring that wraps would
    assert not cluster.runs_a_job(node)
    node.update("state=resume")
    eventually(lambda: in_service(node))
    assert not cluster.runs_a_job(node), "a second fallback knows what the first saw"
    node.serve()
    assert node.gate().startswith("DENY XID_ERROR[48]")
    assert sync(node)["move"] == "wait"
    assert "XID_ERROR[48]" in node.healthctl("history", "--job", "1").stdout
    eventually(lambda: not list((node.state_dir / "fallback").iterdir()))


def test_a_prolog_error_after_the_fallback_is_ours(slurm):
    cluster = slurm(hooks=PROLOG)
    (node,) = cluster.nodes
    puppet = manage(node, serve=False)
    node.write("bin/scontrol", "#!/bin/sh\nexit 1\n").chmod(0o755)
    node.set_env(PATH=node.root / "bin")
    puppet.do("fail")
    assert not cluster.runs_a_job(node)
    assert eventually(node.reason) == "Prolog error"
    puppet.do("pass")
    node.serve()
    eventually(lambda: not drained(node))


def test_a_healed_node_that_is_down_says_so_everywhere_with_the_command(slurm):
    (node,) = slurm().nodes
    node.update("state=drain", "reason=hc: PUPPET[BAD]: earlier")
    node.update("state=down", "reason=hc: PUPPET[BAD]: earlier : Not responding")
    manage(node)
    eventually(lambda: node.metric("slurm_healthy_but_out", obstacle="down"))
    status = node.healthctl("status")
    assert status.returncode == 1
    assert "scontrol update NodeName=node1 State=RESUME" in status.stdout
    assert "DOWN+DRAIN" in node.healthctl("fleet", f"127.0.0.1:{node.port}").stdout
    assert "DOWN+DRAIN" in node.request("/")[1]
    assert node.healthctl("check").returncode == 0


@pytest.mark.every_slurm
def test_the_nodes_name_is_learned_from_a_hook(slurm):
    cluster = slurm(hooks=PROLOG)
    (node,) = cluster.nodes
    puppet = manage(node, serve=False)
    with cluster.host.entered():  # whose name Slurm does not know
        node.start()
    eventually(node.socket.exists)
    assert cluster.runs_a_job(node)
    turn(puppet, "fail")
    eventually(lambda: drained(node))
    turn(puppet, "pass")
    eventually(lambda: not drained(node))


def test_turning_enforcement_off_lifts_our_own_drain(slurm):
    (node,) = slurm().nodes
    turn(manage(node), "fail")
    eventually(lambda: drained(node))
    node.stop()
    turn(manage(node, agent="enforce = false"), "fail")
    eventually(lambda: not drained(node))


@pytest.mark.every_slurm
def test_a_request_to_power_down_keeps_its_drain(slurm):
    cluster = slurm(conf="SuspendProgram=/bin/true\nResumeProgram=/bin/true\nSuspendTime=100000")
    (node,) = cluster.nodes
    start_job(cluster)
    puppet = manage(node)
    turn(puppet, "fail")
    eventually(lambda: drained(node))
    node.update("state=power_down_asap")
    turn(puppet, "pass")
    time.sleep(1)  # more than undrain_after_seconds
    assert sync(node)["move"] in ("wait", "leave")
    assert drained(node)
    assert "SuspendExcStates" in node.healthctl("doctor", "--timeout", "30").stdout


def test_a_part_that_comes_up_late_in_each_boot_makes_no_repeat_offender(slurm):
    (node,) = slurm().nodes
    link = manage(node, "gpu_puppet", "max_drains = 2")
    for _ in range(3):
        node.reboot()
        link.do("fail")
        node.serve()
        eventually(lambda: drained(node))
        turn(link, "pass")
        eventually(lambda: not drained(node))


def test_faults_that_a_neighbour_shares_make_no_repeat_offender(slurm):
    nodes = slurm(2).nodes
    ports = [manage(node, "gpu_puppet", "max_drains = 2\nundrain_after_seconds = 3") for node in nodes]
    for _ in range(2):
        for port in ports:
            turn(port, "fail")
        eventually(lambda: all(map(drained, nodes)))
        for port in ports:
            turn(port, "pass")
        eventually(lambda: not any(map(drained, nodes)))


def test_with_no_agent_validate_outlasts_the_health_check_that_slurm_kills(slurm):
    (node,) = slurm().nodes
    load = Puppet(node, "load", "load_puppet")
    manage(
        node, "gpu_puppet", "manage = false\nundrain_after_seconds = 0", load.table + VALIDATE, serve=False
    )
    node.update("state=drain", "reason=hc: PUPPET[RESET]: earlier")
    load.do("wait")
    with node.host.entered():  # timeout signals the script's process group, as Slurm does
        hook = ["timeout", "-s", "KILL", "5", HOOKS / "healthcheck.sh"]
        assert subprocess.run(hook, env=node.env | node.hook_env).returncode
    eventually(load.runs)
    load.do("pass")
    eventually(lambda: not drained(node))


def test_doctor_finds_the_hooks_of_a_configless_cluster(slurm):
    cluster = slurm()
    (node,) = cluster.nodes
    for name in ("prolog", "epilog"):
        shutil.copy(HOOKS / f"{name}.sh", cluster.root / f"hc-{name}.sh")
    with cluster.conf.open("a") as conf:
        conf.write("SlurmctldParameters=enable_configless\nProlog=hc-prolog.sh\nEpilog=hc-epilog.sh\n")
    node.stop_slurmd()
    cluster.stop_controller()
    cluster.start_controller()
    port = re.search(r"SlurmctldPort=(\d+)", cluster.conf.read_text())[1]
    node.start_slurmd("--conf-server", f"127.0.0.1:{port}", "--authinfo", f"socket={cluster.root}/munge.sock")
    copies = node.root / "spool/conf-cache"
    eventually((copies / "hc-prolog.sh").exists)
    for name in ("prolog", "epilog"):
        (cluster.root / f"hc-{name}.sh").unlink()
    assert not {"BAD_HOOK", "NO_PROLOG", "NO_EPILOG"} & doctor(node)["slurm"].keys()


@pytest.mark.every_slurm
def test_a_step_daemons_title_gives_the_jobs_id(slurm):
    """That is how a process is tied to its job where the cgroup has a SLUID."""
    cluster = slurm()
    job = start_job(cluster)
    eventually(lambda: f"slurmstepd: [{job}.batch" in subprocess.getoutput("ps -eo args"))
