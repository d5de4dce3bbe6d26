"""Six real agents go through a fleet's ordinary troubles, under a stream of jobs."""

import json
import signal
import time

import pytest

from tests.lab.test_slurm_link import PROLOG, drained
from tests.node import eventually
from tests.plugins import Puppet
from tests.share import Share

pytestmark = pytest.mark.full

CONF = """ResumeTimeout=300
PrologFlags=Alloc,DeferBatch
SchedulerParameters=nohold_on_prolog_fail,batch_sched_delay=0"""
LOST_GPU = "NVRM: Xid (PCI:0000:3b:00): 79, pid=1, GPU has fallen off the bus."


class Member:
    def __init__(self, node):
        self.node, self.share = node, Share(node)
        self.storage, self.script = Puppet(node, "storage"), Puppet(node, "script")
        self.load = Puppet(node, "load", "load_puppet")
        self.configure()
        node.set_env(PYTHONPATH=node.env["PYTHONPATH"])
        node.serve()

    def configure(self, path=None):
        self.node.configure(
            f'[checks.vast]\npath = "{path or self.share.path}"\n[checks.xid]\n'
            f"{self.storage.table}{self.script.table}{self.load.table}"
            '[gates.prolog]\nerror_grace_seconds = 0\nshared_grace_seconds = 0\n[gates.validate]\nrun = ["load"]\n'
            "[slurm]\nmanage = true\nundrain_after_seconds = 2"
        )
        if self.node.agent:
            self.node.agent.send_signal(signal.SIGHUP)


def test_every_node_ends_in_service_and_no_job_starts_on_one_that_is_unfit(slurm):
    cluster = slurm(6, conf=CONF, hooks=PROLOG | {"RebootProgram": "true"})
    nodes, members = cluster.nodes, [Member(node) for node in cluster.nodes]
    started = cluster.root / "started"
    started.touch()

    def submit():
        """A job for each node, which notes when it started there."""
        for node in nodes:
            cluster.sbatch(f"echo {node.name} $(date +%s.%N) >>{started}", "--no-requeue", "-w", node.name)

    def starts(since, until):
        rows = [line.split() for line in started.read_text().splitlines()]
        return {name for name, at in rows if since <= float(at) <= until}

    def everywhere(which, what):
        for member in members:
            getattr(member, which).do(what)
        for node in nodes:
            node.request("/v1/check", "POST")

    def all_take_jobs():
        eventually(lambda: not any(map(drained, nodes)) and all(n.gate() == "ADMIT" for n in nodes), 90)
        since = time.time()
        submit()
        eventually(lambda: len(starts(since, time.time())) == 6, 90)
        eventually(lambda: not cluster.run("squeue", "-h").stdout, 60)

    def only_the_share_stays_out():
        def settled():
            serving = [n for n in nodes if not drained(n) and n.metric("finding", reason="FLEET_GUARD")]
            return len(serving) == 3 and sum(map(drained, nodes)) == 3 and {n.name for n in serving}

        serving, since = eventually(settled, 90), time.time()
        submit()
        eventually(lambda: starts(since, time.time()) == serving, 60)

    all_take_jobs()

    everywhere("storage", "outage")
    since = time.time()
    submit()
    eventually(lambda: all(map(drained, nodes)))
    assert not starts(since, time.time())
    everywhere("storage", "pass")
    all_take_jobs()

    for member in members:
        member.configure("/vats")
    only_the_share_stays_out()
    for member in members:
        member.configure()
    all_take_jobs()

    everywhere("script", "raise")
    only_the_share_stays_out()
    everywhere("script", "pass")
    all_take_jobs()

    member, node = members[1], nodes[1]
    node.log_kernel(LOST_GPU)
    since = time.time()
    eventually(lambda: drained(node))
    submit()
    cluster.scontrol("reboot", "ASAP", "nextstate=resume", node.name)
    eventually(lambda: "REBOOT_ISSUED" in node.state(), 60)
    node.reboot()
    node.stop_slurmd()
    member.load.do("wait")
    node.serve()
    node.start_slurmd("-b")
    eventually(lambda: node.reason().startswith("hc: VALIDATION[OWED]") and member.load.runs(), 60)
    assert node.name not in starts(since, time.time())
    member.load.do("pass")
    all_take_jobs()
    assert all(json.loads(n.request("/v1/report")[1])["slurm"]["in_service"] for n in nodes)
