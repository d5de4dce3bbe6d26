"""The TCP sockets to a port. NFS sockets belong to no process, so only the kernel's own list shows them."""

import contextlib
import os
import socket
import struct
import sys
from collections.abc import Iterator

ESTABLISHED, SYN_SENT = 1, 2
V4_MAPPED = 0xFFFF << 32

Socket = tuple[int, int]  # the peer's address, with IPv4 in its mapped form, and the state

# From netlink.h, sock_diag.h and inet_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLMSG_DONE, _DUMP_REQUEST = 4, 20, 3, 0x301
_HEADER = struct.Struct("=IHH8x")  # length, type, flags
_REQUEST = struct.Struct("=BB2xI2x2s44x")  # family, protocol, states, the peer's port
_ANSWER = struct.Struct("=xB4x2s16x16s")  # state, the peer's port and address


def to_port(procfs: str, table: str, port: int) -> list[Socket]:
    """`table` is tcp or tcp6. Raises OSError or ValueError if it cannot be read."""
    path = f"{procfs}/net/{table}"
    path = path if os.path.exists(path) else f"{procfs}/self/net/{table}"
    # Asking costs under a tenth of reading, but answers only for our own network namespace. A kernel without
    # tcp_diag refuses, and a sandbox may list nothing.
    with contextlib.suppress(OSError, struct.error):
        if os.path.samefile(path, f"/proc/self/net/{table}") and (found := list(_ask(table, port))):
            return found
    return list(_read(path, port))


def _ask(table: str, port: int) -> Iterator[Socket]:
    family, size = (socket.AF_INET6, 16) if table == "tcp6" else (socket.AF_INET, 4)
    wanted = struct.pack("!H", port)
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << ESTABLISHED | 1 << SYN_SENT, wanted)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST) + request)
        while True:
            # The kernel prepares each part before we ask for it, so there is nothing to wait for.
            part, at = kernel.recv(1 << 16, socket.MSG_DONTWAIT), 0
            while at < len(part):
                length, kind, _ = _HEADER.unpack_from(part, at)
                if kind == _NLMSG_DONE and not any(part[at + _HEADER.size :]):  # else it holds an errno
                    return
                if kind != _SOCK_DIAG_BY_FAMILY:
                    raise OSError("the kernel does not list its sockets")
                state, peer_port, address = _ANSWER.unpack_from(part, at + _HEADER.size)
                if peer_port == wanted:
                    yield _number(address[:size]), state
                at += length + -length % 4


def _read(path: str, port: int) -> Iterator[Socket]:
    ending = b":%04X" % port
    with open(path, "rb") as file:
        for line in file:
            if ending in line and len(fields := line.split(None, 4)) > 3 and fields[2].endswith(ending):
                # The address is printed as 32-bit words in the host's byte order.
                packed = bytes.fromhex(fields[2][: -len(ending)].decode())
                if sys.byteorder == "little":
                    packed = b"".join(packed[at : at + 4][::-1] for at in range(0, len(packed), 4))
                yield _number(packed), int(fields[3], 16)


def _number(packed: bytes) -> int:
    return int.from_bytes(packed, "big") | (V4_MAPPED if len(packed) == 4 else 0)
