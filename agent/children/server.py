"""The fork server: a small process with one thread, in which a fork is safe and takes a millisecond."""

import contextlib
import functools
import gc
import importlib
import os
import select
import signal
import socket
import sys

import msgspec

from agent.children import child_main, scope
from agent.children.protocol import CHANNEL, MAX_DESCRIPTORS, Reply, Request

_decode = msgspec.json.Decoder(Request).decode


def fork() -> tuple[socket.socket, int] | None:
    """Make a server out of a copy of this process, which spares it a start-up. Gives its socket and its id.

    Only before any thread or event loop exists. If it fails, the `Launcher` starts one and says why not.
    """
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, contextlib.suppress(OSError):
        if (pid := os.fork()) == 0:
            try:
                os.setsid()
                os.dup2(theirs.fileno(), CHANNEL)
                ours.detach()
                theirs.detach()
                null = os.open(os.devnull, os.O_RDWR)
                for stream in range(CHANNEL):
                    os.dup2(null, stream)
                serve()
            finally:
                os._exit(0)
        return ours, pid
    ours.close()
    return None


def serve() -> None:
    """Start children on request until the agent is gone, then kill those that are left."""
    os.chdir("/")  # the caller's folder may be on the share that is about to hang
    os.closerange(CHANNEL + 1, max(map(int, os.listdir("/proc/self/fd"))) + 1)
    own_scope = scope.own()
    _give_up_oom_protection()
    child_main.prepare()
    control = socket.socket(fileno=CHANNEL)
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(control, select.POLLIN)
    poller.register(woken, select.POLLIN)
    children: dict[int, int] = {}
    try:
        while True:
            for ready, _ in poller.poll():
                if ready == woken:
                    os.read(woken, 4096)
                    _reap(control, children)
                elif not _start(control, children):
                    return
    except ConnectionError:
        return
    finally:
        for pid in children:
            signal_group(pid, signal.SIGKILL)
        if own_scope:
            scope.stop(own_scope)


def _give_up_oom_protection() -> None:
    """The agent's would pass to every probe and load, and the kernel would then kill a job in their place."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "r+") as file:
        if int(file.read()) < 0:
            file.seek(0)
            file.write("0")


def signal_group(pid: int, number: int) -> None:
    """Signal a child and whatever it started."""
    with contextlib.suppress(OSError):
        try:
            os.killpg(pid, number)
        except ProcessLookupError:
            os.kill(pid, number)  # it has yet to make its group


def _start(control: socket.socket, children: dict[int, int]) -> bool:
    data, descriptors, _, _ = socket.recv_fds(control, 4096, MAX_DESCRIPTORS)
    if not data:
        return False
    request = _decode(data)
    try:
        _preload(request.function)
        pid = os.fork()
        if pid == 0:
            child_main.main(descriptors, request.seconds)
        children[pid] = request.id
        reply = Reply(request.id, pid=pid)
    except OSError as error:
        reply = Reply(request.id, error=f"fork failed: {error.strerror}")
    for descriptor in descriptors:
        os.close(descriptor)
    control.send(msgspec.json.encode(reply))
    return True


@functools.cache
def _preload(function: str) -> None:
    """Import our own code once, here. Anyone else's is imported in the child, where it may crash."""
    if function.startswith(("checks.", "agent.")):
        with contextlib.suppress(Exception):  # the child meets the same error, and reports it
            child_main.resolve(function)
            for name in getattr(sys.modules[function.partition(":")[0]], "PRELOAD", ()):
                importlib.import_module(name)
        gc.freeze()  # a collection in a child would copy every page


def _reap(control: socket.socket, children: dict[int, int]) -> None:
    while children and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
        # Until it is reaped its id cannot be reused, so this reaches its stragglers and nobody else.
        signal_group(ended.si_pid, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
        control.send(msgspec.json.encode(Reply(children.pop(ended.si_pid), exit_code=code)))
