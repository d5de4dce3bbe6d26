"""What the kernel and the drives publish: /proc, /sys and NVMe pages."""

import contextlib
import ipaddress
import os
import re
import struct
from unittest import mock

from agent.tools import diagnose
from agent.tools.init import disks, draft
from checks import Paths
from checks.contract.judging import plain
from checks.host.judge import parse_units
from checks.readers import host, mounts, permissions, processes, rdma
from checks.readers.jobs import job_of, running_jobs
from checks.readers.nvme import controllers, pages
from checks.vast import peers
from tests.checks.readers.test_mounts import TABLE
from tests.checks.test_host import MDSTAT
from tests.fuzz.targets.registry import as_tree, target, text
from tests.standins import nvme as drive


@target(TABLE)
def mount_table(data):
    with contextlib.suppress(mounts.MountTableError):
        mounts.mount_holding(data, "/mnt/a")
        for mount in mounts.visible_mounts(data, lambda *_: True):
            mount.option("addr")


@target("192.0.2.1-192.0.2.9~2001:db8::1%eth0")
def nfs_peers(data):
    with contextlib.suppress(ValueError):
        peers.parse_ranges(text(data))


@target(MDSTAT, "0-3,8", "4: ACTIVE", "2.5 Gb/sec (1X SDR)", "Id=a.service\nActiveState=active\n\nId=b\n")
def host_files(data):
    for parse in (host.parse_mdstat, host.count_cpus, parse_units, rdma.parse_state, rdma.parse_rate):
        plain(parse(text(data)))


@target(drive.identify_page()[:512], drive.smart_page(), drive.self_test_page([drive.entry(result=7)], 1, 50))
def nvme_pages(data):
    for decode, size in (
        (pages.decode_identity, 4096),
        (pages.decode_smart, 512),
        (pages.decode_self_test_log, 564),
    ):
        plain(decode(data.ljust(size, b"\0")[:size]))


def _no_step(name):
    pass


def _socket_row(address, port, state):
    words = struct.unpack(f"={len(address.packed) // 4}I", address.packed)
    peer = "".join(f"{word:08X}" for word in words)
    return f"   0: {'0' * len(peer)}:0801 {peer}:{port:04X} {state:02X} 00000000:00000000 00:00000000\n"


def _count_peers(table):
    options = ("proto=tcp", "remoteports=192.0.2.16-192.0.2.99")
    with as_tree({"net/tcp": table}) as procfs:
        return peers.count(mounts.Mount(1, 0, "0:9", "/v", "nfs", "a:/v", (), options), procfs, procfs)


@target(b"\x10\x00\x01\x10\x00\x01\x63\x02\x01\x64\x00\x01\x20\x01\x01\x21\x00\x02\x22\x00\x06")
def socket_counts(data):
    """Each three bytes are a socket: its peer, its port and family, and its state."""
    table, states = "  sl  local_address rem_address   st\n", {1: [], 2: []}
    for peer, kind, state in struct.iter_unpack("3B", data[: len(data) // 3 * 3]):
        address = ipaddress.ip_address(f"{'::ffff:' if kind & 2 else ''}192.0.2.{peer}")
        table += _socket_row(address, 2049 + kind % 2, state)
        if 16 <= peer <= 99 and not kind % 2:
            states.setdefault(state, []).append(peer)
    assert _count_peers(table.encode()) == peers.Peers(
        "", len(set(states[1])), len(states[1]), len(states[2])
    )


@target(_socket_row(ipaddress.ip_address("192.0.2.16"), 2049, 1))
def socket_table(data):
    found = _count_peers(data)
    assert found.peers <= found.established <= data.count(b":0801")


def _first_number(environment, name):
    values = (entry.partition(b"=") for entry in environment.split(b"\0"))
    return next((value.decode() for key, _, value in values if key == name and value.isdigit()), None)


@target("A=1\0SLURM_JOB_ID=42\0SLURM_PROCID=0\0RANK=3\0", "LOCAL_RANK=1\0X=\nRANK=2\0PMI_RANK=007")
def process_environment(data):
    with as_tree({"7/environ": data}) as procfs:
        assert job_of(7, procfs) == _first_number(data, b"SLURM_JOB_ID")
    short = b"\0".join(entry for entry in data.split(b"\0") if len(entry.partition(b"=")[2]) <= 9)
    ranks = ((name, _first_number(short, name.encode())) for name in diagnose._RANK_VARIABLES)
    assert diagnose.rank_in(text(data)) == next(((name, int(n)) for name, n in ranks if n), ("", None))


@target("python3", "a) R 1 (b", ") D \n) ")
def process_names(data):
    """A job names its processes, and no name may change what the fields after it say."""
    name = data.replace(b"\0", b"")[:64]
    ticks = os.sysconf("SC_CLK_TCK")
    stat = b"7 (%b) D 1 7 7 0 -1 64 0 0 0 0 %d %d 0 0 20 0 1 0 555 0 0\n" % (name, 2 * ticks, ticks)
    # The kernel escapes a newline in this file, and leaves a tab.
    status = b"Name:\t%b\nvoluntary_ctxt_switches:\t4\nnonvoluntary_ctxt_switches:\t5\n" % name[:15].replace(
        b"\n", b"\\n"
    )
    with as_tree({"7/stat": stat, "7/status": status, "7/wchan": b"0"}) as procfs:
        seen, (blocked,) = processes.inspect(7, procfs), host._in_state_d(procfs, ["7"])
    assert (seen.state, seen.cpu_seconds, blocked.started, blocked.switches) == ("D", 3, 555, 9)


@target(
    "0::/system.slice/n1_slurmstepd.scope/job_42/step_0\n",
    "7:freezer:/slurm_n1/uid_1000/job_42\n",
    "slurmstepd: [42.batch]\0",
    "MemTotal:       1024 kB\n",
)
def process_files(data):
    files = dict.fromkeys(["7/cgroup", "7/cmdline", "meminfo"], data)
    with as_tree(files | {"7/comm": b"slurmstepd\n"}) as procfs:
        job, (_, steps) = job_of(7, procfs), running_jobs(_no_step, procfs)
        assert host.memory_bytes(procfs) is None or b"MemTotal:" in data
    assert job is None or f"/job_{job}".encode() in data
    assert all(f"[{step}.".encode() in data for step in steps)


@target("4: ACTIVE\n", "18446744073709551615\n", "N/A (no PMA)\n", "0x10de\n", "pcie\n")
def sysfs_attributes(data):
    port, drive = "class/infiniband/mlx5_0/ports/1", "class/nvme/nvme0"
    names = [f"{port}/rate", f"{port}/counters/link_downed", f"{drive}/transport", f"{drive}/nvme0n1/nsid"]
    with as_tree(dict.fromkeys(names, data) | {f"{port}/state": b"4: ACTIVE\n"}) as root:
        (found,) = rdma.read_ports(_no_step, rdma.Query(root, "mlx5_0", ("link_downed",)))
        plain([found, controllers.list_controllers(root)])
    digits = data[:4096].strip(b" \n\0")
    assert found.counters == ({"link_downed": int(digits)} if digits.isdigit() else {})


def _escaped(field):
    return re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % found[0][0], field)


@target("a b", "a\\040 - nfs x\n", "export.1/[a]+")
def mount_names(data):
    """No name changes the fields around it, and the pattern that `init` writes for an export matches it."""
    name = b"/x%bx" % data.replace(b"\0", b"").replace(b"/", b"")
    table = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n2 1 0:9 / %b rw - nfs a:%b rw\n" % ((_escaped(name),) * 2)
    (mount,) = mounts.visible_mounts(table, lambda _, fstype: fstype == "nfs")
    assert (mount.fstype, mount.source) == ("nfs", f"a:{mount.point}")
    assert not name.isascii() or mount.point == name.decode()
    pattern = draft._export_pattern(mount.source)
    assert re.search(pattern, mount.source)
    assert not re.search(pattern, f"{mount.source}2")


@target("by-path/pci-0000:c1:00.0-nvme-2-part1", "by-id/nvme-MADE_UP_S1", "../nvme0n1p2")
def drive_names(data):
    """A name leads to one of the drive's whole namespaces, or is reported as absent."""
    device, paths = f"/dev/disk/{text(data[:255])}".replace("\0", ""), Paths(devfs="/nonexistent")
    drive = controllers.Controller("nvme0", "0000:c1:00.0", namespaces={"nvme0n1": 1, "nvme0n2": 2})
    if controllers.resolve(paths, device, [drive]) == drive and controllers._LASTING_NAME.fullmatch(device):
        assert controllers.block_device_of(paths, device, drive) in drive.namespaces
    number = int.from_bytes(data[:2], "little")
    assert disks._bottom(f"nvme{number}n1p{number}", "/nonexistent") == {f"nvme{number}n1"}


@target(b"\x02\x00\x06\x00\xe8\x03\x00\x00", b"\x08\x00\x02\x00\0\0\0\0\x01\x00\x07\x00\xff\xff\xff\xff")
def access_lists(data):
    """The kernel gives a version and then whole entries: a tag, permissions and an id."""
    entries = [data[at : at + 8] for at in range(0, len(data) - 7, 8)]
    others = any(entry[:2] in (b"\2\0", b"\x08\0") and entry[2] & 2 and any(entry[4:]) for entry in entries)
    with mock.patch.object(os, "getxattr", return_value=b"\2\0\0\0" + b"".join(entries)):
        assert permissions._acl_lets_others_write("") == others
