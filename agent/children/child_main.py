"""What runs in a child, from the fork to its exit."""

import faulthandler
import fcntl
import functools
import importlib
import math
import os
import signal
import time
import traceback
import typing
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from agent.children.protocol import CHANNEL, Message, Work
from checks import ProbeError
from checks.contract.judging import encode

_FIRST_LEASE = 300  # above what a program or a shell script takes for itself
_decode_work = msgspec.json.Decoder(Work).decode


@functools.cache
def resolve(name: str) -> tuple[Callable[..., Any], Callable[[Any], Any]]:
    """The function called `module:name`, and a decoder for its argument."""
    module, _, attribute = name.partition(":")
    function = getattr(importlib.import_module(module), attribute)
    plain = getattr(function, "__wrapped__", function)
    kind = typing.get_type_hints(plain).get(plain.__code__.co_varnames[1], Any)
    return function, msgspec.json.Decoder(kind).decode


def prepare() -> None:
    """In the fork server, once: what every child needs and can inherit."""
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)


def main(descriptors: list[int], seconds: float) -> NoReturn:
    code = 1
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # The last resort, should the agent and the fork server both be killed.
        signal.alarm(math.ceil(seconds) + 5)
        work = _decode_work(os.pread(descriptors[0], os.fstat(descriptors[0]).st_size, 0))
        _keep_only(descriptors[1:4], descriptors[4:])
        if work.argv:
            _execute(work)
        else:
            _call(work)
            code = 0
    finally:
        os._exit(code)


def _keep_only(streams: list[int], leases: list[int]) -> None:
    for target, descriptor in enumerate(streams, 1):
        os.dup2(descriptor, target, inheritable=target != CHANNEL)
    os.set_inheritable(CHANNEL, False)
    # Inheritable, so that a program's own stuck child keeps the lease too.
    kept = [fcntl.fcntl(lease, fcntl.F_DUPFD, _FIRST_LEASE) for lease in leases]
    os.closerange(CHANNEL + 1, kept[0] if kept else _FIRST_LEASE)


def _send(**fields: Any) -> None:
    line = encode(Message(at=time.monotonic(), **fields)) + b"\n"
    while line:
        line = line[os.write(CHANNEL, line) :]


def _step(name: str, so_far: object = None) -> None:
    name = name.encode(errors="backslashreplace").decode()
    if so_far is None:
        _send(step=name)
    else:
        _send(step=name, value=msgspec.Raw(encode(so_far)))


def _execute(work: Work) -> None:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    os.set_inheritable(CHANNEL, work.keeps_channel)
    try:
        if work.stdin is not None:
            os.dup2(os.memfd_create("stdin"), 0)
            os.pwrite(0, work.stdin.encode(), 0)
        if work.env is None:
            os.execvp(work.argv[0], work.argv)
        os.execvpe(work.argv[0], work.argv, work.env)
    except (OSError, ValueError) as error:
        _send(unstarted=f"{work.argv[0]}: {getattr(error, 'strerror', error)}")


def _call(work: Work) -> None:
    for index, argument in enumerate(work.arguments):
        if index and work.split_at is not None and time.monotonic() > work.split_at:
            return
        _send(argument=index)
        try:
            function, decode = resolve(work.function)
            _send(returned=True, value=msgspec.Raw(encode(function(_step, decode(argument)))))
        except BaseException as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            text = f"{type(error).__name__}: {error} ({os.path.basename(frame.filename)}:{frame.lineno})"
            finding = error.finding if isinstance(error, ProbeError) else None
            _send(raised=text[:1000].encode(errors="backslashreplace").decode(), finding=finding)
