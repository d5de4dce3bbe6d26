import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import KernelLog, KernelRecord
from checks.contract.judging import encode
from checks.readers import saved_log
from checks.readers.nvml.readings import Identity
from checks.testing import Bench
from checks.xid import CHECK, Observation
from checks.xid.digest import DriverDigest
from checks.xid.memory import Reading
from tests.checks.ring import Ring

GPU, OTHER = "0000:3b:00.0", "0009:06:00.0"
UUID, NEW_UUID = (f"GPU-{digit * 8}-1111-2222-3333-444444444444" for digit in "ab")
DAY = 86400
LINK = "XC0 i0 Link 01 (0x021425c6 0x00000000 0x00000000 0x00000000 0x00000000 0x00000000)"


def xid(number, message="x", gpu=GPU):
    return f"NVRM: Xid (PCI:{gpu[:-2]}): {number}, {message}"


def recovery(before, after, gpu=GPU):
    return xid(154, f"GPU recovery action changed from {before:#x} (Old) to {after:#x} (New)", gpu)


class GpuNode(Ring):
    def __init__(self, has_gpus=True, **settings):
        self.readings = {}
        super().__init__(
            Bench(CHECK, **settings), DriverDigest, lambda log: Observation(log, has_gpus, self.readings)
        )

    def nvml(self, recovery_action=0, uuid=UUID, gpu=GPU):
        self.bench.uptime += 1
        self.readings[gpu] = Reading(
            Identity(gpu, 3, uuid, "1650000000001"), recovery_action, self.bench.uptime
        )
        return self

    def reboot(self):
        self.readings = {}
        return super().reboot()

    def fail_in_boots(self, *texts):
        for text in texts:
            reasons = self.reboot().nvml().log(text).reasons()
        return reasons


@pytest.fixture
def gpus():
    return GpuNode()


ABSENT = [
    "NVRM: The NVIDIA GPU 0000:3b:00.0",
    "NVRM: (PCI ID: 10de:2330) installed in this system has",
    "NVRM: fallen off the bus and is not responding to commands.",
]


@pytest.mark.parametrize(
    ("text", "reason", "status"),
    [
        (xid(79, "pid='<unknown>', name=<unknown>, GPU has fallen off the bus."), "79", "fail"),
        ("NVRM: Xid (0000:3B:00): 48, DBE", "48", "fail"),
        ("NVRM: Xid (PCI:00000000:3b:00.0): 46", "46", "fail"),
        ("NVRM: Xid (PCI:0000:3b:00 GPU-I:03 GPU-CI:00): 31, pid=1, name=a, MMU Fault", "31", "pass"),
        (xid(13), "13", "pass"),
        (xid(109), "109", "warn"),
        (xid(999), "999", "warn"),
        (xid(45, "pid=1, name=a, Ch 00000010"), "45", "pass"),
        (xid(45, "pid=1, name=a, channel 0x10 caused by previous Xid 31"), "45", "pass"),
        (xid(45, "pid=1, name=a, channel 0x10 caused by previous Xid 149"), "45", "warn"),
        (xid(94, "pid=1, Contained: SM (0x1). RST: No, D-RST: No"), "94", "warn"),
        (xid(94, "pid=1, name=a, Contained: SM (0x1). RST: Yes, D-RST: No"), "94", "fail"),
        (xid(94, "Contained: SM (0x1). RST: No, D-RST: Yes"), "94", "fail"),
        (xid(144, f"SAW_MVB  Fatal   {LINK}"), "144", "fail"),
        (xid(145, f"pid=1, name=a_longer_name_than_most, RLW_REMAP Fatal {LINK}"), "145", "fail"),
        (xid(145, f"RLW_REMAP Nonfatal {LINK}"), "145", "warn"),
        (xid(149, f"NETIR_LINK_EVT Nonfatal {LINK}"), "149", "warn"),
        (xid(150, "MSE"), "150", "fail"),
        (recovery(0, 1), "154", "fail"),
        (recovery(4, 0x10), "154", "fail"),
        ("NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.", "FALLEN_OFF_BUS", "fail"),
        ("NVRM: GPU at 0000:3b:00.0 has fallen off the bus.", "FALLEN_OFF_BUS", "fail"),
        ("\n".join(ABSENT), "FALLEN_OFF_BUS", "fail"),
        ("NVRM: GPU 0000:3b:00.0: RmInitAdapter failed! (0x24:0x72:1568)", "INIT_FAILED", "fail"),
    ],
)
def test_a_line_gets_its_status_and_names_its_gpu(gpus, text, reason, status):
    (finding,) = gpus.log(text).judge().findings
    assert (finding.marker, finding.status, finding.subject) == (f"XID_ERROR[{reason}]", status, GPU)
    assert finding.repair == ("reset" if status == "fail" else "none")


@pytest.mark.parametrize(
    ("message", "status"),
    [("Fatal, Link 48 LTSSM Fault Up", "fail"), ("Non-fatal, Link 1 Fatal", "warn"), ("Data {0x1}", "warn")],
)
def test_an_sxid_fails_when_fatal(gpus, message, status):
    sxid = "nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 22013, "
    (finding,) = gpus.log(sxid + message, sxid + "Severity 1 Engine instance 60").judge().findings
    assert (finding.marker, finding.status, finding.subject) == ("SXID_ERROR[22013]", status, "0000:06:00.0")


def test_a_library_of_another_version_warns(gpus):
    verdict = gpus.log("NVRM: API mismatch: the client has the version 1, but\nNVRM: this kernel").judge()
    assert [(f.reason, f.status) for f in verdict.findings] == [("API_MISMATCH", "warn")]


def test_a_message_split_over_three_records_is_one_fault(gpus):
    assert gpus.log(ABSENT[0], "NVRM: is not supported by this driver release.").reasons() == []
    assert gpus.log(ABSENT[0], "eth0: link up", *ABSENT[1:]).reasons() == ["FALLEN_OFF_BUS"]


@pytest.mark.parametrize(
    "text",
    [
        "NVRM: _kgspLogXid119: ****",
        "NVRM: GPU0 RC all channels for critical error 79.",
        f"a.out[77]: segfault at 0 ip 0 sp 0 error 4 in {xid(79)}[400000+1000]",
        f"a.out[77]: segfault at 0 ip 0 sp 0 error 4 in \n{xid(79)}[400000+1000]",
        f"NVRM: [77]: segfault at 0 ip 0 sp 0 error 4 in {' '.join(ABSENT)}[400000+1000]",
        "NVRM: Xid (PCI:[77]: segfault at 0 ip 0 sp 0 error 4 in 0000:3b:00): 79, [400000+1000]",
        f'audit: type=1400 audit(1.2:3): apparmor="DENIED" name="{xid(79)}"',
        xid(13, f"pid=1, name=a, {xid(79)}"),
    ],
)
def test_text_that_a_job_gets_into_the_log_is_no_fault(gpus, text):
    assert gpus.log(text).judge().status == "pass"


def test_an_xid_behind_an_unknown_header_is_not_dropped_in_silence(gpus):
    assert "1 with an Xid after other text did not count" in gpus.log(f"rack=7 {xid(79)}").judge().summary


NAME_PARTS = ["Fatal", " Nonfatal ", "RST: Yes", ", ", ",", "\n", " ", "a", "\\xff", " to 0x0 "]


@given(st.lists(st.sampled_from(NAME_PARTS), max_size=6))
def test_no_process_name_changes_a_status(parts):
    name = "".join(parts).replace("\\xff", "\0")[:15].replace("\0", "\\xff")
    for number, message, status in [
        (145, f"RLW_REMAP Nonfatal {LINK}", "warn"),
        (149, f"NETIR Fatal {LINK}", "fail"),
        (94, "Contained: SM (0x1). RST: No, D-RST: No", "warn"),
        (94, "Contained: SM (0x1). RST: Yes, D-RST: No", "fail"),
        (154, "GPU recovery action changed from 0x4 (Drain and Reset) to 0x1 (GPU Reset Required)", "fail"),
    ]:
        assert GpuNode().log(xid(number, f"pid=1, name={name}, {message}")).judge().status == status


@given(st.sampled_from([xid(79), recovery(1, 0), xid(45, "caused by previous Xid 7"), *ABSENT]), st.data())
def test_a_mangled_line_never_breaks_the_check(line, data):
    at = data.draw(st.integers(0, len(line)))
    assert (
        GpuNode().log(line[:at] + data.draw(st.text(max_size=5)) + line[at + 1 :]).judge().status != "error"
    )


def test_the_cause_comes_before_its_follow_ons(gpus):
    gpus.log(xid(13), recovery(0, 2), xid(45, "caused by previous Xid 79"), xid(79))
    gpus.log(f"NVRM: GPU {GPU}: GPU has fallen off the bus.", xid(74, gpu=OTHER))
    assert gpus.reasons() == ["79", "74", "154", "45"]


def test_a_gpu_that_is_lost_is_still_named_in_full(gpus):
    gpus.nvml().judge()
    (finding,) = gpus.reboot().log(xid(79)).judge().findings
    assert finding.detail.startswith(f"GPU {GPU}: The GPU has fallen off the bus")
    assert f"(index 3, {UUID}, serial 1650000000001)" in finding.detail


def test_without_nvml_the_log_names_the_gpu(gpus):
    gpus.log(f"NVRM: GPU at PCI:0000:3b:00: {UUID}", "NVRM: GPU Board Serial Number: 1234", xid(48))
    assert f"({UUID}, serial 1234)" in gpus.judge().findings[0].detail


def test_a_fault_stays_until_a_reboot_though_its_record_is_gone(gpus):
    assert gpus.log(xid(79)).reasons() == ["79"]
    assert gpus.overwrite().restart().reasons(after=90 * DAY) == ["79"]
    assert gpus.reboot().reasons() == []


def test_a_restart_does_not_revive_a_cleared_fault_but_a_new_record_does(gpus):
    assert gpus.log(xid(119)).clear() == []
    assert gpus.restart().reasons() == []
    assert gpus.log(xid(119)).reasons() == ["119"]


def test_a_clear_does_not_reach_into_the_next_boot(gpus):
    gpus.log("noise", "noise", xid(79)).clear()
    assert gpus.reboot().log(xid(79)).reasons() == ["79"]


def test_a_mild_line_does_not_revive_a_cleared_fatal_one(gpus):
    gpus.log(xid(149, f"NETIR Fatal {LINK}")).clear()
    assert gpus.log(xid(149, f"NETIR Nonfatal {LINK}")).judge().status == "warn"


@pytest.mark.parametrize("spelling", [GPU, "0000:3b:00", "00000000:3B:00.0", "3b:00.0", "PCI:0000:3b:00"])
def test_clearing_one_gpu_leaves_the_others(gpus, spelling):
    assert gpus.log(xid(79), xid(48, gpu=OTHER)).clear(spelling) == ["48"]


def test_a_logged_recovery_ends_that_gpus_earlier_faults_alone(gpus):
    gpus.log(xid(119), recovery(0, 1), xid(48, gpu=OTHER)).judge()
    assert gpus.overwrite().restart().log(recovery(1, 0), xid(120)).reasons() == ["48", "120"]
    assert gpus.log(recovery(0, 0)).restart().reasons() == ["48", "120"]


def test_a_recovery_action_that_returns_to_zero_ends_the_fault(gpus):
    assert gpus.log(xid(119)).nvml(1).reasons() == ["119"]
    assert gpus.restart().nvml(None).reasons() == ["119"]
    assert gpus.nvml(0).reasons() == []
    assert gpus.restart().nvml(0).reasons() == []


def test_a_recovery_action_that_was_never_seen_set_ends_nothing(gpus):
    assert gpus.log(xid(79), recovery(0, 2)).nvml(0).reasons() == ["79", "154"]


@pytest.mark.parametrize("action", [3, 5])
def test_an_action_that_lifts_itself_in_silence_between_two_runs_is_over(gpus, action):
    assert gpus.nvml(0).log(xid(149, f"NETIR Fatal {LINK}"), recovery(0, action)).reasons() == ["149", "154"]
    assert gpus.log(xid(48)).restart().nvml(0).reasons() == ["48"]
    assert gpus.log(recovery(0, action), recovery(action, 1)).nvml(0).reasons() == ["48", "154"]


def test_a_fault_newer_than_the_last_set_action_outlives_the_recovery(gpus):
    gpus.log(xid(119)).nvml(1).judge()
    assert gpus.log(xid(48)).reasons() == ["119", "48"]
    assert gpus.nvml(0).reasons() == ["48"]


def test_an_old_reading_of_zero_ends_nothing(gpus):
    old = dict(gpus.nvml(0).readings)
    gpus.log(xid(119)).nvml(1).judge()
    gpus.readings = old
    assert gpus.reasons() == ["119"]


def test_a_clear_cannot_hide_a_recovery_action(gpus):
    assert gpus.log(xid(119)).nvml(1).clear() == ["RECOVERY_PENDING"]
    assert gpus.log(recovery(1, 0)).reasons() == []


def test_a_recovery_action_escalates_a_warning(gpus):
    assert gpus.log(xid(109)).nvml(1).reasons() == ["RECOVERY_PENDING", "109"]


def test_warnings_lapse_after_a_quiet_day(gpus):
    assert gpus.log(xid(109)).reasons(after=DAY - 60) == ["109"]
    assert gpus.restart().reasons(after=120) == []


def test_a_code_that_the_site_fails_is_latched_and_counts_across_reboots(gpus):
    gpus.bench.severity = {"31": "fail"}
    assert gpus.log(xid(31)).reasons(after=9 * DAY) == ["31"]
    assert gpus.fail_in_boots(xid(31), xid(31)) == ["REPEAT_OFFENDER", "31"]


def test_a_code_that_the_site_lets_through_never_drains(gpus):
    gpus.bench.severity = {"119": "warn"}
    assert gpus.fail_in_boots(*[xid(119)] * 4) == ["119"]


def test_the_end_of_a_recovery_is_no_finding_at_any_rating(gpus):
    gpus.bench.severity = {"154": "fail"}
    assert gpus.log(recovery(3, 0)).judge().findings == []


def test_a_fault_that_returns_after_two_reboots_needs_a_ticket_and_a_clear(gpus):
    assert gpus.fail_in_boots(xid(79), "\n".join(ABSENT)) == ["FALLEN_OFF_BUS"]
    assert gpus.restart().log(xid(79)).reasons() == ["79"]
    assert gpus.fail_in_boots(xid(79)) == ["REPEAT_OFFENDER", "79"]
    for finding in gpus.judge().findings:
        assert finding.repair == "replace"
        assert "hardware ticket" in finding.action
    assert gpus.log(recovery(2, 0)).reasons() == ["REPEAT_OFFENDER"]
    assert gpus.reboot().reasons(after=400 * DAY) == ["REPEAT_OFFENDER"]
    assert gpus.clear(OTHER) == ["REPEAT_OFFENDER"]
    assert gpus.clear(GPU) == []
    assert gpus.fail_in_boots(xid(79)) == ["79"]


@pytest.mark.parametrize(
    "faults",
    [
        [xid(79), xid(79, gpu=OTHER), xid(79)],
        [xid(79), xid(48), xid(119)],
        [xid(109)] * 3,
        ["nvidia-nvswitch1: SXid (PCI:0000:06:00.0): 20034, Fatal, Link 48"] * 3,
    ],
)
def test_other_gpus_other_faults_warnings_and_switches_do_not_add_up(gpus, faults):
    assert len(gpus.fail_in_boots(*faults)) == 1


def test_a_fault_that_takes_the_gpus_one_by_one_is_the_drivers_and_asks_for_no_ticket(gpus):
    for _ in range(4):
        gpus.reboot()
        for gpu in (GPU, OTHER):
            reasons = gpus.log(f"NVRM: GPU {gpu}: RmInitAdapter failed! (0x61:0x0:1596)").reasons()
        assert reasons == ["INIT_FAILED"] * 2
    assert gpus.reboot().reasons() == []


def test_a_clear_after_each_reset_does_not_wipe_the_record(gpus):
    for _ in range(2):
        gpus.fail_in_boots(xid(119))
        assert gpus.clear() == []
    assert gpus.fail_in_boots(xid(119)) == ["REPEAT_OFFENDER", "119"]


def test_an_ignored_gpu_is_only_counted():
    gpus = GpuNode(ignore=["00000000:3B:00.0"])
    assert gpus.log(xid(79), xid(48, gpu=OTHER)).nvml(2).reasons() == ["48"]
    assert len(gpus.judge().samples) == 2


def test_faults_months_apart_do_not_add_up(gpus):
    gpus.fail_in_boots(xid(79), xid(79))
    gpus.judge(after=31 * DAY)
    assert gpus.fail_in_boots(xid(79)) == ["79"]


def test_the_record_belongs_to_the_gpu_and_not_to_its_slot(gpus):
    gpus.fail_in_boots(*[xid(48)] * 3)
    assert gpus.reboot().nvml(uuid=NEW_UUID).log(xid(48)).reasons() == ["48"]
    (finding,) = gpus.reboot().nvml(uuid=NEW_UUID).nvml(gpu=OTHER).judge().findings
    assert (finding.reason, finding.subject) == ("REPEAT_OFFENDER", OTHER)


def test_the_counter_counts_bursts_and_never_falls(gpus):
    def count(node):
        (sample,) = node.judge().samples
        assert (sample.metric.name, sample.labels) == ("xid_errors_total", {"gpu": GPU, "xid": "13"})
        return sample.value

    assert count(gpus.log(*[xid(13)] * 16)) == 1
    assert count(gpus.log(xid(13)).restart()) == 2
    assert count(gpus.overwrite().log(xid(13))) == 3
    assert gpus.restart().clear() == []
    assert count(gpus) == 3
    assert count(gpus.overwrite().restart().log(xid(13))) == 4


def test_a_storm_of_different_xids_stays_small_and_hides_no_fault(gpus):
    gpus.log(*(xid(1000 + number, "x" * 900) for number in range(5000)), xid(79))
    verdict = gpus.judge()
    assert verdict.findings[0].reason == "79"
    assert "TOO_MANY" in [finding.reason for finding in verdict.findings]
    assert len(encode(verdict.memory)) < 100_000


def test_memory_is_steady_while_nothing_happens(gpus):
    before = gpus.log(xid(119)).nvml(1).judge().memory
    assert gpus.log("eth0: link up").nvml(1).judge().memory == before


def test_lost_records_warn_across_a_restart_until_cleared(gpus):
    gpus.lost = 12
    assert "at least 12 kernel records" in gpus.judge().findings[0].detail
    assert gpus.restart().reasons() == ["RECORDS_LOST"]
    gpus.lost = 3
    assert gpus.clear() == gpus.reasons() == []


def test_records_lost_while_the_agent_was_down_warn(gpus):
    verdict = gpus.overwrite(5000).restart().judge()
    assert (verdict.status, "no longer held the first 5000" in verdict.summary) == ("pass", True)
    gpus.log(*["noise"] * 600).judge()
    assert gpus.overwrite().restart().reasons() == []
    assert gpus.overwrite(5000).restart().reasons() == ["RECORDS_LOST"]


def test_an_unreadable_log_is_an_error_that_forgets_no_fault(gpus):
    gpus.log(xid(79)).judge()
    gpus.overwrite().restart().error = "cannot read /dev/kmsg: Operation not permitted"
    fault, error = gpus.judge().findings
    assert (fault.reason, error.status) == ("79", "error")
    assert "Operation not permitted" in error.detail


@pytest.mark.parametrize(("named", "status"), [(False, "skip"), (True, "error")])
def test_a_machine_with_no_gpu_skips_unless_the_check_is_named(named, status):
    laptop = GpuNode(has_gpus=False, named=named)
    laptop.error = "cannot read /dev/kmsg: No such file or directory"
    assert laptop.judge().status == status


def test_the_only_gpu_leaving_the_bus_is_no_reason_to_skip():
    assert GpuNode(has_gpus=False).log(xid(79)).reasons() == ["79"]


def test_only_records_that_matter_rerun_the_check():
    texts = ["eth0: link up", "NVRM: loading NVIDIA UNIX Open Kernel Module", xid(13), recovery(1, 0)]
    assert [DriverDigest().add(KernelRecord(0, 0, text)) for text in texts] == [False, False, True, True]


def test_real_logs_get_their_verdicts(samples):
    with (samples / "xid/index.tsv").open() as index:
        cases = list(csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE))
    assert cases
    for case in cases:
        bench = Bench(CHECK, named=True)
        digest = DriverDigest()
        for record in saved_log.read(str(samples / "xid" / case["file"])):
            digest.add(record)
        bench.uptime = 0
        verdict = bench.judge(Observation(KernelLog(digest.summary(), saved=True)))
        labels = [sample.labels for sample in verdict.samples]
        codes = {seen.get("xid") or f"sxid:{seen['sxid']}" for seen in labels}
        addresses = {(seen.get("gpu") or seen["switch"])[:-2] for seen in labels}
        level = {"fail": "drain", "warn": "warn", "pass": "ignore"}[verdict.status]
        expected_codes = case["expected_codes"].replace("fallen-off-bus", "FALLEN_OFF_BUS")
        assert level == case["expected_level"], case["file"]
        assert (codes or {"-"}) == set(expected_codes.split(",")), case["file"]
        assert (addresses or {"-"}) == set(case["expected_pci"].split(",")), case["file"]


def init_failure(status, gpu=GPU):
    return (
        f"NVRM: GPU {gpu}: RmInitAdapter failed! (0x62:{status}:1941)",
        f"NVRM: GPU {gpu}: rm_init_adapter failed, device minor number 0",
    )


def test_a_driver_that_lacked_memory_to_start_a_gpu_only_warns(gpus):
    for _ in range(3):
        [finding] = gpus.reboot().log(*init_failure("0x51")).judge().findings
        assert (finding.status, finding.reason, finding.repair) == ("warn", "INIT_NO_MEMORY", "none")


def test_a_lack_of_memory_excuses_no_other_failure_to_start(gpus):
    (short, short_echo), (_, broken_echo) = init_failure("0x51"), init_failure("0x65", OTHER)
    gpus.log(short, broken_echo, short_echo, *init_failure("0x65"))
    failed = {f.subject for f in gpus.judge().findings if (f.status, f.reason) == ("fail", "INIT_FAILED")}
    assert failed == {GPU, OTHER}
