"""Fetching many agents' reports or history at once, each under its own deadline."""

import asyncio
import concurrent.futures
import errno
import functools
import os
import resource
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar
from urllib.parse import urlencode

import aiohttp
from msgspec import Struct

from agent.errors import UsageError
from agent.gates.policy import Objection
from agent.record.verdict import Event
from agent.state.silences import Silence
from agent.tools.fleet.targets import Target
from checks import Finding, Status
from decoding import decode

T = TypeVar("T")
Get = Callable[[str], Awaitable[bytes | str]]  # the body at a path of one node, or why there is none

_PAGE, _MOST_PAGES = 1000, 20
_AT_ONCE = 1024
_SPARE_DESCRIPTORS = 64
_MAX_REPLY_BYTES = 16 << 20


class CheckState(Struct):
    name: str
    status: Status
    findings: list[Finding]


class SlurmState(Struct):
    state: str
    in_service: bool


class NodeReport(Struct):
    """The part of `/v1/report` that a fleet's view needs."""

    status: Status
    checks: list[CheckState]
    gates: dict[str, str]
    objections: dict[str, list[Objection]] = {}
    slurm: SlurmState | None = None
    versions: dict[str, str] = {}
    enforce: bool = True
    observed: list[str] = []
    silences: list[Silence] = []


class _Page(Struct):
    events: list[Event]
    older: str | None


class _Version(Struct):
    schema: int


class Access(Struct, frozen=True):
    timeout_seconds: float
    tls: ssl.SSLContext | None = None
    token: str | None = None


def tls_context(ca_file: str | None) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        problem = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(f"--ca-file {ca_file}: {problem}") from None


def read_token(path: str) -> str:
    with open(path, errors="replace") as file:
        token = file.read().strip()
    if not (token and token.isprintable()):
        raise UsageError(f"--token-file {path} must hold the token, on one line")
    return token


def ask_all(targets: Sequence[Target], access: Access) -> dict[str, NodeReport | str]:
    """Each node's report, or why there is none."""

    async def report(name: str, get: Get) -> NodeReport | str:
        body = await get("/v1/report")
        return body if isinstance(body, str) else parse(body)

    return _from_each(targets, access, report)


def recall_all(
    targets: Sequence[Target], access: Access, queries: Callable[[str], list[Mapping[str, object]]]
) -> dict[str, list[Event] | str]:
    """From each node, all that its history has for `queries(name)`; or why it gave none."""

    async def history(name: str, get: Get) -> list[Event] | str:
        events: list[Event] = []
        for query in queries(name):
            if isinstance(found := await _pages(get, query), str):
                return found
            events += found
        return events

    return _from_each(targets, access, history)


async def _pages(get: Get, query: Mapping[str, object]) -> list[Event] | str:
    events: list[Event] = []
    for _ in range(_MOST_PAGES):
        body = await get(f"/v1/history?{urlencode({**query, 'limit': _PAGE})}")
        if isinstance(body, str):
            return "its healthctl is too old to serve history" if body == "it answered HTTP 405" else body
        try:
            page = decode(body, _Page)
        except ValueError:
            return "its reply is not a healthctl history"
        events[:0] = page.events
        if page.older is None:
            return events
        query = {**query, "before": page.older}
    return f"it has over {_PAGE * _MOST_PAGES} such events; run healthctl history there"


def _from_each(
    targets: Sequence[Target], access: Access, ask: Callable[[str, Get], Awaitable[T]]
) -> dict[str, T]:
    at_once = _make_room()

    async def main() -> dict[str, T]:
        room = asyncio.Semaphore(at_once)
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=access.tls or True),
            headers={"Authorization": f"Bearer {access.token}"} if access.token else {},
            timeout=aiohttp.ClientTimeout(total=access.timeout_seconds, ceil_threshold=float("inf")),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
        ) as session:

            async def in_turn(target: Target) -> tuple[str, T]:
                async with room:
                    return target.name, await ask(
                        target.name, functools.partial(_get, session, target, access)
                    )

            return dict(await asyncio.gather(*map(in_turn, targets)))

    # Not asyncio.run, which would wait for name lookups that hang. A thread each, so that none queues.
    loop = asyncio.new_event_loop()
    loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(at_once))
    return loop.run_until_complete(main())


def _make_room() -> int:
    """How many connections we may have open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(soft, min(_AT_ONCE + _SPARE_DESCRIPTORS, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return max(1, min(_AT_ONCE, allowed - _SPARE_DESCRIPTORS))


async def _get(session: aiohttp.ClientSession, target: Target, access: Access, path: str) -> bytes | str:
    host = f"[{target.address}]" if ":" in target.address else target.address
    url = f"{'https' if access.tls else 'http'}://{host}:{target.port}{path}"
    try:
        # Whatever holds the port may be a job: it gets no say in where we and the token go next.
        async with session.get(
            url, allow_redirects=False, server_hostname=target.host_name if access.tls else None
        ) as reply:
            if reply.status == 401:
                return "the token was refused" if access.token else "it wants a token; give --token-file"
            if reply.status != 200:
                return f"it answered HTTP {reply.status}"
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > _MAX_REPLY_BYTES:
                    return "its reply is too long to be a report"
    except asyncio.TimeoutError:
        return f"no answer in {access.timeout_seconds:g} s"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return _cause(error, access)
    return bytes(body)


def parse(body: bytes) -> NodeReport | str:
    try:
        if (schema := decode(body, _Version).schema) != 1:
            return f"its report has schema {schema}; ask with a newer healthctl"
        report: NodeReport = decode(body, NodeReport)
    except ValueError:
        return "its reply is not a healthctl report"
    return report


def _cause(error: Exception, access: Access) -> str:
    """In words that name no host, so that nodes with the same trouble fold together."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        why = getattr(error.certificate_error, "verify_message", "").partition(",")[0]
        return f"its certificate is not trusted ({why}); see --ca-file"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed; does the agent use TLS?"
    if isinstance(error, ValueError):
        return "that is not a host name"
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error
    if isinstance(cause, socket.gaierror):
        return "the name does not resolve"
    if isinstance(cause, OSError) and cause.errno and cause.errno != errno.ECONNRESET:
        return os.strerror(cause.errno).lower()
    return "it hung up or does not speak HTTP" + ("" if access.tls else "; if the agent uses TLS, give --tls")
