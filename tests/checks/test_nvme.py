import errno
import json

import msgspec
import pytest

from checks import Clear, Diagnosis, Outcome
from checks.nvme import CHECK
from checks.nvme.probe import Drive, Health, Observation, Refused
from checks.readers.nvme.admin import Refusal
from checks.readers.nvme.controllers import Controller
from checks.readers.nvme.pages import decode_identity, decode_smart
from checks.testing import Bench
from tests.node import eventually, markers
from tests.standins.nvme import devices_key, identify_page, install_drives, smart_page


def address(slot):
    return f"0000:{slot:02x}:00.0"


def drive(slot=1, *, state="live", outcome=None, **values):
    identity = decode_identity(identify_page(**{"serial": f"S{slot}"} | values))
    controller = Controller(
        f"nvme{slot}", address(slot), state, serial=identity.serial, firmware=identity.firmware
    )
    health = Outcome("done", Health(identity, decode_smart(smart_page(**values))))
    return Drive(controller, outcome or health if state == "live" else None)


def refused(slot=1, **why):
    return drive(slot, outcome=Outcome("done", Refused(Refusal("Get SMART Log", **why))))


def seen(*drives):
    return Observation(list(drives))


def told(verdict):
    return verdict.status, sorted(finding.reason for finding in verdict.findings)


PASS = ("pass", [])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, PASS),
        ({"available_spare": 0, "available_spare_threshold": 0, "temperature_kelvin": 0}, PASS),
        ({"available_spare": 10, "num_err_log_entries": 10**7, "sensor_2_kelvin": 370}, PASS),
        ({"temperature_kelvin": 370, "wctemp_kelvin": 0, "cctemp_kelvin": 0}, PASS),
        ({"available_spare": 9}, ("fail", ["SPARE_LOW"])),
        ({"critical_warning": 0x01}, ("fail", ["SPARE_LOW"])),
        ({"critical_warning": 0x02, "temperature_kelvin": 354}, ("fail", ["TEMPERATURE_ALARM"])),
        ({"critical_warning": 0x04}, ("fail", ["RELIABILITY_DEGRADED"])),
        ({"critical_warning": 0x04, "percentage_used": 100}, ("fail", ["WORN_OUT"])),
        (
            {"critical_warning": 0x04, "percentage_used": 120, "media_errors": 1},
            ("fail", ["MEDIA_ERRORS", "RELIABILITY_DEGRADED"]),
        ),
        ({"critical_warning": 0x38}, ("fail", ["BACKUP_FAILED", "PMR_READ_ONLY", "READ_ONLY"])),
        ({"critical_warning": 0x80}, ("warn", ["UNKNOWN_WARNING"])),
        ({"percentage_used": 100}, ("warn", ["WORN"])),
        ({"temperature_kelvin": 352}, PASS),
        ({"temperature_kelvin": 353}, ("warn", ["HOT"])),
        ({"temperature_kelvin": 356}, ("fail", ["OVERHEATED"])),
        ({"firmware": "ERRORMOD"}, ("fail", ["FIRMWARE_FAILED"])),
    ],
)
def test_a_smart_log_gets_its_verdict(values, expected):
    assert told(Bench(CHECK).judge(seen(drive(**values)))) == expected


# Every other report that holds a SMART log passes.
REAL_REPORTS = {
    "fail_backup_capacitor": ("fail", ["BACKUP_FAILED"]),
    "fail_errormod_firmware_no_warning_bit": ("fail", ["FIRMWARE_FAILED", "SPARE_LOW", "WORN"]),
    "fail_read_only_end_of_life": ("fail", ["READ_ONLY", "WORN"]),
    "fail_reliability_not_worn": ("fail", ["MEDIA_ERRORS", "RELIABILITY_DEGRADED"]),
    "fail_spare_low": ("fail", ["SPARE_LOW", "WORN"]),
    "fail_spare_low_read_only": ("fail", ["MEDIA_ERRORS", "READ_ONLY", "SPARE_LOW"]),
    "fail_three_bits": ("fail", ["READ_ONLY", "RELIABILITY_DEGRADED", "SPARE_LOW"]),
    "media_errors_2_pow_32": ("warn", ["MEDIA_ERRORS"]),
    "media_errors_no_warning_bit": ("warn", ["MEDIA_ERRORS"]),
    "temperature_bit_below_zero": ("fail", ["TEMPERATURE_ALARM"]),
    "worn_145_no_warning_bit": ("warn", ["WORN"]),
    "worn_255_reliability_bit": ("fail", ["WORN_OUT"]),
}


def test_reports_of_real_drives_get_their_verdicts(samples):
    verdicts = {}
    for file in (samples / "nvme").glob("*.json"):
        report = json.loads(file.read_text())
        if "smart" in report:
            values = {"wctemp_kelvin": 0, "cctemp_kelvin": 0} | report.get("identify", {}) | report["smart"]
            verdicts[file.stem] = told(Bench(CHECK).judge(seen(drive(**values))))
    assert len(verdicts) > len(REAL_REPORTS)
    assert {name: verdict for name, verdict in verdicts.items() if verdict != PASS} == REAL_REPORTS


def test_a_wear_limit_fails_only_above_it():
    bench = Bench(CHECK, max_percentage_used=90)
    assert told(bench.judge(seen(drive(percentage_used=90)))) == PASS
    assert told(bench.judge(seen(drive(percentage_used=91)))) == ("fail", ["WEAR_LIMIT"])


@pytest.mark.parametrize("subject", [None, address(2), "S1"])
def test_growing_media_errors_follow_the_serial_across_reboots_until_cleared(subject):
    bench = Bench(CHECK)
    assert told(bench.judge(seen(drive(media_errors=7)))) == ("warn", ["MEDIA_ERRORS"])
    bench.reboot()
    moved = seen(drive(2, serial="S1", media_errors=9))
    assert "from 7 to 9" in bench.judge(moved).findings[0].detail
    assert told(bench.judge(moved, clears=[Clear("other")])) == ("fail", ["MEDIA_ERRORS_GROWING"])
    bench.judge(moved, clears=[Clear(subject)])
    assert told(bench.judge(moved)) == ("warn", ["MEDIA_ERRORS"])


def test_a_clear_counts_though_the_drive_cannot_be_read_just_then():
    bench = Bench(CHECK)
    bench.judge(seen(drive()))
    assert bench.judge(seen(drive(media_errors=1))).status == "fail"
    bench.judge(seen(drive(state="resetting")), clears=[Clear(address(1))])
    assert bench.judge(seen(drive(media_errors=1))).status == "warn"


def test_the_errors_of_another_drive_are_not_growth():
    bench = Bench(CHECK)
    bench.judge(seen(drive()))
    assert bench.judge(seen(drive(serial="USED", media_errors=50))).status == "warn"
    twins = seen(drive(1, serial="same"), drive(2, serial="same", media_errors=3))
    assert [bench.judge(twins).status for _ in range(2)] == ["warn", "warn"]


def test_an_emptied_slot_fails_across_reboots_until_cleared():
    bench = Bench(CHECK)
    bench.judge(seen(drive(1), drive(2)))
    bench.reboot()
    assert [f.subject for f in bench.judge(seen()).findings] == [address(1), address(2)]
    [finding] = bench.judge(seen(drive(1))).findings
    assert str(finding) == "NVME_UNHEALTHY[MISSING]: the drive at 0000:02:00.0 (serial S2) is gone"
    bench.judge(seen(drive(1)), clears=[Clear(address(2))])
    assert told(bench.judge(seen(drive(1)))) == PASS


def test_a_renumbered_bus_is_no_loss_unless_a_drive_went_with_it():
    bench = Bench(CHECK)
    bench.judge(seen(drive(1), drive(2)))
    assert told(bench.judge(seen(drive(2, serial="S1"), drive(3, serial="S2")))) == PASS
    assert told(bench.judge(seen(drive(3, serial="S1")))) == ("fail", ["MISSING"])


def test_a_virtual_machine_that_restarts_on_another_host_has_lost_no_drive():
    bench = Bench(CHECK)
    bench.judge(seen(drive(1), drive(2)))
    bench.reboot()
    assert told(bench.judge(seen(drive(3), drive(4)))) == PASS
    bench.reboot()
    assert [f.subject for f in bench.judge(seen(drive(3), drive(5))).findings] == [address(4)]


def test_a_controller_that_has_not_said_what_it_is_takes_no_slot():
    bench = Bench(CHECK)
    attaching = Drive(Controller("nvme2", address(2), "connecting"))  # it turns out to be a cloud volume
    bench.judge(seen(drive(1), attaching))
    assert told(bench.judge(seen(drive(1)))) == PASS


def test_no_drives_skip_unless_some_are_expected():
    assert Bench(CHECK).judge(seen()).status == "skip"
    assert told(Bench(CHECK, named=True).judge(seen())) == ("fail", ["MISSING"])
    assert told(Bench(CHECK, expected_count=2).judge(seen(drive()))) == ("fail", ["MISSING"])
    assert told(Bench(CHECK, expected_count=1).judge(seen(drive(1), drive(2)))) == PASS


@pytest.mark.parametrize("away", [drive(state="resetting"), refused(errno=errno.EINTR)])
def test_a_reset_is_an_error_until_it_outlasts_its_grace(away):
    bench = Bench(CHECK)
    assert told(bench.judge(seen(away))) == ("error", ["RESETTING"])
    assert told(bench.judge(seen(away), after=121)) == ("fail", ["CONTROLLER_DEAD"])
    assert told(bench.judge(seen(drive()))) == PASS
    assert told(bench.judge(seen(away), after=500)) == ("error", ["RESETTING"])


def test_a_dead_controller_fails_at_once():
    assert told(Bench(CHECK).judge(seen(drive(state="dead")))) == ("fail", ["CONTROLLER_DEAD"])


def test_without_root_it_skips_unless_named():
    denied = seen(refused(errno=errno.EACCES))
    verdict = Bench(CHECK).judge(denied)
    assert (verdict.status, verdict.summary) == ("skip", "reading NVMe SMART logs needs root")
    assert told(Bench(CHECK, named=True).judge(denied)) == ("error", ["MISCONFIGURED"])


def test_missing_device_nodes_skip_only_where_there_never_were_any():
    bench = Bench(CHECK)
    assert bench.judge(seen(refused(errno=errno.ENOENT))).status == "skip"
    bench.judge(seen(drive()))
    assert told(bench.judge(seen(refused(errno=errno.ENOENT)))) == ("error", ["UNREADABLE"])


def test_a_discovered_drive_that_has_no_smart_log_drains_nothing():
    assert told(Bench(CHECK).judge(seen(refused(status=0x109)))) == ("warn", ["UNREADABLE"])
    assert told(Bench(CHECK).judge(seen(refused(status=0x006)))) == ("error", ["UNREADABLE"])


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (Outcome("timeout", steps=[("Identify", 7.9)], diagnosis=Diagnosis(9, "D", "", 0)), "HUNG"),
        (Outcome("stuck", steps=[("Get SMART Log", 0)], seconds=40), "HUNG"),
        (Outcome("timeout", steps=[("Identify", 0.2)], seconds=8), "TIMEOUT"),
        (Outcome("timeout", steps=[("Identify", 7.9)], diagnosis=Diagnosis(9, "R", "", 0)), "TIMEOUT"),
        (Outcome("timeout", seconds=8), "TIMEOUT"),
        (Outcome("crashed", steps=[("Identify", 7.9)]), "CRASHED"),
    ],
)
def test_only_an_unanswered_command_is_blamed_on_the_drive(outcome, expected):
    assert told(Bench(CHECK).judge(seen(drive(outcome=outcome))))[1] == [expected]


def test_a_busy_healthy_drive_leaves_the_memory_as_it_is():
    bench = Bench(CHECK)
    first = bench.judge(seen(drive())).memory
    assert bench.judge(seen(drive(power_on_hours=9999, temperature_kelvin=320))).memory == first


def test_a_kernel_name_is_refused_with_the_reason():
    with pytest.raises(msgspec.ValidationError, match="another drive after a reboot"):
        Bench(CHECK, devices=["/dev/nvme0n1"])


@pytest.mark.slow
def test_the_agent_exports_the_log_and_denies_on_a_warning_or_a_lost_drive(node):
    drives = install_drives(node, 3)
    drives[1].set(media_errors=0, num_err_log_entries=2**70, thm_temp2_total_time=90)
    node.configure("[checks.nvme]")
    node.serve()
    assert node.gate() == "ADMIT"
    at = {"drive": drives[1].address}
    assert node.metric("nvme_temperature_celsius", sensor="composite", **at) == 35
    assert node.metric("nvme_written_bytes_total", **at) == 512e9
    assert node.metric("nvme_error_log_entries_total", **at) == 2**70
    assert node.metric("nvme_throttle_seconds_total", level="heavy", **at) == 90
    assert {command.timeout_ms for command in drives[1].commands()} == {0}

    drives[1].set(critical_warning=8)
    drives[2].unplug()
    assert markers(node.check("nvme")) == ["NVME_UNHEALTHY[MISSING]", "NVME_UNHEALTHY[READ_ONLY]"]
    assert node.gate().startswith("DENY NVME_UNHEALTHY[MISSING]")

    drives[1].set(critical_warning=0)
    assert node.healthctl("clear", "nvme", "--why", "taken out").returncode == 0
    eventually(lambda: node.gate() == "ADMIT")


def test_a_failed_or_hung_command_is_never_a_healthy_page_and_hides_no_other_drive(node):
    drives = install_drives(node, 6)
    drives[0].hang("smart")
    drives[1].refuse("smart", status=0x6002)
    drives[2].refuse("identify", errno=errno.EINTR)
    drives[3].set(available_spare=1)
    drives[4].unplug()
    result = node.check("nvme", "--set", devices_key(drives[:5]), "--set", "probe_timeout_seconds=3")
    drives[0].heal()
    reasons = {finding["subject"]: finding["reason"] for finding in result["findings"]}
    assert [reasons[each.address] for each in drives[:5]] == [
        "HUNG",
        "UNREADABLE",
        "RESETTING",
        "SPARE_LOW",
        "MISSING",
    ]
    assert "status 0x002 (invalid field)" in json.dumps(result)
    assert len(drives[2].commands()) == 1
    assert drives[5].commands() == []
