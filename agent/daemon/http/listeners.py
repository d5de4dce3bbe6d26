"""The two listening sockets. Any job can reach the TCP port, so everything about it is bounded."""

import asyncio
import contextlib
import hmac
import logging
import math
import os
import socket
import ssl
import stat
from typing import Any

from aiohttp.web_request import BaseRequest
from aiohttp.web_response import StreamResponse
from aiohttp.web_server import Server

from agent.config.files import split_address
from agent.daemon.http.routes import Routes, line
from agent.errors import UsageError, error_text

MAX_CONNECTIONS = 64  # on TCP; one more evicts the one that has gone longest without a request
MAX_UNANSWERED_BYTES = 32 << 10  # that a TCP client may send ahead of its replies
_IDLE_SECONDS = 120
_QUIET_SECONDS = 1.0

# A client's bad request is the client's affair, and would let any job fill the log.
_quiet = logging.Logger("http", logging.CRITICAL)


def bind_unix(path: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        os.makedirs(os.path.dirname(path), 0o755 if os.geteuid() == 0 else 0o700, exist_ok=True)
        if os.path.lexists(path):
            _remove_if_dead(path)
        mask = os.umask(0o177)
        try:
            listener.bind(path)
        finally:
            os.umask(mask)
        listener.listen(1024)
    except OSError as error:
        raise UsageError(f"cannot listen on {path}: {error_text(error)}; see paths.socket") from None
    return listener


def _remove_if_dead(path: str) -> None:
    if not stat.S_ISSOCK(os.lstat(path).st_mode):
        raise UsageError(f"{path} is in the way and is not a socket; see paths.socket")
    with socket.socket(socket.AF_UNIX) as probe, contextlib.suppress(ConnectionRefusedError):
        probe.settimeout(1)
        probe.connect(path)
        raise UsageError(f"another healthctl agent is listening on {path}")
    os.unlink(path)


def bind_tcp(listen: str) -> socket.socket:
    """Raises OSError."""
    host, port = split_address(listen)
    everywhere = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if everywhere or ":" in host else socket.AF_INET
    return socket.create_server(
        (host, port), family=family, backlog=MAX_CONNECTIONS, dualstack_ipv6=everywhere
    )


class _Server:
    """Accepts by hand, so that a stop can leave the listener's queue to our successor."""

    def __init__(self, **options: Any) -> None:
        self._http = Server(self._answer, access_log=None, logger=_quiet, **options)
        self._listener: socket.socket | None = None
        self._arrivals: set[asyncio.Task[Any]] = set()
        self._requests: dict[asyncio.Task[Any] | None, tuple[float, bool]] = {}  # its start; is it a gate's
        self._last_heard = -math.inf

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        self._listen()

    async def stop(self, seconds: float, gate_seconds: float = 0) -> None:
        """Stop accepting, and give those accepted `seconds`, or a gate until it is `gate_seconds` old."""
        loop = asyncio.get_running_loop()
        if self._listener:
            loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None
        began = loop.time()
        while self._is_needed(loop.time(), began, seconds, gate_seconds):  # noqa: ASYNC110
            await asyncio.sleep(0.005)

    def _is_needed(self, now: float, began: float, seconds: float, gate_seconds: float) -> bool:
        if any(gate and now < min(start, began) + gate_seconds for start, gate in self._requests.values()):
            return True
        # A client may have yet to send its request or read its reply, but an idle one is not waited for.
        connected = self._arrivals or self._http.connections
        talking = self._requests or (connected and now < self._last_heard + _QUIET_SECONDS)
        return bool(talking) and now < began + seconds

    def _listen(self) -> None:
        if self._listener:
            asyncio.get_running_loop().add_reader(self._listener, self._accept, self._listener)

    def _rest(self, seconds: float) -> None:
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener)
            asyncio.get_running_loop().call_later(seconds, self._listen)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors, and the listener stays readable
            self._rest(0.1)
            return
        self._last_heard = asyncio.get_running_loop().time()
        arrival = self._admit(connection)
        self._arrivals.add(arrival)
        arrival.add_done_callback(self._arrivals.discard)

    async def _answer(self, request: BaseRequest) -> StreamResponse:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        self._requests[task] = loop.time(), request.path.startswith("/gate/")
        try:
            response = await self._handle(request)
        finally:
            del self._requests[task]
            self._last_heard = loop.time()
        if self._listener is None:
            response.force_close()  # so that its next request goes to our successor
        return response

    def _admit(self, connection: socket.socket) -> "asyncio.Task[Any]":
        raise NotImplementedError

    async def _handle(self, request: BaseRequest) -> StreamResponse:
        raise NotImplementedError


class SocketServer(_Server):
    def __init__(self, routes: Routes) -> None:
        super().__init__()
        self._routes = routes

    def _admit(self, connection: socket.socket) -> "asyncio.Task[Any]":
        loop = asyncio.get_running_loop()
        return loop.create_task(loop.connect_accepted_socket(self._http, connection))

    async def _handle(self, request: BaseRequest) -> StreamResponse:
        return await self._routes.handle(request, trusted=True)


class TcpServer(_Server):
    """Connections count against the limit from the start, before any TLS handshake."""

    def __init__(self, routes: Routes) -> None:
        super().__init__(
            keepalive_timeout=_IDLE_SECONDS,
            lingering_time=0,
            max_line_size=2048,
            max_field_size=4096,
            handler_cancellation=True,
        )
        self.token: bytes | None = None
        self.tls: ssl.SSLContext | None = None
        self._routes = routes
        self._queue = asyncio.Lock()
        self._clients: dict[_Client, None] = {}  # the longest quiet first

    def _admit(self, connection: socket.socket) -> "asyncio.Task[Any]":
        if len(self._clients) >= MAX_CONNECTIONS:
            next(iter(self._clients)).evict()
        client = _Client(self._http(), self._clients)
        client.arrival = asyncio.create_task(client.connect(connection, self.tls))
        self._rest(0.001)  # a flood of connections leaves the loop time for the socket
        return client.arrival

    async def _handle(self, request: BaseRequest) -> StreamResponse:
        if self.token and request.path != "/healthz":
            scheme, _, offered = request.headers.get("Authorization", "").partition(" ")
            matches = hmac.compare_digest(offered.strip().encode(errors="replace"), self.token)
            if not (matches and scheme.lower() == "bearer"):
                refusal = line("a bearer token is needed", 401)
                refusal.headers["WWW-Authenticate"] = "Bearer"
                refusal.force_close()  # or it could ask without pause
                return refusal
        client = request.transport and request.transport.get_protocol()
        if isinstance(client, _Client):
            await client.take_turn(self._queue)
        return await self._routes.handle(request, trusted=False)


class _Client(asyncio.Protocol):
    """Stands between a TCP connection and aiohttp, to bound what the peer can make us hold."""

    def __init__(self, http: asyncio.Protocol, clients: dict["_Client", None]) -> None:
        self.arrival: asyncio.Task[None] | None = None
        self._http, self._clients = http, clients
        self._transport: asyncio.Transport | None = None
        self._unanswered = 0
        self._last_request = 0.0
        clients[self] = None

    async def connect(self, connection: socket.socket, tls: ssl.SSLContext | None) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: self, connection, ssl=tls)
        except OSError:
            self._clients.pop(self, None)

    async def take_turn(self, queue: asyncio.Lock) -> None:
        """Slow a client that asks without pause, so that all of them together cannot crowd out the socket."""
        loop = asyncio.get_running_loop()
        hasty = loop.time() < self._last_request + 0.001 * len(self._clients)
        self._unanswered = max(0, self._unanswered - 4096)
        if self._clients.pop(self, False) is None:
            self._clients[self] = None
        if hasty or queue.locked():
            async with queue:  # one by one, since on a starved node timers of their own would fire together
                await asyncio.sleep(0.001)
        self._last_request = loop.time()

    def evict(self) -> None:
        self._clients.pop(self, None)
        if self._transport:
            self._transport.abort()
        elif self.arrival:
            self.arrival.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self._unanswered += len(data)
        if self._unanswered > MAX_UNANSWERED_BYTES:
            self.evict()
        else:
            self._http.data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        self._clients.pop(self, None)
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()
