import pytest

from agent.engine.configuration import read_config
from agent.engine.results import Result
from agent.errors import UsageError
from agent.tools.burnin.plan import Stage, plan
from agent.tools.burnin.results import CheckRun, conclude
from checks import BUSY, Reason
from tests.standins.rdma import install_ports

DRIVE = 'devices = ["/dev/disk/by-path/pci-0000:c1:00.0-nvme-1"]'
SLOW = Reason("BENCH", "SLOW", "It is slow.", "Look.")
GPU_LOADS = {"all_reduce", "all_reduce_ib", "dcgm"}


def planned(node, config="", gpus=0, agent="", **flags):
    for index in range(gpus):
        node.write(f"sys/bus/pci/devices/0000:1{index}:00.0/vendor", "0x10de\n")
        node.write(f"sys/bus/pci/devices/0000:1{index}:00.0/class", "0x030200\n")
    node.configure(config, agent)
    return {stage.name: stage for stage in plan(read_config(str(node.config)), **flags)}


@pytest.mark.parametrize(
    ("config", "gpus", "agent", "loads"),
    [
        ("", 0, "", set()),
        ("", 2, "", GPU_LOADS),
        ("", 1, "", GPU_LOADS - {"all_reduce_ib"}),
        ("", 2, "autodetect = false", set()),
        ("[checks.gpu]\nexpected_count = 8", 0, "", GPU_LOADS),
        ("[checks.dcgm]\nenabled = false", 2, "", GPU_LOADS - {"dcgm"}),
        ("[checks.all_reduce]\nenabled = false", 2, "", {"dcgm"}),
        (
            '[checks.ib]\ntype = "all_reduce"\ntransport = "ib_loopback"\nenabled = false',
            2,
            "",
            GPU_LOADS - {"all_reduce_ib"},
        ),
        (f"[checks.nvme]\n{DRIVE}", 0, "", {"nvme_fio", "nvme_selftest"}),
        ("[checks.vast]", 0, "", {"storage_bench"}),
    ],
)
def test_a_load_is_required_where_the_node_or_its_config_has_the_hardware(node, config, gpus, agent, loads):
    install_ports(node, 2)
    required = {name for name, stage in planned(node, config, gpus, agent).items() if stage.required}
    assert required == {"passive", *loads, *(["passive_after"] if loads else [])}


def test_the_ib_stage_does_not_inherit_nvlinks_floor(node):
    stages = planned(node, '[checks.all_reduce]\ntransport = "mnnvl"\nmin_busbw_gbps = 400\n[checks.rdma]', 2)
    settings = [stages[name].specs[0].settings for name in ("all_reduce", "all_reduce_ib")]
    assert [(s.transport, s.min_busbw_gbps) for s in settings] == [("mnnvl", 400), ("ib_loopback", None)]


def test_the_ib_stage_leaves_out_tuning_that_would_bypass_the_nics(node):
    stages = planned(node, '[checks.all_reduce]\nenv = { NCCL_NVLS_ENABLE = 1, NCCL_ALGO = "Ring" }', 2)
    assert stages["all_reduce_ib"].specs[0].settings.env == {"NCCL_ALGO": "Ring"}


def test_fios_timeout_allows_for_the_drives_that_it_takes_from_the_nvme_check(node):
    names = [f"/dev/disk/by-path/pci-0000:c{n}:00.0-nvme-1" for n in range(8)]
    [spec] = planned(node, f"[checks.nvme]\ndevices = {names}\n[checks.nvme_fio]")["nvme_fio"].specs
    assert spec.timeout_seconds > 8 * 2 * spec.settings.runtime_seconds


@pytest.mark.parametrize(
    ("flags", "runs"),
    [
        ({"only": ["dcgm"]}, ["dcgm"]),
        ({"only": ["nvme_fio", "passive"]}, ["passive", "nvme_fio", "passive_after"]),
        ({"only": ["passive"]}, ["passive"]),
        ({"skip": ["passive", "nvme_fio"]}, ["nvme_selftest"]),
    ],
)
def test_only_and_skip_choose_stages_but_not_their_order(node, flags, runs):
    assert [
        name for name, stage in planned(node, f"[checks.nvme]\n{DRIVE}", **flags).items() if stage.runs
    ] == runs


def test_choosing_nothing_is_refused(node):
    with pytest.raises(UsageError, match="nothing to run"):
        planned(node, only=["dcgm"], skip=["dcgm"])


def test_list_says_what_would_run_and_why_the_rest_would_not(node):
    node.configure("[checks.vast]")
    rows = {line.split()[0]: line for line in node.healthctl("burnin", "--list").stdout.splitlines()}
    assert rows["passive"].endswith("required  runs vast")
    assert "required  no mount is measured without a data_dir" in rows["storage_bench"]


def run(number, status, *findings):
    return CheckRun(number, Result("load", "load", status, None, 1.0, list(findings), "why"))


@pytest.mark.parametrize(
    ("name", "runs", "words"),
    [
        ("load", [run(1, "pass")], "finished 1 of 2 rounds: it was cut"),
        ("load", [run(1, "pass"), run(2, "skip")], "skipped itself: why"),
        ("load", [run(1, "pass"), run(2, "pass", BUSY("", "busy", status="pass"))], "could not run"),
        ("passive", [run(1, "skip"), run(2, "skip")], "no passive check applies"),
    ],
)
def test_a_required_stage_with_no_verdict_is_an_error(name, runs, words):
    result = conclude(Stage(name, ["its check"], True), runs, 2, "it was cut")
    assert (result.status, words in result.findings[0].detail) == ("error", True), result


def test_one_bad_round_fails_the_stage_and_is_named():
    runs = [run(1, "pass"), run(2, "fail", SLOW("", "slow")), run(3, "pass")]
    result = conclude(Stage("load", ["its check"], True), runs, 3, "")
    assert result.status == "fail"
    assert [f.detail for f in result.findings] == ["slow (in 1 of 3 rounds, first in round 2)"]


@pytest.mark.parametrize(
    ("config", "gpus", "flags", "runs", "required"),
    [
        ("", 2, {}, True, False),
        ("", 0, {}, False, False),
        ("", 2, {"only": ["dcgm"]}, False, False),
        ("", 2, {"only": ["compute"]}, True, True),
        ("[checks.compute]", 0, {}, True, True),
        ("[checks.compute]\nenabled = false", 2, {}, False, False),
    ],
)
def test_compute_runs_on_any_gpu_node_but_is_required_only_by_name(node, config, gpus, flags, runs, required):
    stage = planned(node, config, gpus, **flags)["compute"]
    assert (stage.runs, stage.required) == (runs, required)
    assert all(spec.named == required for spec in stage.specs)


def test_a_sites_workload_called_compute_keeps_its_stage(node):
    stages = planned(node, '[checks.compute]\ntype = "command"\nactive = true\ncommand = ["/bin/true"]', 2)
    assert [stages[name].specs[0].type for name in ("compute", "gpu_compute")] == ["command", "compute"]


@pytest.mark.parametrize(
    ("statuses", "status"), [("skip skip", "skip"), ("pass pass", "pass"), ("pass", "error")]
)
def test_a_stage_that_runs_if_possible_counts_in_full_unless_it_skips(statuses, status):
    runs = [run(number, each) for number, each in enumerate(statuses.split(), 1)]
    result = conclude(Stage("load", ["its check"], False, if_possible=True), runs, 2, "it was cut")
    assert (result.status, result.required, result.summary) == (status, status != "skip", "why")
