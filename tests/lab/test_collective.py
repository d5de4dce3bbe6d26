"""`healthctl collective` on real Slurm nodes, with the stand-in NCCL."""

import json
import os
import signal

import psutil
import pytest

from tests.lab.racks import MB_PER_SECOND, flags, two_racks
from tests.lab.slurm import HOOKS
from tests.node import eventually
from tests.standins.cuda import EVERY_RANK, NCCL_REMOTE_ERROR, OUT_OF_MEMORY

ONE_TRIAL = ("--tests", "all_reduce", "--paths", "nics", "--scopes", "whole")
IN_RACKS = ("--tests", "all_reduce", "--paths", "nvlink", "--scopes", "rack")


def failures(result):
    return [each for each in result["results"] if each["outcome"] != "completed"]


def steps(racks):
    return [
        step
        for step in racks.cluster.run("squeue", "-h", "--steps", "-o", "%j").stdout.split()
        if step != "batch"
    ]


def test_a_node_that_spoils_data_is_named_with_sender_and_receiver(slurm):
    racks = two_racks(slurm, nodes=4)
    racks.spoil("node3")
    logs = racks.cluster.root / "logs"
    code, result, _ = racks.run(
        "--tests", "all_to_all", "--paths", "nics", "--scopes", "whole", "--logs", logs
    )
    assert (code, result["blamed"]) == (2, ["node3"])
    gpu = racks.gpus["node3"].addresses[0]
    assert f"from node3 GPU {gpu} to node1 GPU {gpu}, element" in failures(result)[0]["detail"]
    assert "verification" in next(logs.glob("job1-round1-*/node1.log")).read_text()
    assert not racks.living()


@pytest.mark.full
def test_healthy_racks_pass_on_every_path(slurm):
    racks = two_racks(slurm, gpus=2)
    code, result, progress = racks.run(before="export NCCL_NET=Socket RANK=7 CUDA_VISIBLE_DEVICES=")
    assert (code, result["passed"], failures(result)) == (0, list(racks.nodes), [])
    ran = {
        (each["trial"]["scope"], each["trial"]["test"], each["trial"]["path"]) for each in result["results"]
    }
    for test in ("all_reduce", "all_to_all"):
        assert {("rack", test, "nvlink"), ("rack", test, "nics"), ("whole", test, "nics")} <= ran
    rails = [each["rail_gbps"] for each in result["results"] if each["trial"]["path"] == "rails"]
    assert {tuple(each) for each in rails} == {("0", "1")}
    fastest = max(each["busbw_gbps"] for each in result["results"])
    assert 0.5 < fastest * 1000 / MB_PER_SECOND < 1.5
    assert [(nic["name"], nic["rail"]) for nic in result["nodes"]["node2"]["nics"]] == [
        ("mlx5_0", 0),
        ("mlx5_1", 1),
    ]
    assert result["versions"]["library"] == ["NCCL 2.32.7"]
    assert "rack2" in progress


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "how"), [("spoil", "wrong"), ("hang", "hung"), ("kill", "died"), ("slow", "slow")]
)
def test_a_bad_node_is_named_alone(slurm, fault, how):
    racks = two_racks(slurm)
    getattr(racks, fault)("node5")
    code, result, _ = racks.run(*IN_RACKS)
    assert (code, [(blame["node"], blame["how"]) for blame in result["blames"]]) == (2, [("node5", how)])
    assert len(result["passed"]) == 5
    assert not racks.living()


@pytest.mark.full
def test_with_all_nodes_broken_none_is_blamed(slurm):
    racks = two_racks(slurm)
    for name in racks.nodes:
        racks.spoil(name)
    code, result, _ = racks.run(*IN_RACKS)
    assert (code, result["blamed"], result["passed"]) == (3, [], [])


@pytest.mark.full
def test_a_failing_nic_is_named_with_its_rail(slurm):
    racks = two_racks(slurm, nodes=4, gpus=2)
    warning = "NET/IB: Got completion from peer 127.0.0.1<1> with status=IBV_WC_RETRY_EXC_ERR(12) hca mlx5_1"
    racks.cuda["node2"].fail(1, "nic", NCCL_REMOTE_ERROR, warning)
    code, result, _ = racks.run("--tests", "all_reduce", "--paths", "rails", "--scopes", "whole")
    assert (code, result["blamed"]) == (2, ["node2"])
    assert "mlx5_1 on rail 1" in result["blames"][0]["part"]


@pytest.mark.full
def test_a_run_that_took_another_path_is_an_error(slurm):
    racks = two_racks(slurm, nodes=2)
    for cuda in racks.cuda.values():
        cuda.connect(clique=0, nics=0, mb_per_second=0)
    one_rack = racks.cluster.root / "one-rack.conf"
    one_rack.write_text("SwitchName=both Nodes=node[1-2]\n")
    racks.gpus["node2"].set_all(clique=1)
    for arguments, said in [
        ((*IN_RACKS, "--topology", one_rack), "does not show multi-node NVLink"),
        ((*ONE_TRIAL, *flags(**{"env.NCCL_NET_PLUGIN": "site"})), "fell back to sockets"),
        (ONE_TRIAL, "Failed to initialize any NET plugin"),
    ]:
        code, result, _ = racks.run(*arguments)
        assert (code, result["blamed"], result["passed"]) == (3, [], [])
        assert said in failures(result)[0]["detail"]


@pytest.mark.full
def test_nodes_whose_ranks_cannot_start_are_errors_and_the_others_go_on(slurm):
    racks = two_racks(slurm)
    racks.gpus["node2"].set(0, pids=[4242])
    racks.cuda["node3"].fail(EVERY_RANK, "cuMemAlloc_v2", OUT_OF_MEMORY)
    racks.nodes["node6"].config.write_text("nonsense")
    code, result, _ = racks.run(*ONE_TRIAL)
    assert (code, result["blamed"], result["passed"]) == (3, [], ["node1", "node4", "node5"])
    for cause in ("in use by pid 4242", "OUT_OF_MEMORY", "node6/etc/config.toml"):
        assert cause in json.dumps(result["findings"])


@pytest.mark.full
def test_a_step_that_is_killed_is_started_again(slurm):
    racks = two_racks(slurm, nodes=4)
    racks.hang("node4")
    job = racks.submit(racks.command("--json", *ONE_TRIAL, *flags(stall_timeout_seconds=300)))
    eventually(racks.cuda["node4"].reached, 120)
    psutil.Process(racks.cuda["node4"].living()[0]).parent().parent().kill()
    eventually(lambda: not racks.cuda["node4"].living())
    racks.heal("node4")
    racks.cluster.wait(job, 200)
    result = json.loads(racks.cluster.job_output(job))
    [died] = failures(result)
    assert (died["outcome"], [hint["node"] for hint in died["hints"]]) == ("died", ["node4"])
    assert result["blamed"] == []
    assert any(
        "node4" in each["trial"]["nodes"] for each in result["results"] if each["outcome"] == "completed"
    )


@pytest.mark.full
@pytest.mark.every_slurm
def test_no_interrupt_leaves_a_rank_behind(slurm):
    racks = two_racks(slurm, nodes=2)
    for how in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, "scancel"):
        racks.heal("node2")
        racks.cuda["node2"].signal(EVERY_RANK, "ncclAllReduce", signal.SIGSTOP)
        command = racks.command(*ONE_TRIAL, *flags(stall_timeout_seconds=300))
        # The job outlives the command, so that it is not Slurm that cleans up.
        job = racks.submit(f"sh -c 'echo $$ >pid; exec \"$@\"' sh {command}; echo code $?; sleep 300")
        eventually(racks.cuda["node2"].reached, 120)
        if how == "scancel":
            racks.cluster.run("scancel", job)
        else:
            os.kill(int((racks.cluster.root / "pid").read_text()), how)
            code = 137 if how == signal.SIGKILL else 130
            eventually(lambda: f"code {code}" in racks.cluster.job_output(job))  # noqa: B023
        eventually(lambda: not racks.living() and not steps(racks))
        racks.cluster.run("scancel", job)
        racks.cluster.wait(job)


@pytest.mark.full
def test_a_verdict_stands_until_its_test_passes(slurm):
    racks = two_racks(slurm, nodes=4)
    bad = racks.nodes["node3"]
    racks.spoil("node3")
    bad.serve()
    assert racks.run(*ONE_TRIAL, "--drain")[1]["blamed"] == ["node3"]
    bad.reboot()
    assert bad.serve().gate().startswith("DENY COLLECTIVE_FAILED[WRONG_DATA]")

    racks.heal("node3")
    assert racks.run("--tests", "all_reduce", "--paths", "rails", "--scopes", "whole")[0] == 0
    assert bad.gate().startswith("DENY")
    code, result, _ = racks.run(*ONE_TRIAL)
    assert (code, bad.gate()) == (0, "ADMIT")
    assert "This pass lifted the earlier verdict on node3." in result["notes"]


@pytest.mark.full
def test_the_agent_drains_a_blamed_node_and_returns_it_once_cleared(slurm):
    racks = two_racks(slurm, nodes=4, hooks={"Prolog": HOOKS / "prolog.sh"})
    bad = racks.nodes["node3"]
    bad.configure("[slurm]\nmanage = true\nundrain_after_seconds = 0")
    for node in racks.nodes.values():
        node.serve()
    racks.kill("node3")
    assert racks.run(*ONE_TRIAL, "--drain")[1]["blamed"] == ["node3"]
    eventually(lambda: bad.reason().startswith("hc: COLLECTIVE_FAILED[DIED]"))
    assert [name for name, node in racks.nodes.items() if node.gate() != "ADMIT"] == ["node3"]
    assert bad.healthctl("clear", "collective", "--why", "new cable").returncode == 0
    eventually(lambda: bad.state() == {"IDLE"}, 90)


@pytest.mark.full
def test_a_long_run_beside_a_load_stops_at_a_late_wrong_element(slurm):
    racks = two_racks(slurm, nodes=2)
    long_run = ("--tests", "all_to_all", "--paths", "nics", "--scopes", "whole", "--beside-load", "--for")
    code, result, _ = racks.run(*long_run, "2s", *flags(startup_timeout_seconds=1))
    assert (code, "no load came" in result["nodes"]["node1"]["error"]) == (3, True)
    for gpus in racks.gpus.values():
        gpus.set(0, pids=[4242])
    code, result, _ = racks.run(*long_run, "7s")
    assert (code, result["results"][0]["seconds"] > 7) == (0, True)
    # The first, the timed ones and a batch go unverified.
    racks.cuda["node2"].corrupt(0, "spoil_sent", call=1 + 20 + 20 + 1)
    code, result, _ = racks.run(*long_run, "1h")
    assert (code != 0, result["results"][0]["outcome"]) == (True, "wrong")


@pytest.mark.full
@pytest.mark.every_slurm
def test_each_step_gets_all_gpus_however_the_job_asked_for_them(slurm):
    racks = two_racks(slurm, nodes=2, gpus=2, gres=True)
    for asked in (["--gpus=4"], ["--gres=gpu:2"], ["--gpus-per-node=2"], ["--ntasks=4", "--gpus-per-task=1"]):
        assert racks.run(*ONE_TRIAL, options=asked)[0] == 0, asked
    given = {each["SLURM_STEP_GPUS"] for each in racks.cuda["node2"].environments().values()}
    assert given == {"0,1"}
    job = racks.cluster.sbatch(racks.command(*ONE_TRIAL), "--nodes=2", "--gpus-per-node=1")
    assert racks.cluster.wait(job, 120) == "FAILED"
    assert "the job has 1 of this node's 2 GPUs" in " ".join(racks.cluster.job_output(job).split())


@pytest.mark.full
def test_an_ordinary_user_runs_it_but_cannot_hand_over_a_verdict(open_to_all, slurm):
    racks = two_racks(slurm, nodes=4)
    racks.nodes["node3"].serve()
    racks.spoil("node3")
    racks.open_to_all()
    nobody = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
    command = (open_to_all, "collective", *racks.SETTINGS, *ONE_TRIAL, "--drain")
    done = racks.cluster.run(*nobody, "salloc", "--nodes=4", *command, check=False, timeout=200)
    print(done.stderr, done.stdout)
    assert done.returncode == 2
    assert "node3 was NOT handed to its agent: only root" in done.stderr
    assert "scontrol update NodeName=node3" in " ".join(done.stdout.split())
