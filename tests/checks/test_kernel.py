import asyncio
import functools
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Paths, disk
from checks.host.settings import Settings as HostSettings
from checks.kernel import CHECK, HostDigest, probe
from checks.kernel.reasons import CODE
from checks.kernel.rules import classify
from checks.testing import Bench
from tests.checks.kernel_messages import (
    AMD,
    CASES,
    ENA,
    FAILURES,
    GPU,
    I915,
    LOCKUP,
    MESSAGES,
    MLX5,
    NIC,
    PORT,
    UE,
    XE,
)
from tests.checks.ring import Ring
from tests.standins.nvml import add_pci_device

DAY = 86400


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
    assert CODE.reasons.keys() - MESSAGES.keys() == {"RECORDS_LOST", "TOO_MANY", "NVIDIA_OOPS"}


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
        AMD + "0 uncorrectable hardware errors detected in umc block",
        AMD + "{3}2 correctable hardware errors detected in umc block",
        AMD + "[gfxhub0] no-retry page fault (src_id:0 ring:24 vmid:3 pasid:32770)",
        XE + "*ERROR* [Hardware Error]: L3 BANK correctable-errors detected",
        XE + "GT0: Using GuC firmware from xe/bmg_guc_70.bin version 70.58.0",
        f"efa {NIC} rdmap94s0: Failed to process command REG_MR (opcode 7) err -22",
        ENA + "Device reset completed, status: 0, Driver info: x",
        "LustreError: 11-0: a-OST0003-osc-ffff91: operation ost_write to node 192.0.2.7@tcp failed: rc = -122",
        "Lustre: Mounted work-client",
        "arm-smmu-v3 arm-smmu-v3.3.auto: allocated 524288 entries for cmdq",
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
        "{name}/77: potentially unexpected fatal signal 11.",
        "process '{file}' started with executable stack",
        "LustreError: 77:0:(file.c:240:ll_close_inode_openhandle()) {file}: close failed: rc = -13",
        f"{AMD} in process {{name}} pid 77 thread {{name}} pid 77",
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


OOPS = ["Oops: 0002 [#1] SMP NOPTI", "Modules linked in: nvidia_uvm(OE) nvidia(POE) mlx5_ib"]
IN_NVIDIA = "RIP: 0010:_nv012345rm+0x2a/0x1f0 [nvidia]"


@pytest.mark.parametrize(
    ("frame", "module"),
    [
        (IN_NVIDIA, "nvidia"),
        (" uvm_va_space_destroy+0x1d/0x4f0 [nvidia_uvm]", "nvidia_uvm"),
        (" os_acquire_mutex+0x30/0x40 [nvidia 5f1c2a9e]", "nvidia"),
        ("pc : nv_dma_map_pages.isra.0+0x58/0x2c0 [nvidia]", "nvidia"),
        (" [<ffffffffc0a1b2c3>] rm_ioctl+0x73/0x100 [nvidia]", "nvidia"),
    ],
)
def test_a_crash_inside_nvidias_driver_fails(frame, module):
    findings = host().log(*OOPS, "Call Trace:", frame).judge().findings
    assert [(f.reason, f.subject, f.status) for f in findings] == [
        ("NVIDIA_OOPS", module, "fail"),
        ("OOPS", "", "warn"),
    ]


@pytest.mark.parametrize(
    "log",
    [
        [*OOPS, "RIP: 0010:ext4_lookup+0x1/0x2 [ext4]", " ? rm_ioctl+0x73/0x100 [nvidia]"],
        [*OOPS, "---[ end trace 0000000000000000 ]---", IN_NVIDIA],
        [*OOPS, LOCKUP, IN_NVIDIA],
        [*OOPS, *["other"] * 300, IN_NVIDIA],
        [*OOPS, " get_level+0x1/0x2 [nvidia_wmi_ec_backlight]"],
        [*OOPS, "a[77]: segfault at 0 ip 0 sp 0 error 4 in \n rm+0x1/0x2 [nvidia]"],
        ["WARNING: CPU: 3 PID: 77 at nv.c:1 nv_open+0x1/0x2 [nvidia]", IN_NVIDIA],
    ],
)
def test_another_stack_that_names_nvidias_driver_does_not(log):
    assert host().log(*log).judge().status in ("pass", "warn")


@pytest.mark.parametrize(
    ("fault", "cure"),
    [
        (MLX5 + "health recovery failed", f"mlx5_core {NIC}: firmware version: 28.39.1002"),
        (AMD + "GPU reset(1) failed", AMD + "GPU reset(2) succeeded!"),
        (AMD + "Fatal error during GPU init", f"[drm] Initialized amdgpu 3.57.0 for {GPU} on minor 1"),
    ],
)
def test_a_device_that_came_back_fails_no_more(fault, cure):
    node = host().log(fault)
    assert node.judge().status == "fail"
    assert node.log(cure).judge().status in ("pass", "warn")
    assert node.log(fault).judge().status == "fail"


def test_a_recovery_ends_only_its_own_fault():
    node = host().log(
        AMD + "1 uncorrectable hardware errors detected in umc block", AMD + "GPU reset(1) failed"
    )
    assert node.log(AMD + "GPU reset(2) succeeded!").reasons() == ["GPU_UNCORRECTED", "GPU_RESET"]


def on_node(node, others=None, saved=False):
    """A ring whose observation comes from the real probe, which looks at `node`."""
    ring = host()
    settings = CHECK.complete(ring.bench.settings, others or {})

    def observe(log):
        async def kernel_log(digest):
            return msgspec.structs.replace(log, saved=saved)

        context = SimpleNamespace(kernel_log=kernel_log, paths=Paths(str(node.procfs), str(node.sysfs)))
        return asyncio.run(probe(context, settings))

    return Ring(ring.bench, functools.partial(HostDigest, settings), observe)


@pytest.mark.parametrize(
    ("device", "others", "saved", "status"),
    [
        ("sda1", {}, False, "fail"),
        ("sda1", {}, True, "warn"),
        ("dm-4", {}, False, "warn"),
        ("dm-4", {"disk": disk.Settings(paths=("/raid/jobs",))}, False, "fail"),
        ("dm-4", {"host": HostSettings(mounts=("/raid",))}, False, "fail"),
    ],
)
def test_a_file_system_that_shut_down_fails_if_it_is_watched(node, device, others, saved, status):
    node.write(
        "proc/self/mountinfo",
        "1 0 8:1 / / rw - xfs /dev/sda1 rw\n2 1 253:4 / /raid rw - xfs /dev/mapper/data rw\n",
    )
    (node.sysfs / "dev/block").mkdir(parents=True)
    (node.sysfs / "dev/block/253:4").symlink_to("../../devices/virtual/block/dm-4")
    ring = on_node(node, others, saved).log(f"XFS ({device}): Filesystem has been shut down due to log error")
    assert ring.judge().status == status
    assert ring.log(f"XFS ({device}): Ending recovery (logdev: internal)").judge().status == "pass"


GIVEN_UP = "nvme nvme2: Disabling device after reset failure: -19"


def test_a_cloud_volume_is_known_by_its_pci_id_in_the_log():
    def attach(device):
        return f"pci {NIC}: [1d0f:{device}] type 00 class 0x010802", f"nvme nvme2: pci function {NIC}"

    (finding,) = host().log(*attach("8061"), GIVEN_UP).judge().findings
    assert (finding.status, finding.repair) == ("warn", "none")
    assert host().log(*attach("8061"), *attach("cd01"), GIVEN_UP).judge().status == "fail"


@pytest.mark.parametrize(
    ("model", "device", "status"),
    [("nvme_card-pd", "0x001f", "warn"), ("", "0x8061", "warn"), ("Instance Storage", "0xcd01", "fail")],
)
def test_a_cloud_volume_is_known_by_what_sysfs_says_of_it(node, model, device, status):
    files = {"transport": "pcie", "model": model, "device/vendor": "0x1d0f", "device/device": device}
    for name, text in files.items():
        node.write(f"sys/class/nvme/nvme2/{name}", f"{text}\n")
    assert on_node(node).log(GIVEN_UP).judge().status == status


def test_a_sites_reason_stays_its_own_when_a_release_takes_the_same_name():
    node = host(patterns=[{"reason": "GPU_RESET", "pattern": "^our own words", "status": "fail"}])
    assert node.log(AMD + "GPU reset begin!").judge().status == "pass"
    assert node.log("our own words").judge().status == "fail"


def test_a_job_that_hangs_an_intel_gpu_cannot_name_itself_a_graver_fault():
    """i915 puts the name of the context, which is the process's, right after its own prefix."""
    texts = [text.split("[drm] ")[1].split(": ")[-1] for _, text, _ in CASES if text.startswith((XE, I915))]
    forged = [f"{I915}{text[:15]}[77] context reset due to GPU hang" for text in texts]
    assert host().log(*forged).judge().status != "fail"


INTEL_AT, NO_FIRMWARE = "0000:00:02.0", "[drm] *ERROR* GT0: Failed to initialize GPU, declaring it wedged!"
RECOVERY_FAILED = "[drm:amdgpu_job_timedout [amdgpu]] *ERROR* GPU Recovery Failed: -110"
VGA, AUDIO, CRYPTO = "0x030000", "0x040300", "0x108000"
APU = {GPU: ("0x1002", VGA), f"{GPU[:-1]}2": ("0x1022", CRYPTO)}
CARD = {NIC: ("0x1002", VGA), f"{NIC[:-1]}1": ("0x1002", AUDIO)}


@pytest.mark.parametrize(
    ("bus", "text", "status"),
    [
        ({INTEL_AT: ("0x8086", VGA)}, f"i915 {INTEL_AT}: {NO_FIRMWARE}", "warn"),
        ({INTEL_AT: ("0x8086", VGA), GPU: ("0x8086", VGA)}, f"i915 {GPU}: {NO_FIRMWARE}", "fail"),
        (APU | CARD, AMD + "Fatal error during GPU init", "warn"),
        (APU | CARD, f"amdgpu {NIC}: amdgpu: Fatal error during GPU init", "fail"),
        (APU | {GPU: ("0x1002", "0x120000")}, AMD + "Fatal error during GPU init", "fail"),
        (APU, RECOVERY_FAILED, "warn"),
        (APU | CARD, RECOVERY_FAILED, "fail"),
        ({}, RECOVERY_FAILED, "fail"),
    ],
)
def test_a_wedged_gpu_that_is_part_of_the_processor_only_warns(node, bus, text, status):
    for address, (vendor, pci_class) in bus.items():
        add_pci_device(node.sysfs, address, vendor=vendor, pci_class=pci_class)
    (finding,) = on_node(node).log(text).judge().findings
    assert (finding.status, finding.repair) == (status, "reset" if status == "fail" else "none")
