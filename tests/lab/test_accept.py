"""`healthctl accept` on real Slurm."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
from collections import Counter

import pytest

from tests.lab.browser import Browser
from tests.lab.racks import two_racks
from tests.lab.slurm import HOOKS, write_script
from tests.node import HEALTHCTL, eventually, markers
from tests.share import Share
from tests.standins import nvloom

ONLY_NODES = ("--skip", "racks,pods,soak,workloads")
NO_BENCH = "[checks.storage_bench]\nenabled = false\n"
GPU_CHECKS = """
[checks.gpu]
[checks.dcgm]
enabled = false
[checks.all_reduce]
message_mib = 1
[checks.compute]
matrix_size = 32
seconds = 0.5
"""


class Acceptance:
    """The command, run with the first node's config."""

    def __init__(self, cluster, *arguments):
        self.cluster, self.folder, self.log = cluster, cluster.root / "accepted", cluster.root / "accept.log"
        hosts = f"node[1-{len(cluster.nodes)}]"
        self._command = [HEALTHCTL, "accept", hosts, "--json", f"--output={self.folder}", *arguments]

    @contextlib.contextmanager
    def running(self, *arguments):
        with self.log.open("a") as log:
            process = subprocess.Popen(
                [*self._command, *arguments],
                env=self.cluster.nodes[0].env,
                stdout=subprocess.PIPE,
                stderr=log,
            )
        with process:
            try:
                yield process
            except BaseException:
                print(*(f"--- {path}\n{path.read_text()}" for path in self.folder.glob("jobs/*/*log")))
                raise
            finally:
                process.kill()

    def run(self, *arguments):
        """The exit code and the report."""
        with self.running(*arguments) as process:
            printed = process.communicate(timeout=800)[0]
        assert "Traceback" not in self.log.read_text()
        return process.returncode, printed and json.loads(printed)

    def until(self, process, text):
        """Wait for this text in its progress."""
        eventually(lambda: process.poll() is not None or text in self.log.read_text(), 600)
        assert text in self.log.read_text()

    def jobs(self):
        """The folder and the nodes of every job that Slurm has had, in order."""
        listing = self.cluster.run("squeue", "-h", "-t", "all", "-S", "i", "-o", "%Z %n").stdout
        return [
            (os.path.basename(folder)[5:], nodes) for folder, nodes in map(str.split, listing.splitlines())
        ]


def by_node(report):
    return {row["node"]: (row["status"], *markers(row)) for row in report["nodes"]}


def workload(name, script, more=""):
    command = json.dumps(["sh", "-c", script])
    return f'[checks.{name}]\ntype = "command"\nactive = true\ncommand = {command}\n{more}\n'


def test_a_drained_node_holds_up_no_other_and_a_workload_is_launched_once_for_the_rest(slurm):
    cluster = slurm(nodes=3, conf="SchedulerParameters=batch_sched_delay=0,sched_interval=1")
    train = workload(
        "train", 'echo "OK | ranks=$(srun hostname | wc -l)"', 'across = "all"\nfloors = { ranks = 2 }'
    )
    for node in cluster.nodes:
        node.configure(f'[checks.ok]\ntype = "command"\ncommand = ["true"]\n{train}')
    cluster.nodes[2].update("state=drain", "reason=bad PSU")
    acceptance = Acceptance(cluster, "--skip", "racks,soak")
    code, report = acceptance.run()
    assert acceptance.jobs() == [
        ("burnin-node1", "node1"),
        ("burnin-node2", "node2"),
        ("train-all", "node[1-2]"),
    ]
    assert (code, by_node(report)["node3"][:2]) == (3, ("error", "BURNIN[DRAINED]"))
    assert by_node(report)["node1"] == ("warn", "BURNIN[LEFT_OUT]")
    assert report["groups"][-1]["stages"]["train"]["figures"] == {"train:ranks": 2}


@pytest.mark.full
@pytest.mark.every_slurm
@pytest.mark.timeout(600)
def test_a_frozen_controller_a_denying_prolog_a_busy_node_and_a_cancel(slurm):
    cluster = slurm(nodes=3, hooks={"Prolog": HOOKS / "prolog.sh"})
    go = cluster.root / "go"
    wait = workload("wait", f"touch {go}.$SLURMD_NODENAME; until [ -e {go} ]; do sleep 0.1; done")
    for node in cluster.nodes:
        node.share = Share(node)
        node.configure(f"{node.share.table}{NO_BENCH}{wait}[slurm]\ntimeout_seconds = 3")
    cluster.nodes[1].share.unmount()
    cluster.sbatch("sleep 900", "-w", "node3")
    # The controller freezes as the first request comes, and gets to it only after sbatch has been killed.
    sbatch, frozen = cluster.root / "bin/sbatch", cluster.root / "frozen"
    sbatch.parent.mkdir()
    write_script(
        sbatch, f'mkdir {frozen} 2>&- && kill -STOP {cluster.controller.pid}; exec /usr/bin/sbatch "$@"'
    )
    cluster.nodes[0].env["PATH"] = f"{sbatch.parent}:{os.environ['PATH']}"
    acceptance = Acceptance(cluster, *ONLY_NODES)
    with acceptance.running() as process:
        try:
            acceptance.until(process, "sbatch gave no answer")
        finally:
            cluster.controller.send_signal(signal.SIGCONT)
        eventually(go.with_suffix(".node1").exists, 120)
        acceptance.until(process, "on node2, job 3: ended as")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    assert [name for name, _ in acceptance.jobs()[1:]] == ["burnin-node1", "burnin-node2", "burnin-node3"]
    assert acceptance.run("--cancel")[0] == 0
    assert cluster.run("squeue", "-h", "-o", "%j").stdout.split() == ["wrap"]

    go.touch()
    code, report = acceptance.run("--wait=5s")
    assert {node: found[:2] for node, found in by_node(report).items()} == {
        "node1": ("warn", "BURNIN[LEFT_OUT]"),
        "node2": ("error", "BURNIN[DRAINED]"),
        "node3": ("error", "BURNIN[QUEUED]"),
    }
    assert (code, "VAST_NOT_READY[NOT_MOUNTED]" in report["nodes"][1]["findings"][0]["detail"]) == (3, True)
    assert cluster.run("squeue", "-h", "-o", "%j").stdout.split() == ["wrap"]


def install_nvloom(racks):
    """Only the first rack has it. Its first process prints for all, as under MPI."""
    node = racks.nodes["node1"]
    printed = nvloom.head(["node1", "node2", "node3"]) + nvloom.case(nvloom.TO_RACK, [771.2, 768.9, 770.4])
    (node.root / "bin").mkdir()
    program = node.root / "bin/nvloom_cli"
    write_script(program, f'[ "$SLURM_PROCID" != 0 ] || printf %s {shlex.quote(printed)}')
    node.set_env(PATH=f"{program.parent}:{os.environ['PATH']}")


@pytest.mark.full
@pytest.mark.timeout(900)
def test_two_racks_go_through_every_phase_though_interrupted_and_the_faulty_node_is_left_out(slurm, lab_work):
    racks = two_racks(slurm)
    launches = racks.cluster.root / "launches"
    training = workload(
        "training",
        f'echo $SLURM_JOB_NODELIST >>{launches}; echo "OK | tokens=$(srun hostname | wc -l)00 digest=9f2c"',
        'across = "rack"\ndigest = true\nfloors = { tokens = 200 }',
    )
    for name, node in racks.nodes.items():
        racks.cuda[name].install_cublas().gpus.set_all(pids="cuda")
        share = Share(node)
        bench = (
            f'[checks.storage_bench]\ndata_dir = "{share.path}"\nthreads = 1\nfile_mib = 4\nacross = "all"\n'
        )
        node.configure(f"{GPU_CHECKS}{share.table}{bench}{training}")
    install_nvloom(racks)
    acceptance = Acceptance(racks.cluster, "--for=10s", "--sbatch=--partition=main", *racks.SETTINGS)

    with acceptance.running() as process:
        acceptance.until(process, "on node3, job 3: submitted")
        process.kill()
    with acceptance.running() as process:
        acceptance.until(process, "on node5, job 5: passed")
        racks.spoil("node5")
        acceptance.until(process, "soak on node[")
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
    so_far = racks.nodes["node1"].healthctl("report", acceptance.folder)
    assert (so_far.returncode, "ACCEPT[UNFINISHED]" in so_far.stdout) == (2, True), so_far.stdout
    code, report = acceptance.run()

    print(racks.nodes["node1"].healthctl("report", acceptance.folder).stdout)
    with contextlib.closing(Browser()) as browser:
        browser.open(f"file://{acceptance.folder}/report.html", width=1400)
        page = browser.evaluate("document.body.innerText")
        (lab_work / "accept.png").write_bytes(browser.screenshot())
    sound = "node[1-4,6]"
    assert acceptance.jobs() == [
        *((f"burnin-{name}", name) for name in racks.nodes),
        ("collective-all", "node[1-6]"),
        ("nvloom-rack1", "node[1-3]"),
        ("nvloom-rack2", "node[4,6]"),
        ("collective-all", sound),
        ("soak-all", sound),
        ("storage_bench-all", sound),
        ("training-rack1", "node[1-3]"),
        ("training-rack2", "node[4,6]"),
    ]
    assert Counter(launches.read_text().split()) == {"node[1-3]": 2, "node[4,6]": 2}
    found = by_node(report)
    assert (code, found.pop("node5")) == (2, ("fail", "ACCEPT[STOPPED]"))
    assert set(found.values()) <= {("pass",), ("warn",)}  # on a busy machine, a group can seem slow
    cells = {
        (g["name"], test): cell["status"] for g in report["groups"] for test, cell in g["stages"].items()
    }
    assert [cells["rack1", "nvloom"], cells["rack2", "nvloom"], cells["all", "soak"]] == [
        "pass",
        "skip",
        "pass",
    ]
    assert [word in page for word in ("rack2", "soak", "COLLECTIVE_FAILED[WRONG_DATA]")] == [True] * 3
    assert racks.living() == []


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_soak_names_the_nodes_that_miscalculate_and_once_repaired_they_go_through_again(slurm):
    racks = two_racks(slurm, nodes=4)
    for name, node in racks.nodes.items():
        racks.cuda[name].install_cublas().gpus.set_all(pids="cuda")
        node.configure(GPU_CHECKS)
    silent, loud = racks.nodes["node2"], racks.nodes["node4"].serve()
    acceptance = Acceptance(racks.cluster, "--for=10s", "--skip=racks,pods", "--drain", *racks.SETTINGS)
    with acceptance.running() as process:
        acceptance.until(process, "soak on 4 nodes")
        racks.cuda["node2"].miscalculate(0, "inexact_fp32")  # only the other nodes' digests can show this
        racks.cuda["node4"].miscalculate(0, "wrong_int8", call=3)
        report = json.loads(process.communicate(timeout=400)[0])
    assert acceptance.jobs()[4:] == [("soak-all", "node[1-4]"), ("soak-all", "node[1,3]")]
    assert [row["stages"]["soak"]["status"] for row in report["nodes"]] == ["pass", "fail", "pass", "fail"]
    assert markers(report["nodes"][1]["stages"]["soak"]) == ["BURNIN[OUTLIER]"]
    assert silent.reason().startswith("acceptance failed: soak in /")
    assert markers(loud.report()["compute"]) == ["COMPUTE_FAILED[WRONG_ANSWER]"]

    assert loud.healthctl("clear", "compute", "--why", "repaired").returncode == 0
    for node in (silent, loud):
        racks.heal(node.name)
        node.update("state=resume")
    code, report = acceptance.run("--rerun=node[2,4]")
    assert [nodes for _, nodes in acceptance.jobs()[6:]] == ["node2", "node4", "node[1-4]"]
    assert (code, set(by_node(report).values())) == (1, {("warn", "BURNIN[LEFT_OUT]")})
    assert "failed once" in report["nodes"][1]["note"]


@pytest.mark.full
@pytest.mark.timeout(900)
def test_a_cancelled_soak_leaves_no_rank_and_resumes_and_a_node_that_dies_in_it_is_left_out(slurm):
    racks = two_racks(slurm, nodes=3, conf="SlurmdTimeout=20\nMessageTimeout=5")
    for name, node in racks.nodes.items():
        racks.cuda[name].install_cublas().gpus.set_all(pids="cuda")
        node.configure(GPU_CHECKS)
    acceptance = Acceptance(racks.cluster, "--for=20s", "--skip=nodes,racks,pods", *racks.SETTINGS)
    with acceptance.running() as process:
        eventually(racks.living, 200)
        process.send_signal(signal.SIGHUP)
    assert acceptance.run("--cancel")[0] == 0
    eventually(lambda: not racks.living())

    with acceptance.running() as process:
        eventually(lambda: len(racks.cuda["node3"].living()) == 2, 200)  # compute and the all-to-all
        racks.nodes["node3"].host.power_off()
        report = json.loads(process.communicate(timeout=500)[0])
    assert [nodes for _, nodes in acceptance.jobs()] == ["node[1-3]", "node[1-3]", "node[1-2]"]
    found = by_node(report)
    assert [found[name][0] for name in ("node1", "node2")] == ["warn", "warn"]
    assert (found["node3"][0] in ("error", "fail"), found["node3"][1][:6]) == (True, "ACCEPT")
