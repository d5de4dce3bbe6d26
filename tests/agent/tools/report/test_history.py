"""Reruns, and swapped parts."""

import csv

import pytest

from agent.tools.report import exports, views
from agent.tools.report.merge import merge
from checks.readers.labels import Label
from tests.agent.tools.report.results import gpus, leave, rows, stage


def card(serial, guid):
    return [Label("RDMA card", "0000:03:00.0", serial=serial, uuid=guid)]


def every_form(root, capsys):
    table = merge([str(root)], [], 0.1)
    views.show_table(table)
    [line, *_] = csv.DictReader(exports.as_csv(table).splitlines())
    return capsys.readouterr().out, line, exports.as_html(table)


@pytest.mark.parametrize(
    ("inventories", "void"),
    [
        ([gpus("a", "b"), gpus("a", "b")], [False, False]),
        ([gpus("a", "b"), gpus("a", "c")], [True, False]),
        ([gpus("a", "b"), gpus("a", None), gpus("a", "b")], [False] * 3),
        ([gpus("a", "b"), gpus("", ""), gpus("a", "b")], [False] * 3),
        ([gpus("a", ""), gpus("", "b")], [False, False]),
        ([gpus("a", None), gpus("a", "b")], [False, False]),
        ([gpus("a", "b"), gpus("a", None), gpus("a", "c")], [True, True, False]),
        ([gpus("a", "b"), gpus("a", "b", bus=1)], [False, False]),
        ([gpus("a", "b"), gpus("c", "d", bus=1)], [True, False]),
        ([gpus("a", "b"), gpus("b", "c")], [True, False]),
        ([gpus("a", "b", None), gpus(None, "b", "c")], [False, False]),
        ([gpus("a"), gpus("b"), gpus("a")], [True, True, False]),
        ([[], gpus("a")], [False, False]),
        ([gpus("a"), [], gpus("b")], [True, True, False]),
        ([card("s1", "1:1"), card("s1", "2:2")], [False, False]),
        ([card("s1", "1:1"), card("", "1:1"), card("s1", "0000:0000")], [False] * 3),
        ([card("s1", ""), card("", "1:1")], [False, False]),
        ([card("s1", "1:1"), card("", "1:1"), card("s2", "")], [True, True, False]),
        ([card("", "1:1"), card("s2", "2:2")], [True, False]),
    ],
)
def test_only_another_part_in_a_known_parts_place_voids_earlier_runs(tmp_path, inventories, void):
    for parts in inventories:
        leave(tmp_path, "n", stage("dcgm"), parts=parts)
    assert [run.void for run in rows(tmp_path)["n"].runs] == void


def test_a_retest_of_one_stage_does_not_make_a_new_tray_green(tmp_path, capsys):
    leave(tmp_path, "n", stage("dcgm", fails="bad cell"), stage("nvme_fio", 1e9), parts=gpus("old"))
    leave(tmp_path, "n", stage("dcgm"), stage("nvme_fio", chosen=False), parts=gpus("new"))
    row = rows(tmp_path)["n"]
    assert (row.status, row.stages["nvme_fio"].void, row.stages["nvme_fio"].figures) == ("error", True, {})
    text, line, page = every_form(tmp_path, capsys)
    assert (line["void"], line["nvme_fio"], line["serials"]) == (
        "nvme_fio",
        "error",
        "GPU 0000:00:00.0 new GPU-new",
    )
    for form in (text, str(line), page):
        assert all(
            words in form for words in ("BURNIN[VOID]", "(old to new)", "before a swap: DCGM", "bad cell")
        )

    leave(tmp_path, "n", stage("dcgm"), stage("nvme_fio", 1e9), parts=gpus("new"))
    assert rows(tmp_path)["n"].status == "pass"


@pytest.mark.parametrize("later", [{"chosen": False}, {"required": False}])
def test_a_void_failure_that_was_not_retested_stays_in_sight(tmp_path, capsys, later):
    leave(tmp_path, "n", stage("dcgm", fails="bad cell"), stage("x"), parts=gpus("old"))
    leave(tmp_path, "n", stage("dcgm", **later), stage("x"), parts=gpus("new"))
    text, line, page = every_form(tmp_path, capsys)
    assert ("VOID (failed once)" in text, line["status"]) == (True, "error")
    assert all("bad cell" in form for form in (text, line["earlier_failures"], page))


def test_a_void_figure_is_not_compared(tmp_path):
    for name in ("n1", "n2", "n3"):
        leave(tmp_path, name, stage("nvme_fio", 1e9 if name == "n1" else 5e9), parts=gpus(name))
    assert rows(tmp_path)["n1"].stages["nvme_fio"].outlier
    leave(tmp_path, "n1", stage("nvme_fio", chosen=False), parts=gpus("new"))
    assert not rows(tmp_path)["n1"].stages["nvme_fio"].outlier


def test_a_pass_after_a_failure_says_so_in_every_form(tmp_path, capsys):
    leave(tmp_path, "n", stage("dcgm", fails="bad cell"), stage("x"))
    leave(tmp_path, "n", stage("dcgm"), stage("x", chosen=False))
    row = rows(tmp_path)["n"]
    assert (row.status, [cell.earlier_failures for cell in row.stages.values()]) == ("pass", [1, 0])
    assert [(run.what, run.status) for run in row.runs] == [("burn-in", "fail"), ("burn-in of dcgm", "pass")]
    text, line, page = every_form(tmp_path, capsys)
    assert ("PASS (run 2; failed once)" in text, line["dcgm"], line["status"]) == (True, "pass", "pass")
    assert all("run 2; failed once" in form and "bad cell" in form for form in (text, str(line), page))


def test_the_report_of_a_retest_has_no_line_or_column_for_each_stage_left_out(tmp_path, capsys):
    for node in range(1, 5):
        leave(tmp_path, f"n{node}", stage("dcgm"), *(stage(name, chosen=False) for name in "abc"))
    lines = every_form(tmp_path, capsys)[0].splitlines()
    assert lines[0].split() == ["node", "result", "dcgm"]
    assert (lines[6:8], len(lines)) == (["n[1-4]", "  a, b, c: BURNIN[LEFT_OUT]: left out"], 11)
