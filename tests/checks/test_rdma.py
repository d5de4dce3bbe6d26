import shutil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Clear, Outcome, Paths
from checks.rdma import CHECK
from checks.rdma.probe import Observation, Reading
from checks.readers.rdma import Device, Port, Query, list_devices, parse_rate, parse_state, read_ports
from checks.testing import Bench
from tests.node import markers
from tests.standins import rdma as standin

HOUR = 3600


def card(index=0, state="ACTIVE", rate=400, *, name="", board="A", address=None, **counters):
    device = Device(name or f"mlx5_{index}", f"0000:{index:02x}:00.0" if address is None else address, board)
    linked = state not in ("DOWN", "")
    port = Port(1, state, "LinkUp" if linked else "Polling", rate if linked else 0, "InfiniBand", counters)
    return Reading(device, Outcome("done", [port]))


def tell(bench, *cards, **when):
    verdict = bench.judge(Observation(list(cards)), **when)
    return " ".join([verdict.status, *(f"{f.reason}({f.subject})" for f in verdict.findings)])


def test_without_a_config_only_ports_once_active_are_watched():
    bench = Bench(CHECK)
    assert tell(bench) == tell(bench, card(0, "DOWN"), card(1, "INIT")) == "skip"
    assert tell(bench, card(0), card(1, "DOWN")) == "pass"
    bench.reboot()
    assert tell(bench, card(0, "DOWN"), card(1, "DOWN")) == "fail DOWN(mlx5_0:1)"
    assert tell(bench, card(1, "DOWN")) == "fail MISSING(mlx5_0:1)"
    assert tell(bench, card(1, "DOWN"), clears=[Clear("mlx5_1")]) == "fail MISSING(mlx5_0:1)"
    tell(bench, card(1, "DOWN"), clears=[Clear("mlx5_0")])
    assert tell(bench, card(0, "DOWN")) == "skip"


def test_no_subnet_manager_is_the_fabrics_fault_and_no_flap():
    bench = Bench(CHECK, expected_count=2)
    for _ in range(4):
        verdict = bench.judge(Observation([card(0, "INIT"), card(1, "ARMED"), card(2, "DOWN")]))
        assert [(f.reason, f.scope) for f in verdict.findings] == [("NO_SUBNET_MANAGER", "shared")] * 2
        assert tell(bench, card(0), card(1), card(2, "DOWN")) == "pass"


def test_listed_ports_are_watched_from_the_start_and_no_others():
    bench = Bench(CHECK, ports=["mlx5_0", "mlx5_1:1", "mlx5_1/2", "mlx5_9"])
    assert tell(bench, card(0, "DOWN"), card(1), card(2, "INIT")) == (
        "fail MISSING(mlx5_1:2) MISSING(mlx5_9) DOWN(mlx5_0:1)"
    )


def test_too_few_ports_are_reported_once():
    assert tell(Bench(CHECK, named=True)) == "fail MISSING()"
    bench = Bench(CHECK, expected_count=2)
    assert tell(bench, card(0), card(1, "DOWN")) == "fail MISSING()"
    assert tell(bench, card(0), card(1)) == "pass"
    assert tell(bench, card(0), card(1, "DOWN")) == "fail DOWN(mlx5_1:1)"
    assert tell(bench, card(0)) == "fail MISSING(mlx5_1:1)"


def test_a_rename_a_bond_or_a_renumbered_bus_loses_no_port():
    bench = Bench(CHECK)
    tell(bench, card(0), card(1), card(2), card(3, address="0000:02:00.1"))
    later = card(0, name="ibp0s0"), card(1, address="0007:00:00.0"), card(2, name="mlx5_bond_0")
    assert tell(bench, *later) == "pass"


def test_the_lost_card_is_named_by_its_address_when_the_names_shift():
    bench = Bench(CHECK)
    tell(bench, card(0), card(1))
    [finding] = bench.judge(Observation([card(1, name="mlx5_0")])).findings
    assert finding.detail == "mlx5_0:1 at 0000:00:00.0 was active before, and is gone"


@pytest.mark.parametrize("others", [[], [card(5)]])
def test_an_uncabled_port_does_not_inherit_the_record_of_a_lost_card_with_its_name(others):
    bench = Bench(CHECK)
    tell(bench, card(0), card(1, "DOWN"), *others)
    bench.reboot()
    lost = tell(bench, card(1, "DOWN", name="mlx5_0"), *others)
    assert lost == f"fail {'MISSING' if others else 'DOWN'}(mlx5_0:1)"
    bench.reboot()
    assert tell(bench, card(0), card(1, "DOWN"), *others) == "pass"


def test_when_every_card_is_gone_the_driver_is_suspected_and_no_reboot_is_asked_for():
    bench = Bench(CHECK)
    tell(bench, card(0), card(1))
    assert [f.repair for f in bench.judge(Observation([card(0)])).findings] == ["reset"]
    findings = bench.judge(Observation([])).findings
    assert [(f.status, f.repair, "driver" in f.action) for f in findings] == [("fail", "none", True)] * 2


def test_a_device_that_is_now_left_out_is_forgotten():
    bench = Bench(CHECK)
    tell(bench, card(0), card(1))
    assert tell(bench, card(0), Reading(card(1).device)) == tell(bench, card(0)) == "pass"


def test_a_card_that_cannot_be_read_is_an_error_and_not_a_lost_port():
    bench = Bench(CHECK, expected_count=2)
    tell(bench, card(0), card(1))
    assert tell(bench, card(0), Reading(card(1).device, Outcome("timeout"))) == "error TIMEOUT(mlx5_1)"
    assert tell(bench, card(0), card(1, "")) == "error NO_RESULT(mlx5_1:1)"
    assert tell(bench, card(0)) == "fail MISSING(mlx5_1:1)"


def test_a_slow_port_fails_only_when_it_is_known_to_do_better():
    bench = Bench(CHECK)
    storage = card(2, rate=100, board="B")
    assert tell(bench, card(0), card(1, rate=200), storage) == "warn RATE_DIFFERS(mlx5_1:1)"
    assert tell(bench, card(0), card(1), storage) == "pass"
    assert tell(bench, card(0), card(1, rate=200), storage) == "fail SLOW(mlx5_1:1)"
    assert tell(bench, card(0, rate=200), card(1, rate=200), storage).startswith("warn RATE_DIFFERS")
    assert tell(bench, card(0, rate=200), card(1, rate=200), storage, clears=[Clear()]) == "pass"


def test_an_expected_rate_with_a_count_spares_the_storage_ports():
    def fresh(*cards):
        return tell(
            Bench(CHECK, expected_rate_gbps=400, expected_count=2), *cards, card(5, rate=100, board="B")
        )

    assert fresh(card(0), card(1), card(2, rate=200)) == "pass"
    assert fresh(card(0), card(1, rate=200)) == "fail SLOW(mlx5_1:1)"
    assert fresh(card(0), card(1, "DOWN")) == "fail MISSING()"
    assert tell(Bench(CHECK, expected_rate_gbps=400), card(0), card(1, rate=100)) == "fail SLOW(mlx5_1:1)"
    assert tell(Bench(CHECK, expected_rate_gbps=400), card(0, rate=0)) == "error NO_RESULT(mlx5_0:1)"


def test_repeated_drops_are_a_flap_that_outlives_a_reboot_and_then_lapses():
    bench = Bench(CHECK)
    tell(bench, card(link_downed=4))
    for count, expected in ((5, "pass"), (6, "pass"), (7, "fail FLAPPING(mlx5_0:1)")):
        assert tell(bench, card(state="DOWN")) == "fail DOWN(mlx5_0:1)"
        assert tell(bench, card(link_downed=count)) == expected
    bench.reboot()
    bench.now -= 10**6
    assert tell(bench, card(link_downed=0)) == "fail FLAPPING(mlx5_0:1)"
    assert tell(bench, card(link_downed=0), after=HOUR) == "pass"


def test_drops_between_two_looks_count_and_a_clear_forgets_them():
    bench = Bench(CHECK)
    tell(bench, card(carrier_down_count=0))
    assert tell(bench, card(carrier_down_count=3)) == "fail FLAPPING(mlx5_0:1)"
    assert tell(bench, card(carrier_down_count=3), clears=[Clear("mlx5_0:1")]) == "pass"


def test_rare_drops_and_reboots_are_no_flap():
    bench = Bench(CHECK)
    for count in range(5):
        assert tell(bench, card(link_downed=count), after=7 * HOUR) == "pass"
    for count in range(5, 10):
        bench.reboot()
        tell(bench, card(state="DOWN"))
        assert tell(bench, card(link_downed=count)) == "pass"


def test_a_saturated_counter_warns_and_drops_that_we_see_still_count():
    bench = Bench(CHECK, flap_count=1)
    assert tell(bench, card(link_downed=255)) == "warn COUNTER_SATURATED(mlx5_0:1)"
    tell(bench, card(state="DOWN"))
    assert tell(bench, card(link_downed=255)).startswith("fail FLAPPING")


def test_error_counters_are_judged_by_their_increase_within_an_hour():
    bench = Bench(CHECK)
    assert [tell(bench, card(symbol_error=n)) for n in (9000, 9060, 9120)] == ["pass"] * 3
    assert tell(bench, card(symbol_error=9240), after=HOUR + 1) == "pass"
    assert tell(bench, card(symbol_error=9241)) == "fail LINK_ERRORS(mlx5_0:1)"
    assert tell(bench, card(symbol_error=9241), after=HOUR / 2) == "fail LINK_ERRORS(mlx5_0:1)"
    assert tell(bench, card(symbol_error=9241), after=HOUR / 2) == "pass"


@pytest.mark.parametrize(
    ("later", "after", "expected"),
    [
        ({"symbol_error": 3}, 30, "pass"),
        ({"symbol_error": 200}, 30, "fail LINK_ERRORS(mlx5_0:1)"),
        ({}, 30, "pass"),
        ({"symbol_error": 6000}, 100 * HOUR, "pass"),
        ({"symbol_error": 6000, "link_downed": 1}, 30, "pass"),
        ({"rnr_nak_retry_err": 1}, 30, "warn TRAFFIC_ERRORS(mlx5_0:1)"),
        ({"port_rcv_errors": 11}, 30, "warn LINK_NOISE(mlx5_0:1)"),
    ],
    ids=[
        "reset",
        "reset then errors",
        "unreadable",
        "unwatched for days",
        "with a drop",
        "a job's",
        "own limit",
    ],
)
def test_counter_changes(later, after, expected):
    bench = Bench(CHECK, max_errors_per_hour={"port_rcv_errors": 10})
    tell(bench, card(symbol_error=5000, link_downed=0, rnr_nak_retry_err=0, port_rcv_errors=0))
    assert tell(bench, card(**later), after=after) == expected


def test_a_quiet_port_leaves_the_memory_as_it_is():
    bench, seen = Bench(CHECK), Observation([card(symbol_error=3)])
    assert bench.judge(seen).memory == bench.judge(seen).memory


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"ports": ["mlx5_0:one"]}, "is not like"),
        ({"ports": ["mlx5_0"], "ignore": ["mlx5_*"]}, "ignore matches it too"),
        ({"max_errors_per_hour": {"symbol_errors": 1}}, "is none of symbol_error"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with pytest.raises(msgspec.ValidationError, match=complaint):
        Bench(CHECK, **settings)


@given(st.text(), st.integers(1, 32000))
def test_rates_and_states_parse_whatever_follows(noise, tenths):
    assert parse_rate(f"{tenths / 10:g} Gb/sec{noise}") == tenths / 10
    assert parse_rate(noise) >= 0
    assert parse_state(f"4: {noise}") == noise.strip()


def test_the_reader_skips_unreadable_counters_and_believes_efas_interface(node):
    roce, efa = standin.install_ports(node, 2)
    roce.set(link_layer="Ethernet", symbol_error="N/A (no PMA)", **{"gid_attrs/ndevs/0": "eth3"})
    node.write("sys/class/net/eth3/carrier_down_count", "2\n")
    efa.set(link_layer="Unknown")
    node.write(efa.pci / "net/eth4/operstate", "down\n")
    wanted = ("symbol_error", "carrier_down_count", "roce_slow_restart")
    [[first], [second]] = (read_ports(print, Query(str(node.sysfs), f"mlx5_{n}", wanted)) for n in range(2))
    assert first.counters == {"carrier_down_count": 2, "roce_slow_restart": 0}
    assert second.state == "DOWN"


def test_the_function_behind_a_hyper_v_interface_is_virtual(node):
    for port, driver in zip(standin.install_ports(node, 2), ("hv_netvsc", "bonding"), strict=True):
        master = node.write(port.pci / "net/eth1/master/device/uevent", "").parent
        (master / "driver").symlink_to(f"../drivers/{driver}")
    assert [device.virtual_function for device in list_devices(str(node.sysfs))] == [True, False]


@pytest.mark.slow
def test_the_agent_watches_data_ports_and_leaves_the_others_out(node):
    ports = standin.install_ports(node, 4)
    node.write(ports[2].pci / "physfn", "")
    bridges = [
        standin.Port(node, f"mezz_{n}", f"0000:a3:00.{n}", rate="100 Gb/sec (2X HDR)") for n in range(2)
    ]
    node.write(bridges[1].pci / "vpd", "\x82\0VA SMDL=SW_MNG")
    node.configure('[checks.rdma]\nignore = ["mlx5_3"]')
    node.serve()
    assert node.gate() == "ADMIT"
    assert node.metric("rdma_port_rate_bytes_per_second", port="mlx5_1:1") == 50e9

    for port in (*ports[2:], *bridges):
        port.down()
    assert node.check("rdma")["status"] == "pass"
    ports[0].down()
    ports[1].set(symbol_error=121)
    assert markers(node.check("rdma")) == ["RDMA_LINK[DOWN]", "RDMA_LINK[LINK_ERRORS]"]
    assert node.gate() == "DENY RDMA_LINK[DOWN]: mlx5_0:1 is DOWN (Polling)"
    assert node.metric("rdma_port_events_total", port="mlx5_1:1", counter="symbol_error") == 121


def look(bench, node):
    verdict = bench.run(Paths(str(node.procfs), str(node.sysfs), devfs=str(node.devfs)))
    return " ".join([verdict.status, *(f"{f.reason}({f.subject})" for f in verdict.findings)])


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (lambda port: None, "pass"),  # with no issm or umad device at all
        (lambda port: port.lose_uverbs(), "fail CANNOT_OPEN(mlx5_1:1)"),
        (lambda port: port.device_node.unlink(), "fail CANNOT_OPEN(mlx5_1:1)"),
        (lambda port: port.device_node.chmod(0o600), "warn CANNOT_OPEN(mlx5_1:1)"),
        (lambda port: port.device_node.chmod(0o660), "pass"),
    ],
)
def test_an_active_port_that_no_job_can_open_fails_at_first_sight(node, fault, expected):
    fault(standin.install_ports(node, 2)[1])
    assert look(Bench(CHECK), node) == expected


@pytest.mark.parametrize("folder", ["sys/class/infiniband_verbs", "dev/infiniband"])
def test_no_uverbs_at_all_fails_only_where_there_was_one(node, folder):
    standin.install_ports(node, 1)
    bench = Bench(CHECK)
    look(bench, node)
    shutil.rmtree(node.root / folder)
    assert look(bench, node) == "fail CANNOT_OPEN(mlx5_0:1)"
    fresh = Bench(CHECK).run(Paths(sysfs=str(node.sysfs), devfs=str(node.devfs)))
    assert (fresh.status, "not checked: whether jobs can open 1 port" in fresh.summary) == ("pass", True)


@pytest.mark.parametrize("name", ["smi0", "planes"])
def test_the_planes_of_a_connectx_8_are_no_ports(node, name):
    standin.Port(node, "mlx5_0", "0000:0b:00.0", rate="800 Gb/sec (4X XDR)").add_planes(name)
    assert look(Bench(CHECK), node) == look(Bench(CHECK, expected_rate_gbps=800), node) == "pass"
    assert look(Bench(CHECK, expected_count=4), node) == "fail MISSING()"


def test_planes_that_an_earlier_release_remembered_are_forgotten_and_their_card_is_not():
    bench, parent, planes = Bench(CHECK), card(0), card(0, name="smi0")
    tell(bench, parent, planes)
    planes = Reading(msgspec.structs.replace(planes.device, sub_device=True))
    assert tell(bench, Reading(parent.device, Outcome("timeout")), planes) == "error TIMEOUT(mlx5_0)"
    assert tell(bench) == "fail MISSING(mlx5_0:1)"


def test_virtual_functions_are_watched_if_asked(node):
    (port,) = standin.install_ports(node, 1)
    node.write(port.pci / "physfn", "")
    bench = Bench(CHECK, virtual_functions=True)
    assert (look(Bench(CHECK), node), look(bench, node)) == ("skip", "pass")
    port.down()
    assert look(bench, node) == "fail DOWN(mlx5_0:1)"


def test_a_container_that_was_given_some_of_the_devices_does_not_fail_the_others(node):
    standin.install_ports(node, 2)[1].device_node.unlink()
    (node.procfs / "self/ns").mkdir(parents=True)
    (node.procfs / "self/ns/pid").symlink_to("pid:[4026532999]")
    verdict = Bench(CHECK).run(Paths(str(node.procfs), str(node.sysfs), devfs=str(node.devfs)))
    assert (verdict.status, "whether jobs can open 1 port" in verdict.summary) == ("pass", True)
