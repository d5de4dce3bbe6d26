"""What a rank is doing before it is killed."""

import contextlib
import os
import signal
from typing import Any

from msgspec import structs

from checks import Child, Diagnosis, Outcome
from checks.readers.processes import inspect

_WATCH_SECONDS = 0.3  # of its CPU use
_LOOKS, _SECONDS_BETWEEN_LOOKS = 3, 0.04  # a moment in state D is ordinary


async def examine(child: Child[Any]) -> Outcome[Any]:
    await child.diagnose(_WATCH_SECONDS)
    if not (seen := child.outcome().diagnosis):
        return child.outcome()
    if seen.state != "D" and (thread := await _stuck_thread(child, seen.pid)):
        seen = structs.replace(seen, state=thread.state, wait_channel=thread.wait_channel)
    outcome = structs.replace(child.outcome(), diagnosis=seen)
    # A site's wrapper around its interpreter dies of our request for a stack. It had hung, not crashed.
    if outcome.exit_code == -signal.SIGUSR1:
        return structs.replace(outcome, end="timeout", exit_code=None, error="")
    return outcome


async def _stuck_thread(child: Child[Any], pid: int) -> Diagnosis | None:
    """NCCL calls the driver from threads of its own, while the main one only waits for them."""
    tasks = f"/proc/{pid}/task"
    threads: list[int] = []
    with contextlib.suppress(OSError):
        threads = sorted(map(int, os.listdir(tasks)))
    for look in range(_LOOKS):
        if look:
            await child.wait(_SECONDS_BETWEEN_LOOKS)
        stuck = [seen for thread in threads if (seen := inspect(thread, tasks)) and seen.state == "D"]
        if not stuck:
            return None
        threads = [seen.pid for seen in stuck]
    return stuck[0]
