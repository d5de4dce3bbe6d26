"""Racks and pods, from an acceptance's folder and from saved collectives."""

import csv
import json

import msgspec
import pytest

from agent.clock import iso
from agent.errors import UsageError
from agent.reasons import DRAINED, LEFT_OUT
from agent.text import span
from agent.tools.burnin.groups import Figure
from agent.tools.burnin.results import Inventory
from agent.tools.collective.model import Gpu, NodeFacts, Options, Run
from agent.tools.report import exports
from agent.tools.report.merge import merge
from tests.agent.tools.report.results import CLOCK, gpus, leave, leave_acceptance, leave_group, rows, stage
from tests.simulation.fabric import OVER_NICS, Fabric

RACKS = {"rack1": ["n1", "n2", "n3"], "rack2": ["n4", "n5"]}


@pytest.fixture
def accepted(tmp_path):
    leave_acceptance(tmp_path, RACKS)
    for number in range(1, 6):
        leave(tmp_path, f"n{number}", stage("dcgm"), parts=gpus(f"s{number}"))
    return tmp_path


def save(root, fabric, encoding="utf-8"):
    when = next(CLOCK)
    conclusion = msgspec.structs.replace(
        fabric.run(), run=Run(started_at=iso(when), finished_at=iso(when + 1))
    )
    (file := root / f"{when}.json").write_text(msgspec.json.encode(conclusion).decode(), encoding)
    return file


def not_green(root):
    return {name: row.status for name, row in rows(root).items() if row.status != "pass"}


def test_a_blamed_node_stays_red_while_its_rack_goes_on_without_it(accepted):
    leave_group(accepted, "soak", "rack1", RACKS["rack1"], "fail", blames=["n2"])
    leave_group(accepted, "soak", "rack1", ["n1", "n3"])
    assert not_green(accepted) == {"n2": "fail", "rack1": "fail", "pod1": "fail"}
    cell = rows(accepted)["rack1"].stages["soak"]
    assert (cell.status, cell.note) == ("pass", "run 2; failed once; 2 of 3 nodes")

    leave_group(accepted, "soak", "rack1", RACKS["rack1"], "error")
    assert rows(accepted)["n2"].status == "fail"
    leave_group(accepted, "soak", "rack1", RACKS["rack1"])
    assert (not_green(accepted), rows(accepted)["n2"].stages["soak"].note) == ({}, "run 2; failed once")


def test_a_failure_that_names_no_node_is_not_lifted_by_a_smaller_run(accepted):
    leave_group(accepted, "soak", "rack1", RACKS["rack1"], "fail")
    leave_group(accepted, "soak", "rack1", ["n1", "n2"])
    assert (not_green(accepted), merge([str(accepted)], [], 0.1).status) == ({"rack1": "fail"}, "fail")


def test_a_test_that_did_not_end_is_not_green_and_one_that_skipped_is_not_covered(accepted):
    leave_group(accepted, "soak", "rack1", RACKS["rack1"], finished_at=None)
    leave_group(accepted, "nvloom", "rack2", RACKS["rack2"], "skip")
    assert (not_green(accepted), merge([str(accepted)], [], 0.1).not_covered) == (
        {"rack1": "error"},
        ["nvloom"],
    )


def test_a_swap_voids_the_tests_that_the_node_took_part_in(accepted):
    for name, nodes in RACKS.items():
        leave_group(accepted, "soak", name, nodes)
    leave(accepted, "n4", stage("dcgm"), parts=gpus("new"))
    assert [name for name, row in rows(accepted).items() if any(c.void for c in row.stages.values())] == [
        "n4",
        "rack2",
    ]


def test_an_acceptance_expects_its_nodes_and_says_what_holds_them_up(tmp_path):
    leave_acceptance(tmp_path, RACKS, {"n1": [DRAINED("n1", "fans")]})
    assert [[f.reason for f in rows(tmp_path)[name].findings] for name in ("n1", "n2")] == [
        ["DRAINED"],
        ["NO_REPORT"],
    ]


def test_one_rack_is_shown_alone_but_compared_with_all(tmp_path):
    (tmp_path / "topology.conf").write_text(
        "SwitchName=a Nodes=n[1-3]\nSwitchName=b Nodes=n4\nSwitchName=top Switches=a,b"
    )
    for name, rate in [("n1", 5e9), ("n2", 5e9), ("n3", 5e9), ("n4", 1e9)]:
        leave(tmp_path, name, stage("nvme_fio", rate))
    assert {name: row.status for name, row in rows(tmp_path, racks=["b"]).items()} == dict.fromkeys(
        ["n4", "rack b", "pod top"], "warn"
    )
    assert merge([str(tmp_path)], [], 0.1, racks=["a"]).status == "pass"
    with pytest.raises(UsageError, match="there is no rack c"):
        rows(tmp_path, racks=["c"])


def test_with_no_topology_trays_are_in_the_rack_that_their_gpus_name(tmp_path):
    for name, chassis in [("n1", "181"), ("n2", "181"), ("n3", "")]:
        leave(tmp_path, name, stage("dcgm"), parts=gpus(name, chassis=chassis))
    assert [rows(tmp_path)[name].rack for name in ("n1", "n2", "n3")] == ["181", "181", ""]


def test_racks_of_one_name_from_separate_allocations_are_kept_apart(tmp_path):
    leave_group(tmp_path, "soak", "clique1", ["n1", "n2"], "fail")
    leave_group(tmp_path, "soak", "clique1", ["n3", "n4"])
    assert [(g.name, g.status) for g in merge([str(tmp_path)], [], 0.1).groups] == [
        ("clique1 (n[1-2])", "fail"),
        ("clique1 (n[3-4])", "pass"),
    ]


def test_the_spreadsheet_has_the_groups_after_the_nodes(accepted):
    assert len(exports.as_csv(merge([str(accepted)], [], 0.1)).splitlines()) == 1 + 5  # none, with no test
    leave_group(accepted, "soak", "rack2", RACKS["rack2"], figures=[Figure("busbw", 95.5, "GB/s")])
    lines = list(csv.DictReader(exports.as_csv(merge([str(accepted)], [], 0.1)).splitlines()))
    assert [
        (line["node"], line["kind"], line["rack"], line["nodes"], line["soak:busbw (GB/s)"])
        for line in lines[4:]
    ] == [
        ("n5", "node", "rack2", "", ""),
        ("rack1", "rack", "rack1", "n[1-3]", ""),
        ("rack2", "rack", "rack2", "n[4-5]", "95.5"),
        ("pod1", "pod", "", "n[1-5]", ""),
    ]


def test_a_collectives_blame_stands_until_that_test_passes(tmp_path):
    save(
        tmp_path, Fabric(sizes=(3, 3)).plant("gpu002", "wrong", when=lambda trial: trial.test == "all_to_all")
    )
    assert {name for name, status in not_green(tmp_path).items() if name.startswith("gpu")} == {"gpu002"}
    assert (rows(tmp_path)["rack leaf1"].status, rows(tmp_path)["rack leaf2"].status) == ("fail", "pass")
    save(tmp_path, Fabric(sizes=(3, 3), options=Options(message_mib=16384, tests=("all_reduce",))))
    assert not_green(tmp_path)["gpu002"] == "fail"
    save(tmp_path, Fabric(sizes=(3, 3)), "utf-16")
    assert (not_green(tmp_path), rows(tmp_path)["gpu002"].stages["collective"].note) == (
        {},
        "run 2; failed once",
    )


@pytest.mark.parametrize("fault", ["switch", "all", "unstarted", "alone"])
def test_the_report_of_a_collective_has_its_status_and_passes_no_other_node(tmp_path, fault):
    fabric = Fabric(sizes=(1,) if fault == "alone" else (4, 4, 4))
    if fault == "switch":
        fabric.plant(fabric.racks[1], "hung", paths=OVER_NICS, uplink=True)
    elif fault == "all":
        fabric.plant(fabric.nodes, "died")
    elif fault == "unstarted":
        fabric.facts["gpu003"] = NodeFacts(error="no NCCL")
    said = json.loads(save(tmp_path, fabric).read_text())
    table = merge([str(tmp_path)], [], 0.1)
    assert table.status == said["status"] != "pass"
    assert [row.node for row in table.nodes if row.status == "pass"] == said["passed"]
    assert all(finding["detail"] in exports.as_csv(table) for finding in said["findings"])


def test_a_new_gpu_that_only_a_collective_saw_voids_the_burn_in(tmp_path):
    fabric = Fabric(sizes=(2,))
    for name, serial in [("gpu001", "a"), ("gpu002", "new")]:
        leave(tmp_path, name, stage("dcgm"), parts=gpus("a"))
        fabric.facts[name] = NodeFacts(gpus=(Gpu("0000:00:00.0", serial=serial),))
    save(tmp_path, fabric)
    assert [rows(tmp_path)[name].stages["dcgm"].void for name in fabric.nodes] == [False, True]


def test_a_collective_that_left_no_output_is_an_error_until_one_does(tmp_path):
    fabric = Fabric(sizes=(2,))
    leave_group(tmp_path, "collective", "all", fabric.nodes, "error", kind="all")
    assert not_green(tmp_path)["all"] == "error"
    save(tmp_path, fabric)
    assert not_green(tmp_path) == {}


def test_a_damaged_collective_is_an_error_and_other_json_is_passed_over(tmp_path):
    file = save(tmp_path, Fabric(sizes=(2,)))
    (tmp_path / "report.json").write_bytes(msgspec.json.encode(merge([str(file)], [], 0.1)))
    (tmp_path / "cut.json").write_bytes(file.read_bytes()[:200])
    (tmp_path / "collective.json").touch()
    assert not_green(tmp_path) == {"collective.json": "error", "cut.json": "error"}


def test_an_accepted_node_is_not_green_without_its_burn_in_or_one_of_its_tests(tmp_path):
    leave_acceptance(tmp_path, {"rack1": ["n1", "n2", "n3"]}, tests=["soak", "training"])
    leave_group(tmp_path, "soak", "rack1", ["n1", "n2", "n3"])
    leave_group(tmp_path, "training", "rack1", ["n1", "n2"])
    assert not_green(tmp_path).keys() >= {"n1", "n2", "n3"}
    for node in ("n1", "n3"):
        leave(tmp_path, node, stage("dcgm"))
    assert [[f.detail for f in rows(tmp_path)[node].findings] for node in ("n1", "n2", "n3")] == [
        [],
        ["n2 left no result"],
        ["n3 has no result of training"],
    ]


def test_an_acceptance_is_read_whole_from_a_folder_above_it(tmp_path):
    (job := tmp_path / "week1/accept-n1/jobs/0001-burnin-n1").mkdir(parents=True)
    leave_acceptance(job.parents[1], {"rack1": ["n1"]})
    leave(job, "n1", stage("dcgm", fails="bad cell"))
    assert rows(tmp_path)["n1"].status == "fail"


def test_a_new_gpu_that_only_the_soak_saw_voids_the_burn_in(accepted):
    leave_group(accepted, "soak", "rack2", RACKS["rack2"], inventories={"n4": Inventory(gpus("new"))})
    cells = rows(accepted)["n4"].stages
    assert (cells["dcgm"].void, cells["soak"].status) == (True, "pass")
    assert "--rerun n4" in exports.as_html(merge([str(accepted)], [], 0.1))


def test_the_phases_that_an_acceptance_skipped_are_named_with_the_way_to_run_them(tmp_path):
    note = LEFT_OUT("n1", "--skip left out soak", action="Run it without --skip.")
    leave_acceptance(tmp_path, {"rack1": ["n1"]}, {"n1": [note]})
    page = exports.as_html(merge([str(tmp_path)], [], 0.1))
    assert (note.detail in page, note.action in page) == (True, True)


def test_a_soak_that_took_several_jobs_shows_each_nodes_whole_time(accepted):
    leave_group(accepted, "soak", "rack1", RACKS["rack1"], "fail", blames=["n2"], soaked_seconds=47 * 3600)
    leave_group(accepted, "soak", "rack1", ["n1", "n3"], soaked_seconds=3600)
    assert [rows(accepted)[node].stages["soak"].readable for node in ("n1", "n2")] == [
        {"soaked": span(48 * 3600)},
        {"soaked": span(47 * 3600)},
    ]


@pytest.mark.parametrize("unstarted", [1, 2, 3, 6])
def test_a_collective_whose_ranks_could_not_start_is_replaced_by_one_that_ran(tmp_path, unstarted):
    broken = Fabric(sizes=(3, 3))
    broken.facts |= dict.fromkeys(broken.nodes[:unstarted], NodeFacts(error="no NCCL"))
    save(tmp_path, broken)
    assert not_green(tmp_path)["gpu001"] == "error"
    save(tmp_path, Fabric(sizes=(3, 3)))
    assert not_green(tmp_path) == {}


def test_a_node_that_a_later_collective_did_not_have_stays_unproven(tmp_path):
    broken = Fabric(sizes=(3,))
    broken.facts = dict.fromkeys(broken.nodes, NodeFacts(error="no NCCL"))
    save(tmp_path, broken)
    save(tmp_path, Fabric(sizes=(2,)))
    assert [name for name in not_green(tmp_path) if name.startswith("gpu")] == ["gpu003"]


def test_a_file_that_cannot_be_read_may_be_about_any_rack(accepted):
    (accepted / "collective.json").touch()
    assert merge([str(accepted)], [], 0.1, racks=["rack1"]).status == "error"
