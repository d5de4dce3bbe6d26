"""Devices that come and go, from the kernel's and udev's netlink broadcasts.

An event only makes a check look again, so it is neither parsed nor trusted.
"""

import asyncio
import logging
import socket
from collections.abc import Callable

log = logging.getLogger(__name__)

_NETLINK_KOBJECT_UEVENT = 15
# The kernel's event comes first; udev's follows once the links in /dev are in place.
_KERNEL_AND_UDEV = 0b11


class DeviceWatcher:
    def __init__(self, void: Callable[[str], None]) -> None:
        self._void = void
        self._watched: dict[str, set[bytes]] = {}
        self._socket: socket.socket | None = None

    def watch(self, name: str, subsystem: str) -> None:
        if not self._watched and not self._socket:
            self._listen()
        # The second form finds a device's children, such as a controller's block devices.
        marks = {f"\0SUBSYSTEM={subsystem}\0".encode(), f"/{subsystem}/".encode()}
        self._watched.setdefault(name, set()).update(marks)

    def forget(self, name: str) -> None:
        self._watched.pop(name, None)

    def take_in(self) -> None:
        if self._socket is None:
            return
        concerned: set[str] = set()
        for _ in range(1000):
            try:
                event = self._socket.recv(8192)
            except BlockingIOError:
                break
            except OSError:  # events were dropped, and any of them could have been ours
                concerned.update(self._watched)
            else:
                concerned.update(n for n, marks in self._watched.items() if any(m in event for m in marks))
        else:
            concerned.update(self._watched)
        for name in concerned:
            self._void(name)

    def _listen(self) -> None:
        try:
            kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
            listener = socket.socket(socket.AF_NETLINK, kind, _NETLINK_KOBJECT_UEVENT)
            listener.bind((0, _KERNEL_AND_UDEV))
        except OSError as error:
            log.warning("no device events (%s): a removal shows at the check's next run", error.strerror)
            return
        self._socket = listener
        asyncio.get_running_loop().add_reader(listener, self.take_in)
