"""systemd's protocols: notifications, socket activation and its descriptor store. Without it they do nothing."""

import array
import contextlib
import os
import socket
import zlib

_FIRST_DESCRIPTOR = 3
_KEPT = "healthctl-tcp-"


class Systemd:
    """Takes its variables out of the environment, so that no child can notify systemd as us."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self.supervises = bool(self._address)
        self.watchdog_seconds = _ours("WATCHDOG_USEC", "WATCHDOG_PID") / 1e6
        names = dict(enumerate(os.environ.pop("LISTEN_FDNAMES", "").split(":")))
        self.unix_listener: socket.socket | None = None
        self._tcp: list[tuple[str, socket.socket]] = []
        for number in range(_ours("LISTEN_FDS", "LISTEN_PID")):
            inherited = socket.socket(fileno=_FIRST_DESCRIPTOR + number)
            inherited.set_inheritable(False)
            if inherited.family == socket.AF_UNIX:
                self.unix_listener = inherited
            else:
                self._tcp.append((names.get(number, ""), inherited))

    def notify(self, message: str, descriptor: int | None = None) -> None:
        if self._address:
            address = "\0" + self._address[1:] if self._address[0] == "@" else self._address
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            passed = [] if descriptor is None else [array.array("i", [descriptor])]
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, data) for data in passed]
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sender:
                sender.sendmsg([message.encode()], rights, 0, address)

    def keep(self, listener: socket.socket, listen: str) -> None:
        """Have systemd hold the port for our successor: a restart then refuses nobody, and no job can take it."""
        self.notify(f"FDSTORE=1\nFDNAME={_name(listen)}", listener.fileno())

    def tcp_listener(self, listen: str) -> socket.socket | None:
        """The port that a socket unit opened, or else the one kept for this same `agent.listen`."""
        chosen = None
        for name, listener in sorted(self._tcp, key=lambda entry: entry[0].startswith(_KEPT)):
            if chosen is None and (name == _name(listen) or not name.startswith(_KEPT)):
                chosen = listener
            elif name.startswith(_KEPT):
                self.notify(f"FDSTOREREMOVE=1\nFDNAME={name}")
                with listener, contextlib.suppress(OSError):
                    listener.shutdown(socket.SHUT_RDWR)  # frees the port before systemd closes its copy
        return chosen


def _name(listen: str) -> str:
    return f"{_KEPT}{zlib.crc32(listen.encode()):08x}"  # a name may not hold a colon


def _ours(number: str, pid: str) -> int:
    value, owner = os.environ.pop(number, ""), os.environ.pop(pid, str(os.getpid()))
    return int(value) if value.isdecimal() and owner == str(os.getpid()) else 0
