"""What is left of a child. Each leads a session, which only a daemon leaves."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterator

from checks import Diagnosis
from checks.readers.processes import inspect


def survivor(leaders: Collection[int]) -> Diagnosis | None:
    """One of these processes that still lives, or else one that they started."""
    return next(filter(None, map(_living, leaders)), None) or next(
        filter(None, map(_living, _members(leaders))), None
    )


def kill(leader: int) -> None:
    """Also what has a process group of its own, as a program under `timeout` has."""
    for pid in _members([leader]):
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


def has_group(leader: int) -> bool:
    try:
        os.killpg(leader, 0)
    except OSError:
        return False
    return True


def _members(leaders: Collection[int]) -> Iterator[int]:
    for pid in map(int, filter(str.isdigit, os.listdir("/proc") if leaders else ())):
        try:
            session = os.getsid(pid)
        except OSError:
            continue
        if session in leaders:
            yield pid


def _living(pid: int) -> Diagnosis | None:
    """A zombie counts only while another of its threads has yet to end."""
    process = inspect(pid)
    try:
        return process if process and (process.state != "Z" or os.listdir(f"/proc/{pid}/task")[1:]) else None
    except OSError:
        return None
