import pytest
from msgspec import structs

from agent.tools.collective.model import Gpu, Nic, NodeFacts, Options
from agent.tools.collective.published import judged_size_mib, published_gbps
from tests.simulation.fabric import OVER_NICS, TRAY, Fabric


def node(model, gpus, gbits):
    nics = tuple(Nic(f"mlx5_{rail}", rail, gbits) for rail in range(gpus))
    return NodeFacts(gpus=(Gpu("", model),) * gpus, nics=(*nics, Nic("storage", None, 800)))


GB200, H100 = node("NVIDIA GB200", 4, 400), node("NVIDIA H100 80GB HBM3", 8, 400)


def fabric(sizes, **options):
    return Fabric(
        sizes, options=Options(**{"tests": ("all_reduce",), "message_mib": 16384, **options}), noise=0.01
    )


@pytest.mark.parametrize(
    ("test", "path", "nodes", "mib", "gbps"),
    [
        ("all_reduce", "nvlink", [TRAY] * 18, 16384, 932),
        ("all_reduce", "nvlink", [GB200] * 17, 1024, 681),
        ("all_reduce", "default", [GB200] * 36, 8192, 793),
        ("all_reduce", "nvlink", [TRAY] * 18, 8192, None),
        ("all_reduce", "nvlink", [TRAY] * 2, 16384, None),
        ("all_to_all", "nvlink", [TRAY] * 18, 16384, None),
        ("all_reduce", "default", [node("NVIDIA GB200", 4, 200)] * 36, 8192, None),
        ("all_reduce", "nics", [H100] * 288, 8192, None),
        ("all_reduce", "nics", [H100] * 8, 256, None),
        ("all_reduce", "nics", [NodeFacts()] * 8, 8192, None),
        ("all_reduce", "rails", [H100] * 8, 8192, 48),
    ],
)
def test_a_figure_holds_only_for_its_path_size_and_hardware(test, path, nodes, mib, gbps):
    assert published_gbps(test, path, nodes, mib) == gbps


@pytest.mark.parametrize(
    ("test", "nodes", "mib", "measured"),
    [
        ("all_reduce", [H100] * 8, 8192, 387),
        ("all_reduce", [H100] * 8, 1024, 366),
        ("all_reduce", [node("NVIDIA GB300", 4, 400)] * 18, 16384, 200),
        ("all_to_all", [TRAY] * 16, 16384, 95),
    ],
)
def test_what_the_nics_should_carry_agrees_with_published_runs(test, nodes, mib, measured):
    assert published_gbps(test, "nics", nodes, mib) == pytest.approx(measured, rel=0.07)


def test_the_size_to_judge_at():
    assert [judged_size_mib([each]) for each in (TRAY, H100, NodeFacts())] == [16384, 8192, None]


def test_racks_that_are_all_slow_are_not_green_and_no_node_is_blamed():
    racks = fabric((18, 18), paths=("nvlink",))
    found = racks.plant(racks.nodes, "slow", speed=0.7).run()
    assert (found.status, found.blamed, found.switches) == ("warn", [], [])
    assert [row.status for row in found.rows[:2]] == ["warn", "warn"]
    assert "of the published 932" in found.findings[0].detail


def test_without_a_figure_a_note_says_so_and_where_there_is_one():
    assert "message_mib = 16384" in fabric((18,), message_mib=256).run().notes[-1]


def test_the_floor_fails_a_group_on_its_own_path_alone():
    found = fabric((4, 4), min_busbw_gbps=1000).run()
    assert (found.status, found.blamed) == ("fail", [])
    assert [figure.status for figure in found.rows[0].figures] == ["fail", "pass", "pass"]
    assert fabric((4, 4), min_busbw_gbps=800).run().status == "pass"


@pytest.mark.parametrize("size", [3, 4, 5, 18])
def test_a_slow_node_is_found_in_a_rack_that_has_nothing_to_be_compared_with(size):
    for at in (0, 1, size - 1):
        rack = fabric((size,), message_mib=256)
        assert rack.plant(rack.nodes[at], "slow").run().blamed == [rack.nodes[at]]


def test_a_slow_node_is_found_behind_one_that_dies():
    rack = Fabric((5,), options=Options(backend="gloo"), noise=0.01)
    assert rack.plant("gpu004", "slow", speed=0.1).plant("gpu001", "died").run().blamed == [
        "gpu001",
        "gpu004",
    ]


def test_a_rail_that_is_slow_on_all_nodes_stands_out_from_the_other_rails():
    racks = fabric((4, 4), message_mib=256)
    found = racks.plant(racks.nodes, "slow", paths=OVER_NICS, rail=1).run()
    assert (found.status, found.blamed) == ("warn", [])
    assert "on rail 1" in found.findings[0].detail


def test_racks_of_older_gpus_are_not_slow():
    racks = fabric((4, 4, 4), message_mib=256, scopes=("rack",))
    for name in racks.racks[0]:
        racks.facts[name] = structs.replace(racks.facts[name], gpus=GB200.gpus)
    assert racks.plant(racks.racks[0], "slow").run().status == "pass"


def test_beside_a_load_nothing_is_held_against_published_figures_or_run_twice():
    rack = fabric((18,), paths=("nics",), beside_load=True)
    found = rack.plant(rack.nodes, "slow").run()
    assert (found.status, found.rounds) == ("pass", 1)


def test_one_lucky_run_does_not_make_the_other_racks_slow():
    racks = fabric((4, 4), paths=("nics",), message_mib=256)
    found = racks.plant(racks.racks[0], "slow", speed=1.4, when=lambda trial: trial.round == 1).run()
    assert found.status == "pass"
    assert "all_reduce over the NICs in leaf2 was slow at first, but not again." in found.notes


def test_nodes_with_little_bandwidth_for_each_gpu_get_a_message_that_cannot_look_like_a_hang():
    assert judged_size_mib([structs.replace(H100, nics=(Nic("mlx5_0", 0, 100),))]) == 512


@pytest.mark.parametrize("sizes", [(3, 3), (18,)])
def test_on_a_busy_fabric_scatter_blames_nobody_and_a_slow_node_is_still_named(sizes):
    def busy(seed):
        return Fabric(sizes, options=Options(tests=("all_reduce",)), noise=0.15, seed=seed)

    assert {busy(seed).run().status for seed in range(10)} <= {"pass", "warn"}
    assert busy(0).plant("gpu002", "slow", speed=0.4).run().blamed == ["gpu002"]
