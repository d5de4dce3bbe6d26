"""What to do about the node in Slurm, as pure functions of what was seen."""

import math
from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from agent.clock import Moment
from agent.config.schema import SlurmTable
from agent.drain.slurm import NodeState
from agent.text import DRAIN_PREFIX

Move = Literal["leave", "wait", "drain", "reboot", "validate", "undrain", "resume"]


class Episode(Struct):
    """From the gate closing until the node is back in service."""

    open_since: Moment | None = None
    needs_validate: bool = False
    validated: bool = False  # so the drain reason, which is older, asks for no more
    counted: bool = False  # toward REPEAT_OFFENDER
    rebooted: bool = False


class Situation(Struct, frozen=True):
    node: NodeState
    ours: bool  # True if healthctl set the drain reason
    denial: str | None  # the marker that closes the gate
    open_for: float = 0.0
    needs_validate: bool = False
    wants_reboot: bool = False


def marker_in(reason: str) -> str | None:
    """The `CODE[REASON]` of a reason of ours."""
    return (
        reason.removeprefix(DRAIN_PREFIX).partition(":")[0].strip()
        if reason.startswith(DRAIN_PREFIX)
        else None
    )


def plan(slurm: SlurmTable, seen: Situation) -> tuple[Move, str]:
    """The move, and why. `leave` needs no second look unless the gate changes; `wait` does."""
    flags, reason = seen.node.flags, seen.node.reason
    drained, down = "DRAIN" in flags, "DOWN" in flags
    hands_off: Move = "wait" if seen.denial or seen.ours else "leave"
    if any(flag.startswith("REBOOT") for flag in flags):
        return hands_off, "a reboot is pending"
    if (reason or drained or "FAIL" in flags) and not seen.ours:
        return hands_off, f"its reason is not ours: {reason or 'none given'}"
    if down and (seen.denial or not (seen.ours and slurm.resume_down)):
        return hands_off, "it is DOWN"
    if seen.denial:
        if not drained or marker_in(reason) != seen.denial:
            return "drain", seen.denial
        if slurm.reboot and seen.wants_reboot and "IDLE" in flags and "COMPLETING" not in flags:
            return "reboot", seen.denial
        return "wait", f"it is drained for {seen.denial}"
    if not (drained or down):
        return "leave", "it is in service, and the gate is open"
    if seen.open_for < slurm.undrain_after_seconds:
        return "wait", f"the gate has been open for {seen.open_for:.0f} of {slurm.undrain_after_seconds:g} s"
    if seen.needs_validate:
        return "validate", "it had a GPU fault, a reboot or a pause"
    # UNDRAIN where it will do, since RESUME also lifts DOWN and a reboot that came in meanwhile.
    return "resume" if down else "undrain", f"the gate has been open for {seen.open_for:.0f} s"


def guard_trips(slurm: SlurmTable, fleet: Mapping[str, NodeState], name: str, marker: str) -> bool:
    """Whether enough nodes were drained for `marker` before this one.

    Nodes that fail in the same instant all count zero and all drain. So each counts again afterwards, in
    an order that they all agree on, and those past the limit return to service.
    """
    limit = max(slurm.min_drained_nodes, math.ceil(slurm.max_drained_fraction * len(fleet) - 1e-9))
    drained = sorted(
        (node.reason_at or 0, other) for other, node in fleet.items() if marker_in(node.reason) == marker
    )
    names = [other for _, other in drained]
    return (names.index(name) if name in names else len(names)) >= limit
