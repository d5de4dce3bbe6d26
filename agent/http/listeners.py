"""The two listening sockets. Any job can reach the TCP port, so everything about it is bounded."""

import asyncio
import contextlib
import functools
import hmac
import logging
import os
import socket
import ssl
import stat

from aiohttp import web

from agent.config.files import ConfigError, split_address
from agent.config.schema import AgentTable
from agent.errors import UsageError
from agent.http.routes import Routes, line

MAX_CONNECTIONS = 64  # on TCP; one more evicts the one that has gone longest without a request
MAX_UNANSWERED_BYTES = 32 << 10  # that a TCP client may send ahead of its replies
_IDLE_SECONDS = 120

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
        raise UsageError(f"cannot listen on {path}: {error.strerror}; see paths.socket") from None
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


def read_token(agent: AgentTable) -> bytes | None:
    if not agent.token_file:
        return None
    try:
        with open(agent.token_file, "rb") as file:
            token = file.read().strip()
    except OSError as error:
        raise ConfigError(f"agent.token_file: {agent.token_file}: {error.strerror}") from None
    if not token:
        raise ConfigError(f"agent.token_file: {agent.token_file} is empty")
    return token


def tls_context(agent: AgentTable) -> ssl.SSLContext | None:
    if not agent.tls_cert_file:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(agent.tls_cert_file, agent.tls_key_file, password=b"")
    except OSError as error:
        files = f"{agent.tls_cert_file} and {agent.tls_key_file}"
        raise ConfigError(f"agent.tls_cert_file: cannot load {files}: {error.strerror or error}") from None
    return context


class SocketServer:
    def __init__(self, routes: Routes) -> None:
        handler = functools.partial(routes.handle, trusted=True)
        self._http = web.Server(handler, access_log=None, logger=_quiet)
        self._listener: socket.socket | None = None
        self._arrivals: set[asyncio.Task[object]] = set()

    def start(self, listener: socket.socket) -> None:
        self._listener = listener
        listener.setblocking(False)
        asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            arrival = loop.create_task(loop.connect_accepted_socket(self._http, listener.accept()[0]))
            self._arrivals.add(arrival)
            arrival.add_done_callback(self._arrivals.discard)

    async def stop(self, seconds: float) -> None:
        """Stop accepting, and let clients that were accepted be answered. The rest wait for our successor."""
        loop = asyncio.get_running_loop()
        if self._listener:
            loop.remove_reader(self._listener)
        deadline = loop.time() + seconds
        while (self._arrivals or self._http.connections) and loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class TcpServer:
    """Accepts by hand, so that connections count against the limit before a TLS handshake too."""

    def __init__(self, routes: Routes) -> None:
        self.token: bytes | None = None
        self.tls: ssl.SSLContext | None = None
        self._routes = routes
        self._http = web.Server(
            self._handle,
            access_log=None,
            logger=_quiet,
            keepalive_timeout=_IDLE_SECONDS,
            lingering_time=0,
            max_line_size=2048,
            max_field_size=4096,
            handler_cancellation=True,
        )
        self._clients: dict[_Client, None] = {}  # the longest quiet first

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        with listener:
            while True:
                try:
                    connection, _ = await loop.sock_accept(listener)
                except OSError:
                    await asyncio.sleep(0.1)
                    continue
                if len(self._clients) >= MAX_CONNECTIONS:
                    next(iter(self._clients)).evict()
                client = _Client(self._http(), self._clients)
                client.arrival = loop.create_task(client.connect(connection, self.tls))
                await asyncio.sleep(0.001)  # a flood of connections leaves the loop time for the socket

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if self.token and request.path != "/healthz":
            offered = request.headers.get("Authorization", "").encode(errors="replace")
            if not hmac.compare_digest(offered, b"Bearer " + self.token):
                refusal = line("a bearer token is needed", 401)
                refusal.headers["WWW-Authenticate"] = "Bearer"
                return refusal
        client = request.transport and request.transport.get_protocol()
        if isinstance(client, _Client):
            await client.take_turn()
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

    async def take_turn(self) -> None:
        """Slow a client that asks without pause, so that all of them together cannot crowd out the socket."""
        now = asyncio.get_running_loop().time()
        pause, self._last_request = self._last_request + 0.001 * len(self._clients) - now, now
        self._unanswered = max(0, self._unanswered - 4096)
        if self._clients.pop(self, False) is None:
            self._clients[self] = None
        if pause > 0:
            self._last_request += pause
            await asyncio.sleep(pause)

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
