"""Counting the servers that a mount is connected to."""

import ipaddress
import os
from collections.abc import Iterator

from msgspec import Struct

from checks.readers.mounts import Mount
from checks.vast.sockets import ESTABLISHED, SYN_SENT, V4_MAPPED, to_port

_NFS_PORT = 2049

Ranges = list[tuple[int, int]]  # inclusive, with IPv4 in its mapped form


class Peers(Struct):
    uncounted: str = ""  # why there is no count; unknown is not degraded
    peers: int = 0
    established: int = 0
    syn_sent: int = 0
    port: int = _NFS_PORT


def count(mount: Mount, procfs: str, sysfs: str) -> Peers:
    transport = mount.option("proto") or "tcp"
    if not transport.startswith("tcp"):
        return Peers(f"the transport is {transport}")
    try:
        port = int(mount.option("port") or 0) or _NFS_PORT
        ranges = _servers(mount, sysfs)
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
    switches = [addresses for addresses in _rpc_switches(sysfs) if first in addresses]
    return [pair for addresses in switches for address in addresses for pair in parse_ranges(address)]


def _rpc_switches(sysfs: str) -> Iterator[set[str]]:
    try:
        for switch in list(os.scandir(f"{sysfs}/kernel/sunrpc/xprt-switches")):
            addresses = set()
            for name in os.listdir(switch):
                if name.startswith("xprt-"):
                    with open(f"{switch.path}/{name}/dstaddr") as file:
                        addresses.add(file.read().strip("\0\n "))
            yield addresses
    except OSError:
        return


def _number(text: str) -> int:
    address = ipaddress.ip_address(text.partition("%")[0])
    return int(address) | (V4_MAPPED if address.version == 4 else 0)
