"""`healthctl slurm sync` against scripts that only keep notes. tests/lab has real Slurm."""

import signal

import psutil
import pytest

from tests.node import eventually
from tests.plugins import Puppet

SCONTROL = """#!/bin/sh
[ -e "${0%/*}/held" ] && echo $$ >"${0%/*}/held"
while [ -e "${0%/*}/held" ]; do /bin/sleep 0.02; done
case $* in *show*) /bin/cat "${0%/*}/shown" ;; *) echo "$3" >>"${0%/*}/updates" ;; esac
"""


def cluster(node, reason="", drained_before=0):
    """The `[slurm]` table for node n9, with others drained for the same reason before it."""
    node.write("bin/scontrol", SCONTROL).chmod(0o755)
    rows = "".join(f"echo 'n{n}|{n + 1}|{reason}'\n" for n in [*range(drained_before), 9])
    node.write("bin/sinfo", f"#!/bin/sh\n{rows}").chmod(0o755)
    node.write("bin/updates", "")
    show(node, reason)
    return f'[slurm]\nnode = "n9"\nbin_dir = "{node.root}/bin"\nundrain_after_seconds = 0\n'


def show(node, reason):
    state = f"   State=IDLE+DRAIN\n   Reason={reason} [root@10]\n" if reason else "   State=IDLE\n"
    node.write("bin/shown", state)


def updates(node):
    return (node.root / "bin/updates").read_text().split()


@pytest.mark.slow
def test_a_gpu_fault_that_only_slurm_remembers_still_needs_validate(node):
    gpu, load = Puppet(node, "gpu", "gpu_puppet"), Puppet(node, "load", "load_puppet")
    slurm = cluster(node, "hc: PUPPET[BAD]: found by the prolog while the agent was down")
    node.configure(gpu.table + load.table + slurm + 'manage = true\n[gates.validate]\nrun = ["load"]')
    node.serve()
    assert eventually(lambda: updates(node)) == ["State=UNDRAIN"]
    assert len(load.runs()) == 1


@pytest.mark.slow
def test_the_fleet_guard_does_not_return_a_node_that_had_a_gpu_fault(node):
    gpu = Puppet(node, "gpu", "gpu_puppet")
    node.configure(gpu.table + cluster(node, "hc: CHECK_ERROR[CRASHED]: everywhere", drained_before=3))
    node.serve()
    show(node, "")
    gpu.do("fail")
    node.check("gpu")
    assert node.healthctl("slurm", "sync").stdout.startswith("drain: hc: PUPPET[BAD]")
    gpu.do("raise")
    node.check("gpu")
    show(node, "hc: CHECK_ERROR[CRASHED]: everywhere")
    assert node.healthctl("slurm", "sync").stdout.startswith("wait: it is drained for")
    assert updates(node) == ["State=DRAIN"]


def test_the_fleet_guard_returns_a_node_past_the_limit_for_a_guarded_gpu_failure(node):
    gpu = Puppet(node, "gpu", "gpu_puppet")
    gpu.do("fail")
    slurm = cluster(node, "hc: PUPPET[BAD]: everywhere", drained_before=3)
    node.configure(gpu.table + slurm + 'guard_codes = ["PUPPET"]')
    assert node.healthctl("slurm", "sync").stdout == "undrain: the fleet guard has tripped\n"


@pytest.mark.slow
def test_a_check_that_a_reload_adds_during_a_step_drains_nothing(node):
    added, slurm = Puppet(node, "added"), cluster(node) + "manage = true\n"
    added.do("wait")
    held = node.write("bin/held", "")
    node.configure(slurm)
    node.serve()
    scontrol = int(eventually(held.read_text))
    node.configure(added.table + slurm)
    node.agent.send_signal(signal.SIGHUP)
    eventually(added.runs)
    held.unlink()
    eventually(lambda: not psutil.pid_exists(scontrol))
    added.do("pass")
    assert node.healthctl("slurm", "sync").stdout.startswith("leave")
    assert updates(node) == []
