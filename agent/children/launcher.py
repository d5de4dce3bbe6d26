"""The agent's end of the fork server. A server that dies or freezes is replaced."""

import asyncio
import itertools
import os
import signal
import socket
import sys
import time
from collections.abc import Callable

import msgspec

from agent.children import scope
from agent.children.protocol import CHANNEL, Reply, Request
from checks.readers.processes import inspect

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from agent.children.server import serve; serve()"
_FROZEN_AFTER = 5.0
_WORKING_FOR = 60.0  # on a starved node, a replacement would only start its imports over
_decode = msgspec.json.Decoder(Reply).decode


class Launcher:
    """Starts a server when one is needed, unless given one from `server.fork`.

    With `in_scope`, the server and its children run outside the limits of the agent's unit.
    """

    def __init__(self, forked: tuple[socket.socket, int] | None = None, *, in_scope: bool = False) -> None:
        self.in_scope = in_scope
        self._control = forked[0] if forked else None
        self._pid = forked[1] if forked else 0
        self._listening = False
        self._unanswered_since: float | None = None
        self._unreaped: list[int] = []
        self._ids = itertools.count()
        self._listeners: dict[int, Callable[[Reply], None]] = {}

    def start_server(self) -> socket.socket:
        if self._unanswered_since and time.monotonic() - self._unanswered_since > _FROZEN_AFTER:
            self._on_readable()
            if self._unanswered_since and not self._is_working(time.monotonic() - self._unanswered_since):
                self.close()
        if self._control is None:
            self._reap()
            self._control, self._pid = _spawn_server(self.in_scope)
        if not self._listening:
            self._control.setblocking(False)
            asyncio.get_running_loop().add_reader(self._control, self._on_readable)
            self._listening = True
        return self._control

    def _is_working(self, silence: float) -> bool:
        process = inspect(self._pid)
        return bool(process and process.state in "RD" and silence < _WORKING_FOR)

    async def spawn(
        self, function: str, seconds: float, descriptors: list[int], listener: Callable[[Reply], None]
    ) -> None:
        """Ask for a child; `listener` hears of its start and its end. Raises OSError."""
        request = Request(next(self._ids), function, seconds)
        deadline = time.monotonic() + seconds
        while True:
            control = self.start_server()
            try:
                socket.send_fds(control, [msgspec.json.encode(request)], descriptors)
                break
            except (BlockingIOError, ConnectionError):  # busy, or dead and about to be noticed
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(0.005)
        self._listeners[request.id] = listener
        self._unanswered_since = self._unanswered_since or time.monotonic()

    def _on_readable(self) -> None:
        while self._control:
            try:
                data = self._control.recv(4096)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                self.close()
                return
            self._unanswered_since = None
            reply = _decode(data)
            listener = self._listeners[reply.id] if reply.pid else self._listeners.pop(reply.id)
            listener(reply)

    def close(self) -> None:
        """End the server and tell every child's listener that it is gone."""
        if self._control is None:
            return
        if self._listening:
            asyncio.get_running_loop().remove_reader(self._control)
        self._control.close()
        if self._unanswered_since:  # else it ends by itself, taking its children along
            os.kill(self._pid, signal.SIGKILL)
        self._unreaped.append(self._pid)
        self._control, self._listening, self._unanswered_since = None, False, None
        listeners, self._listeners = self._listeners, {}
        error = "the probe launcher died" + (", or systemd-run gave it no scope" if self.in_scope else "")
        for request_id, listener in listeners.items():
            listener(Reply(request_id, error=error))
        asyncio.get_running_loop().call_later(1, self._reap_in_time)

    async def shut_down(self) -> None:
        """Close, and reap the server, for a launcher whose event loop is about to end."""
        self.close()
        for _ in range(100):
            self._reap()
            if not self._unreaped:
                return
            await asyncio.sleep(0.005)

    def _reap(self) -> None:
        self._unreaped = [pid for pid in self._unreaped if os.waitpid(pid, os.WNOHANG)[0] == 0]

    def _reap_in_time(self) -> None:
        self._reap()
        if self._unreaped:
            asyncio.get_running_loop().call_later(5, self._reap_in_time)


def _spawn_server(in_scope: bool) -> tuple[socket.socket, int]:
    argv = [sys.executable, "-I", "-c", _BOOT, *map(os.path.abspath, sys.path)]
    argv, env = scope.wrap(argv) if in_scope else (argv, dict(os.environ))
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        # No stream of ours: a stuck child that held one would block `$(healthctl ...)`, or a prolog.
        streams = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(CHANNEL)]
        try:
            pid = os.posix_spawnp(
                argv[0],
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), CHANNEL), *streams],
                setsid=True,
            )
        except OSError as error:
            ours.close()
            raise OSError(error.errno, f"{argv[0]}: {error.strerror}") from None
    return ours, pid
