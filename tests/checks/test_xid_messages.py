"""Faults that the driver logs with no Xid or no word Fatal, remedies, and records that a person injects."""

import pytest

from checks.gpu import CHECK as GPU_CHECK
from checks.gpu.probe import Observation
from checks.testing import Bench
from tests.checks.gpu_readings import board
from tests.checks.test_xid import GPU, NEW_UUID, OTHER, GpuNode, recovery, xid

RESET = "Assertion failed: Reset required [NV_ERR_RESET_REQUIRED] (0x00000062) returned from status @ a.c:1"
LOST = "Check failed: GPU lost from the bus [NV_ERR_GPU_IS_LOST] (0x0000000F) returned from call() @ a.c:1"
ECHO = f"NVRM: nvAssertOkFailedNoLog: {RESET}"
MESSAGES = [
    (RESET, "fail", "RESET_REQUIRED"),
    (LOST, "fail", "GPU_LOST"),
    ("rpcSendMessage failed with status 0x0000000f for fn 10!", "fail", "GPU_LOST"),
    ("GspRmFree failed: hClient=0x1; paramsStatus=0x00000000; status=0x00000062", "fail", "RESET_REQUIRED"),
    ("(the GPU may be in a bad state and may need to be reset)", "fail", "RESET_REQUIRED"),
    ("SEC_FAULT lockdown detected. This is fatal. RM will now shut down.", "fail", "RESET_REQUIRED"),
    ("uvm encountered global fatal error 0x60, requiring os reboot to recover.", "fail", "REBOOT_REQUIRED"),
    ("This PCI I/O region assigned to your NVIDIA device is invalid:\nNVRM: BAR0", "warn", "PROBE_FAILED"),
    ("FATAL: Failed to re-allocate BAR1.", "warn", "PROBE_FAILED"),
    ("Cannot initialize GSP firmware RM", "warn", "DRIVER_ERROR"),
    ("Getting peer1's postRxDetLinkMask failed!", "warn", "NVLINK_ERROR"),
    ("GPU3 marked Degraded. Error originated on linkId 4!", "warn", "NVLINK_ERROR"),
]


@pytest.fixture
def gpus():
    return GpuNode()


def found(node):
    return [(finding.status, finding.reason) for finding in node.judge().findings]


@pytest.mark.parametrize("head", ["NVRM: ", "NVRM: someFunction: ", "NVRM: GPU2 someFunction: ", "NVRM f: "])
@pytest.mark.parametrize(("message", "status", "reason"), MESSAGES)
def test_a_gpu_that_is_given_up_with_no_xid(gpus, head, message, status, reason):
    assert found(gpus.log(head + message)) == [(status, reason)]


@pytest.mark.parametrize(
    "text",
    [
        "NVRM: nvCheckOkFailedNoLog: Check failed: Out of memory [NV_ERR_NO_MEMORY] (0x00000051) returned from",
        "NVRM: nvAssertFailedNoLog: Assertion failed: status == NV_ERR_GPU_IS_LOST @ rs_client.c:844",
        "NVRM: rpcRmApiAlloc_GSP: GspRmAlloc failed: hClient=0x00000062; status=0x00000056",
        "NVRM: The NVIDIA probe routine was not called for 4 device(s).",
    ],
)
def test_the_drivers_everyday_complaints_pass(gpus, text):
    assert found(gpus.log(text)) == []


@pytest.mark.parametrize("name", ["NVRM: ", "NVRM: f: ", "NVRM: functions", "NVRM f", "NVRM: Xid (PCI:"])
@pytest.mark.parametrize(
    "record",
    [
        "{}[77]: segfault at 0 ip 0 sp 0 error 4 in {}[400000+1000]",
        "{}: page allocation failure: order:0, mode:0xcc0(GFP_KERNEL), nodemask=(null),cpuset={}",
        "{} (77): {}",
    ],
)
def test_a_job_cannot_forge_them_with_its_names(gpus, name, record):
    texts = [xid(79), ECHO, "79, x", "): 79, x", *(message for message, *_ in MESSAGES)]
    assert found(gpus.log(*(record.format(name[:15], text) for text in texts))) == []


def test_a_version_that_a_program_claims_is_no_xid(gpus):
    verdict = gpus.log(f"NVRM: API mismatch: the client has the version {xid(79)}, but").judge()
    assert verdict.status == "warn"


@pytest.mark.parametrize(
    "unfinished",
    [
        "NVRM: gpuSetContainedErrorState: Failed to mark GPU for pending reset",
        "NVRM: GPU1 eventDeliverNotification: failed to deliver event 0x5",
        f"NVRM: GPU {OTHER}: Failed to register linux devfreq",
    ],
)
def test_an_xid_that_continues_an_unfinished_line_counts(gpus, unfinished):
    [finding] = gpus.log(unfinished + unfinished + xid(95)).judge().findings
    assert (finding.status, finding.reason, finding.subject) == ("fail", "95", GPU)


def test_an_xid_after_other_text_of_the_driver_is_mentioned(gpus):
    assert "1 with an Xid after other text" in gpus.log(f"NVRM: odd words{xid(79)}").judge().summary


@pytest.mark.parametrize("blank", ["...", "xxxx:xx:xx", "<redacted>"])
def test_an_xid_whose_address_was_blanked_out_counts(gpus, blank):
    [finding] = gpus.log(f"NVRM: Xid (PCI:{blank}): 79, x").judge().findings
    assert str(finding).startswith("XID_ERROR[79]: The GPU has fallen off the bus")


def test_an_echo_of_an_xid_is_left_out_and_ends_with_it(gpus):
    assert gpus.log(xid(119), ECHO).reasons() == ["119"]
    assert gpus.clear(GPU) == gpus.restart().reasons() == []
    assert gpus.log(ECHO).reasons() == ["RESET_REQUIRED"]
    assert gpus.reboot().log(xid(119), ECHO).nvml(1).reasons() == ["119"]
    assert gpus.nvml(0).reasons() == []
    assert gpus.reboot().log(xid(119), ECHO, recovery(1, 0)).reasons() == []
    assert gpus.log(ECHO).reasons() == ["RESET_REQUIRED"]


def test_an_upgrade_does_not_raise_the_echo_of_a_fault_that_was_cleared(gpus):
    gpus.log(xid(119)).clear()
    del gpus.bench.memory["knows_echoes"]
    assert gpus.log(ECHO).restart().reasons() == []
    assert gpus.log(ECHO).reasons() == ["RESET_REQUIRED"]


def test_the_end_of_an_imex_recovery_ends_no_call_for_a_reset(gpus):
    assert gpus.log(ECHO, recovery(0, 5)).reasons() == ["RESET_REQUIRED", "154"]
    assert gpus.nvml(0).reasons() == ["RESET_REQUIRED"]
    assert gpus.log(recovery(5, 0)).reasons() == ["RESET_REQUIRED"]


def test_the_echo_of_an_ignored_gpu_fails_nothing():
    assert GpuNode(ignore=[GPU]).log(xid(79), f"NVRM: f: {LOST}").reasons() == []


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("10006, TSENSE OVERT Threshold reached. Shutting Down", "fail"),
        ("10004, PMGR OVERT Threshold reached. Shutting Down", "fail"),
        ("10007, IO failure", "fail"),
        ("26006, SOE HALTED", "fail"),
        ("26002, SOE init failed(2)", "fail"),
        ("26001, Failed to reset SOE(0)", "fail"),
        ("28005, OSFP Thermal SOE Heartbeat Shutdown", "fail"),
        ("10004, NVSWITCH Temperature 102C | TSENSE WARN Threshold 100C", "warn"),
        ("26004, Timed out while waiting for SOE command completion.", "warn"),
    ],
)
def test_a_switch_that_has_stopped_fails_without_the_word_fatal(gpus, message, status):
    [finding] = gpus.log(f"nvidia-nvswitch0: SXid (PCI:0000:06:00.0): {message}").judge().findings
    assert (finding.status, "non-fatal" in finding.detail) == (status, status == "warn")


@pytest.mark.parametrize(
    ("info", "status"),
    [(38 << 20 | 0x1C6, "warn"), (40 << 20 | 0x11, "warn"), (37 << 20 | 0x1C6, "fail"), (38 << 20, "fail")],
)
def test_link_events_that_nvidia_says_to_ignore_only_warn(gpus, info, status):
    assert found(gpus.log(xid(149, f"NETIR_LINK_EVT Fatal XC0 i0 Link 03 ({info:#010x} 0x0)"))) == [
        (status, "149")
    ]


@pytest.mark.parametrize("action", range(1, 9))
def test_xid_and_gpu_give_one_remedy_for_a_recovery_action(gpus, action):
    [polled] = Bench(GPU_CHECK).judge(Observation(board(count=1, recovery_action=action))).findings
    [logged] = gpus.log(recovery(0, 3), recovery(3, action)).judge().findings
    [remembered] = gpus.overwrite().restart().judge().findings
    pending, _ = gpus.reboot().log(xid(109)).nvml(action).judge().findings
    assert {(f.status, f.action, f.repair) for f in (polled, logged, remembered, pending)} == {
        ("fail", polled.action, "none" if action in (3, 5) else "reset")
    }


@pytest.mark.parametrize("has_gpus", [True, False])
def test_an_injected_xid_is_mentioned_and_does_not_count(has_gpus):
    verdict = GpuNode(has_gpus).log("systemd[1]: hello", xid(79), injected=True).judge()
    assert (verdict.findings, verdict.samples) == ([], [])
    assert "1 injected record did not count, the last XID_ERROR[79]" in verdict.summary
    assert "accept_injected = true" in verdict.summary


@pytest.mark.parametrize("header", ["", "kernel: ", "[  12.345678] "])
def test_an_accepted_one_fails_with_a_label_and_no_repair_until_it_is_cleared(header):
    gpus = GpuNode(accept_injected=True)
    gpus.log(header + xid(79), injected=True).judge()
    [finding] = gpus.overwrite().restart().judge().findings
    assert (finding.status, finding.repair, finding.injected) == ("fail", "none", True)
    assert str(finding).startswith(f"XID_ERROR[79]: injected: GPU {GPU}")
    assert gpus.clear() == gpus.restart().reasons() == []


def test_a_line_that_a_logger_passed_on_to_kmsg_never_counts():
    verdict = GpuNode(accept_injected=True).log(f"job[7]: {xid(79)}", injected=True).judge()
    assert (verdict.status, "1 injected record with an Xid not in" in verdict.summary) == ("pass", True)


def test_injected_faults_make_no_repeat_offender():
    gpus = GpuNode(accept_injected=True)
    for _ in range(4):
        assert gpus.reboot().nvml().log(xid(79), injected=True).reasons() == ["79"]
    assert gpus.reboot().reasons() == []
    assert gpus.fail_in_boots(xid(79)) == ["79"]


def test_an_injected_record_changes_nothing_of_a_real_fault():
    gpus = GpuNode(accept_injected=True).log(xid(119), recovery(0, 1))
    before = gpus.judge().findings
    gpus.log(recovery(1, 0), f"NVRM: GPU at PCI:{GPU[:-2]}: {NEW_UUID}", xid(119), injected=True)
    assert gpus.judge().findings == before
