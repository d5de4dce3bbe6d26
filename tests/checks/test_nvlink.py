import pytest

from checks import Clear, Paths
from checks.nvlink import CHECK
from checks.nvlink.board import inspect_board
from checks.readers.nvml import Board, Fabric, Failure
from checks.testing import Bench
from tests.checks.gpu_readings import at, board, found, gpu, hung, links


def rack(mask=0x1AA, summary=1):
    return Fabric(3, 0, "ab" * 16, 2, mask, summary)


def test_a_gpu_with_fewer_links_than_its_peers_fails_and_names_them():
    verdict = Bench(CHECK).judge(board({2: gpu(2, links=links(4, 5))}))
    assert found(verdict) == [("fail", "LINK_DOWN", at(2))]
    assert "has 16 of 18 links up; down: 4, 5 (" in verdict.findings[0].detail


def test_bridged_cards_that_use_some_of_their_links_pass():
    bridged = board(links=links(*range(12, 18)), fabric=None)
    assert Bench(CHECK).judge(bridged).status == "pass"
    assert Bench(CHECK, expected_links=12).judge(bridged).status == "pass"
    assert len(Bench(CHECK, expected_links=18).judge(bridged).findings) == 4


def test_another_model_is_no_peer():
    assert Bench(CHECK).judge(board({3: gpu(3, name="NVIDIA L4", links={}, fabric=None)})).status == "pass"


def test_links_that_all_gpus_had_before_a_reboot_are_missed_until_cleared():
    bench, short = Bench(CHECK), board(links=links(0, 1))
    bench.judge(board())
    bench.reboot()
    assert found(bench.judge(short)) == [("fail", "LINK_DOWN", at(number)) for number in range(4)]
    assert bench.judge(short, clears=[Clear()]).status == "pass"
    assert bench.judge(board({1: gpu(1, links=links(0, 1))}), clears=[Clear()]).status == "fail"


def test_a_racks_dead_switch_is_shared_and_asks_for_no_reboot():
    verdict = Bench(CHECK, expected_links=18).judge(board(links=links(0, 1), fabric=rack()))
    assert {(f.status, f.scope, f.repair) for f in verdict.findings} == {("fail", "shared", "none")}


def test_no_link_up_at_all_points_to_the_fabric_manager():
    verdict = Bench(CHECK, expected_links=18).judge(board(links=links(*range(18)), fabric=None))
    assert {(f.status, f.repair, "fabricmanager" in f.action) for f in verdict.findings} == {
        ("fail", "none", True)
    }


def test_mig_switches_links_off_without_fault():
    off = {"mig": True, "links": links(*range(18)), "fabric": None}
    verdict = Bench(CHECK, expected_links=18).judge(board({0: gpu(0, **off)}))
    assert verdict.status == "pass"
    assert "links (MIG) on 1 GPU" in verdict.summary
    bridged_to_it = gpu(1, **off | {"mig": False})
    assert Bench(CHECK).judge(board({0: gpu(0, **off), 1: bridged_to_it}, fabric=None)).status == "pass"
    assert Bench(CHECK, named=True).judge(board(**off)).status == "skip"
    unregistered = gpu(0, **off | {"fabric": Fabric(1, 0, "", 0, 0, 0)})
    assert Bench(CHECK).judge(board({0: unregistered})).status == "pass"


@pytest.mark.parametrize(
    ("fabric", "status", "reason"),
    [
        (Fabric(1), "fail", "FABRIC_NOT_READY"),
        (Fabric(2), "fail", "FABRIC_NOT_READY"),
        (Fabric(3, 999), "fail", "FABRIC_FAILED"),
        (rack(summary=2), "fail", "FABRIC_UNHEALTHY"),
        (rack(0x19A), "fail", "FABRIC_UNHEALTHY"),
        (rack(0x16A), "fail", "FABRIC_UNHEALTHY"),
        (rack(0x4AA), "fail", "FABRIC_UNHEALTHY"),
        (rack(0xFAA), "fail", "FABRIC_UNHEALTHY"),
        (rack(0x21AA), "fail", "FABRIC_UNHEALTHY"),
        (rack(0x1A9), "fail", "BANDWIDTH_DEGRADED"),
        (rack(summary=3), "fail", "BANDWIDTH_DEGRADED"),
        (rack(0x1A6), "warn", "FABRIC_RECOVERING"),
        (rack(0x91AA), "warn", "FABRIC_RECOVERING"),
    ],
)
def test_one_gpus_fabric(fabric, status, reason):
    verdict = Bench(CHECK).judge(board({1: gpu(1, fabric=fabric)}, fabric=rack(0x51AA)))
    assert found(verdict) == [(status, reason, at(1))]


def test_a_tray_that_no_longer_has_its_racks_fabric_fails_until_cleared():
    bench, detached = Bench(CHECK), board(fabric=None)
    bench.judge(board(fabric=rack()))
    bench.reboot()
    assert found(bench.judge(detached)) == [("fail", "FABRIC_NOT_READY", at(number)) for number in range(4)]
    assert bench.judge(board(fabric=None, mig=True)).status == "pass"
    assert bench.judge(board(fabric=None, failures={"fabric": Failure(999, "?")})).status == "error"
    assert bench.judge(board({0: hung(value=gpu(0, fabric=None).value)}, fabric=rack())).status == "error"
    assert bench.judge(detached).status == "fail"
    assert bench.judge(detached, clears=[Clear()]).status == bench.judge(detached).status == "pass"


def test_bandwidth_that_all_gpus_lack_is_a_shared_warning():
    verdict = Bench(CHECK).judge(board(fabric=rack(0x1A9, 3)))
    assert {(finding.status, finding.scope) for finding in verdict.findings} == {("warn", "shared")}


def test_links_that_cannot_be_read_are_not_down():
    unread = gpu(1, links=None, failures={"links": Failure(999, "Unknown Error")})
    verdict = Bench(CHECK, expected_links=18).judge(board({0: hung(600), 1: unread}))
    assert found(verdict) == [("error", "TIMEOUT", at(0)), ("error", "NO_RESULT", at(1))]


def test_without_nvlink_it_skips_unless_named():
    plain = board(links={}, fabric=None)
    assert Bench(CHECK).judge({}).status == "skip"
    assert Bench(CHECK).judge(plain).status == "skip"
    assert Bench(CHECK, expected_links=0).judge(plain).status == "skip"
    assert Bench(CHECK, ignore=list(plain)).judge(plain).status == "skip"
    assert found(Bench(CHECK, named=True).judge(plain)) == [("fail", "NO_NVLINK", "")]


@pytest.mark.parametrize(
    ("each_boot", "expected"),
    [
        (board({1: gpu(1, links=links(7))}), [("fail", "REPEAT_OFFENDER", at(1))]),
        (board({1: gpu(1, links=links(7), fabric=Fabric(2))}), []),
        (board(links=links(7)), []),
    ],
    ids=["one link", "still training", "a switch"],
)
def test_only_a_gpus_own_dead_link_makes_an_offender(each_boot, expected):
    bench = Bench(CHECK, expected_links=18)
    for _ in range(3):
        assert bench.judge(each_boot).status == "fail"
        bench.reboot()
    assert found(bench.judge(board())) == expected


@pytest.mark.parametrize(
    ("name", "counts", "most"),
    [
        ("Tesla V100-SXM2-16GB", (4, 4, 5, 5), 6),
        ("NVIDIA A100", (12, 12, 0), 12),
        ("NVIDIA A100 80GB PCIe", (12,) * 6 + (0, 0), 12),
        ("NVIDIA H100 NVL", (0,) * 8, 18),
    ],
)
def test_direct_links_are_compared_only_with_their_own_history(name, counts, most):
    def node(counts):
        each = {
            n: gpu(n, name=name, fabric=None, links=links(*range(up, most), count=most))
            for n, up in enumerate(counts)
        }
        return board(each, count=0)

    bench = Bench(CHECK)
    assert bench.judge(node(counts)).findings == []
    assert found(bench.judge(node((0, *counts[1:])))) == [("fail", "LINK_DOWN", at(0))] * bool(counts[0])


@pytest.mark.parametrize(
    "sign",
    [{"fabric": Fabric(3)}, {"board": Board(True, True)}, {"linked_to": "switch"}, {"count": 8}],
    ids=str,
)
def test_any_sign_of_switches_holds_a_gpu_to_its_peers_and_to_some_link(sign):
    switched = {"fabric": None} | sign
    short = gpu(1, **{key: value for key, value in switched.items() if key != "count"}, links=links(3))
    assert found(Bench(CHECK).judge(board({1: short}, **switched))) == [("fail", "LINK_DOWN", at(1))]
    dead = board(**switched, links=links(*range(18)))
    assert {(f.status, f.repair) for f in Bench(CHECK).judge(dead).findings} == {("fail", "none")}
    assert Bench(CHECK, expected_links=0).judge(dead).findings == []


def test_registered_gpus_that_list_no_link_fail_but_for_a_lone_one_in_a_virtual_machine():
    assert "has no link up" in Bench(CHECK).judge(board(links={})).findings[0].detail
    assert Bench(CHECK).judge(board(count=1, links=links(*range(18)))).status == "pass"


@pytest.mark.parametrize(
    ("machine", "settings", "status"),
    [
        ({"name": "NVIDIA GB200"}, {}, "fail"),
        ({"name": "NVIDIA GB300", "links": {}}, {}, "fail"),
        ({"name": "NVIDIA Graphics Device", "c2c": True, "linked_to": "switch"}, {}, "fail"),
        ({"name": "NVIDIA Graphics Device", "links": {}}, {"require_fabric": True}, "fail"),
        ({"name": "NVIDIA GB200"}, {"require_fabric": False}, "pass"),
        ({"name": "NVIDIA GB200", "linked_to": "gpu"}, {}, "pass"),
        ({"name": "NVIDIA GB300", "count": 1, "links": {}}, {}, "skip"),
        ({"name": "NVIDIA GH200 120GB", "c2c": True}, {}, "pass"),
    ],
)
def test_a_tray_that_is_first_seen_with_no_fabric(machine, settings, status):
    verdict = Bench(CHECK, **settings).judge(board(fabric=None, **machine))
    assert verdict.status == status
    assert {finding.reason for finding in verdict.findings} <= {"FABRIC_NOT_READY"}


def test_a_fabric_manager_is_needed_where_the_switches_are_this_hosts_or_it_ran_before():
    stopped = [("fail", "MANAGER_STOPPED", "nvidia-fabricmanager")]
    assert found(Bench(CHECK).judge(board(board=Board(True, False)))) == stopped
    assert Bench(CHECK).judge(board(board=Board(True, False), mig=True)).status == "pass"
    assert "not checked: fabric manager" in Bench(CHECK).judge(board(board=Board(True, None))).summary
    bench, guest = Bench(CHECK), board(board=Board(False, False))
    assert bench.judge(guest).status == bench.judge(board(board=Board(False, True))).status == "pass"
    assert found(bench.judge(guest)) == stopped
    assert bench.judge(guest, clears=[Clear()]).status == "pass"


def test_the_processes_of_a_containers_own_namespace_say_nothing_of_the_manager(node):
    paths = Paths(procfs=str(node.procfs), sysfs=str(node.sysfs))
    node.write("proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "")
    node.write("proc/1/comm", "init\n")
    (node.procfs / "self/ns").mkdir()
    for inode, running in ((4026531836, False), (4026532999, None)):
        (node.procfs / "self/ns/pid").unlink(missing_ok=True)
        (node.procfs / "self/ns/pid").symlink_to(f"pid:[{inode}]")
        assert inspect_board(lambda *step: None, paths) == Board(True, running)


JOB = "0::/system.slice/slurmstepd.scope/job_7/step_0/user/task_0\n"


@pytest.mark.parametrize(
    ("switches", "uid", "cgroup", "age", "running"),
    [
        (True, 0, "", 1, True),
        (True, 998, "", 3600, True),
        (True, 1000, JOB, 3600, False),
        (False, 0, "", 3600, True),
        (False, 0, "", 1, None),
        (False, 1000, "", 3600, None),
        (False, 1000, JOB, 3600, False),
    ],
)
def test_neither_a_namesake_nor_a_manager_about_to_exit_shows_that_one_is_needed(
    node, switches, uid, cgroup, age, running
):
    if switches:
        node.write("proc/driver/nvidia-nvswitch/devices/0000:05:00.0/information", "")
    node.write("proc/uptime", "5000.00 1.00\n")
    node.write("proc/9/comm", "nv-fabricmanage\n")
    node.write("proc/9/status", f"Name:\tnv-fabricmanage\nUid:\t{uid}\t{uid}\t{uid}\t{uid}\n")
    node.write("proc/9/cgroup", cgroup)
    node.write("proc/9/stat", f"9 (nv-fabricmanage) S{' 0' * 18} {(5000 - age) * 100} 0 0\n")
    paths = Paths(procfs=str(node.procfs), sysfs=str(node.sysfs))
    assert inspect_board(lambda *step: None, paths) == Board(switches, running)
