import concurrent.futures
import signal

import pytest

from tests.node import eventually, markers
from tests.plugins import Puppet
from tests.share import Share
from tests.standins.nvml import DRIVER, install_gpus


def script(node, name, more=""):
    """A site's check, and the file that gains a line with each of its runs."""
    runs = node.write(f"runs/{name}", "")
    return f'[checks.{name}]\ntype = "command"\ncommand = ["sh", "-c", "echo >>{runs}"]\n{more}\n', runs


def next_job(node, ended):
    node.request(f"/v1/epilog?job={ended}", "POST")
    return node.gate(job=ended + 1)


def test_after_a_job_only_what_a_job_can_change_is_renewed(node):
    gpus, share = install_gpus(node, count=2), Share(node)
    (usual, usual_runs), (spared, spared_runs) = (
        script(node, "usual"),
        script(node, "spared", "after_job = false"),
    )
    node.configure(
        f"{share.table}{usual}{spared}[checks.gpu]\n[checks.hbm]\n[checks.xid]\n"
        "[gates.prolog]\nmax_age_seconds = 9e6",
        agent="autodetect = false\ninterval_seconds = 9e6",
    )
    before = node.serve().report()
    gpus.hang(0, "RemappedRows")  # a counter that the next job does not wait for
    gpus.set(DRIVER, delay_ms=200)
    inits = len(gpus.clients())
    node.request("/v1/epilog?job=1", "POST")
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda job: node.gate(job=job), (2, 3, 4))) == ["ADMIT"] * 3
    assert len(gpus.clients()) == inits + 1
    assert [name for name, now in node.report().items() if now["run_id"] != before[name]["run_id"]] == [
        "usual"
    ]
    assert [len(runs.read_text()) for runs in (usual_runs, spared_runs)] == [2, 1]

    gpus.heal(0)
    gpus.heal(DRIVER)
    gpus.set(1, remap_failed=1)
    node.log_kernel(f"NVRM: Xid (PCI:{gpus.addresses[1][:-2]}): 13, pid=7, name=job, Graphics Exception")
    assert node.gate() == "ADMIT"
    assert next_job(node, 4).startswith("DENY HBM_"), "after an Xid, every GPU check looks again"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("left", "reason"), [({"pids": [100]}, "LEFTOVER_PROCESS"), ({"recovery_action": 1}, "RECOVERY_ACTION")]
)
def test_the_next_job_sees_what_the_last_one_left_on_a_gpu(node, left, reason):
    gpus = install_gpus(node, count=1)
    node.write("proc/100/cgroup", "0::/system.slice/slurmstepd.scope/job_7/step_0\n")
    node.configure("[checks.gpu]\nleftover_grace_seconds = 0")
    assert next_job(node.serve(), 5) == "ADMIT"
    gpus.set(0, **left)
    assert next_job(node, 7).startswith(f"DENY GPU_UNHEALTHY[{reason}]")


@pytest.mark.slow
def test_with_no_grace_a_leftover_process_counts_from_the_instant_that_its_job_ends(node):
    gpus = install_gpus(node, count=1)
    node.configure("[checks.gpu]\nleftover_grace_seconds = 0")
    node.serve()
    for job in range(10, 40, 2):
        gpus.set(0, pids=[])
        assert next_job(node, job - 1) == "ADMIT"
        node.write("proc/100/cgroup", f"0::/system.slice/slurmstepd.scope/job_{job}/step_0\n")
        gpus.set(0, pids=[100])
        assert next_job(node, job).startswith("DENY GPU_UNHEALTHY[LEFTOVER_PROCESS]")


@pytest.mark.slow
def test_a_fault_beside_a_busy_part_is_kept_and_lifts_no_other(node):
    passive, load = Puppet(node, "passive"), Puppet(node, "load", "load_puppet")
    node.configure(passive.table + load.table)
    node.serve()
    for name, puppet in (("passive", passive), ("load", load)):
        for orders in ("reset", "busy and fail", "busy"):
            puppet.do(orders)
            node.request("/v1/check", "POST", body=f'{{"names": ["{name}"]}}')
        assert markers(node.report()[name]) == ["PUPPET[BAD]", "PUPPET[RESET]", "CHECK_ERROR[BUSY]"]


@pytest.mark.slow
def test_a_waiting_gate_waits_for_the_checks_of_one_reload_after_another(node):
    names = ["first", "second", "third"]
    wait = 'command = ["sh", "-c", "touch {0}.on; until [ -e {0} ]; do sleep 0.05; done"]\n'
    tables = [f'[checks.{name}]\ntype = "command"\n' + wait.format(node.root / name) for name in names]
    node.configure(tables[0])
    node.serve(settled=False)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        answer = pool.submit(node.gate)
        for at, name in enumerate(names):
            node.configure("".join(tables[: at + 2]))
            eventually((node.root / f"{name}.on").exists)
            node.agent.send_signal(signal.SIGHUP)
            eventually((node.root / f"{names[min(at + 1, 2)]}.on").exists)
            (node.root / name).touch()
            eventually(lambda name=name: node.report()[name]["status"] == "pass")
    assert answer.result() == "ADMIT"
