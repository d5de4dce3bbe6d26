"""A burn-in's maintenance lease, as the rest of healthctl sees it.

It is a lock, not a `pause`: it ends with its process, however that dies, and an operator's pause is a
separate thing that it can neither lift nor shorten.
"""

import os

from agent.children.leases import Leases, Note
from agent.reasons import PAUSED
from checks import Finding

RESOURCE = "burn-in"


def held_by_another(leases: Leases) -> Note | None:
    holder = leases.holder(RESOURCE)
    return holder.note if holder and not holder.stuck and holder.note.pid != os.getpid() else None


def denial(note: Note) -> Finding:
    job = f" in job {note.job}" if note.job else ""
    return PAUSED(
        "burn-in",
        f"a burn-in is running{job} (pid {note.pid})",
        action="Wait for the burn-in to end, or interrupt it.",
    )
