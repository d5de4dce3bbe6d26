"""Counting the servers that a mount is connected to."""

import contextlib
import ipaddress
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from checks.readers.mounts import Mount
from checks.readers.sysfs import attribute, entries
from checks.vast.sockets import ESTABLISHED, SYN_SENT, V4_MAPPED, to_port

_NFS_PORT = 2049
_RDMA_PORT = 20049

Ranges = list[tuple[int, int]]  # inclusive, with IPv4 in its mapped form


class Peers(Struct):
    uncounted: str = ""  # why there is no count; unknown is not degraded
    peers: int = 0
    established: int = 0
    syn_sent: int = 0  # over RDMA, transports that are connecting
    port: int = _NFS_PORT


class Transport(NamedTuple):
    """One connection of the RPC layer, as net/sunrpc/sysfs.c shows it."""

    protocol: str
    address: str
    state: list[str]  # words such as CONNECTED and BOUND


def count(mount: Mount, procfs: str, sysfs: str) -> Peers:
    transport = mount.option("proto") or "tcp"
    rdma = transport.startswith("rdma")
    if not (rdma or transport.startswith("tcp")):
        return Peers(f"the transport is {transport}")
    try:
        port = int(mount.option("port") or 0) or (_RDMA_PORT if rdma else _NFS_PORT)
        ranges = _servers(mount, sysfs)
        if rdma:
            return _over_rdma(ranges, port, sysfs)
    except ValueError as error:
        return Peers(f"the mount's options cannot be parsed: {error}")
    if not ranges:
        return Peers(
            "remoteports=dns hides the addresses" if mount.option("addr") else "the mount names no server"
        )
    found = Peers(port=port)
    # A table costs a walk of the kernel's whole socket hash, so the other is read only if need be.
    for table in ("tcp6", "tcp") if transport == "tcp6" else ("tcp", "tcp6"):
        try:
            sockets = [s for s in to_port(procfs, table, port) if any(a <= s[0] <= z for a, z in ranges)]
        except (OSError, ValueError) as error:
            if table == transport:
                return Peers(f"cannot read the socket table: {error}")
            continue
        connected = [address for address, state in sockets if state == ESTABLISHED]
        found.peers, found.established = len(set(connected)), len(connected)
        found.syn_sent += sum(state == SYN_SENT for _, state in sockets)
        if connected:
            break
    return found


def _over_rdma(ranges: Ranges, port: int, sysfs: str) -> Peers:
    ours = [
        each
        for switch in _rpc_switches(sysfs)
        for each in switch
        if each.protocol.startswith("rdma") and any(a <= _number(each.address) <= z for a, z in ranges)
    ]
    if not any(each.state for each in ours):  # an older kernel, or a vendor's own RPC module
        return Peers("the transport is rdma")
    connected = [each.address for each in ours if "CONNECTED" in each.state]
    connecting = sum("CONNECTING" in each.state for each in ours)
    return Peers(peers=len(set(connected)), established=len(connected), syn_sent=connecting, port=port)


def parse_ranges(text: str) -> Ranges:
    """`remoteports`: addresses and `first-last` ranges, joined by `~`."""
    return [
        (_number(first), _number(last or first))
        for first, _, last in (i.partition("-") for i in text.split("~"))
    ]


def _servers(mount: Mount, sysfs: str) -> Ranges:
    listed, first = mount.option("remoteports"), mount.option("addr")
    if listed != "dns":
        return parse_ranges(named) if (named := listed or first) else []
    # DNS rotates, so asking again would not give the mount's set. The RPC layer may still know it.
    switches = [switch for switch in _rpc_switches(sysfs) if any(each.address == first for each in switch)]
    return [pair for switch in switches for each in switch for pair in parse_ranges(each.address)]


def _rpc_switches(sysfs: str) -> Iterator[list[Transport]]:
    root = f"{sysfs}/kernel/sunrpc/xprt-switches"
    with contextlib.suppress(OSError):
        for switch in entries(root):
            names = (name for name in entries(f"{root}/{switch}") if name.startswith("xprt-"))
            transports = (_transport(f"{root}/{switch}/{name}") for name in names)
            yield [each for each in transports if each.address]


def _transport(folder: str) -> Transport:
    state = attribute(f"{folder}/xprt_state").removeprefix("state=").split()
    return Transport(folder.rpartition("-")[2], attribute(f"{folder}/dstaddr"), state)


def _number(text: str) -> int:
    address = ipaddress.ip_address(text.partition("%")[0])
    return int(address) | (V4_MAPPED if address.version == 4 else 0)
