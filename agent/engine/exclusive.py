"""One load on the node at a time, and none in a job's way, whichever healthctl process runs it."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable

from agent.children.leases import Leases, Note
from agent.engine.context import ProbeContext
from agent.engine.runner import Examination
from checks import BUSY, Finding, ProbeError
from checks.contract.findings import STUCK
from checks.readers.processes import inspect

_LEASE = "load"
_WANTED = "load.wanted"  # a file whose contents change each time someone asks for the node
_POLL_SECONDS = 0.02
_DYING_SECONDS = 5.0  # a killed process takes a while to hand back a GPU's memory
_STOPPING_SECONDS = 30.0  # DCGM takes up to 25 s to end a diagnostic


async def run_when_idle(
    context: ProbeContext,
    why_not_idle: Callable[[], Awaitable[str]],
    examine: Callable[[], Awaitable[Examination]],
) -> Examination:
    """Examine while the node is idle, and give way at once when it is wanted."""

    async def when_idle() -> Examination:
        if why := await why_not_idle():
            return Examination.of(BUSY("", why))
        return await examine()

    leases = context.services.leases
    asked_before = _last_request(leases)
    try:
        # Taken first, so that a job announced too late for `why_not_idle` finds the lease and asks for it.
        async with context.lease(_LEASE):
            work = asyncio.create_task(when_idle())
            try:
                while not (await asyncio.wait([work], timeout=2 * _POLL_SECONDS))[0]:
                    if _last_request(leases) != asked_before:
                        return Examination.of(BUSY("", "stopped, to give way to a job or to maintenance"))
                return work.result()
            finally:
                work.cancel()
    except ProbeError as error:
        return Examination.of(error.finding)
    finally:
        context.close()


async def preempt(leases: Leases, job: str | None, seconds: float) -> Finding | None:
    """Stop a load, unless this job asked for it. Gives the denial if it is still there in `seconds`."""
    deadline = time.monotonic() + seconds
    while (holder := leases.holder(_LEASE)) and not (job and holder.note.job == job and not holder.stuck):
        if time.monotonic() > min(deadline, holder.deadline + _STOPPING_SECONDS):
            return _denial(holder.note)
        if not holder.stuck:
            _request(leases)
        await asyncio.sleep(_POLL_SECONDS)
    return None


def suspension(check_type: str) -> str:
    """The lease with which a load keeps the checks of this type from probing."""
    return f"suspended:{check_type}"


def suspended_by(leases: Leases, check_type: str) -> str:
    """The load that has these checks suspended; empty if none has."""
    holder = leases.holder(suspension(check_type))
    if holder and (not holder.stuck or _may_still_run(leases)):
        return holder.note.check or "a load"
    return ""


def _may_still_run(leases: Leases) -> bool:
    """Whether a load is running, or was told to stop so lately that it may not have."""
    holder = leases.holder(_LEASE)
    return holder is not None and time.monotonic() <= holder.deadline + _STOPPING_SECONDS


def stuck_load(leases: Leases) -> Finding | None:
    """The denial for a load that was stopped and will not die."""
    holder = leases.holder(_LEASE)
    if holder and time.monotonic() > holder.deadline + _DYING_SECONDS:
        return _denial(holder.note)
    return None


def _denial(note: Note) -> Finding:
    process = note.process() or (note.owner and inspect(note.owner))
    return STUCK(note.check, f"a process of {note.check} will not end" + (f" ({process})" if process else ""))


def _request(leases: Leases) -> None:
    with contextlib.suppress(OSError), open(f"{leases.folder}/{_WANTED}", "wb") as file:
        file.write(os.urandom(8))


def _last_request(leases: Leases) -> bytes:
    try:
        with open(f"{leases.folder}/{_WANTED}", "rb") as file:
            return file.read()
    except OSError:
        return b""
