import errno
import getpass
import os
import shutil

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Clear, Outcome, Paths
from checks.host import CHECK
from checks.host.judge import parse_units
from checks.host.probe import Firmware, Observation, Scan
from checks.readers.host import Blocked, blocked_processes, count_cpus, parse_mdstat
from checks.testing import Bench
from tests.standins.nvme import install_drives
from tests.standins.rdma import install_ports
from tests.standins.system import grace_memory

GIB = 1 << 30


def tell(bench, *, after=30, clears=(), **seen):
    seen.setdefault("scan", scanned(arrays=[], blocked=[]))
    verdict = bench.judge(Observation(**seen), after=after, clears=clears)
    return " ".join([verdict.status, *(f"{f.reason}({f.subject})" for f in verdict.findings)])


def scanned(**parts):
    return Outcome("done", Scan(**parts))


def shown(*states, **outcome):
    blocks = (f"LoadState=loaded\nActiveState={state}\nSubState=x\n" for state in states)
    return Outcome("done", stdout="\n".join(blocks), **{"exit_code": 0} | outcome)


NIC = [Firmware("mlx5_0", "MT_1", "28.39.1002")]


@pytest.mark.parametrize(
    ("settings", "seen", "expected"),
    [
        ({}, {}, "pass"),
        ({}, {"scan": Outcome("stuck")}, "warn TIMEOUT(the host)"),
        ({"raid": False, "blocked_processes": False}, {"scan": None}, "skip"),
        ({"expected_cpus": 8}, {"cpus": 8}, "pass"),
        ({"expected_cpus": 8}, {"cpus": 7}, "fail CPU_COUNT(cpus)"),
        ({"expected_cpus": 8}, {"cpus": 16}, "warn CPU_COUNT(cpus)"),
        ({"expected_cpus": 8, "min_memory_gib": 1}, {}, "error NO_RESULT(cpus) NO_RESULT(memory)"),
        ({"min_memory_gib": 64}, {"memory_bytes": 64 * GIB}, "pass"),
        ({"min_memory_gib": 64}, {"memory_bytes": 63 * GIB}, "fail MEMORY_SIZE(memory)"),
        ({"mounts": ["/raid"]}, {"mounts_error": "cannot read"}, "error NO_RESULT(mounts)"),
        ({"units": ["a", "b"]}, {"units": shown("active", "reloading")}, "pass"),
        ({"units": ["a", "b"]}, {"units": shown("active", "failed")}, "fail UNIT_INACTIVE(b)"),
        ({"units": ["a", "b"]}, {"units": shown("active")}, "error NO_RESULT(systemd)"),
        ({"units": ["a"]}, {"units": shown(exit_code=1, stderr="no bus")}, "error NO_RESULT(systemd)"),
        ({"units": ["a"]}, {"units": Outcome("timeout")}, "error TIMEOUT(systemd)"),
        ({"kernel_version": ["5.*", "6.8.*"]}, {"kernel": "6.8.0-45"}, "pass"),
        ({"kernel_version": "6.8"}, {"kernel": "6.8.0-45"}, "fail VERSION(kernel)"),
        ({"bios_version": "1.2"}, {}, "error NO_RESULT(bios)"),
        (
            {"driver_versions": {"nvidia": "580.*"}},
            {"modules": {"nvidia": None}},
            "fail MODULE_MISSING(nvidia)",
        ),
        ({"firmware_versions": {"MT_1": "28.39.*"}}, {"firmware": NIC}, "pass"),
        ({"firmware_versions": {"mlx4_*": "2.*"}}, {"firmware": NIC}, "fail VERSION(mlx4_*)"),
        (
            {"users": ["a"]},
            {"unknown_users": Outcome("timeout", steps=[("a", 8)])},
            "fail USER_LOOKUP(users)",
        ),
        ({"users": ["a"]}, {"unknown_users": Outcome("timeout", steps=[("a", 1)])}, "error TIMEOUT(users)"),
        ({"clock_sync": True}, {"clock_synced": Outcome("done", True)}, "pass"),
        ({"clock_sync": True}, {"clock_synced": Outcome("done", False)}, "warn CLOCK_UNSYNCED(clock)"),
    ],
)
def test_each_part_gets_its_verdict(settings, seen, expected):
    assert tell(Bench(CHECK, **settings), **seen) == expected


def test_a_node_that_shrank_warns_until_cleared():
    bench = Bench(CHECK)
    tell(bench, cpus=128, memory_bytes=2048 * GIB)
    bench.reboot()
    assert tell(bench, cpus=128, memory_bytes=2040 * GIB) == "pass"
    less = {"cpus": 64, "memory_bytes": 1984 * GIB}
    assert tell(bench, **less) == "warn SHRUNK(cpus) SHRUNK(memory)"
    tell(bench, **less, clears=[Clear("cpus")])
    assert tell(bench, **less) == "warn SHRUNK(memory)"


MDSTAT = """Personalities : [raid0] [raid1] [raid6] [raid5] [raid4]
md0 : active raid1 sdb1[1] sda1[0]
      1046528 blocks super 1.2 [2/2] [UU]
      [=>...................]  check =  5.0% (52326/1046528) finish=1.0min speed=10000K/sec

md1 : active (auto-read-only) raid1 sdd1[2] sdc1[0] sde1[1](W)(F)
      1046528 blocks super 1.2 [2/1] [U_]
      [==>..................]  recovery = 12.6% (131862/1046528) finish=1.0min speed=10000K/sec

md2 : active raid5 sdf[0] sdg[1](F) sdh[2](F)
      2093056 blocks super 1.2 level 5, 512k chunk, algorithm 2 [3/1] [U__]

md3 : broken raid0 nvme1n1[1] nvme0n1[0]
      2093056 blocks super 1.2 512k chunks

md4 : active raid0 nvme3n1[1] nvme2n1[0]
      2093056 blocks super 1.2 512k chunks

md127 : inactive sdi[0](S)
      5201 blocks super external:imsm

unused devices: <none>
"""


def test_a_degraded_array_warns_and_a_broken_one_fails():
    verdict = Bench(CHECK).judge(Observation(scan=scanned(arrays=parse_mdstat(MDSTAT))))
    assert [(finding.status, finding.detail) for finding in verdict.findings] == [
        ("fail", "md2 (raid5) is broken: 1 of 3 members work; sdg, sdh failed"),
        ("fail", "md3 (raid0) is broken"),
        ("warn", "md1 (raid1) is degraded: 1 of 2 members work; sde1 failed; rebuilding, at 12.6%"),
    ]


def test_only_a_process_that_never_runs_is_lastingly_blocked():
    bench = Bench(CHECK)
    for minute in range(11):
        processes = [Blocked(7, "stuck", 1, 50, "rpc_wait"), Blocked(8, "reader", 1, minute)]
        verdict = bench.judge(Observation(scan=scanned(blocked=processes)), after=60)
        assert verdict.status == ("warn" if minute == 10 else "pass")
    assert verdict.findings[0].detail == "in state D for up to 600 s: stuck (pid 7, in rpc_wait)"
    bench.reboot()
    assert tell(bench, scan=scanned(blocked=processes), after=9999) == "pass"


def test_the_process_table_gives_user_processes_in_state_d(node):
    for pid, name, state, flags in (
        (5, "a) D (b", "D", 0),
        (6, "kworker", "D", 0x200000),
        (7, "x) D ", "S", 0),
    ):
        node.write(f"proc/{pid}/stat", f"{pid} ({name}) {state} 1 1 1 0 -1 {flags} {'0 ' * 12}77 0 0\n")
        node.write(f"proc/{pid}/status", "voluntary_ctxt_switches:\t3\nnonvoluntary_ctxt_switches:\t4\n")
    assert blocked_processes(str(node.procfs)) == [Blocked(5, "a) D (b", 77, 7)]


def test_a_busy_reader_is_not_reported_and_so_causes_no_write_of_the_memory(node, monkeypatch):
    for pid in (5, 6):
        node.write(f"proc/{pid}/stat", f"{pid} (python) D 1 1 1 0 -1 0 {'0 ' * 12}77 0 0\n")
        node.write(f"proc/{pid}/status", "voluntary_ctxt_switches:\t3\n")
    monkeypatch.setattr("time.sleep", lambda _: node.write("proc/6/status", "voluntary_ctxt_switches:\t9\n"))
    assert [process.pid for process in blocked_processes(str(node.procfs))] == [5]


@given(st.text(), st.integers(0, len(MDSTAT)), st.lists(st.integers(0, 64), min_size=1))
def test_the_parsers_take_any_text(noise, cut, widths):
    assert len(parse_mdstat(MDSTAT[:cut] + noise)) >= MDSTAT[:cut].count("blocks")
    assert all(parse_units(noise))
    assert count_cpus(noise) is None or count_cpus(noise) > 0
    assert count_cpus(",".join(f"{100 * i}-{100 * i + n}" for i, n in enumerate(widths))) == sum(
        widths
    ) + len(widths)


@pytest.mark.parametrize(
    "settings", [{"units": ["slurm*"]}, {"modules": ["../x"]}, {"kernel_version": []}, {"users": [""]}]
)
def test_bad_settings_are_refused_by_key(settings):
    with pytest.raises(msgspec.ValidationError, match=next(iter(settings))):
        Bench(CHECK, **settings)


@pytest.mark.slow
def test_a_configured_host_passes_and_then_each_part_fails(node):
    [port], [drive] = install_ports(node, 1), install_drives(node, 1)
    root = "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n4 1 7:0 / /opt ro - squashfs /dev/loop0 ro\n"
    node.write(
        "proc/self/mountinfo", root + "2 1 9:0 / /raid ro - xfs /dev/md0 rw\n3 1 0:9 / /tmp rw - tmpfs t rw\n"
    )
    node.write("proc/meminfo", "MemTotal:       67108864 kB\nMemFree: 1 kB\n")
    node.write("sys/devices/system/cpu/online", "0-3,8-11\n")
    node.write("sys/module/nvidia/version", "580.82.07\n")
    peermem = node.write("sys/module/nvidia_peermem/initstate", "live\n")
    config = """[checks.host]
        expected_cpus = 8
        min_memory_gib = 60
        mounts = ["/raid/", { path = "/tmp", fstype = "tmpfs" }, { path = "/opt", writable = false }]
        modules = ["nvidia-peermem"]
        driver_versions = { nvidia = "580.*" }
        firmware_versions = { "mlx5_*" = "28.39.*", "Stand-in*" = ["FW099", "FW100"] }
    """
    node.configure(f'{config}users = ["{getpass.getuser()}"]')
    assert node.check("host")["findings"] == []

    node.write("proc/self/mountinfo", root + "2 1 9:0 / /raid rw - xfs /dev/md0 ro\n")
    node.write("proc/meminfo", "MemTotal:       33554432 kB\n")
    node.write("proc/mdstat", "md0 : broken raid0 nvme0n1[0]\n")
    node.write("sys/devices/system/cpu/online", "0-3\n")
    node.write("sys/module/nvidia/version", "570.1\n")
    peermem.write_text("going\n")
    node.write(port.card / "fw_ver", "28.36.1010\n")
    drive.set(firmware="FW001")
    node.configure(f'{config}users = ["no-such-user-here"]')
    assert [f"{f['reason']}({f['subject']})" for f in node.check("host")["findings"]] == [
        "CPU_COUNT(cpus)",
        "MEMORY_SIZE(memory)",
        "READ_ONLY(/raid/)",
        "NOT_MOUNTED(/tmp)",
        "MODULE_MISSING(nvidia-peermem)",
        "VERSION(nvidia)",
        "VERSION(mlx5_0)",
        "VERSION(nvme0)",
        "USER_LOOKUP(no-such-user-here)",
        "RAID_BROKEN(md0)",
    ]


def look(bench, node, **when):
    verdict = bench.run(Paths(str(node.procfs), str(node.sysfs)), **when)
    return " ".join([verdict.status, *(f"{f.reason}({f.subject})" for f in verdict.findings)])


def interface(node, name, operstate="up", files=("device/vendor",), **values):
    for file, value in (dict.fromkeys(files, "") | values | {"operstate": operstate}).items():
        node.write(f"sys/class/net/{name}/{file}", f"{value}\n")


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({"name": "ib0", "min_speed_gbps": 400, "mtu": 4092}, "pass"),
        ("eth9", "fail INTERFACE_DOWN(eth9)"),
        ("ib*", "fail INTERFACE_DOWN(ib1)"),
        ({"name": "ib0", "min_speed_gbps": 800}, "fail INTERFACE_SLOW(ib0)"),
        ({"name": "ib0", "mtu": 2044}, "fail INTERFACE_MTU(ib0)"),
        ({"name": "eth0", "min_speed_gbps": 1}, "error NO_RESULT(eth0)"),
        ("bond0", "warn BOND_DEGRADED(bond0)"),
    ],
)
def test_a_required_interface_is_up_at_its_speed_and_mtu(node, wanted, expected):
    interface(node, "ib0", speed=400000, mtu=4092)
    interface(node, "ib1", "down")
    interface(node, "eth0", speed=-1)
    interface(node, "eth1", "down")
    interface(node, "bond0", files=(), **{"bonding/slaves": "eth0 eth1"})
    assert look(Bench(CHECK, interfaces=[wanted]), node) == expected


def test_an_interface_that_was_up_warns_until_it_is_back_or_cleared(node):
    kinds = {"ib0": ["device/vendor"], "bond0": ["bonding/slaves"], "veth1": [], "vf0": ["device/physfn"]}
    bench = Bench(CHECK)
    interface(node, "eth1", "down")
    for state, expected in [("up", "pass"), ("down", "warn INTERFACE_LOST(bond0) INTERFACE_LOST(ib0)")] * 2:
        for name, files in kinds.items():
            interface(node, name, state, files)
        assert look(bench, node) == expected
    bench.reboot()
    assert look(bench, node, clears=[Clear("bond0")]) == "warn INTERFACE_LOST(ib0)"


def test_an_interface_that_vanishes_warns_but_one_that_a_reboot_renames_does_not(node):
    bench = Bench(CHECK)
    interface(node, "eth0")
    look(bench, node)
    shutil.rmtree(node.sysfs / "class/net/eth0")
    assert look(bench, node) == "warn INTERFACE_LOST(eth0)"
    bench.reboot()
    assert look(bench, node) == "pass"


def test_a_required_file_system_that_has_shut_down_fails(node, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    node.write(
        "proc/self/mountinfo", "1 0 8:1 / / rw - ext4 /dev/a rw\n2 1 9:0 / /raid rw - xfs /dev/md0 rw\n"
    )
    assert look(bench := Bench(CHECK, mounts=["/raid"]), node) == "pass"
    monkeypatch.setattr(os, "getxattr", refuse)
    assert look(bench, node) == "fail SHUT_DOWN(/raid)"


@pytest.mark.parametrize(
    ("least", "sizes", "expected"),
    [
        (940, {}, "pass"),
        (940, {"of_gpus": 0}, "pass"),
        (940, {"own": 239}, "fail MEMORY_SIZE(memory)"),
        (1658, {}, "warn MEMORY_SIZE(memory)"),  # a figure that was taken from MemTotal drains no fleet
        (1658, {"own": 239}, "fail MEMORY_SIZE(memory)"),
    ],
)
def test_on_grace_the_gpus_memory_is_left_out(node, least, sizes, expected):
    grace_memory(node, **sizes)
    assert look(Bench(CHECK, min_memory_gib=least), node) == expected


def test_memory_that_was_remembered_with_the_gpus_has_not_shrunk(node):
    bench = Bench(CHECK)
    tell(bench, memory_bytes=(956 + 736) * GIB)
    for sizes, expected in [({}, "pass"), ({"of_gpus": 0}, "pass"), ({"own": 239}, "warn SHRUNK(memory)")]:
        grace_memory(node, **sizes)
        assert look(bench, node) == expected


def test_on_x86_memory_without_cpus_is_the_hosts_own(node):
    """Xeon Max shows its HBM so, and firmware can add CXL memory without a DAX device."""
    grace_memory(node)
    node.write("proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu sse\n")
    assert look(Bench(CHECK, min_memory_gib=1100), node) == "pass"


def test_cxl_memory_is_the_hosts_own(node):
    grace_memory(node)
    node.write("sys/bus/dax/devices/dax0.0/target_node", "2\n")
    assert look(Bench(CHECK, min_memory_gib=1100), node) == "pass"
