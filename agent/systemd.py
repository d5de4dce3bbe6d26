"""systemd's two protocols: notifications and socket activation. Without systemd both do nothing."""

import contextlib
import os
import socket

_FIRST_DESCRIPTOR = 3


class Systemd:
    """Takes its variables out of the environment, so that no child speaks for us."""

    def __init__(self) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        self.watchdog_seconds = _ours("WATCHDOG_USEC", "WATCHDOG_PID") / 1e6
        os.environ.pop("LISTEN_FDNAMES", None)
        self.sockets = [
            socket.socket(fileno=_FIRST_DESCRIPTOR + n) for n in range(_ours("LISTEN_FDS", "LISTEN_PID"))
        ]
        for inherited in self.sockets:
            inherited.set_inheritable(False)

    def notify(self, message: str) -> None:
        if self._address:
            address = "\0" + self._address[1:] if self._address[0] == "@" else self._address
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sender:
                sender.sendto(message.encode(), address)


def _ours(number: str, pid: str) -> int:
    value, owner = os.environ.pop(number, ""), os.environ.pop(pid, str(os.getpid()))
    return int(value) if value.isdecimal() and owner == str(os.getpid()) else 0
