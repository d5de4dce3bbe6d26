import errno
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import BUSY, Outcome, Paths, ProbeError
from checks.contract.inline import InlineContext
from checks.nvme_fio import CHECK, Drive, Observation
from checks.readers import fio
from checks.readers.nvme.controllers import Controller
from checks.testing import Bench
from tests.node import eventually, markers
from tests.standins.benchmarks import Tool, fio_report
from tests.standins.nvme import devices_key, install_drives

FLOORS = {"min_read_mb_per_second": 5000, "min_read_iops": 800_000}


def ran(exit_code=0, stderr="", **figures):
    return Outcome("done", exit_code=exit_code, stdout=fio_report(**figures), stderr=stderr)


def judge(*runs, **settings):
    controller = Controller("nvme0", "0000:c1:00.0", serial="S1", namespaces={"nvme0n1": 1})
    drive = Drive(controller, "nvme0n1", dict(zip(["sequential", "random"], runs, strict=False)))
    return Bench(CHECK, **settings).judge(Observation([drive]))


def test_a_drive_at_its_floors_passes_and_its_figures_are_exported():
    verdict = judge(ran(mb_per_second=5000), ran(iops=800_000), **FLOORS)
    assert (verdict.status, verdict.summary) == (
        "pass",
        "read 1 of 1 drive, at 5000 MB/s and 800000 IOPS or more",
    )
    assert [sample.value for sample in verdict.samples] == [5e9, 800_000]


def test_without_floors_it_says_so():
    assert "no min_read_mb_per_second or min_read_iops is set" in judge(ran(), ran()).summary


@pytest.mark.parametrize(
    ("runs", "status", "reason", "words"),
    [
        (
            (ran(mb_per_second=3100), ran()),
            "fail",
            "LOW_BANDWIDTH",
            "(serial S1) reads 3100 MB/s, below 5000",
        ),
        ((ran(), ran(iops=1000)), "fail", "LOW_IOPS", "gives 1000 IOPS, below 800000"),
        ((ran(1, "fio: io_u error", error=errno.EIO),), "fail", "READ_ERROR", "fio: io_u error"),
        ((ran(), ran(1, error=errno.ENODATA)), "fail", "READ_ERROR", "in random reads"),
        ((ran(1, error=errno.EACCES, moved=0),), "error", "MISCONFIGURED", "needs root"),
        ((ran(1, "fio: no O_DIRECT", error=errno.EINVAL),), "error", "NO_RESULT", "no O_DIRECT"),
        ((ran(moved=0, mb_per_second=0),), "error", "NO_RESULT", "measured no sequential reads"),
        ((Outcome("done", exit_code=1, stderr="no libaio"),), "error", "NO_RESULT", "no libaio"),
        ((Outcome("unstarted", error="fio: No such file"),), "error", "MISCONFIGURED", "install fio"),
        ((Outcome("timeout"),), "error", "TIMEOUT", "timed out"),
        ((ran(),), "error", "TIMEOUT", "no time was left for the random reads"),
    ],
)
def test_the_drive_is_blamed_only_for_what_it_did(runs, status, reason, words):
    [finding] = judge(*runs, **FLOORS).findings
    assert (finding.status, finding.reason, words in finding.detail) == (status, reason, True), finding


@given(st.text(max_size=20), st.integers(0, 400), st.integers(0, 20), st.text('{}[]":,-0e', max_size=4))
def test_fios_report_is_found_among_its_notes_and_damage_never_raises(note, at, cut, filler):
    report = fio_report()
    assert fio.parse(f"note: {note!r}\n{report}\ntrailer").read.bw_bytes == 6e9
    group = fio.parse(report[:at] + filler + report[at + cut :])
    assert group is None or group.read.bw_bytes >= 0


def test_it_reads_the_nvme_checks_drives_read_only_and_a_missing_one_is_an_error(node):
    drives, tool = install_drives(node, 3), Tool(node, "fio")
    node.configure(f"[checks.nvme]\n{devices_key(drives[:2])}")
    drives[0].unplug()
    result = node.check("nvme_fio")
    assert (result["status"], markers(result)) == ("error", ["NVME_FIO_FAILED[MISSING]"])
    assert "read 1 of 2 drives" in result["summary"]
    for call, pattern in zip(tool.calls(), ["read", "randread"], strict=True):
        assert {"--readonly", f"--rw={pattern}", f"--filename={node.devfs}/nvme1n1"} <= set(call)


def test_a_drive_that_goes_away_under_load_fails_though_fio_runs_on(node):
    drives, tool = install_drives(node, 1), Tool(node, "fio")
    node.configure(f"[checks.nvme_fio]\n{devices_key(drives)}")
    tool.hold()
    with ThreadPoolExecutor() as pool:
        result = pool.submit(node.check, "nvme_fio")
        eventually(tool.calls)
        drives[0].unplug()
    assert (result.result()["status"], markers(result.result())) == ("fail", ["NVME_FIO_FAILED[DROPPED]"])


@pytest.mark.slow
def test_it_never_picks_a_drive_itself(node):
    install_drives(node, 1)
    tool = Tool(node, "fio")
    assert markers(node.check("nvme_fio")) == ["CHECK_ERROR[MISCONFIGURED]"]
    refused = node.healthctl("check", "nvme_fio", "--set", 'devices=["/dev/nvme0n1"]')
    assert (refused.returncode, "by-path" in refused.stderr, tool.calls()) == (3, True, [])


def test_a_busy_drive_is_noticed_before_another_is_read_so_that_no_fault_is_dropped(node, monkeypatch):
    drives, tool = install_drives(node, 2), Tool(node, "fio")
    tool.answer(fio_report(error=errno.EIO))
    monkeypatch.setenv("PATH", node.env["PATH"])
    bench = Bench(CHECK, devices=[drive.by_path for drive in drives], runtime_seconds=1)
    paths, lease = Paths(sysfs=str(node.sysfs), devfs=str(node.devfs)), InlineContext.lease

    def second_is_taken(context, resource):
        if resource.endswith(drives[1].address):
            raise ProbeError(BUSY(resource, "a self-test has it"))
        return lease(context, resource)

    with monkeypatch.context() as patch:
        patch.setattr(InlineContext, "lease", second_is_taken)
        assert ([finding.reason for finding in bench.run(paths).findings], tool.calls()) == (["BUSY"], [])
    assert [finding.reason for finding in bench.run(paths).findings] == ["READ_ERROR"] * 2
