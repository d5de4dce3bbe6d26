"""The search, on simulated racks. benchmarks/culprits.py has the 1,000 runs."""

import random

import pytest
from msgspec import structs

from agent.tools.collective import planning
from agent.tools.collective.conclusion import conclude
from agent.tools.collective.model import Hint, NodeFacts, Options, Run
from tests.simulation import fabric as simulated
from tests.simulation.fabric import KINDS, OVER_NICS, Fabric

RACKS_ALONE, ABOVE_RACKS = ("rack",), ("pod", "whole")


def on_gpus(sizes=(6, 6, 6), **options):
    return Fabric(
        sizes, options=Options(**{"message_mib": 256, "tests": ("all_reduce",), **options}), noise=0.01
    )


def on_cpus(sizes=(3, 3), noise=0.01, seed=0, **options):
    return Fabric(sizes, options=Options(backend="gloo", **options), noise=noise, seed=seed)


def reasons(found):
    return {finding.reason for finding in found.findings}


def switches(found):
    return [switch.name for switch in found.switches]


@pytest.mark.parametrize(("count", "rounds"), [(1, 3), (3, 5)])
@pytest.mark.parametrize("seed", range(3))
def test_bad_nodes_among_288_are_named_in_few_rounds(seed, count, rounds):
    fabric, bad = simulated.with_bad_nodes(seed, count)
    found = fabric.run()
    assert (found.blamed, found.unproven, found.switches) == (bad, [], [])
    assert max(map(fabric.rounds_to_name, bad)) <= rounds


def test_a_node_that_keeps_60_percent_of_its_speed_is_named_in_three_rounds():
    for seed in range(10):
        fabric = Fabric((18,) * 4, options=Options(tests=("all_reduce",), paths=("rails",)), seed=seed)
        assert fabric.plant("gpu020", "slow", speed=0.6, rail=1).run().blamed == ["gpu020"]
        assert fabric.rounds_to_name("gpu020") <= 3


@pytest.mark.parametrize("seed", [3, 7, 15, 39])
def test_a_bad_leaf_among_16_is_named_and_none_of_its_nodes(seed):
    fabric, leaf, below = simulated.with_bad_leaf(seed)
    found = fabric.run()
    assert (switches(found), found.blamed, found.unproven) == ([leaf], [], below)
    assert reasons(found) == {"SWITCH"}


@pytest.mark.parametrize("scopes", [RACKS_ALONE, ABOVE_RACKS])
@pytest.mark.parametrize("kind", KINDS)
def test_each_of_six_noisy_nodes_is_named_alone(kind, scopes):
    for at in range(6):
        fabric = on_cpus(noise=0.4, seed=at, scopes=scopes)
        found = fabric.plant(fabric.nodes[at], kind, speed=0.05).run()
        assert (found.status, found.blamed, found.unproven) == ("fail", [fabric.nodes[at]], [])
        assert found.blames[0].how == kind


def test_six_healthy_noisy_nodes_pass():
    assert {on_cpus(noise=0.5, seed=seed).run().status for seed in range(50)} == {"pass"}


def test_small_clusters_of_any_shape_never_blame_a_healthy_node_nor_pass_a_broken_one():
    for seed in range(100):
        rng = random.Random(seed)
        sizes = [rng.choice([1, 2, 3, 4, 5, 8]) for _ in range(rng.randint(1, 5))]
        fabric = rng.choice([on_cpus, on_gpus])(sizes, scopes=rng.choice([RACKS_ALONE, ABOVE_RACKS]))
        bad = rng.sample(fabric.nodes, min(rng.randint(1, 3), len(fabric.nodes)))
        for node in bad:
            fabric.plant(node, rng.choice(["wrong", "hung", "died"]))
        found = fabric.run()
        assert set(found.blamed) <= set(bad), seed
        assert set(found.passed).isdisjoint(bad), seed
        assert all(set(switch.nodes) & set(bad) for switch in found.switches), seed


def test_next_round_replays_the_same_plan_and_asks_again_for_what_lacks_a_result():
    fabric = on_cpus().plant("gpu002", "hung")
    asked, results = (fabric.options, fabric.topology, fabric.facts), []
    while trials := planning.next_round(*asked, results):
        results.append(fabric.result_of(trials[0]))
    assert conclude(*asked, results) == on_cpus().plant("gpu002", "hung").run()


def test_the_others_take_every_test_without_the_bad_node():
    found = on_gpus(tests=("all_reduce", "all_to_all")).plant("gpu002", "died").run()
    rack, *_, whole = found.rows
    assert [(row.status, row.without) for row in (rack, whole)] == [
        ("fail", ["gpu002"]),
        ("warn", ["gpu002"]),
    ]
    assert [(figure.status, figure.nodes) for figure in rack.figures] == [("pass", 5)] * 6
    assert [(figure.status, figure.nodes) for figure in whole.figures] == [("pass", 17)] * 6
    assert len(found.passed) == 17


@pytest.mark.parametrize(
    ("kind", "how", "part"),
    [
        ("slow", {"rail": 2, "paths": OVER_NICS}, "NIC mlx5_2 on rail 2"),
        ("hung", {"hints": (Hint("gpu004", nic="mlx5_1"),)}, "NIC mlx5_1 on rail 1"),
        ("wrong", {"hints": (Hint("gpu004", gpu="0003:01:00.0"),)}, "GPU 0003:01:00.0 (serial 1653)"),
        ("wrong", {"hints": (Hint("gpu005", gpu="0003:01:00.0"),)}, ""),
        ("died", {"hints": (Hint("gpu004", "0:1", "mlx5_1", 1),)}, "GPU 0:1 or NIC mlx5_1 on rail 1"),
        ("slow", {"paths": OVER_NICS}, ""),
    ],
)
def test_the_part_is_named_where_the_evidence_has_it(kind, how, part):
    (blame,) = on_gpus().plant("gpu004", kind, **how).run().blames
    assert (blame.node, blame.part) == ("gpu004", part)


@pytest.mark.parametrize("sizes", [(3, 3), (6,)])
def test_if_all_fail_the_setup_is_blamed(sizes):
    fabric = on_cpus(sizes)
    found = fabric.plant(fabric.nodes, "hung").run()
    assert (found.status, reasons(found), found.blamed, found.passed) == ("error", {"SETUP"}, [], [])
    assert found.rounds <= 8


@pytest.mark.parametrize("kind", ["hung", "slow"])
def test_a_racks_nvlink_is_named_and_its_nics_are_still_tested(kind):
    fabric = on_gpus()
    found = fabric.plant(fabric.racks[1], kind, paths=("nvlink",)).run()
    assert (switches(found), found.blamed) == (["the NVLink switches of leaf2"], [])
    assert [figure.status for figure in found.rows[1].figures] == ["fail", "pass", "pass"]


@pytest.mark.parametrize(
    ("sizes", "cut", "named"),
    [((4,) * 12, slice(4, 8), "pod2"), ((3, 3), slice(1, 2), "spine"), ((3, 8, 3), slice(1, 2), "leaf2")],
)
def test_the_switch_whose_uplink_is_bad_is_named_as_far_as_it_can_be_told(sizes, cut, named):
    fabric = on_cpus(sizes)
    found = fabric.plant([node for rack in fabric.racks[cut] for node in rack], "hung", uplink=True).run()
    assert (switches(found), found.blamed) == ([named], [])


def test_a_spine_that_fails_only_under_the_whole_is_named():
    fabric = on_gpus(paths=("nics",))
    found = fabric.plant(fabric.nodes, "hung", when=lambda trial: len(trial.nodes) > 6).run()
    assert (found.status, switches(found), found.blamed) == ("fail", ["spine"], [])


def test_a_leaf_is_not_named_for_a_node_that_met_only_distant_partners():
    found = on_cpus((3, 3, 5), scopes=RACKS_ALONE).plant("gpu011", "wrong").plant("gpu007", "hung").run()
    assert (found.blamed, found.switches) == (["gpu007", "gpu011"], [])


@pytest.mark.parametrize(("sizes", "bad"), [((2,), ["gpu001"]), ((3, 3), ["gpu001", "gpu002"])])
def test_too_few_partners_prove_nothing(sizes, bad):
    found = on_gpus(sizes, paths=("nvlink",)).plant(bad, "died").run()
    assert (found.status, reasons(found), found.blamed, found.switches) == ("error", {"NO_CULPRIT"}, [], [])


@pytest.mark.parametrize("larger_than", [2, 6])
def test_a_node_that_fails_only_in_large_groups_is_named_if_the_ranks_point_at_it(larger_than):
    how = {"when": lambda trial: len(trial.nodes) > larger_than, "hints": (Hint("gpu003"),)}
    found = on_gpus().plant("gpu003", "hung", **how).run()
    assert (found.blamed, found.unproven, found.switches) == (["gpu003"], [], [])


@pytest.mark.parametrize(("bad", "larger_than"), [("gpu004", 2), ("gpu001", 2), ("gpu004", 5)])
def test_a_rack_that_fails_while_its_pairs_pass_is_red_and_a_wrong_suspect_is_not_blamed(bad, larger_than):
    how = {"when": lambda trial: len(trial.nodes) > larger_than, "hints": (Hint("gpu003"),)}
    fabric = on_gpus().plant(bad, "hung", **how)
    found = fabric.run()
    assert (found.status, found.blamed, found.unproven) == ("fail", [], fabric.racks[0])
    assert "the ranks point at gpu003" in found.findings[0].detail


@pytest.mark.parametrize(("kind", "status"), [("wrong", "fail"), ("hung", "error"), ("slow", "pass")])
def test_a_fault_that_does_not_come_again_is_told(kind, status):
    found = on_gpus().plant("gpu003", kind, when=lambda trial: trial.round == 1).run()
    assert (found.status, found.blamed) == (status, [])
    told = "slow at first" if kind == "slow" else "it did not come again"
    assert told in " ".join([*found.notes, *map(str, found.findings)])


def test_a_fault_that_comes_and_goes_blames_no_other_node_and_ends():
    for seed in range(30):
        found = on_cpus((4, 4), seed=seed).plant("gpu003", "wrong", chance=0.6).run()
        assert found.blamed in ([], ["gpu003"])
        assert found.status == ("fail" if any(r.outcome == "wrong" for r in found.results) else "pass")


def test_a_node_that_cannot_start_is_an_error_and_the_others_go_on():
    fabric = on_cpus().plant("gpu002", "error", hints=(Hint("gpu002", detail="no PyTorch"),))
    fabric.facts["gpu006"] = NodeFacts(error="srun failed")
    found = fabric.run()
    assert (found.status, found.blamed, found.unproven) == ("error", [], ["gpu002", "gpu006"])
    assert {finding.detail for finding in found.findings} == {
        "gpu002 could not be tested: no PyTorch",
        "gpu006 could not be tested: srun failed",
    }


def test_a_path_that_cannot_run_is_an_error_and_the_other_paths_run():
    fabric = on_gpus()
    found = fabric.plant(fabric.nodes, "error", paths=("nvlink",)).run()
    assert (found.status, reasons(found), found.passed) == ("error", {"NOT_TESTED"}, [])
    assert [figure.status for figure in found.rows[0].figures] == ["error", "pass", "pass"]


@pytest.mark.parametrize(
    ("sizes", "missed"), [((1,), "gpu001 had no partner for any test"), ((3, 1), "all_reduce over NVLink")]
)
def test_a_node_without_a_partner_is_not_green(sizes, missed):
    fabric = on_gpus(sizes)
    found = fabric.run()
    assert (found.status, found.unproven) == ("error", fabric.nodes[-1:])
    assert missed in found.findings[0].detail
    assert "pass" not in [row.status for row in found.rows if row.nodes == fabric.nodes[-1:]]


def test_a_rack_whose_nics_are_all_down_is_not_green():
    fabric = on_gpus(scopes=RACKS_ALONE)
    fabric.facts |= {node: structs.replace(fabric.facts[node], nics=()) for node in fabric.racks[1]}
    found = fabric.run()
    assert (found.status, found.unproven) == ("error", fabric.racks[1])
    assert [row.status for row in found.rows] == ["pass", "error", "pass"]
    assert found.findings[0].detail.startswith("gpu[007-012]: no RDMA NIC is up")


def test_a_path_that_was_asked_for_and_runs_in_no_group_is_not_green():
    found = on_gpus(paths=("nvlink", "nics"), scopes=ABOVE_RACKS).run()
    assert (found.status, found.passed) == ("error", [])
    assert "the path nvlink runs only in a rack" in found.findings[0].detail


def test_notes_say_that_nvlink_and_its_floor_were_left_out():
    notes = on_gpus(scopes=ABOVE_RACKS, min_busbw_gbps=800).run().notes
    assert "Multi-node NVLink was not tested by itself." in notes
    assert "min_busbw_gbps = 800 holds for all_reduce over NVLink alone, which did not run." in notes


def test_a_run_that_was_stopped_passes_no_node():
    fabric = on_cpus()
    first_round = fabric.run().results[:2]
    found = conclude(fabric.options, fabric.topology, fabric.facts, first_round, Run(stopped="interrupted"))
    assert (found.status, found.passed) == ("error", [])
    assert found.findings[0].detail == "the run ended after 1 round: interrupted"


@pytest.mark.parametrize(("scopes", "run"), [(RACKS_ALONE, {"rack"}), (ABOVE_RACKS, {"whole", "search"})])
def test_only_the_scopes_asked_for_run_and_a_pod_that_is_the_whole_runs_once(scopes, run):
    found = on_cpus(scopes=scopes).run()
    assert {result.trial.scope for result in found.results} == run
    assert {(row.scope, row.status) for row in found.rows} == {(scope, "pass") for scope in scopes}
