"""The fleet guard under real Slurm. Most clusters here have one real node, beside records of others."""

import signal
import time

import pytest

from tests.lab.slurm import HOOKS
from tests.lab.test_slurm_link import PROLOG, drained, manage, moves, node_reads, sync, turn
from tests.node import eventually
from tests.plugins import Puppet
from tests.share import Share

pytestmark = pytest.mark.full

NO_GRACE = "[gates.prolog]\nerror_grace_seconds = 0\n"
CRASHED = "hc: CHECK_ERROR[CRASHED]: check p: everywhere"


def beside(slurm, others=7, conf="", hooks=PROLOG):
    """node1, in a partition with the records peer1 and up."""
    cluster = slurm(
        conf=f"NodeName=peer[1-{others}] NodeAddr=127.0.0.1 Port=[30001-{30000 + others}]\n{conf}",
        hooks=hooks,
    )
    return cluster, cluster.nodes[0]


def drain(cluster, nodes, reason):
    cluster.scontrol("update", f"nodename={nodes}", "state=drain", f"reason={reason}")


def guarded(node):
    return node.gate() == "ADMIT" and not drained(node) and node.metric("finding", reason="FLEET_GUARD")


def test_a_slow_answer_to_the_count_after_a_drain_only_delays_the_return(slurm):
    cluster, node = beside(slurm)
    drain(cluster, "peer[1-7]", "hc: OTHER[CAUSE]: so that the first count is zero")
    node.write("bin/scontrol", '#!/bin/sh\nexec /usr/bin/scontrol "$@"\n').chmod(0o755)
    slow = node.root / "slow"
    node.write(
        "bin/sinfo",
        f'#!/bin/sh\n[ -e {slow} ] && [ "$4" != --nodes=node1 ] && exec /bin/sleep 60\nexec /usr/bin/sinfo "$@"\n',
    ).chmod(0o755)
    puppet = manage(node, slurm=f'bin_dir = "{node.root}/bin"\ntimeout_seconds = 2', more=NO_GRACE)
    turn(puppet, "raise")
    eventually(lambda: drained(node))
    slow.touch()
    drain(cluster, "peer[1-7]", CRASHED)
    time.sleep(1)
    drain(cluster, "node1", CRASHED)  # the last of the eight
    time.sleep(17)  # past the time in which the others settle
    assert drained(node)
    slow.unlink()
    eventually(lambda: guarded(node), 60)


def test_a_stale_result_of_a_guarded_check_turns_no_job_away(slurm):
    cluster, node = beside(slurm)
    drain(cluster, "peer[1-3]", "hc: CHECK_ERROR[TIMEOUT]: check p: everywhere")
    puppet = Puppet(node, "p", more="timeout_seconds = 4")
    node.configure(f"{puppet.table}{NO_GRACE}budget_seconds = 2\n[slurm]\nmanage = true")
    puppet.do("wait")
    node.serve()
    eventually(lambda: guarded(node))
    node.request("/v1/epilog?job=98", "POST")  # so the next prolog joins a probe that outlasts its budget
    answer = node.healthctl("gate", "prolog", "--job", "99")
    assert answer.stdout == "ADMIT\n"
    assert "waived (fleet_guard): CHECK_ERROR[STALE]" in answer.stderr


@pytest.mark.parametrize(
    ("reason", "admits"),
    [
        ("hc: CHECK_ERROR[CRASHED]: check licence: there", False),
        ("hc: CHECK_ERROR[CRASHED]: the probe raised RuntimeError, as release 0.1.0 puts it", True),
    ],
)
def test_the_guard_counts_for_each_check_and_counts_the_first_release(slurm, reason, admits):
    cluster, node = beside(slurm)
    drain(cluster, "peer[1-3]", reason)
    turn(manage(node, more=NO_GRACE), "raise")
    assert eventually(lambda: moves(node)) == ["fleet_guard" if admits else "drain"]


def test_a_check_that_breaks_everywhere_does_not_return_a_node_that_it_had_failed(slurm):
    cluster, node = beside(slurm)
    puppet = manage(node, more=NO_GRACE)
    turn(puppet, "fail")
    eventually(lambda: drained(node))
    drain(cluster, "peer[1-7]", CRASHED)
    turn(puppet, "raise")
    node.reboot()
    node.serve()
    assert (sync(node)["move"], node.reason()) == ("wait", "hc: PUPPET[BAD]: as told")
    node.update("state=resume")
    assert node.gate(job=1).startswith("DENY CHECK_ERROR[CRASHED]")


def test_the_guard_counts_among_the_nodes_of_its_partitions(slurm):
    cluster, node = beside(slurm, 100, "PartitionName=gpu Nodes=node1,peer[1-7]")
    drain(cluster, "peer[1-3]", CRASHED)
    turn(manage(node, more=NO_GRACE), "raise")
    eventually(lambda: guarded(node))


def test_a_node_of_a_large_partition_reads_a_few_others_and_lists_none(slurm):
    cluster, node = beside(slurm, 399)
    drain(cluster, "peer[1-140]", CRASHED)
    puppet = manage(node, more=NO_GRACE)
    before = node_reads(cluster, "REQUEST_NODE_INFO ")
    turn(puppet, "raise")
    assert eventually(lambda: moves(node)) == ["fleet_guard"]
    assert node_reads(cluster, "REQUEST_NODE_INFO ") == before


@pytest.mark.every_slurm
def test_nodes_that_have_returned_do_not_count_whatever_reason_slurm_keeps(slurm):
    cluster = slurm(4)
    drain(cluster, "node[2-4]", CRASHED)
    cluster.scontrol("update", "nodename=node[2-4]", "state=undrain")
    node = cluster.nodes[0]
    turn(manage(node, more=NO_GRACE), "raise")
    assert eventually(lambda: moves(node)) == ["drain"]


def test_a_mistyped_path_takes_out_only_the_guards_share_and_a_later_fault_still_drains(slurm):
    cluster, node = beside(slurm)
    share, puppet, table = Share(node), Puppet(node, "p"), "[slurm]\nmanage = true"
    node.configure(share.table + puppet.table + table)
    node.serve()
    drain(cluster, "peer[1-3]", "hc: VAST_NOT_READY[NOT_MOUNTED]: check vast: /vats")
    node.configure('[checks.vast]\npath = "/vats"\n' + puppet.table + table)
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: guarded(node))
    assert cluster.runs_a_job(node)

    node.configure(share.table + puppet.table + table)
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: node.report()["vast"]["status"] == "pass")
    share.unmount()
    assert node.gate().startswith("DENY VAST_NOT_READY[NOT_MOUNTED]")
    eventually(lambda: drained(node))


@pytest.mark.every_slurm
def test_a_broken_install_takes_out_only_the_guards_share_but_excuses_no_fault(slurm):
    cluster, node = beside(slurm, hooks={"Prolog": HOOKS / "prolog.sh"})
    puppet = manage(node, slurm="manage = false")
    node.stop()
    node.set_env(HEALTHCTL_BIN="/nonexistent")
    drain(cluster, "peer[1-3]", "hc: AGENT_DOWN: neither")
    assert cluster.runs_a_job(node)
    assert not drained(node)

    node.serve()
    turn(puppet, "fail")
    eventually((node.state_dir / "unfit").exists)
    node.stop()
    assert not cluster.runs_a_job(node)
    assert node.reason().startswith("hc: AGENT_DOWN")


def test_of_the_nodes_of_one_job_with_a_broken_install_only_the_share_stays_out(slurm):
    cluster = slurm(5, conf="PrologFlags=Alloc", hooks={"Prolog": HOOKS / "prolog.sh"})
    for node in cluster.nodes:
        node.set_env(HEALTHCTL_BIN="/nonexistent")
    cluster.sbatch("true", "--no-requeue", "-N5")
    eventually(lambda: sum((node.state_dir / "guard-tripped").exists() for node in cluster.nodes) == 2)
    eventually(lambda: sum(map(drained, cluster.nodes)) == 3)
