import functools

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks.kernel import CHECK, HostDigest
from checks.kernel.reasons import CODE
from checks.kernel.rules import classify
from checks.testing import Bench
from tests.checks.ring import Ring

PORT, NIC = "0000:00:03.1", "0000:5e:00.0"
MLX5 = f"mlx5_core {NIC}: poll_health:801:(pid 0): "
UE = "EDAC MC3: 1 UE memory read error on CPU_SrcID#1_MC#1_Chan#2_DIMM#0 (channel:2 slot:0 page:0x1 grain:32)"
LOCKUP = "watchdog: BUG: soft lockup - CPU#7 stuck for 23s! [python:4242]"
DAY = 86400

# By reason: each message, with its subject.
MESSAGES = {
    "MEMORY_UNCORRECTED": [
        (UE, "MC3"),
        ("EDAC MC0: 1 UE on unknown memory (page:0x1 offset:0x0 grain:1)", "MC0"),
        ("mce: Uncorrected hardware memory error in user-access at 3710b3400", ""),
        ("Memory failure: 0x3710b3: recovery action for dirty LRU page: Recovered", ""),
        ("Memory failure: 0x3710b3: Sending SIGBUS to python:77 due to hardware memory corruption", ""),
    ],
    "MACHINE_CHECK_UNCORRECTED": [
        ("mce: [Hardware Error]: CPU 34: Machine Check Exception: 5 Bank 1: bd80000000100134", ""),
        ("[Hardware Error]: Uncorrected, software restartable error.", ""),
        ("{2}[Hardware Error]: event severity: fatal", ""),
    ],
    "MACHINE_CHECK": [
        ("mce: [Hardware Error]: Machine check events logged", ""),
        ("mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 6: ee2000000040110a", ""),
        ("[Hardware Error]: Deferred error, no action required.", ""),
        ("[Hardware Error]: event severity: fatal", ""),
        ("{1}[Hardware Error]: event severity: recoverable", ""),
        ("MCE: Killing python:77 due to hardware memory corruption fault at 7f0000000000", ""),
    ],
    "PCIE_FATAL": [
        (f"pcieport {PORT}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer", PORT),
        (f"nvidia {NIC}: AER: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible", NIC),
        (f"pcieport {PORT}: AER: Multiple Uncorrected (Fatal) error received: {NIC}", NIC),
        (f"pcieport {PORT}: AER: Uncorrectable (Fatal) error message received from {NIC}", NIC),
        (f"pcieport {PORT}: DPC: containment event, status:0x1f05, ERR_FATAL received from {NIC}", PORT),
    ],
    "PCIE_ERROR": [
        (f"pcieport {PORT}: PCIe Bus Error: severity=Uncorrectable (Non-Fatal), type=Transaction", PORT),
        (f"pcieport {PORT}: AER: Uncorrected (Non-Fatal) error received: {NIC}", NIC),
        (f"pcieport {PORT}: DPC: containment event, status:0x1f01 source:0x0000", PORT),
        (f"pcieport {PORT}: AER: device recovery failed", PORT),
    ],
    "NVME_DISABLED": [
        ("nvme nvme2: Disabling device after reset failure: -19", "nvme2"),
        ("nvme nvme2: Removing after probe failure status: -19", "nvme2"),
    ],
    "NVME_RESET": [
        ("nvme nvme0: controller is down; will reset: CSTS=0xffffffff, PCI_STATUS=0x10", "nvme0"),
        ("nvme nvme0: I/O 12 QID 4 timeout, reset controller", "nvme0"),
        ("nvme nvme4: I/O tag 22 (2016) opcode 0x2 (Admin Cmd) QID 0 timeout, reset controller", "nvme4"),
        ("nvme nvme0: Device not ready; aborting reset, CSTS=0x1", "nvme0"),
    ],
    "NVME_TIMEOUT": [("nvme nvme0: I/O tag 7 (a007) QID 3 timeout, completion polled", "nvme0")],
    "DISK_ERROR": [
        ("I/O error, dev nvme0n1, sector 8 op 0x0:(READ) flags 0x0 phys_seg 1 prio class 2", "nvme0n1"),
        ("blk_update_request: critical medium error, dev sda, sector 8", "sda"),
        ("nvme0n1: I/O Cmd(0x2) @ LBA 0, 8 blocks, I/O Error (sct 0x3 / sc 0x71)", "nvme0n1"),
        ("block nvme0n1: no available path - failing I/O", "nvme0n1"),
    ],
    "FILESYSTEM_ERROR": [
        ("EXT4-fs error (device dm-0): ext4_find_entry:1455: inode #2: comm ls: reading directory", "dm-0"),
        ("Aborting journal on device dm-0-8.", "dm-0"),
        ("XFS (md0): Metadata CRC error detected at xfs_agf_read_verify+0x1/0x2, xfs_agf block 0x1", "md0"),
        ("BTRFS: error (device sda2: state A) in __btrfs_free_extent:3092: errno=-5 IO failure", "sda2"),
    ],
    "FILESYSTEM_DOWN": [
        ("EXT4-fs (nvme0n1p2): Remounting filesystem read-only", "nvme0n1p2"),
        ("XFS (md0): Metadata I/O Error (0x1) detected at f+0x1 (a.c:1).  Shutting down filesystem.", "md0"),
        ("XFS (md0): Filesystem has been shut down due to log error (0x2).", "md0"),
        ("BTRFS info (device sda2: state EA): forced readonly", "sda2"),
    ],
    "NIC_FIRMWARE": [
        (MLX5 + "device's health compromised - reached miss count", NIC),
        (MLX5 + "Fatal error 1 detected", NIC),
        (MLX5 + "Health issue observed, firmware internal error, severity(3) ERROR:", NIC),
        (MLX5 + "2RST_QP(0x50a) timeout. Will cause a leak of a command resource", NIC),
        (f"bnxt_en {NIC} eth2: Firmware reset aborted", NIC),
    ],
    "NIC_OVERHEATED": [
        (MLX5 + "High temperature on sensors with bit set 0 8000", NIC),
        (f"mlx5_core {NIC}: Port module event[error]: module 0, Cable error, High Temperature", NIC),
    ],
    "NIC_TIMEOUT": [
        ("NETDEV WATCHDOG: eth0 (ixgbe): transmit queue 3 timed out", "eth0"),
        (f"mlx5_core {NIC} ens1: NETDEV WATCHDOG: CPU: 4: transmit queue 3 timed out 15000 ms", "ens1"),
    ],
    "SOFT_LOCKUP": [
        (LOCKUP, ""),
        ("rcu: INFO: rcu_preempt detected stalls on CPUs/tasks:", ""),
        ("BUG: workqueue lockup - pool cpus=3 node=0 flags=0x0 nice=0 stuck for 57s!", ""),
    ],
    "HARD_LOCKUP": [("NMI watchdog: Watchdog detected hard LOCKUP on cpu 12", "")],
    "HUNG_TASK": [("INFO: task kworker/u8:2:91 blocked for more than 120 seconds.", "")],
    "OOPS": [
        ("Oops: 0000 [#1] PREEMPT SMP NOPTI", ""),
        ("Internal error: Oops: 0000000096000004 [#1] SMP", ""),
        ("BUG: kernel NULL pointer dereference, address: 0000000000000008", ""),
    ],
    "NFS_NOT_RESPONDING": [("nfs: server 192.0.2.7 not responding, still trying", "192.0.2.7")],
}
CASES = [(reason, *message) for reason, messages in MESSAGES.items() for message in messages]
FAILURES = {"MEMORY_UNCORRECTED", "MACHINE_CHECK_UNCORRECTED", "PCIE_FATAL", "NVME_DISABLED"}


def host(**settings):
    bench = Bench(CHECK, **settings)
    return Ring(bench, functools.partial(HostDigest, bench.settings))


@pytest.mark.parametrize(("reason", "text", "subject"), CASES)
def test_a_message_warns_unless_it_proves_a_hardware_fault(reason, text, subject):
    (finding,) = host().log(text).judge().findings
    assert (finding.marker, finding.subject) == (f"KERNEL_FAULT[{reason}]", subject)
    assert finding.status == ("fail" if reason in FAILURES else "warn")
    assert (finding.repair != "none") == (reason in FAILURES)
    assert " ".join(text.split()) in finding.detail


def test_every_reason_has_a_message_above():
    assert CODE.reasons.keys() - MESSAGES.keys() == {"RECORDS_LOST", "TOO_MANY"}


@pytest.mark.parametrize(
    "text",
    [
        "mce: CPU0: Thermal monitoring enabled (TM1)",
        "EDAC MC0: Giving out device to module skx_edac controller Skylake Socket#0 IMC#0",
        "EDAC MC0: 1 CE memory read error on CPU_SrcID#0_MC#0_Chan#0_DIMM#0 (channel:0 page:0x1)",
        "{1}[Hardware Error]: event severity: corrected",
        "Memory failure: 0x3710b3: invalidated",
        f"pcieport {PORT}: PCIe Bus Error: severity=Corrected, type=Physical Layer, (Receiver ID)",
        f"pcieport {PORT}: DPC: error containment capabilities: Int Msg #0, RPExt+ PoisonedTLP+",
        "nvme nvme0: Shutdown timeout set to 10 seconds",
        "I/O error, dev loop3, sector 0 op 0x0:(READ)",
        "I/O error, dev sr0, sector 0 op 0x0:(READ)",
        "EXT4-fs error (device loop0): ext4_lookup:1855: inode #2: comm ls: deleted inode referenced",
        "EXT4-fs (sda1): re-mounted. Opts: errors=remount-ro",
        f"mlx5_core {NIC}: mlx5_pcie_event:301:(pid 9): PCIe slot advertised sufficient power (75W).",
        "NMI watchdog: Enabled. Permanently consumes one hw-PMU counter.",
        "traps: python[77] general protection fault ip:7f sp:7f error:0 in libc.so.6[7f+1000]",
        "Memory cgroup out of memory: Killed process 77 (python) total-vm:1kB",
    ],
)
def test_a_healthy_node_and_a_failing_job_pass(text):
    verdict = host().log(text).judge()
    assert (verdict.status, verdict.findings) == ("pass", [])


@pytest.mark.parametrize(
    "line",
    [
        "{name}[77]: segfault at 0 ip 0 sp 0 error 4 in {file}[400000+1000]",
        "{name}[77]: segfault at 0 ip 0 sp 0 error 4 in \n{file}[400000+1000]",
        "{name} invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0",
        "{name}: page allocation failure: order:4, mode:0xcc0, nodemask=(null),cpuset={file}",
        'audit: type=1400 audit(1.2:3): comm="{name}" name="{file}"',
    ],
)
def test_a_job_cannot_forge_a_message_with_its_process_and_file_names(line):
    forged = [line.format(name=text[:length], file=text) for _, text, _ in CASES for length in range(16)]
    assert host().log(*forged).judge().findings == []


@given(st.sampled_from(CASES), st.integers(0, 100), st.text(max_size=5))
def test_a_mangled_line_never_breaks_the_check(case, at, damage):
    assert host().log(case[1][:at] + damage + case[1][at + 1 :]).judge().status != "error"


def test_a_failure_stays_until_it_is_cleared_while_a_warning_lapses():
    node = host().log(LOCKUP, UE)
    assert node.reasons() == ["MEMORY_UNCORRECTED", "SOFT_LOCKUP"]
    assert node.restart().reasons(after=DAY) == ["MEMORY_UNCORRECTED"]
    assert node.clear("MC0") == ["MEMORY_UNCORRECTED"]
    assert node.clear("MC3") == node.restart().reasons() == []


def test_a_failure_outlives_its_record_but_not_a_reboot():
    node = host().log(UE)
    node.judge()
    assert node.overwrite().restart().reasons() == ["MEMORY_UNCORRECTED"]
    assert node.reboot().reasons() == []


def test_an_nfs_server_is_a_shared_problem_until_it_is_back():
    node = host().log(*(f"nfs: server {name} not responding, still trying" for name in ("a", "b")))
    (finding,) = node.log("nfs: server a OK").judge().findings
    assert (finding.subject, finding.scope) == ("b", "shared")
    assert len(node.log("nfs: server a not responding, timed out").judge().findings) == 2


EVICTED = {
    "reason": "EVICTED",
    "pattern": r"evicted by (?P<subject>\S+);",
    "status": "fail",
    "action": "Remount.",
}
EVICTION = "LustreError: 167-0: This client was evicted by fs-OST0001; operations will fail."


def test_a_sites_own_pattern_gives_its_own_finding():
    verdict = host(patterns=[EVICTED]).log(EVICTION).judge()
    (finding,), (sample,) = verdict.findings, verdict.samples
    assert (finding.marker, finding.status, finding.action) == ("KERNEL_FAULT[EVICTED]", "fail", "Remount.")
    assert (sample.labels, sample.value) == ({"reason": "EVICTED", "subject": "fs-OST0001"}, 1)


def test_what_a_site_ignores_is_not_reported():
    assert host(ignore=["MC3"]).log(UE, LOCKUP).reasons() == ["SOFT_LOCKUP"]


def test_new_settings_apply_to_what_was_remembered():
    before = host(patterns=[EVICTED]).log(EVICTION, UE)
    before.judge()
    for settings, statuses in [({"patterns": [EVICTED | {"status": "warn"}]}, ["warn"]), ({}, [])]:
        after = host(ignore=["MC3"], **settings)
        after.bench.memory = before.bench.memory
        assert [finding.status for finding in after.judge().findings] == statuses


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patterns": [EVICTED | {"pattern": "("}]}, "pattern is not a regular expression"),
        ({"patterns": [EVICTED | {"reason": "lower case"}]}, r"patterns\[0\].reason"),
        ({"patterns": [EVICTED | {"reason": "OOPS"}]}, "OOPS is built in"),
        ({"patterns": [EVICTED, EVICTED]}, "EVICTED twice"),
        ({"ignore": ["["]}, "ignore is not a regular expression"),
    ],
)
def test_a_bad_pattern_is_refused(settings, message):
    with pytest.raises(msgspec.ValidationError, match=message):
        host(**settings)


@pytest.mark.parametrize(
    ("named", "read_before", "status"),
    [(False, False, "skip"), (True, False, "error"), (False, True, "error")],
)
def test_an_unreadable_log_skips_only_where_nobody_relied_on_it(named, read_before, status):
    node = host(named=named)
    if read_before:
        node.judge()
    node.error = "cannot read /dev/kmsg: Operation not permitted"
    verdict = node.judge()
    assert verdict.status == status
    assert "Operation not permitted" in verdict.summary + "".join(f.detail for f in verdict.findings)


def test_an_endless_device_name_is_no_fault():
    """Unbounded, the name's pattern took quadratic time."""
    assert classify("BTRFS error (device " + "a" * 200_000) is None
