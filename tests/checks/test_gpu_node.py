"""The GPU checks as an operator meets them: the real agent and pynvml, over stand-ins for NVML and IMEX."""

import json
import signal
import socket

import pytest

from tests.node import eventually, markers
from tests.standins import nvml
from tests.standins.imex import address, install_imex, listing
from tests.standins.nvml import DRIVER, install_gpus
from tests.standins.nvml_dumps import load_dump
from tests.standins.rdma import install_ports

NVML_CHECKS = ("gpu", "hbm", "nvlink")
BUILT_IN = (*NVML_CHECKS, "imex")


def run(node, *names):
    """One run of these checks, by name."""
    done = node.healthctl("check", *(names or NVML_CHECKS), "--json")
    assert done.stdout, done.stderr
    return {result["name"]: result for result in json.loads(done.stdout)["checks"]}


def found(result):
    return {(f["status"], f["reason"], f["subject"]) for f in result["findings"]}


def statuses(results):
    return {name: result["status"] for name, result in results.items()}


def only(node, *names, settings=""):
    node.configure("".join(f"[checks.{name}]\n" for name in names) + settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "driver"),
    [
        ("a100", 570),
        ("h100", 580),
        ("b200", 580),
        ("gb200", 580),
        ("gb300", 580),
        ("h100", 535),
        ("v100", 470),
    ],
)
def test_a_healthy_node_passes_with_one_nvml_client(node, model, driver):
    gpus, imex = install_gpus(node, model, driver=driver), install_imex(node)
    results = run(node, *BUILT_IN)
    rack = model.startswith("gb")
    assert statuses(results) == dict.fromkeys(NVML_CHECKS, "pass") | {"imex": "pass" if rack else "skip"}
    assert imex.calls() == (["-q", "-N"] if rack else [])
    assert len(gpus.clients()) == 1
    assert ("recovery action" in results["gpu"]["summary"]) == (driver < 565)


def test_a_machine_without_gpus_skips_and_never_starts_nvml(node):
    gpus = install_gpus(node, count=0)
    node.configure(agent="autodetect = true")
    results = {r["name"]: r for r in json.loads(node.healthctl("check", "--json").stdout)["checks"]}
    for name in BUILT_IN:
        assert (results[name]["status"], results[name]["summary"]) == (
            "skip",
            "the PCI bus shows no NVIDIA GPU",
        )
    assert gpus.clients() == []


def test_a_named_check_asks_nvml_where_the_bus_is_hidden(node):
    gpus = install_gpus(node, "gb200")
    gpus.set(2, remap_pending=1)
    (node.sysfs / "bus").rename(node.sysfs / "hidden")
    results = run(node)
    assert found(results["hbm"]) == {("fail", "PENDING", gpus.addresses[2])}
    assert results["gpu"]["status"] == "pass"


def test_the_reading_has_the_limits_and_load_of_each_gpu(node):
    gpus = install_gpus(node, count=2)
    gpus.set(0, pcie_generation=3, pcie_width=8, power_limit_milliwatts=500_000, utilization_percent=97)
    gpus.set(1, mig=1, performance_state=32)
    only(node, "gpu")
    node.healthctl("snapshot", "--output", node.root / "snapshot.json")
    [check] = json.loads((node.root / "snapshot.json").read_text())["checks"]
    first, second = (outcome["value"] for outcome in check["case"]["observation"]["gpus"].values())
    limits = ("max_pcie_generation", "max_pcie_width", "power_limit_milliwatts")
    assert [first[key] for key in (*limits, "utilization_percent", "performance_state")] == [
        5,
        16,
        500_000,
        97,
        0,
    ]
    assert not second.keys() & {"utilization_percent", "performance_state"}


def test_each_reading_reaches_its_reason(node):
    gpus = install_gpus(node, "b200")
    retiring = {
        "remap_pending": None,
        "retirement_pending": 1,
        "retired_single_bit": 60,
        "retired_double_bit": 3,
    }
    faults = [
        (
            {"remap_pending": 1, "recovery_action": 4, "links": "1" * 17 + "0"},
            "PENDING RECOVERY_ACTION LINK_DOWN",
        ),
        ({"remap_failed": 1, "pcie_width": 8, "links": "3" + "1" * 17}, "FAILED PCIE_WIDTH LINK_DOWN"),
        (
            {"sram_threshold_exceeded": 1, "temperature": 88, "fabric_state": 2},
            "SRAM_THRESHOLD HOT FABRIC_NOT_READY",
        ),
        ({"channel_repair_pending": 1, "fabric_status": 999}, "REPAIR_PENDING FABRIC_FAILED"),
        (
            {"tpc_repair_pending": 1, "uncorrected": 2, "health_summary": 2},
            "REPAIR_PENDING UNCORRECTED_ECC FABRIC_UNHEALTHY",
        ),
        (
            {"unrepairable": 1, "banks_none": 1, "health_mask": 0x81},
            "UNREPAIRABLE SPARES_EXHAUSTED BANDWIDTH_DEGRADED",
        ),
        (
            {"ecc": 0, "memory_temperature": 96, "health_mask": 0x84, "links": "2" * 18},
            "ECC_OFF HOT FABRIC_RECOVERING",
        ),
        (retiring, "RETIREMENT_PENDING RETIREMENT_LIMIT"),
    ]
    for number, (readings, _) in enumerate(faults):
        gpus.set(number, **readings)
    only(node, "gpu", settings="expected_pcie_width = 16")
    results = run(node)
    assert {(reason, subject) for result in results.values() for _, reason, subject in found(result)} == {
        (reason, gpus.addresses[number])
        for number, (_, reasons) in enumerate(faults)
        for reason in reasons.split()
    }
    [pending] = [f for f in results["hbm"]["findings"] if f["reason"] == "PENDING"]
    assert pending["detail"].endswith(f"(index 0, {gpus.uuid(0)}, serial 1650000000000)")


@pytest.mark.parametrize(
    ("driver", "fault", "reason"),
    [(570, {"health_mask": 0x10}, "FABRIC_UNHEALTHY"), (470, {"links": "0" + "1" * 17}, "LINK_DOWN")],
)
def test_an_old_driver_still_shows_faults_through_its_older_calls(node, driver, fault, reason):
    gpus = install_gpus(node, driver=driver)
    gpus.set(5, **fault)
    assert found(node.check("nvlink")) == {("fail", reason, gpus.addresses[5])}


def test_drivers_550_and_560_ask_for_a_reset_through_two_flags(node):
    gpus = install_gpus(node, count=3, driver=550)
    gpus.set(0, reset_required=1)
    gpus.set(1, drain_and_reset=1)
    result = node.check("gpu")
    assert found(result) == {("fail", "RECOVERY_ACTION", address) for address in gpus.addresses[:2]}
    assert "recovery action" not in result["summary"]


def test_margins_counters_and_link_ends_reach_their_reasons(node):
    gpus = install_gpus(node, "gb200")
    gpus.set_all(max_temperature=None, slowdown_temperature=None, fabric_state=0, linked_to="gpu")
    gpus.set(0, temperature=95, temperature_margin=-8)
    gpus.set(1, clock_events=0x88)
    gpus.set(2, hardware_thermal_ns=10**18)
    gpus.set(3, ecc=0, default_ecc=0)
    results = run(node)
    assert statuses(results) == {"gpu": "warn", "hbm": "pass", "nvlink": "pass"}
    reasons = zip(("HOT", "SLOWED", "SLOWED"), gpus.addresses, strict=False)
    assert found(results["gpu"]) == {("warn", *each) for each in reasons}


def test_a_stopped_fabric_manager_fails_though_nvml_says_completed(node):
    gpus = install_gpus(node)
    gpus.add_switches()
    assert node.check("nvlink")["status"] == "pass"
    gpus.stop_manager()
    assert markers(node.check("nvlink")) == ["NVLINK_DEGRADED[MANAGER_STOPPED]"]


@pytest.mark.slow
def test_a_b200_needs_a_fabric_manager_where_it_has_the_bridge_to_its_switches(node):
    install_gpus(node, "b200")
    install_ports(node, 1)
    assert node.check("nvlink")["status"] == "pass"
    next(node.sysfs.glob("class/infiniband/*/device")).joinpath("vpd").write_bytes(b"\x82VA SMDL=SW_MNG")
    assert markers(node.check("nvlink")) == ["NVLINK_DEGRADED[MANAGER_STOPPED]"]


@pytest.mark.parametrize("syntax", ["text", "xml"])
def test_a_dump_sets_the_stand_in(node, syntax):
    text = """Driver Version : 560.1
GPU 00000000:1B:00.0
    Product Name : Some GPU
    GPU Reset Status
        Reset Required : Yes
    Clocks Event Reasons
        HW Slowdown : Active
            HW Power Brake Slowdown : Active
"""
    xml = """<log><driver_version>560.1</driver_version><gpu><pci><pci_bus_id>00000000:1B:00.0</pci_bus_id></pci>
<gpu_reset_status><reset_required>Yes</reset_required></gpu_reset_status><clocks_event_reasons>
<clocks_event_reason_hw_power_brake_slowdown>Active</clocks_event_reason_hw_power_brake_slowdown>
</clocks_event_reasons></gpu></log>"""
    load_dump(node, text if syntax == "text" else xml)
    assert markers(node.check("gpu")) == ["GPU_UNHEALTHY[RECOVERY_ACTION]", "GPU_UNHEALTHY[SLOWED]"]


def test_mig_passes_and_says_what_it_hides(node):
    gpus = install_gpus(node, "a100")
    gpus.set(0, mig=1, links="0" * 12)
    results = run(node)
    assert set(statuses(results).values()) == {"pass"}
    assert "row remaps (MIG) on 1 GPU" in results["hbm"]["summary"]


@pytest.mark.parametrize(
    ("code", "reason"),
    [(nvml.DRIVER_NOT_LOADED, "DRIVER_MISSING"), (nvml.LIB_RM_VERSION_MISMATCH, "DRIVER_MISMATCH")],
)
def test_a_dead_driver_fails_gpu_and_blinds_the_others(node, code, reason):
    install_gpus(node).fail(DRIVER, "Init", code)
    results = run(node, *BUILT_IN)
    assert found(results.pop("gpu")) == {("fail", reason, "")}
    assert set(statuses(results).values()) == {"error"}


def test_gpus_that_are_lost_or_crash_nvml_hide_no_other(node):
    gpus = install_gpus(node, count=4)
    gpus.fail(0, "Handle", nvml.GPU_IS_LOST)
    gpus.segfault(1, "RemappedRows")
    gpus.set(3, remap_failed=1)
    lost, crashed, _, worn = gpus.addresses
    results = run(node)
    assert found(results["gpu"]) == {("fail", "LOST", lost), ("error", "CRASHED", crashed)}
    assert found(results["hbm"]) == {
        ("fail", "FAILED", worn),
        ("error", "NO_RESULT", lost),
        ("error", "CRASHED", crashed),
    }


@pytest.mark.parametrize("closed", [True, False], ids=["a device cgroup", "a container with one GPU"])
def test_a_gpu_that_this_process_may_not_open_is_not_blamed(node, closed):
    gpus = install_gpus(node, count=2)
    gpus.fail(1, "Handle", nvml.NOT_FOUND)
    (node.devfs / "nvidia0").touch()
    if closed:
        (node.devfs / "nvidia1").symlink_to("nowhere")  # even to root
    assert found(node.check("gpu")) == {("error", "MISCONFIGURED", gpus.addresses[1])}


def test_a_lasting_hang_fails_gpu_alone_and_hides_no_other_gpu(node):
    gpus = install_gpus(node, count=3)
    gpus.hang(0, "RemappedRows")
    gpus.set(2, remap_pending=1)
    node.configure(
        "[checks.gpu]\nhung_seconds = 1", agent="autodetect = false\nper_check_timeout_seconds = 5"
    )
    results = run(node)
    stuck, _, pending = gpus.addresses
    assert found(results["gpu"]) == {("fail", "HUNG", stuck)}
    assert "NVML memory" in results["gpu"]["findings"][0]["detail"]
    assert found(results["hbm"]) == {("error", "TIMEOUT", stuck), ("fail", "PENDING", pending)}
    assert found(results["nvlink"]) == {("error", "TIMEOUT", stuck)}


def test_a_gpu_that_answers_too_slowly_is_an_error_and_no_hang(node):
    install_gpus(node, count=1).set(0, delay_ms=600)
    node.configure("[checks.gpu]\nhung_seconds = 1\ntimeout_seconds = 3")
    assert markers(node.check("gpu")) == ["CHECK_ERROR[TIMEOUT]"]


@pytest.mark.slow
def test_readings_are_exported_and_lasting_strain_closes_the_gate(node):
    gpus = install_gpus(node, count=2)
    only(node, "hbm", "nvlink", "gpu", settings="lasting_seconds = 0.001")
    assert node.serve().gate() == "ADMIT"
    first, second = gpus.addresses
    assert node.metric("hbm_banks", gpu=first, spare_rows="max") == 2560
    assert node.metric("nvlink_links_up", gpu=second) == 18
    assert node.metric("gpu_info", gpu=second, uuid=gpus.uuid(1)) == 1
    gpus.set(0, clock_events=0x88)
    gpus.set(1, temperature=93)
    expected = {("fail", "SLOWDOWN", first), ("fail", "OVERHEATED", second)}
    eventually(lambda: found(node.check("gpu")) == expected)
    assert node.gate().startswith(f"DENY GPU_UNHEALTHY[SLOWDOWN]: GPU {first} ")
    assert node.metric("gpu_clocks_held", gpu=first, cause="power_brake") == 1


@pytest.mark.slow
def test_a_gpu_gone_after_a_reboot_closes_the_gate_until_cleared(node):
    gpus = install_gpus(node, count=2)
    only(node, "gpu")
    assert node.serve().gate() == "ADMIT"
    node.reboot()
    gpus.remove(1)
    denial = node.serve().gate()
    assert denial.startswith(f"DENY GPU_UNHEALTHY[MISSING]: GPU {gpus.addresses[1]} ")
    assert gpus.uuid(1) in denial
    assert node.healthctl("clear", "gpu", "--why", "sent for repair").returncode == 0
    assert node.gate() == "ADMIT"
    node.stop(signal.SIGKILL)
    assert node.serve().gate() == "ADMIT"


@pytest.mark.slow
def test_a_finished_jobs_process_closes_the_gate_until_it_is_gone(node):
    gpus = install_gpus(node, count=3)
    for number, cgroup in enumerate(
        ["slurmstepd.scope/job_7/step_0", "slurmstepd.scope/job_8/step_0", "dcgm"]
    ):
        node.write(f"proc/{100 + number}/cgroup", f"0::/system.slice/{cgroup}\n")
        gpus.set(number, pids=[100 + number])
    only(node, "gpu", settings="leftover_grace_seconds = 0")
    assert node.serve().gate(job=7) == "ADMIT"
    assert node.request("/v1/epilog?job=7", "POST")[0] == 200
    eventually(lambda: found(node.check("gpu")) == {("fail", "LEFTOVER_PROCESS", gpus.addresses[0])})
    assert "pid 100 of job 7" in node.gate()
    gpus.set(0, pids=[])
    assert node.check("gpu")["status"] == "pass"


@pytest.mark.slow
def test_imex_on_a_tray_from_a_dead_peer_to_a_stopped_daemon(node):
    install_gpus(node, "gb200")
    imex, config = install_imex(node), node.write("imex/config.cfg", "IMEX_CMD_ENABLED=1\n")
    only(node, "imex", settings=f'config_path = "{config}"')
    imex.answer("-N", listing(18, down=[9]))
    assert node.serve().gate() == "ADMIT"
    assert address(9) in node.report()["imex"]["findings"][0]["detail"]
    assert node.metric("imex_nodes_ready") == 17
    assert imex.calls()[0] == f"-q -c {config}"

    imex.answer("-N", listing(local=None, apart=[0], cell="!M!").replace(address(0), socket.gethostname()))
    assert found(node.check("imex")) == {("fail", "NODE_LIST_MISMATCH", "nvidia-imex")}
    imex.stop()
    assert found(node.check("imex")) == {("fail", "STOPPED", "nvidia-imex")}
    assert node.gate().startswith("DENY IMEX_NOT_READY[STOPPED]")
    node.write(config, "IMEX_CMD_ENABLED=0\n")
    assert found(node.check("imex")) == {("error", "MISCONFIGURED", "nvidia-imex")}


def test_a_domain_listing_that_hangs_only_warns(node):
    install_imex(node).hang("-N")
    result = node.check("imex", "--set", "mode=always_on", "--set", "query_timeout_seconds=2")
    assert found(result) == {("warn", "DOMAIN_UNKNOWN", "domain")}
