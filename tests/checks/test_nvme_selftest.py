import errno
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from checks import Outcome
from checks.nvme_selftest import CHECK
from checks.nvme_selftest.commands import Reply
from checks.nvme_selftest.probe import Checkpoint, Observation, Trial
from checks.nvme_selftest.proof import Attempt, Snapshot
from checks.nvme_selftest.settings import Settings
from checks.readers.nvme.admin import Refusal
from checks.readers.nvme.controllers import Controller
from checks.readers.nvme.pages import Identity
from checks.testing import Bench
from tests.node import HEALTHCTL, eventually, markers
from tests.standins.nvme import (
    ALL_NAMESPACES,
    EXTENDED,
    SHORT,
    devices_key,
    entry,
    install_drives,
    self_test_page,
)

CONTROLLER = Controller("nvme0", "0000:01:00.0", serial="S0")
PASSED, OLD = entry(), entry(power_on_hours=17)


def snapshot(entries=(), running=0, percent=0, *, serial="S0", hours=5000):
    return Snapshot(Identity(serial, "M", "F"), hours, self_test_page(entries, running, percent))


def judged(reply, attempt=None, **trial):
    return Bench(CHECK).judge(
        Observation([Trial(CONTROLLER, False, Outcome("done", reply), attempt, **trial)])
    )


def ran(before, after, *, code=SHORT, seen_running=True, **trial):
    return judged(Reply(after), Attempt(code, before, True, seen_running), **trial)


def told(verdict):
    return verdict.status, *(finding.reason for finding in verdict.findings)


@pytest.mark.parametrize(
    ("before", "after", "seen_running"),
    [
        ([], [PASSED], False),
        ([PASSED, OLD], [PASSED, PASSED, OLD], False),
        ([PASSED] + [OLD] * 19, [PASSED] * 2 + [OLD] * 18, False),
        ([PASSED] * 20, [PASSED] * 20, True),
        ([entry(result=7)], [entry(power_on_hours=5001), entry(result=7)], True),
    ],
)
def test_a_pass_that_pushed_the_old_log_down_is_ours(before, after, seen_running):
    assert told(ran(snapshot(before), snapshot(after), seen_running=seen_running)) == ("pass",)


@pytest.mark.parametrize(
    ("before", "after", "seen_running", "why"),
    [
        ([PASSED], snapshot([PASSED]), False, "never began"),
        ([PASSED], snapshot([PASSED]), True, "ended without a log entry"),
        ([], snapshot([]), True, "ended without a log entry"),
        ([PASSED] * 20, snapshot([PASSED] * 20), False, "never began"),
        ([PASSED], snapshot([PASSED], SHORT, 28), True, "still at 28%"),
        ([OLD], snapshot([PASSED, entry(result=1), OLD]), True, "more than one new entry"),
        ([PASSED, PASSED], snapshot([PASSED]), True, "more than one new entry"),
        ([OLD], snapshot([entry(EXTENDED), OLD]), True, "of another test (extended)"),
        ([], snapshot([OLD]), True, "from power-on hour 17"),
        ([], snapshot([PASSED], serial="NEW"), True, "another drive is there now"),
    ],
)
def test_no_other_pass_counts(before, after, seen_running, why):
    verdict = ran(snapshot(before), after, seen_running=seen_running)
    assert told(verdict) == ("fail", "NO_MATCHING_RESULT")
    assert why in verdict.findings[0].detail


def test_a_budget_that_cuts_the_wait_short_does_not_blame_the_drive():
    assert told(ran(snapshot(), snapshot([], SHORT, 5), cut_short=True)) == ("error", "TIMEOUT")


def test_a_test_from_before_a_long_outage_is_not_resumed():
    assert [Checkpoint({}, 0).recent(Settings(), now) for now in (3600, 86400)] == [True, False]


def test_logs_of_real_drives_get_their_verdicts(samples):
    def report(name):
        return json.loads((samples / f"nvme/{name}.json").read_text())

    def log(name):
        return [entry(**each) for each in report(name)["self_test"]["entries"]]

    empty = snapshot(hours=0)
    assert told(ran(empty, snapshot(log("selftest_extended_pass")), code=EXTENDED)) == ("pass",)
    [fault] = ran(empty, snapshot(log("selftest_failed_segment")), code=EXTENDED).findings
    assert fault.reason == "DRIVE_FAULT"
    assert fault.detail.endswith("gave result 0x7: segment 7 failed, namespace 1, LBA 0")

    busy = snapshot(log("selftest_in_progress_with_same_hour_pass"), EXTENDED, 28, hours=3441)
    assert told(judged(Reply(busy))) == ("fail", "ALREADY_RUNNING")
    for name in ("selftest_two_passes_same_hour", "healthy_pm9a3_empty_selftest_log"):
        stale = snapshot(log(name), hours=report(name)["smart"]["power_on_hours"])
        assert told(ran(stale, stale, code=EXTENDED, seen_running=False)) == ("fail", "NO_MATCHING_RESULT")
    history = log("selftest_old_abort_in_history")
    assert told(ran(snapshot(history), snapshot([entry(power_on_hours=6742), *history]))) == ("pass",)

    for name, key in (
        ("healthy_selftest_log_read_rejected", "self_test_read_status"),
        ("temperature_bit_below_zero", "self_test_read_status"),
        ("selftest_never_run_start_rejected", "self_test_start_status"),
    ):
        assert told(judged(Reply(refusal=Refusal("it", status=report(name)[key] & 0x7FF)))) == (
            "error",
            "REFUSED",
        )


def configure(node, drives, more=""):
    node.configure(
        f"[checks.nvme]\n[checks.nvme_selftest]\n{devices_key(drives)}\npoll_seconds = 0.1\n{more}"
    )


def findings(result, drives):
    by_address = {finding["subject"]: finding for finding in result["findings"]}
    return [by_address.get(drive.address, {"reason": None}) for drive in drives]


@pytest.mark.slow
def test_every_result_code_is_spelt_out_and_only_configured_drives_are_tested(node):
    *drives, system = install_drives(node, 16)
    for result, drive in enumerate(drives):
        drive.plan(result)
    configure(node, [*drives, drives[0]], 'test_length = "extended"')
    found = findings(node.check("nvme_selftest"), drives)
    assert [finding["reason"] for finding in found] == [
        None,
        *["ABORTED"] * 4,
        *["DRIVE_FAULT"] * 3,
        *["ABORTED"] * 2,
        *["UNKNOWN_RESULT"] * 5,
    ]
    assert found[4]["detail"].endswith("gave result 0x4: aborted by a format")
    assert len({finding["detail"].partition("0x")[2][1:] for finding in found[1:10]}) == 9
    assert [drive.commands("start") for drive in drives] == [[("start", ALL_NAMESPACES, EXTENDED, 0)]] * 15
    assert system.commands() == []


def test_drives_that_cannot_or_will_not_test_each_get_their_reason(node):
    drives = busy, raced, stale, slow, unable, refusing, fussy, absent = install_drives(node, 8)
    busy.set_log([entry(EXTENDED)], EXTENDED, 28)
    busy.plan(pace=0)
    raced.refuse("start", status=0x411D)
    stale.set_log([PASSED])
    stale.plan(pace=-1)
    slow.plan(pace=0)
    unable.set(oacs=0x10A)
    refusing.refuse("start", status=0x6002)
    fussy.refuse("start", status=0x400B, nsid=ALL_NAMESPACES)
    fussy.plan(pace=100)
    absent.unplug()
    configure(node, drives, "max_wait_minutes = 0.01")
    found = findings(node.check("nvme_selftest"), drives)
    assert [(finding["reason"], finding.get("status")) for finding in found] == [
        ("ALREADY_RUNNING", "fail"),
        ("ALREADY_RUNNING", "fail"),
        ("NO_MATCHING_RESULT", "fail"),
        ("NO_MATCHING_RESULT", "fail"),
        ("UNSUPPORTED", "error"),
        ("REFUSED", "error"),
        (None, None),
        ("MISSING", "fail"),
    ]
    assert busy.commands("start") == unable.commands("start") == []
    assert [command.cdw10 for command in slow.commands("start")] == [SHORT]  # and no abort
    assert [command.nsid for command in fussy.commands("start")] == [ALL_NAMESPACES, 1]


@pytest.mark.slow
def test_each_run_by_name_of_a_disabled_check_is_a_new_test(node):
    [drive] = install_drives(node, 1)
    configure(node, [drive], "enabled = false")
    node.serve()
    assert [node.check("nvme_selftest")["status"] for _ in range(2)] == ["pass", "pass"]
    assert len(drive.commands("start")) == 2


def test_without_devices_nothing_is_tested(node):
    [drive] = install_drives(node, 1)
    assert markers(node.check("nvme_selftest")) == ["CHECK_ERROR[MISCONFIGURED]"]
    assert drive.commands() == []


def test_a_drive_with_two_ports_and_one_test_at_a_time_is_tested_once(node):
    drives = install_drives(node, 2)
    for drive in drives:
        drive.set(serial="DUAL", dsto=1)
    configure(node, drives)
    assert node.check("nvme_selftest")["status"] == "pass"
    assert [len(drive.commands("start")) for drive in drives] == [1, 0]


def polled_again(drive, command="self-test-log"):
    count = len(drive.commands(command))
    eventually(lambda: len(drive.commands(command)) >= count + 2)


def test_a_reset_a_hang_and_an_unplug_in_mid_test(node):
    drives = aborted, resumed, silent, hung, pulled = install_drives(node, 5)
    for drive in drives:
        drive.plan(pace=0)
    configure(node, drives, "probe_timeout_seconds = 3")
    with ThreadPoolExecutor() as pool:
        checking = pool.submit(node.check, "nvme_selftest")
        eventually(lambda: pulled.commands("start"))
        polled_again(pulled)
        aborted.set_state("resetting")
        resumed.refuse("identify", errno=errno.EINTR)
        polled_again(resumed, "identify")
        aborted.set_log([entry(result=2)])
        aborted.set_state("live")
        resumed.set_log([PASSED])
        resumed.heal()
        silent.set_log([])
        pulled.unplug()
        hung.hang("self-test-log")
        found = findings(checking.result(), drives)
    hung.heal()
    assert [finding["reason"] for finding in found] == [
        "ABORTED",
        None,
        "NO_MATCHING_RESULT",
        "HUNG",
        "MISSING",
    ]
    assert "controller reset" in found[0]["detail"]
    assert "no answer to Get Self-test Log" in found[3]["detail"]


@pytest.mark.slow
def test_it_blocks_nothing_resumes_after_a_restart_and_keeps_the_pages(node):
    [drive] = install_drives(node, 1)
    drive.set_log([PASSED])
    drive.plan(pace=0)
    configure(node, [drive])
    node.serve()
    client = subprocess.Popen([HEALTHCTL, "check", "nvme_selftest"], env=node.env, stdout=subprocess.DEVNULL)
    try:
        eventually(lambda: drive.commands("start"))
        assert node.gate(job=7) == "ADMIT"
        assert node.check("nvme")["status"] == "pass"
        polled_again(drive)
        node.agent.send_signal(signal.SIGSTOP)  # so that it sees no client leave
    finally:
        client.kill()
        client.wait()
    node.stop(signal.SIGKILL)

    drive.set_log([entry(result=6), PASSED])
    node.serve()
    eventually(lambda: node.gate().startswith("DENY NVME_SELFTEST_FAILED[DRIVE_FAULT]"))
    assert len(drive.commands("start")) == 1
    kept = {file.name.rpartition("-")[2]: file.read_bytes() for file in node.state_dir.rglob("*.bin")}
    assert kept == {
        "before.bin": self_test_page([PASSED]),
        "after.bin": self_test_page([entry(result=6), PASSED]),
    }

    drive.plan()
    assert node.check("nvme_selftest")["status"] == "pass"
    assert node.gate() == "ADMIT"
