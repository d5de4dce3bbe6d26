"""Talking to the agent over its socket. Imports next to nothing, since start-up is most of a command's time."""

import json
import os
import socket
import time

from agent.config import files
from agent.errors import UsageError, error_text
from decoding import decode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# With socket activation a connect succeeds while the agent is down, so only an answer shows that it lives.
_FIRST_ANSWER_SECONDS = 5.0
_SILENCE_SECONDS = 15.0
ASKED_AT = "Healthctl-Asked-At"  # a header, with the uptime of the request


class UnreachableError(UsageError):
    pass


class ForbiddenError(UnreachableError):
    """This user may not use the socket."""


def socket_path(config_file: str | None) -> str:
    return os.environ.get("HEALTHCTL_SOCKET") or files.locate(config_file)["socket"]


def get(config_file: str | None, route: str) -> "Any":
    return _exchange(socket_path(config_file), f"GET {route}", b"", None)


def get_over_tcp(config_file: str | None, route: str) -> "Any":
    """For a user who may not use the socket."""
    try:
        host, port = files.split_address(files.locate(config_file)["listen"])
    except ValueError as error:
        raise UnreachableError(str(error)) from None
    return _exchange(
        ("127.0.0.1" if host in ("", "0.0.0.0", "::") else host, port), f"GET {route}", b"", None
    )


def post(
    config_file: str | None,
    route: str,
    body: object = None,
    *,
    job: str | None = None,
    watch: "Callable[[dict[str, Any]], None] | None" = None,
) -> "Any":
    """The result of a route that streams. `watch` sees each line before it."""
    if job and not (job.isascii() and job.replace("_", "").replace("+", "").replace("-", "").isalnum()):
        raise UsageError(f"{job!r} is not a Slurm job id")
    target = f"POST {route}?job={job.replace('+', '%2B')}" if job else f"POST {route}"
    return _exchange(socket_path(config_file), target, json.dumps(body or {}).encode(), watch)


def _exchange(
    address: str | tuple[str, int], target: str, body: bytes, watch: "Callable[[dict[str, Any]], None] | None"
) -> "Any":
    head = f"{target} HTTP/1.0\r\nAccept: application/x-ndjson\r\nContent-Length: {len(body)}\r\n"
    head += f"{ASKED_AT}: {time.monotonic()}\r\n\r\n"
    where = address if isinstance(address, str) else f"port {address[1]}"
    status, failure = b"", UnreachableError
    try:
        with _connect(address) as connection, connection.makefile("rb") as reply:
            connection.sendall(head.encode(errors="replace") + body)
            _await_answer(connection)
            status = reply.readline().partition(b" ")[2][:3]
            connection.settimeout(_SILENCE_SECONDS)
            while reply.readline().strip():
                pass
            if status.startswith(b"4"):
                raise UsageError(reply.read().decode(errors="replace").strip())
            for line in reply if status == b"200" else ():
                if not isinstance(message := decode(line), dict):
                    raise ValueError("its reply is not the agent's")
                if target.startswith("GET"):
                    return message
                if "error" in message:
                    raise UsageError(message["error"])
                if "result" in message:
                    return message["result"]
                if watch:
                    watch(message)
        problem = "the connection closed"
    except (OSError, ValueError) as error:
        problem = error_text(error)
        if isinstance(error, PermissionError):
            failure = ForbiddenError
    if status == b"200":  # it took the work on, so doing that again here could do it twice
        raise UsageError(
            f"the agent broke off ({problem}) after it took the request, which may still take effect; "
            "healthctl status and healthctl history show what came of it"
        )
    raise failure(f"no answer from the agent at {where}: {problem}")


def _await_answer(connection: socket.socket) -> None:
    """The agent starts on a request only once it could write to us. So what we give up on never happens."""
    try:
        connection.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        connection.shutdown(socket.SHUT_RD)  # from here on its write fails
        if not connection.recv(1, socket.MSG_PEEK):
            raise


def _connect(address: str | tuple[str, int]) -> socket.socket:
    if not isinstance(address, str):
        return socket.create_connection(address, _FIRST_ANSWER_SECONDS)
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_FIRST_ANSWER_SECONDS)
    connection.connect(address)
    return connection
