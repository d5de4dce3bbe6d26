"""systemd's side of its protocols, for a `Node`'s agent: it holds the sockets and hears the notifications."""

import fcntl
import os
import re
import socket
import subprocess

from tests.node import HEALTHCTL


class Supervisor:
    def __init__(self, node):
        self.node = node
        node.socket.parent.mkdir()
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(node.socket))
        listener.listen(128)
        self.held = {"healthctl.socket": listener.detach()}
        self.inbox = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.inbox.bind(str(node.root / "notify"))
        self.inbox.settimeout(30)

    def start(self, **variables):
        copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 100) for descriptor in self.held.values()]
        moves = " ".join(f"{3 + n}<&{copy}-" for n, copy in enumerate(copies))
        variables |= {
            "LISTEN_FDS": str(len(copies)),
            "LISTEN_FDNAMES": ":".join(self.held),
            "NOTIFY_SOCKET": self.inbox.getsockname(),
        }
        with self.node.log_file.open("w") as log:
            self.node.agent = subprocess.Popen(
                ["bash", "-c", f'LISTEN_PID=$$ exec "$0" serve {moves}', HEALTHCTL],
                env=self.node.env | variables,
                pass_fds=copies,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        for copy in copies:
            os.close(copy)

    def hear(self, wanted):
        """Act on notifications up to the first that starts with `wanted`."""
        while True:
            data, descriptors, _, _ = socket.recv_fds(self.inbox, 4096, 1)
            message = data.decode()
            name = re.search(r"^FDNAME=([^:\n]+)$", message, re.MULTILINE)
            if message.startswith("FDSTORE=1"):
                self.held[name[1]] = descriptors[0]
                with socket.socket(fileno=os.dup(descriptors[0])) as kept:
                    self.node.port = kept.getsockname()[1]
            elif message.startswith("FDSTOREREMOVE=1"):
                os.close(self.held.pop(name[1]))
            if message.startswith(wanted):
                return

    def close(self):
        self.node.stop()
        self.inbox.close()
        for descriptor in self.held.values():
            os.close(descriptor)
