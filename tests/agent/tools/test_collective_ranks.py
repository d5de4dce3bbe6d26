"""What `healthctl collective` decides without Slurm: settings, paths, and a trial's result."""

import asyncio
import json
from subprocess import PIPE

import pytest
from msgspec import structs

from agent.errors import UsageError
from agent.tools.collective import messages, paths
from agent.tools.collective.handover import handovers
from agent.tools.collective.model import Options, Trial
from agent.tools.collective.outcome import NodeRank, Seen, result_of
from agent.tools.collective.paths import Route
from agent.tools.collective.settings import Settings
from agent.tools.collective.steps import Step, gpus_by_node
from agent.tools.collective.trial import Running
from checks import Outcome
from checks.all_reduce.observation import STAGES, Mismatch, Report
from checks.ranks.observation import Attempt
from tests.simulation.fabric import Fabric

# As the format strings of NCCL 2.30 give them.
LOG = """\
n1:7:7 [2] NCCL INFO NCCL_MNNVL_ENABLE set by environment to 0.
n1:7:9 [2] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_3:1:0/RoCE [RO]; OOB eth0:192.0.2.1<0>
n1:7:9 [2] NCCL INFO comm 0x55 rank 2 nRanks 8 nNodes 2 localRanks 4 localRank 2 MNNVL 0
n1:7:9 [2] NCCL INFO Channel 00/0 : 2[2] -> 3[3] via P2P/CUMEM
n1:7:9 [2] NCCL INFO Channel 01/0 : 2[2] -> 6[2] [send] via NET/IB/1(3)/GDRDMA/Shared
n1:7:9 [2] transport/net_ib/p2p.cc:688 NCCL WARN NET/IB: Got completion from peer 192.0.2.2<1> hca mlx5_3
"""
JOBS = """\
JobId=9 ArrayJobId=7 ArrayTaskId=0 JobName=wrap
     Nodes=m1 CPU_IDs=0-1 Mem=1 GRES=gpu:2(IDX:0-1)

JobId=7 ArrayJobId=7 ArrayTaskId=1 JobName=wrap
   NumNodes=4 NumCPUs=8
     Nodes=n[1-2] CPU_IDs=0-1 Mem=1 GRES=gpu:h100:8(IDX:0-7),nic:2(IDX:0-1)
     Nodes=n3 CPU_IDs=0-1 Mem=1 GRES=gpu:3090:1(IDX:0),gpu:a100:2(IDX:1,3)
     Nodes=n4 CPU_IDs=0-1 Mem=1 GRES=
"""
OVER_NICS = Route(networks=["IB"])


def group(test="all_reduce", path="nics", nodes=3, per_node=2):
    """A trial in which all went well."""
    trial = Trial(name="t", nodes=tuple(f"n{n}" for n in range(nodes)), test=test, path=path, scope="rack")
    steps = [(stage, 0.1) for stage in STAGES]
    ranks = [
        NodeRank(
            number,
            f"gpu{number % per_node}",
            Outcome("done", Report(seconds=0.01), steps, exit_code=0),
            node=f"n{number // per_node}",
            local=number % per_node,
            route=OVER_NICS,
        )
        for number in range(nodes * per_node)
    ]
    return Seen(trial, Attempt(ranks, stalled_seconds=30), has_nics=True)


def judged(seen):
    result = result_of(seen, Settings(message_mib=1024))
    return result, [(hint.node, hint.gpu) for hint in result.hints]


def test_a_jobs_details_give_its_gpus_on_each_node():
    assert gpus_by_node(JOBS, "7") == {"n1": 8, "n2": 8, "n3": 3, "n4": 0}


def test_only_drain_hands_over_blame_and_only_a_clean_pass_lifts():
    conclusion = Fabric(sizes=(3, 3)).plant("gpu002", "wrong").run()
    assert set(handovers(conclusion, drain=False)) == set(conclusion.passed)
    words = handovers(conclusion, drain=True)
    assert not words["gpu002"].passed
    assert {verdict.test for verdict in words["gpu002"].failed} <= words["gpu004"].passed
    assert [node for node, word in words.items() if word.failed] == ["gpu002"]


@pytest.mark.parametrize(
    ("kind", "retest", "gpus", "lifts"),
    [
        ("wrong", {"sizes": (2,), "message_mib": 1}, 4, True),
        ("wrong", {}, 1, False),
        ("slow", {}, 4, True),
        ("slow", {"sizes": (2,)}, 4, False),
        ("slow", {"message_mib": 1}, 4, False),
        ("slow", {"beside_load": True}, 4, False),
    ],
)
def test_only_a_run_that_could_have_shown_the_fault_lifts_its_verdict(kind, retest, gpus, lifts):
    def rack(sizes=(4,), **options):
        return Fabric(sizes, options=Options(tests=("all_reduce",), paths=("nics",), **options), noise=0)

    (verdict,) = handovers(rack().plant("gpu002", kind).run(), drain=True)["gpu002"].failed
    again = rack(**retest)
    again.facts = {node: structs.replace(each, gpus=each.gpus[:gpus]) for node, each in again.facts.items()}
    assert (verdict.test in handovers(again.run(), drain=False)["gpu002"].passed) == lifts


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [
        ("echo 'healthctl: No space left on device' >&2; exit 3", "error"),
        ("echo 'healthctl-collective {\"type\": noise'; cat >/dev/null", "error"),
        ("kill -9 $$", "died"),
    ],
)
def test_a_step_in_which_healthctl_itself_broke_says_nothing_of_the_node(ending, outcome):
    async def run():
        moved = messages.line_of(messages.Moved([])).decode().strip()
        script = f"read order; echo 'a prolog says hello'; echo '{moved}'; {ending}"
        step = Step(await asyncio.create_subprocess_shell(script, stdin=PIPE, stdout=PIPE, stderr=PIPE))
        seen = await Running(group(nodes=1).trial, {"n0": step}, 1, Settings()).run(0, print)
        await step.end()
        return seen

    result, hints = judged(asyncio.run(run()))
    assert (result.outcome, hints) == (outcome, [("n0", "")])


def test_a_log_gives_the_networks_and_nics_that_were_used():
    route = paths.route_in(LOG.splitlines())
    assert (route.mnnvl, route.networks, route.nics, len(route.warnings)) == (False, ["IB"], ["mlx5_3"], 1)


@pytest.mark.parametrize(
    ("path", "route", "said"),
    [
        ("nvlink", Route(), "does not show multi-node NVLink"),
        ("nvlink", Route(True, ["Socket"]), "over the network"),
        ("nics", Route(networks=["Socket"]), "sockets"),
        ("nics", Route(True, ["IB"]), "used multi-node NVLink"),
        ("rails", Route(), "no data on the NICs"),
        ("default", Route(networks=["Socket"]), "sockets"),
    ],
)
def test_a_run_on_another_path_is_an_error(path, route, said):
    seen = group(path=path)
    for rank in seen.attempt.ranks:
        rank.route = route
    result, _ = judged(seen)
    assert (result.outcome, result.busbw_gbps, said in result.detail) == ("error", None, True)


def test_a_rail_whose_own_nic_is_down_was_not_tested():
    seen = group(path="rails")
    seen.down = {"n1": {1: "mlx5_1"}}
    result, _ = judged(seen)
    assert (result.outcome, [(h.node, h.nic, h.rail) for h in result.hints]) == (
        "error",
        [("n1", "mlx5_1", 1)],
    )


@pytest.mark.parametrize(
    ("path", "env"),
    [
        ("nics", {"NCCL_NET": "socket"}),
        ("nics", {"NCCL_ALGO": "Tree"}),
        ("rails", {"NCCL_MNNVL_ENABLE": 2}),
        ("nvlink", {"NCCL_P2P_DISABLE": 1}),
        ("default", {"NCCL_DEBUG": "WARN"}),
    ],
)
def test_an_env_that_defeats_a_path_is_refused(path, env):
    with pytest.raises(UsageError, match=next(iter(env))):
        paths.refuse_what_defeats(Settings(env=env), [path])


def test_a_job_keeps_its_interface_and_a_site_its_network_plugin():
    inherited = {"NCCL_SOCKET_IFNAME": "eth1", "NCCL_ALGO": "Tree", "NCCL_IB_HCA": "x"}
    env = paths.environment(inherited, Settings(env={"NCCL_NET": "AWS Libfabric"}), "nics", True)
    names = ("NCCL_SOCKET_IFNAME", "NCCL_ALGO", "NCCL_IB_HCA", "NCCL_NET", "NCCL_NET_PLUGIN")
    assert [env.get(name) for name in names] == ["eth1", "Ring", None, "AWS Libfabric", None]


def test_bus_bandwidth_follows_the_test_and_is_each_rails_own():
    assert judged(group())[0].busbw_gbps == 179.0
    assert judged(group("all_to_all"))[0].busbw_gbps == 89.48
    seen = group(path="rails")
    for rank in seen.attempt.ranks[1::2]:
        rank.report.seconds = 0.02
    result, _ = judged(seen)
    assert (result.rail_gbps, result.busbw_gbps) == ({0: 143.2, 1: 71.58}, 71.58)


@pytest.mark.parametrize(
    ("senders_by_receiver", "suspects"),
    [
        ({0: [3], 1: [3], 4: [3]}, [("n1", "gpu1")]),
        ({4: [0, 1, 3]}, [("n2", "gpu0")]),
        ({4: [1]}, [("n0", "gpu1"), ("n2", "gpu0")]),
    ],
)
def test_wrong_chunks_point_at_their_common_end(senders_by_receiver, suspects):
    seen = group("all_to_all")
    for receiver, senders in senders_by_receiver.items():
        report = seen.attempt.ranks[receiver].report
        report.first_read = report.second_read = Mismatch(7, "1", "2", senders=senders)
    result, hints = judged(seen)
    assert (result.outcome, hints) == ("wrong", suspects)


def test_among_1152_ranks_the_one_that_never_arrived_is_the_suspect():
    seen = group(nodes=288, per_node=4)
    for rank in seen.attempt.ranks:
        rank.outcome = Outcome("timeout", steps=rank.outcome.steps[: 4 if rank.number == 801 else 5])
    result, hints = judged(seen)
    assert (result.outcome, result.stage, hints) == ("hung", "tensor", [("n200", "gpu1")])
    assert "1151 more waited" in result.detail


def test_a_rank_that_could_not_load_its_library_is_an_error():
    seen = group()
    seen.attempt.ranks[2].outcome = Outcome("done", Report(error="OSError: no"), [("import", 1)], exit_code=1)
    result, hints = judged(seen)
    assert (result.outcome, hints) == ("error", [("n1", "gpu0")])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "arguments", "said"),
    [
        ({}, [], "inside a Slurm allocation. Type: salloc"),
        ({"SLURM_JOB_ID": "9"}, [], "two nodes or more"),
        ({"SLURM_JOB_ID": "7"}, ["--nodes", "n[1-5]"], "does not have n5"),
        ({"SLURM_JOB_ID": "7"}, ["--topology", "TOPOLOGY"], "names none of n[1-4]"),
        ({}, ["--set", "mesage_mib=1"], "did you mean message_mib"),
    ],
)
def test_bad_use_says_what_to_type(node, env, arguments, said):
    scontrol = node.write("bin/scontrol", f"#!/bin/sh\necho '{JOBS}'\n")
    scontrol.chmod(0o755)
    node.configure(f"[slurm]\nbin_dir = '{scontrol.parent}'")
    node.env = {name: value for name, value in node.env.items() if not name.startswith("SLURM")} | env
    other = node.write("topology.conf", "SwitchName=leaf Nodes=n1.example.org")
    done = node.healthctl("collective", *(str(other) if word == "TOPOLOGY" else word for word in arguments))
    assert (done.returncode, said in done.stderr) == (3, True), done.stderr


def test_nodes_with_another_healthctl_or_none_are_unproven_and_an_odd_topology_stops_nothing(node):
    scripts = {
        "scontrol": f"[ $2 = topology ] && echo 'SwitchName=s Nodes=n[1-' || echo '{JOBS}'",
        "srun": """case "$*" in *nodelist=n1*) echo 'execve(): healthctl: No such file' >&2; exit 2;; esac
            while [ "${1#--}" != "$1" ]; do shift; done
            sed -u 's/"version":"[^"]*"/"version":"0.0"/' | "$@" """,
    }
    for name, text in scripts.items():
        (script := node.write(f"bin/{name}", f"#!/bin/sh\n{text}\n")).chmod(0o755)
    node.configure(f"[slurm]\nbin_dir = '{script.parent}'")
    node.env["SLURM_JOB_ID"] = "7"
    done = node.healthctl("collective", "--json", "--nodes=n[1-2]")
    found = json.loads(done.stdout)
    assert (done.returncode, found["blamed"], found["unproven"]) == (3, [], ["n1", "n2"])
    assert "No such file" in found["nodes"]["n1"]["error"]
    assert found["nodes"]["n2"]["error"].endswith("not 0.0")
    assert "going on without Slurm's topology" in done.stderr


@pytest.mark.slow
def test_a_verdict_denies_until_its_own_test_passes(node):
    def tell(**handover):
        node.request("/v1/collective", "POST", body=json.dumps({"job": "7", **handover}))

    finding = {"status": "fail", "code": "COLLECTIVE_FAILED", "reason": "HUNG", "scope": "node"}
    finding |= {"subject": "", "detail": "it hung", "action": ""}
    node.serve()
    tell(failed=[{"test": "a", "finding": finding}, {"test": "b", "finding": finding | {"detail": "again"}}])
    tell(passed=["a", "c"])
    assert node.gate() == "DENY COLLECTIVE_FAILED[HUNG]: again"
    node.stop()
    assert "dropped 1 verdict" in node.healthctl("clear", "collective", "--why", "repaired").stdout
