"""Burn-in with the real fio: on the guest's drive and NFS, and across a Slurm cluster."""

import csv
import hashlib
import json
import os
import re
import shlex
import subprocess

import psutil
import pytest

from tests.lab.guest import NVME
from tests.lab.slurm import HOOKS
from tests.node import HEALTHCTL, eventually, markers
from tests.share import Share
from tests.standins.dcgm import Dcgm, document, outcome
from tests.standins.nvme import devices_key, install_drives

SCRIPT = HOOKS / "burnin.sbatch"
STAT = f"/sys/class/block/$(basename $(realpath {NVME}))/stat"
SMALL = "threads = 2\nfile_mib = 4"
ONE_CHECK = '[checks.site]\ntype = "command"\ncommand = ["/bin/true"]'


def digest(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.mark.full
def test_fio_measures_the_drive_without_changing_it_and_nfs_without_leaving_a_file(guest, guest_agent, nfs):
    guest.plug_nvme()
    nfs.mount()
    nfs.mount("/vast4", version="4.2")
    guest_agent.configure(f"""
        [checks.vast]
        [checks.vast4]
        type = "vast"
        path = "/vast4"
        probe_user = "daemon"
        [checks.nvme_fio]
        devices = ["{NVME}"]
        runtime_seconds = 1
        random_jobs = 1
        min_read_iops = 1
        [checks.storage_bench]
        data_dir = "/vast/open/bench"
        {SMALL}
        [checks.bench4]
        type = "storage_bench"
        data_dir = "/vast4/open"
        {SMALL}
    """)
    guest.run(f"dd if=/dev/urandom of={NVME} bs=1M count=4 conv=fsync")
    writes = f"awk '{{print $5, $12}}' {STAT}"  # and discards
    before = digest(guest.nvme_image), guest.run(writes).stdout
    try:
        done = guest_agent.healthctl("burnin", "--json", "--output", "/vast/open/results", timeout=300)
        assert (digest(guest.nvme_image), guest.run(writes).stdout) == before
    finally:
        guest.run(f"dd if=/dev/zero of={NVME} bs=1M count=4 conv=fsync")
    stages = {stage["name"]: stage for stage in json.loads(done.stdout)["stages"]}
    for name in ("passive", "nvme_fio", "storage_bench", "passive_after"):
        assert stages[name]["status"] == "pass", stages[name]
    runs = [*stages["nvme_fio"]["runs"], *stages["storage_bench"]["runs"]]
    assert [each["value"] > 0 for run in runs for each in run["measurements"]] == [True] * 6
    # The emulated drive has no self-test, so the node is not green.
    assert (done.returncode, markers(stages["nvme_selftest"])) == (3, ["NVME_SELFTEST_FAILED[UNSUPPORTED]"])
    assert guest.run(f"find {nfs.export} -type f -not -path '*/results/*'").stdout == ""

    guest.run("umount /vast")
    assert markers(guest_agent.check("storage_bench")) == ["VAST_NOT_READY[NOT_MOUNTED]"]
    assert guest.run("ls -A /vast").stdout == ""


@pytest.mark.full
def test_a_drive_that_goes_away_in_mid_read_fails_and_is_then_an_error(guest, guest_agent):
    guest.plug_nvme()
    guest_agent.configure(f'[checks.nvme_fio]\ndevices = ["{NVME}"]\nruntime_seconds = 120')
    mib_read = f"awk '{{print int($3 / 2048)}}' {STAT}"
    before = int(guest.run(mib_read).stdout)
    guest.run(f"{guest_agent.command} check nvme_fio >/run/fio.out 2>&1 &")
    try:
        eventually(lambda: int(guest.run(mib_read).stdout) > before + 64, 90)
        guest.unplug_nvme()
        said = eventually(lambda: guest.read("/run/fio.out"), 90)
        assert re.match(r"FAIL nvme_fio: NVME_FIO_FAILED\[(DROPPED|READ_ERROR)\]", said), said
        eventually(lambda: not guest.succeeds("pgrep -x fio"))
        assert markers(guest_agent.check("nvme_fio")) == ["NVME_FIO_FAILED[MISSING]"]
    finally:
        guest.plug_nvme()


def equip(node, fio_seconds, more=""):
    """A file for a drive, a folder for a share, and a stand-in for DCGM."""
    share, drives = Share(node), install_drives(node, 1)
    node.share, node.dcgm = share, Dcgm(node)
    node.drive = node.devfs / "nvme0n1"
    node.drive.write_bytes(os.urandom(4 << 20))
    node.write("proc/1/comm", "slurmd\n")
    node.configure(
        f"{share.table}[checks.dcgm]\n[checks.nvme_selftest]\n{devices_key(drives)}\npoll_seconds = 0.01\n"
        f"[checks.nvme_fio]\n{devices_key(drives)}\nruntime_seconds = {fio_seconds}\nrandom_jobs = 1\n"
        f'[checks.storage_bench]\ndata_dir = "{share.path}"\n{SMALL}\n{more}'
    )
    node.set_env(PATH=node.env["PATH"], LD_PRELOAD=node.env["LD_PRELOAD"])


def test_the_sbatch_script_finds_the_faulty_node_and_the_slow_one(slurm):
    cluster = slurm(nodes=4, hooks={"Prolog": HOOKS / "prolog.sh"})
    for node, speed in zip(cluster.nodes, [100, 101, 99, 60], strict=True):
        # A workload that is itself a step of the job.
        step = ["srun", "--overlap", "-N1", "-n1", "-w", node.name, "echo", f"OK | tokens={speed}"]
        equip(node, 0.2, f'[checks.training]\ntype = "command"\nactive = true\ncommand = {json.dumps(step)}')
        node.serve()
    cluster.nodes[2].dcgm.answer(document(memory={1: outcome("Fail", "Memory mismatch")}), 226)

    job = cluster.sbatch(SCRIPT, "--nodes=4", "--export=ALL,BURNIN_DRAIN=1")
    assert cluster.wait(job, 300) == "FAILED"
    output, results = (cluster.root / f"burnin-{job}.out").read_text(), cluster.root / f"burnin-{job}"
    print(output, *(log.read_text() for log in results.glob("*.log")))
    rows = list(csv.DictReader((results / "report.csv").read_text().splitlines()))
    assert [(row["node"], row["dcgm"], row["training"]) for row in rows] == [
        ("node1", "pass", "pass"),
        ("node2", "pass", "pass"),
        ("node3", "fail", "pass"),
        ("node4", "pass", "warn"),
    ]
    # Real measurements on a shared disk can be outliers by chance.
    assert {row[stage] for row in rows for stage in ("nvme_fio", "storage_bench")} <= {"pass", "warn"}
    assert "DCGM_FAILED[TEST_FAILED]: memory failed on GPU 1" in output
    assert "Memory mismatch" in (results / "report.html").read_text()
    assert "ExitCode=2:0" in cluster.scontrol("show", "job", job)
    assert [node.reason().partition(":")[0] for node in cluster.nodes] == ["", "", "burn-in failed", ""]
    assert cluster.nodes[2].gate().startswith("DENY DCGM_FAILED")
    assert cluster.runs_a_job(cluster.nodes[0])


@pytest.mark.full
def test_with_a_job_for_each_node_one_that_the_prolog_denies_holds_up_no_other(slurm):
    cluster = slurm(nodes=2, hooks={"Prolog": HOOKS / "prolog.sh"})
    for node in cluster.nodes:
        equip(node, 0.2)
    cluster.nodes[0].share.unmount()
    *submitted, advice = cluster.run(SCRIPT, "node[1-2]", "--repeat", "2").stdout.splitlines()
    ends = [cluster.wait(line.split()[-1], 200) for line in submitted]
    print(*(log.read_text() for log in cluster.root.glob("burnin-*/*.out")))
    assert [end == "COMPLETED" for end in ends] == [False, True]
    report = cluster.nodes[1].healthctl(*shlex.split(advice.partition(": healthctl")[2]))
    assert [line.split()[:2] for line in report.stdout.splitlines()[1:3]] == [
        ["node1", "ERROR"],
        ["node2", "PASS"],
    ]
    assert cluster.nodes[0].reason().startswith("hc: VAST_NOT_READY[NOT_MOUNTED]")
    assert "BURNIN[DRAINED]: node1 is drained: hc: VAST_NOT_READY[NOT_MOUNTED]" in report.stdout


@pytest.mark.full
@pytest.mark.every_slurm
def test_a_rerun_tells_drained_and_queued_nodes_from_a_lost_one_and_its_advice_works(slurm):
    cluster = slurm(nodes=4)
    for node in cluster.nodes:
        node.write("proc/1/comm", "slurmd\n")
        node.configure(ONE_CHECK)
    drained, busy, _, lost = cluster.nodes
    drained.update("state=drain", "reason=hc: IMEX_NOT_READY[DOWN]: it is off")
    other = cluster.sbatch("sleep 600", "-w", busy.name)
    eventually(lambda: cluster.job_state(other) == "RUNNING")
    lost.set_env(HEALTHCTL_CONFIG="/nowhere")

    done = cluster.run(SCRIPT, "node[1-4]")
    assert ("node1 is drained: hc: IMEX_NOT_READY[DOWN]" in done.stderr, "node2" in done.stderr) == (
        True,
        False,
    )
    *submitted, advice = done.stdout.splitlines()
    jobs = [line.split()[-1] for line in submitted]
    assert [cluster.wait(job, 200) for job in jobs[2:]] == ["COMPLETED", "FAILED"]

    def report():
        done = drained.healthctl(*shlex.split(advice.partition(": healthctl")[2]), "--json")
        return {row["node"]: row["findings"] or row["status"] for row in json.loads(done.stdout)["nodes"]}

    found = report()
    print(done.stderr, found)
    assert [found[name][0]["reason"] for name in ("node1", "node2", "node4")] == [
        "DRAINED",
        "QUEUED",
        "NO_REPORT",
    ]
    assert (
        f"so job {jobs[0]} cannot start: hc: IMEX_NOT_READY[DOWN]: it is off" in found["node1"][0]["detail"]
    )
    assert f"job {jobs[1]} is queued" in found["node2"][0]["detail"]

    command = re.search(r"Run sudo healthctl (.*) on the node itself", found["node1"][0]["action"])[1]
    cluster.run("scancel", jobs[0], other)
    assert drained.healthctl(*shlex.split(command)).returncode == 0
    assert cluster.wait(jobs[1], 200) == "COMPLETED"
    lost.stop_slurmd()
    lost.update("state=down", "reason=no power")
    found = report()
    assert [found[f"node{number}"] for number in (1, 2, 3)] == ["pass"] * 3
    assert re.fullmatch(r"node4 is (down|not responding): no power", found["node4"][0]["detail"])


@pytest.mark.full
def test_a_job_burns_for_a_duration_and_its_report_has_slurms_racks(slurm):
    switches = (
        "SwitchName=rack1 Nodes=node1\nSwitchName=rack2 Nodes=node2\nSwitchName=top Switches=rack[1-2]\n"
    )
    cluster = slurm(nodes=2, conf="TopologyPlugin=topology/tree", files={"topology.conf": switches})
    for node in cluster.nodes:
        node.write("proc/1/comm", "slurmd\n")
        node.configure(ONE_CHECK)
    job = cluster.run("sbatch", "--parsable", "--nodes=2", SCRIPT, "--for", "25s").stdout.strip()
    assert cluster.wait(job, 200) == "COMPLETED"
    results = cluster.root / f"burnin-{job}"
    rows = csv.DictReader((results / "report.csv").read_text().splitlines())
    assert [(row["node"], row["rack"], row["status"]) for row in rows] == [
        ("node1", "rack1", "pass"),
        ("node2", "rack2", "pass"),
    ]
    assert re.search(r"\npod top +PASS +2 nodes: 2 pass", (cluster.root / f"burnin-{job}.out").read_text())
    [file] = results.glob("node1-*/burnin.json")
    result = json.loads(file.read_text())
    kept = [f"round-{run['round']}" for run in result["stages"][0]["runs"]]
    assert len(kept) + result["stages"][0]["rounds_dropped"] == result["rounds"] > 1
    assert sorted(os.listdir(file.parent / "raw")) == sorted(kept)


@pytest.mark.full
@pytest.mark.parametrize("how", [[], ["--signal=INT"]])
def test_a_job_is_turned_away_from_a_burn_in_and_scancel_stops_one_that_is_a_job(slurm, how):
    cluster = slurm(nodes=2, hooks={"Prolog": HOOKS / "prolog.sh"})
    for node in cluster.nodes:
        equip(node, 600)
    node = cluster.nodes[0].serve()

    def reading():
        names = [f"--filename={each.drive}" for each in cluster.nodes]
        return [p for p in psutil.process_iter(["cmdline"]) if set(names) & set(p.info["cmdline"] or ())]

    command = [HEALTHCTL, "burnin", "--only", "nvme_fio"]
    with subprocess.Popen(command, env=node.env, cwd=node.root) as run:
        try:
            load = eventually(reading, 60)
            assert not cluster.runs_a_job(node)
            assert (node.reason().startswith("hc: MAINTENANCE[PAUSED]: a burn-in"), reading()) == (True, load)
        finally:
            run.terminate()
    assert (run.returncode, reading()) == (130, [])

    node.update("state=resume")
    job = cluster.sbatch(SCRIPT, "--nodes=2")
    eventually(lambda: len(reading()) == 2, 120)
    cluster.run("scancel", *how, job)
    cluster.wait(job)
    eventually(lambda: not reading() and node.gate() == "ADMIT", 60)
    report = node.healthctl("report", cluster.root / f"burnin-{job}")
    assert (report.returncode, "2 nodes: 2 error" in report.stdout) == (3, True), report.stdout
    if how:  # the signal that comes before the time limit
        assert "it was interrupted" in (cluster.root / f"burnin-{job}.out").read_text()
