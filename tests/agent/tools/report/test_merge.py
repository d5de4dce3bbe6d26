import csv
import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.engine.results import Result
from agent.tools.burnin.plan import Stage
from agent.tools.burnin.results import CheckRun, Measurement, conclude
from agent.tools.report import exports
from agent.tools.report.merge import merge
from tests.agent.tools.report.results import leave, stage


def outliers(root, tolerance=0.1):
    rows = merge([str(root)], [], tolerance).nodes
    return [row.node for row in rows if any(cell.outlier for cell in row.stages.values())]


@pytest.mark.parametrize(
    ("rates", "marked"),
    [
        ([100, 101, 50], ["n2"]),
        ([100, 50], []),
        ([100, 100, 100, 93], []),
        ([100, 100, 100, 200], []),
        ([100, 60, 140, 80, 120], []),
        ([100, 99, 101, 100, 100, 70, 50], ["n5", "n6"]),
    ],
)
def test_an_outlier_is_slower_than_both_the_tolerance_and_the_spread_allow(tmp_path, rates, marked):
    for index, rate in enumerate(rates):
        leave(tmp_path, f"n{index}", stage("nvme_fio", 1000e6, rate * 1e6))
    assert outliers(tmp_path) == marked
    assert outliers(tmp_path, tolerance=0.6) == []


def test_a_site_workloads_figure_is_an_outlier_in_either_direction(tmp_path):
    for index, seconds in enumerate([10, 10, 10, 20, 5]):
        leave(tmp_path, f"n{index}", stage("training", seconds, metric="step_seconds"))
    assert outliers(tmp_path) == ["n3", "n4"]


def test_a_node_to_which_the_others_stage_does_not_apply_is_marked(tmp_path):
    for index in range(3):
        leave(tmp_path, f"n{index}", stage("dcgm", required=index != 1))
    assert outliers(tmp_path) == ["n1"]


def test_a_retest_replaces_only_the_stages_that_it_ran(tmp_path):
    leave(tmp_path, "n", stage("dcgm", fails="bad"), stage("nvme_fio", fails="bad"), stage("x", chosen=False))
    leave(tmp_path, "n", stage("dcgm"), stage("nvme_fio", chosen=False), stage("x"))
    [row] = merge([str(tmp_path)], [], 0.1).nodes
    assert [cell.status for cell in row.stages.values()] == ["pass", "fail", "pass"]


@pytest.mark.parametrize(
    ("earlier", "later", "counts"),
    [
        ({}, {"required": False}, "skip"),
        ({"fails": "bad"}, {"required": False}, "fail"),
        ({}, {"required": False, "chosen": False}, "pass"),
        ({"required": False}, {"chosen": False}, "warn"),
    ],
)
def test_a_stage_that_has_begun_or_ceased_to_apply_hides_nothing(tmp_path, earlier, later, counts):
    leave(tmp_path, "n", stage("dcgm", **earlier))
    leave(tmp_path, "n", stage("dcgm", **later))
    assert merge([str(tmp_path)], [], 0.1).nodes[0].stages["dcgm"].status == counts


def test_a_folder_that_cannot_be_read_is_an_error_beside_the_older_results(tmp_path, monkeypatch):
    def listdir(path, real=os.listdir):  # a mode would not stop root
        if path.endswith(("closed", "lost+found")):
            raise PermissionError(errno.EACCES, "Permission denied")
        return real(path)

    leave(tmp_path, "n", stage("dcgm"))
    (tmp_path / "n.log").touch()
    (tmp_path / "a/b/closed").mkdir(parents=True)
    (tmp_path / "lost+found").mkdir()
    (tmp_path / "retest").symlink_to("unmounted/burnin-7")
    monkeypatch.setattr(os, "listdir", listdir)
    table = merge([str(tmp_path)], [], 0.1)
    assert table.status == "error"
    assert {row.node: [finding.detail for finding in row.findings] for row in table.nodes} == {
        "closed": [f"cannot read {tmp_path}/a/b/closed: Permission denied"],
        "n": [],
        "retest": [f"cannot read {tmp_path}/retest: No such file or directory"],
    }


@given(st.integers(0, 600), st.integers(1, 30), st.binary(max_size=4))
def test_a_damaged_result_is_a_row_and_never_a_crash(tmp_path_factory, at, cut, filler):
    root = tmp_path_factory.mktemp("damaged")
    file = leave(root, "n1", stage("dcgm", 1.0, fails="bad")) / "burnin.json"
    content = file.read_bytes()
    file.write_bytes(content[:at] + filler + content[at + cut :])
    table = merge([str(root)], [], 0.1)
    assert (table.status in ("fail", "error"), "<table>" in exports.as_html(table)) == (True, True)


@pytest.mark.slow
def test_the_table_goes_to_the_terminal_a_page_and_a_spreadsheet(node, tmp_path):
    for name, rate, fails in [("gpu10", 6e9, "<script>\x1b"), ("gpu2", 3e9, ""), ("gpu1", 6e9, "")]:
        leave(tmp_path, name, stage("dcgm", fails=fails), stage("nvme_fio", rate))
    (leave(tmp_path, "gpu3") / "burnin.json").write_text("{")
    page, sheet = tmp_path / "page.html", tmp_path / "sheet.csv"
    done = node.healthctl("report", tmp_path, "--expect", "gpu1,=gpu4", "--html", page, "--csv", sheet)
    assert done.returncode == 2
    assert [line.split() for line in done.stdout.splitlines()[:6]] == [
        ["node", "result", "dcgm", "nvme_fio"],
        ["=gpu4", "ERROR", "-", "-"],
        ["gpu1", "PASS", "PASS", "PASS"],
        ["gpu2", "WARN", "PASS", "WARN*"],
        ["gpu3", "ERROR", "-", "-"],
        ["gpu10", "FAIL", "FAIL", "PASS"],
    ]
    assert "slowest drive's reads: 3000 MB/s, 50% below the median of 3 nodes, 6000" in done.stdout
    assert ("-> Call the vendor." in done.stdout, "\x1b" in done.stdout) == (True, False)
    assert ("&lt;script&gt;" in page.read_text(), "<script>" in page.read_text()) == (True, False)
    rows = {row["node"]: row for row in csv.DictReader(sheet.read_text().splitlines())}
    assert rows["'=gpu4"]["findings"] == "BURNIN[NO_REPORT]: =gpu4 left no result"
    assert (rows["gpu2"]["outliers"], rows["gpu2"]["nvme_fio:nvme_fio_read_bytes_per_second"]) == (
        "nvme_fio",
        "3000000000.0",
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_result_that_was_saved_again_reads_the_same(tmp_path, encoding):
    file = leave(tmp_path, "n1", stage("nvme_fio", 1e9)) / "burnin.json"
    clean = merge([str(tmp_path)], [], 0.1)
    file.write_text(file.read_text(), encoding)
    assert merge([str(tmp_path)], [], 0.1) == clean


@pytest.mark.parametrize(("folder", "words"), [(".", "there is no burnin.json"), ("none", "No such file")])
def test_no_results_are_an_error(node, tmp_path, folder, words):
    done = node.healthctl("report", tmp_path / folder)
    assert (done.returncode, words in done.stderr) == (3, True)


def computed(*digests, tflops=700, setup="H100, cuBLAS 12.9.3"):
    measured = [
        each
        for index, digest in enumerate(digests)
        for labels in [{"gpu": f"g{index}", "type": "bf16"}]
        for each in (
            Measurement("compute_digest", {**labels, "setup": setup}, digest),
            Measurement("compute_operations_per_second", labels, (700 if index else tflops) * 1e12),
        )
    ]
    runs = [CheckRun(1, Result("compute", "compute", "pass", None, 1.0, []), measured)]
    return conclude(Stage("compute", ["its check"], False, if_possible=True), runs, 1, "")


@pytest.mark.parametrize(
    ("nodes", "marked"),
    [
        ([(1, 1), (1, 1), (1, 1)], []),
        ([(1, 1), (2, 2), (1, 1)], ["n1"]),
        ([(1, 1), (1, 2)], ["n1"]),
        ([(1, 1), (2, 2)], ["n0", "n1"]),
        ([(1, 2)], []),
    ],
)
def test_a_node_whose_digests_are_not_the_majoritys_is_marked(tmp_path, nodes, marked):
    for index, digests in enumerate(nodes):
        leave(tmp_path, f"n{index}", computed(*digests))
    leave(tmp_path, "newer", computed(7, 7, setup="H100, cuBLAS 13.1.0"))
    assert outliers(tmp_path) == marked


def test_computes_outliers_name_the_gpu_and_the_type_and_outlast_a_retest_of_another_stage(tmp_path):
    for index, result in enumerate([computed(1, 1), computed(1, 1), computed(1, 0xAB, tflops=350)]):
        leave(tmp_path, f"n{index}", result)
    leave(tmp_path, "n2", stage("compute", required=False, chosen=False))
    assert [f.detail for f in merge([str(tmp_path)], [], 0.1).nodes[2].stages["compute"].findings] == [
        "digest 0000000000ab on g1, but 3 of 3 nodes have 000000000001 (type bf16; setup H100, cuBLAS 12.9.3)",
        "speed (bf16): 350 TFLOPS, 50% below the median of 3 nodes, 700",
    ]
