import contextlib
import csv
import ipaddress
import re
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Outcome
from checks.readers.mounts import mount_holding
from checks.testing import Bench
from checks.vast import CHECK, Observation, peers
from checks.vast.peers import Peers
from checks.vast.visit import Failure, Visit
from tests.node import markers
from tests.share import OPTIONS, Share


def judge(table, path, *, end="done", step="delete", seen=None, **settings):
    """The verdict on a mount table, where the mount itself answers."""
    visit = Visit(path, mount_holding(table, path), **{"free": 1 << 40, "size": 1 << 41, **(seen or {})})
    return Bench(CHECK, path=path, **settings).judge(Observation(visit, Outcome(end, steps=[(step, 1)]), 10))


def reasons(verdict):
    return [finding.reason for finding in verdict.findings]


def table(options=OPTIONS):
    return f"40 1 0:60 / /vast rw - nfs server:/fleet/ {options}\n".encode()


def sockets(*connections):
    lines = ["  sl  local_address rem_address   st"]
    for address, port, state in connections:
        packed = ipaddress.ip_address(address).packed
        words = "".join(
            f"{int.from_bytes(packed[n : n + 4], sys.byteorder):08X}" for n in range(0, len(packed), 4)
        )
        lines.append(f"   0: 0100007F:0801 {words}:{port:04X} {state} 00000000:00000000")
    return "\n".join(lines) + "\n"


def count(node, mountinfo, path="/vast"):
    return peers.count(mount_holding(mountinfo, path), str(node.procfs), str(node.sysfs))


def test_a_healthy_mount_is_written_to_and_left_clean(node):
    share = Share(node, 'probe_subdir = "health/probes"\nrequire_paths_on_mount = ["not/yet"]')
    node.configure(share.table)
    result = node.check("vast")
    assert (result["status"], "peers: 1; wrote as" in result["summary"]) == ("pass", True)
    assert [str(p.relative_to(share.path)) for p in share.path.rglob("*")] == ["health", "health/probes"]


def test_with_no_probe_subdir_it_says_that_writing_was_not_tested(node):
    node.configure(Share(node).table)
    assert "writing was not tested" in node.healthctl("check", "vast").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mount", "reason"),
    [
        ({"fstype": "xfs"}, "WRONG_FILESYSTEM"),
        ({"source": "server:/other"}, "WRONG_FILESYSTEM"),
        ({"fstype": "autofs"}, "NOT_MOUNTED"),
        ({"flags": "ro"}, "NOT_USABLE"),
    ],
)
def test_nothing_is_written_to_a_mount_that_is_not_the_right_one(node, mount, reason):
    share = Share(node, 'probe_subdir = "health"\nexpected_source_pattern = ":/fleet$"')
    share.mount(**mount)
    node.configure(share.table)
    assert markers(node.check("vast")) == [f"VAST_NOT_READY[{reason}]"]
    assert not list(share.path.iterdir())


def test_a_path_that_leads_off_the_mount_fails_even_before_it_exists(node):
    share = Share(node, 'probe_subdir = "link/new"\nrequire_paths_on_mount = ["/dev/null"]')
    (share.path / "link").symlink_to("/proc/none")
    node.configure(share.table)
    assert markers(node.check("vast")) == ["VAST_NOT_READY[WRONG_FILESYSTEM]"] * 2


def test_the_path_may_be_a_symlink_to_the_mount(node):
    (node.root / "link").symlink_to(Share(node).path)
    assert node.check("vast", "--set", f"path={node.root}/link/")["status"] == "pass"


@pytest.mark.slow
def test_a_broken_table_or_an_unknown_user_is_no_verdict_on_the_storage(node):
    node.configure(Share(node, 'probe_user = "no-such-user"').table)
    assert markers(node.check("vast")) == ["CHECK_ERROR[MISCONFIGURED]"]
    node.write("proc/self/mountinfo", "rubbish\n")
    done = node.healthctl("check", "vast")
    assert (done.returncode, "VAST_NOT_READY[FINDMNT_FAILED]: line 1" in done.stdout) == (3, True)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({"expected_source_pattern": ":/fleet$"}, []),
        ({"min_free_gib": 1025}, ["NO_SPACE"]),
        ({"seen": {"failure": Failure("fsync", "EDQUOT", "")}}, ["NO_SPACE"]),
        ({"seen": {"failure": Failure("statvfs", "ESTALE", "")}}, ["NOT_USABLE"]),
        ({"seen": {"failure": Failure("create", "ENFILE", "")}}, ["NO_RESULT"]),
        ({"seen": {"replaced": True}}, ["WRONG_FILESYSTEM"]),
        ({"seen": {"peers": Peers(peers=1)}, "min_established_peers": 2}, ["TRANSPORT_DEGRADED"]),
        ({"end": "timeout", "seen": {"peers": Peers()}}, ["HUNG"]),
        ({"end": "timeout", "seen": {"peers": Peers(syn_sent=2)}}, ["TRANSPORT_DEGRADED", "HUNG"]),
        ({"end": "timeout", "step": "user lookup"}, ["TIMEOUT"]),
        ({"end": "crashed"}, ["CRASHED"]),
        (
            {"end": "timeout", "step": "peer count", "seen": {"failure": Failure("create", "EROFS", "")}},
            ["NOT_USABLE", "TIMEOUT"],
        ),
        ({"seen": {"free": None}}, ["NO_RESULT"]),
    ],
)
def test_the_judge(case, expected):
    assert reasons(judge(table(), "/vast", **case)) == expected


def test_peers_are_distinct_addresses_of_this_mount_on_its_port(node):
    ours = [
        ("10.0.0.255", 2049, "01"),
        ("10.0.0.255", 2049, "01"),
        ("10.0.1.1", 2049, "01"),
        ("10.0.9.9", 2049, "02"),
    ]
    decoys = [("10.0.1.2", 2049, "01"), ("10.0.1.0", 111, "01"), ("10.0.1.0", 2049, "06")]
    node.write("proc/net/tcp", sockets(*ours, *decoys))
    assert count(node, table("rw,port=0,remoteports=10.0.0.254-10.0.1.1~10.0.9.9,addr=10.0.1.2")) == Peers(
        "", 2, 3, 1
    )


def test_with_dns_the_servers_come_from_the_rpc_layer_or_stay_unknown(node):
    dns = table("rw,remoteports=dns,addr=10.0.0.1")
    node.write("proc/net/tcp", sockets(("10.0.0.2", 2049, "01"), ("10.0.0.3", 2049, "01")))
    assert count(node, dns).uncounted
    for switch, address in [(1, "10.0.0.1"), (1, "10.0.0.2"), (2, "10.0.0.3")]:
        node.write(
            f"sys/kernel/sunrpc/xprt-switches/switch-{switch}/xprt-{address[-1]}-tcp/dstaddr", f"{address}\n"
        )
    assert count(node, dns).peers == 1


@contextlib.contextmanager
def connections(*addresses):
    """A connection to each of these loopback addresses, all on the one port that it gives."""
    with contextlib.ExitStack() as stack:
        port = 0
        for address in dict.fromkeys(addresses):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            try:
                server = socket.create_server((address, port), family=family, backlog=len(addresses))
            except OSError as error:
                pytest.skip(f"cannot listen on {address}: {error}")
            port = stack.enter_context(server).getsockname()[1]
        for address in addresses:
            stack.enter_context(socket.create_connection((address, port)))
        yield port


@pytest.mark.parametrize("source", ["_ask", "_read"])
@pytest.mark.parametrize(
    ("addresses", "options", "expected"),
    [
        # More than one netlink message holds, and a server that is not the mount's.
        (["127.0.0.2"] * 120 + ["127.0.0.3", "127.0.0.9"], "remoteports=127.0.0.2-127.0.0.4", (2, 121)),
        (["::1"], "proto=tcp6,addr=::1", (1, 1)),
    ],
)
def test_netlink_and_the_table_count_real_connections_alike(
    monkeypatch, source, addresses, options, expected
):
    def refuse(*arguments):
        raise PermissionError

    try:
        socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, 4).close()
    except OSError:
        pytest.skip("this kernel or sandbox has no sock_diag")
    monkeypatch.setattr(f"checks.vast.sockets.{'_read' if source == '_ask' else '_ask'}", refuse)
    with connections(*addresses) as port:
        found = peers.count(mount_holding(table(f"rw,port={port},{options}"), "/vast"), "/proc", "/sys")
    assert found == Peers("", *expected, port=port)


def test_the_table_of_another_procfs_is_not_mixed_with_our_own_sockets(node):
    node.write("proc/net/tcp", sockets())
    with connections("127.0.0.1") as port:
        assert count(node, table(f"rw,port={port},addr=127.0.0.1")) == Peers(port=port)


def test_any_server_is_found_in_either_socket_table(node):
    @given(st.ip_addresses(), st.integers(1, 65535))
    def found(address, port):
        node.write("proc/net/tcp", sockets())
        node.write(
            "proc/net/tcp6", sockets((address if address.version == 6 else f"::ffff:{address}", port, "01"))
        )
        assert count(node, table(f"rw,port={port},addr={address}")).peers == 1

    found()


SAMPLE_VERDICTS = {
    "vastnfs_v3_tcp_range": [], "vastnfs_v3_dns_two_volumes": [], "vastnfs_v3_rdma": [], "vastnfs_v42_rdma": [],
    "vastnfs_v42_rdma_no_remoteports": [], "automount_active": [], "recon_tilde_list": [], "recon_ipv6_range": [],
    "recon_v41_remoteports": [], "automount_idle": ["NOT_MOUNTED"], "stock_v42_prefix_names": ["NOT_MOUNTED"],
    "stock_v3_read_only": ["NOT_USABLE"], "recon_sandbox_read_only": ["NOT_USABLE"],
    "stock_v42_tcp6": ["WRONG_FILESYSTEM"], "stock_v42_rdma": ["WRONG_FILESYSTEM"],
    "local_empty_source": ["WRONG_FILESYSTEM"], "recon_nfs_bind_subdir": ["WRONG_FILESYSTEM"],
    "recon_local_mounted_over_nfs": ["WRONG_FILESYSTEM"],
}  # fmt: skip
EXPORTS = ":/(scratch|volumes/vol1|n1data|nfs-share|export|public)$"


@pytest.mark.parametrize("name", SAMPLE_VERDICTS)
def test_captured_mount_tables(samples, name):
    with (samples / "mounts/index.tsv").open() as index:
        (row,) = [r for r in csv.DictReader(index, delimiter="\t") if r["file"] == f"{name}.mountinfo"]
    verdict = judge(
        (samples / "mounts" / row["file"]).read_bytes(), row["path_checked"], expected_source_pattern=EXPORTS
    )
    assert reasons(verdict) == SAMPLE_VERDICTS[name]
    assert (SAMPLE_VERDICTS[name] or ["identity OK"])[0] in row["expected_verdict"]
    if "unit file" in row["expected_verdict"]:
        assert "unit file" in verdict.findings[0].detail


def test_captured_escapes_stacks_and_covered_mounts(samples):
    escaped = (samples / "mounts/local_escaped_names.mountinfo").read_bytes()
    for line in escaped.decode().splitlines():
        path = line.split()[4].replace("\\040", " ").replace("\\011", "\t")
        assert reasons(judge(escaped, path)) == ["WRONG_FILESYSTEM"]
    stacked = (samples / "mounts/local_stacked_bind_hidden.mountinfo").read_bytes()
    assert mount_holding(stacked, "/lab/stack").id == 76
    paths = ["/lab/stack", "/lab/bind", "/lab/ro", "/lab/hid/in"]
    found = [reasons(judge(stacked, path, expected_fstypes=["tmpfs"])) for path in paths]
    assert found == [[], [], ["NOT_USABLE"], ["NOT_MOUNTED"]]


def test_captured_transports(samples, node):
    def read(name):
        return (samples / "mounts" / name).read_bytes()

    mountinfo = read("vastnfs_v3_tcp_range.mountinfo")
    node.write("proc/net/tcp", read("recon_two_peers_and_decoys.net_tcp").decode())
    assert count(node, mountinfo, "/vast/scratch") == Peers("", 2, 3, 0)
    node.write("proc/net/tcp", read("recon_all_syn_sent.net_tcp").decode())
    verdict = judge(mountinfo, "/vast/scratch", seen={"peers": count(node, mountinfo, "/vast/scratch")})
    assert re.fullmatch(r".*TRANSPORT_DEGRADED.* 0 established, 4 SYN-SENT", str(verdict.findings[0]))

    for name in ["vastnfs_v3_rdma", "vastnfs_v42_rdma", "vastnfs_v42_rdma_no_remoteports"]:
        assert count(node, read(f"{name}.mountinfo"), "/mnt/data").uncounted == "the transport is rdma"
    assert "dns" in count(node, read("vastnfs_v3_dns_two_volumes.mountinfo"), "/mnt/data1").uncounted
    for name, size in [("recon_tilde_list", 8), ("recon_ipv6_range", 16)]:
        ranges = peers.parse_ranges(
            mount_holding(read(f"{name}.mountinfo"), "/vast/scratch").option("remoteports")
        )
        assert sum(last - first + 1 for first, last in ranges) == size

    # The check reads no RPC counters, which cannot tell a busy mount from a sick one: only the options count.
    for name, expected in [("vastnfs_v3_tcp_16_lanes", []), ("v3_rdma_16_lanes", ["NOT_USABLE"])]:
        mountinfo = table(re.search(r"opts:\s+(\S+)", read(f"{name}.mountstats").decode())[1])
        assert reasons(judge(mountinfo, "/vast", seen={"peers": count(node, mountinfo)})) == expected


@pytest.mark.parametrize(
    ("failure", "scope"),
    [
        (Failure("create", "EROFS", ""), "shared"),
        (Failure("create", "EACCES", ""), "shared"),
        (Failure("open", "EACCES", ""), "shared"),
        (Failure("statvfs", "ESTALE", ""), "shared"),
        (Failure("open", "EACCES", "", local=True), "node"),
        (Failure("read back", "EIO", ""), "node"),
    ],
)
def test_what_the_server_refuses_is_shared(failure, scope):
    (finding,) = judge(table(), "/vast", seen={"failure": failure}).findings
    assert (finding.reason, finding.scope) == ("NOT_USABLE", scope)


def test_a_share_that_is_mounted_read_only_is_the_nodes_doing():
    mounted = table().replace(b"/vast rw", b"/vast ro")
    verdict = judge(mounted, "/vast", seen={"failure": Failure("create", "EROFS", "")})
    assert {(finding.reason, finding.scope) for finding in verdict.findings} == {("NOT_USABLE", "node")}


def test_peers_over_rdma_are_the_connected_transports_of_this_mount(node):
    mounted = table("rw,proto=rdma,remoteports=192.0.2.1-192.0.2.4,addr=192.0.2.1")
    assert count(node, mounted).uncounted
    for number, (switch, protocol, address, state) in enumerate(
        [
            (0, "rdma", "192.0.2.1", " CONNECTED   BOUND       "),
            (0, "rdma", "192.0.2.1", "LOCKED CONNECTED   BOUND       "),
            (1, "rdma", "192.0.2.2", " CONNECTED   BOUND       "),
            (1, "rdma", "192.0.2.3", "  CONNECTING  BOUND       "),
            (1, "rdma", "192.0.2.4", "CLOSED"),
            (2, "tcp", "192.0.2.4", " CONNECTED   BOUND       "),
            (3, "rdma", "192.0.2.9", " CONNECTED   BOUND       "),
            (4, "local", "/run/rpcbind.sock", " CONNECTED   BOUND       "),
        ]
    ):
        folder = f"sys/kernel/sunrpc/xprt-switches/switch-{switch}/xprt-{number}-{protocol}"
        node.write(f"{folder}/dstaddr", f"{address}\n\0")
        node.write(f"{folder}/xprt_state", f"state={state}\n\0")
    found = count(node, mounted)
    assert found == Peers(peers=2, established=3, syn_sent=1, port=20049)
    assert reasons(judge(mounted, "/vast", seen={"peers": found}, min_established_peers=3)) == [
        "TRANSPORT_DEGRADED"
    ]
