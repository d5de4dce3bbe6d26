"""Network interfaces, from /sys/class/net."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase

from msgspec import Struct

from checks import Step
from checks.readers.sysfs import attribute, entries, number


class Interface(Struct, frozen=True):
    state: str
    speed_mbps: int | None = None
    mtu: int | None = None
    members: dict[str, str] = {}  # of a bond, with their states


def is_up(state: str) -> bool:
    """A driver that does not report its link leaves the state unknown (Documentation/networking/operstates)."""
    return state in ("up", "unknown")


def own_states(sysfs: str) -> dict[str, str]:
    """Of the node's adapters and bonds, from the kernel's memory. Jobs add and remove the other kinds."""
    root = f"{sysfs}/class/net"
    states = {
        name: attribute(f"{root}/{name}/operstate") for name in entries(root) if _is_own(f"{root}/{name}")
    }
    return {name: state for name, state in states.items() if state}


def _is_own(folder: str) -> bool:
    if os.path.lexists(f"{folder}/device"):
        return not any(os.path.lexists(f"{folder}/device/{mark}") for mark in ("physfn", "sfnum"))
    return os.path.lexists(f"{folder}/bonding")


def read_interfaces(step: Step, request: tuple[str, Sequence[str]]) -> dict[str, Interface]:
    """Those that match a pattern. The speed takes the network lock and can ask the firmware: use a child."""
    root, found = f"{request[0]}/class/net", {}
    for name in entries(root):
        folder = f"{root}/{name}"
        if any(fnmatchcase(name, each) for each in request[1]) and (
            state := attribute(f"{folder}/operstate")
        ):
            step(name)
            members = attribute(f"{folder}/bonding/slaves").split()
            states = {member: attribute(f"{root}/{member}/operstate") for member in members}
            found[name] = Interface(state, number(f"{folder}/speed"), number(f"{folder}/mtu"), states)
    return found
