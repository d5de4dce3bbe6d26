import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Paths
from checks.contract.judging import plain
from checks.readers.nvme.controllers import find_configured, list_controllers
from checks.readers.nvme.pages import decode_identity, decode_self_test_log, decode_smart
from tests.standins.nvme import SMART, entry, identify_page, install_drives, self_test_page, smart_page


def paths(node):
    return Paths(sysfs=str(node.sysfs), devfs=str(node.devfs))


def test_raw_pages_decode_to_the_values_of_nvme_cli(samples):
    smart = decode_smart((samples / "lab/nvme-smart-healthy.bin").read_bytes())
    theirs = json.loads((samples / "lab/nvme-smart-log.json").read_text())
    assert {name: int(value) for name, value in theirs.items()} == {
        "critical_warning": smart.critical_warning,
        "temperature": smart.temperature_kelvin,
        "avail_spare": smart.available_spare,
        "spare_thresh": smart.available_spare_threshold,
        "percent_used": smart.percentage_used,
        "endurance_grp_critical_warning_summary": smart.endurance_group_warning,
        "data_units_read": smart.data_units_read,
        "data_units_written": smart.data_units_written,
        "host_read_commands": smart.host_read_commands,
        "host_write_commands": smart.host_write_commands,
        "controller_busy_time": smart.busy_minutes,
        "power_cycles": smart.power_cycles,
        "power_on_hours": smart.power_on_hours,
        "unsafe_shutdowns": smart.unsafe_shutdowns,
        "media_errors": smart.media_errors,
        "num_err_log_entries": smart.error_log_entries,
        "warning_temp_time": smart.warning_temperature_minutes,
        "critical_comp_time": smart.critical_temperature_minutes,
        "thm_temp1_trans_count": smart.throttle_transitions[0],
        "thm_temp2_trans_count": smart.throttle_transitions[1],
        "thm_temp1_total_time": smart.throttle_seconds[0],
        "thm_temp2_total_time": smart.throttle_seconds[1],
    }
    assert decode_smart((samples / "lab/nvme-smart-cw4.bin").read_bytes()).critical_warning == 4
    identity = decode_identity((samples / "lab/nvme-id-ctrl.bin").read_bytes())
    assert (identity.serial, identity.model, identity.can_self_test) == ("LAB0", "QEMU NVMe Ctrl", False)


@given(st.fixed_dictionaries({name: st.integers(0, 256**size - 1) for name, (_, size, _) in SMART.items()}))
def test_every_smart_value_survives_decoding_and_json(values):
    smart = plain(decode_smart(smart_page(**values)))
    assert smart["media_errors"] == values["media_errors"]
    assert smart["temperature_kelvin"] == values["temperature_kelvin"]
    assert smart["busy_minutes"] == values["controller_busy_time"]
    assert smart["error_log_entries"] == values["num_err_log_entries"]
    assert smart["sensors_kelvin"][:2] == [values["sensor_1_kelvin"], values["sensor_2_kelvin"]]
    assert smart["throttle_seconds"][1] == values["thm_temp2_total_time"]


@given(st.binary(min_size=564, max_size=564))
def test_any_bytes_decode_to_plain_data(noise):
    assert len(plain(decode_self_test_log(noise))["entries"]) <= 20
    assert plain(decode_identity(noise.ljust(4096, b"\xff")))["serial"].isascii()


@pytest.mark.parametrize("decode", [decode_identity, decode_smart, decode_self_test_log])
def test_a_short_page_is_refused(decode):
    with pytest.raises(ValueError, match="bytes, not 100"):
        decode(bytes(100))


def test_identify_gives_limits_and_abilities():
    identity = decode_identity(identify_page(serial="  AB12\0\0", dsto=1))
    assert (identity.serial, identity.warning_kelvin, identity.critical_kelvin) == ("AB12", 353, 356)
    assert (identity.can_self_test, identity.one_test_per_subsystem) == (True, True)


def test_a_zeroed_log_holds_no_pass_and_garbage_after_the_end_is_ignored():
    assert decode_self_test_log(bytes(564)).entries == ()
    assert len(decode_self_test_log(self_test_page([entry()])[:512].ljust(564, b"\x27")).entries) == 1


def test_only_drives_in_the_node_are_local(node):
    drives = install_drives(node, 4)
    node.write(drives[1].sysfs / "transport", "tcp\n")
    drives[2].set(model="Amazon Elastic Block Store")
    node.write(drives[3].sysfs / "device/physfn", "")
    assert [each.name for each in list_controllers(str(node.sysfs)) if each.local] == ["nvme0"]


def test_names_of_one_controller_give_it_once_even_without_a_link(node):
    [drive] = install_drives(node, 1)
    drive.link.unlink()
    node.write(drive.sysfs / "nvme0n2/nsid", "7\n")
    found, absent = find_configured(paths(node), [drive.by_path, drive.by_path[:-1] + "7-part2"])
    assert ([each.address for each in found], absent) == ([drive.address], [])


def test_a_multipath_namespace_leads_to_the_controller_that_holds_it(node):
    drives = install_drives(node, 2)
    (drives[0].sysfs / "nvme0n1").rename(drives[0].sysfs / "nvme1c0n1")
    (drives[1].sysfs / "nvme1n1").rename(drives[1].sysfs / "nvme0c1n1")
    (node.devfs / "disk/by-id").mkdir()
    (node.devfs / "disk/by-id/nvme-X").symlink_to("../../nvme1n1")
    assert [each.name for each in find_configured(paths(node), ["/dev/disk/by-id/nvme-X"])[0]] == ["nvme0"]


def test_a_stale_link_or_a_deleted_namespace_leads_nowhere(node):
    [drive] = install_drives(node, 1)
    drive.link.with_name("pci-0581:10:00.0-nvme-1").symlink_to("../../nvme0n1")
    names = ["/dev/disk/by-path/pci-0581:10:00.0-nvme-1", drive.by_path[:-1] + "2", "/dev/disk/by-id/none"]
    found, absent = find_configured(paths(node), names)
    assert (found, [each.subject for each in absent]) == ([], ["0581:10:00.0", drive.address, names[2]])
    assert "has no namespace 2" in absent[1].detail
