"""Network interfaces: those that the config requires, and those that have been up."""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from checks import NO_RESULT, Case, Finding
from checks.host import reasons
from checks.host.probe import Observation
from checks.host.settings import RequiredInterface, Settings
from checks.readers.interfaces import Interface, is_up

_MAX_REMEMBERED = 256


def judge_required(settings: Settings, seen: Observation) -> Iterator[Finding]:
    if not settings.interfaces:
        return
    if not (outcome := seen.interfaces):
        yield NO_RESULT("interfaces", "the network interfaces were not read")
        return
    if outcome.end != "done":
        yield outcome.failure("interfaces")
        return
    for wanted in settings.required_interfaces():
        found = {name: each for name, each in (outcome.value or {}).items() if fnmatchcase(name, wanted.name)}
        if not found:
            yield reasons.INTERFACE_DOWN(wanted.name, f"the node has no interface {wanted.name}")
        for name, interface in found.items():
            yield from _compare(name, interface, wanted)


def _compare(name: str, interface: Interface, wanted: RequiredInterface) -> Iterator[Finding]:
    if not is_up(interface.state):
        yield reasons.INTERFACE_DOWN(name, f"{name} is {interface.state}")
        return
    if down := [member for member, state in interface.members.items() if not is_up(state)]:
        yield reasons.BOND_DEGRADED(name, f"{name} is up, but {', '.join(down)} in it is down")
    if least := wanted.min_speed_gbps:
        if not interface.speed_mbps:
            yield NO_RESULT(name, f"{name} states no speed")
        elif (speed := interface.speed_mbps / 1000) < least:
            yield reasons.INTERFACE_SLOW(name, f"{name} runs at {speed:g} Gb/s; expected {least:g}")
    if wanted.mtu and interface.mtu is None:
        yield NO_RESULT(name, f"the MTU of {name} cannot be read")
    elif wanted.mtu and interface.mtu != wanted.mtu:
        yield reasons.INTERFACE_MTU(name, f"{name} has an MTU of {interface.mtu}; expected {wanted.mtu}")


def judge_remembered(case: Case[Settings, Observation, Any], were_up: dict[str, str]) -> Iterator[Finding]:
    """`were_up` has the boot in which each interface was last up, and is brought up to date."""
    states = case.observation.interface_states
    if states is None:
        return
    for name in [name for name in were_up if case.cleared(name)]:
        del were_up[name]
    for name, state in states.items():
        if is_up(state) and (name in were_up or len(were_up) < _MAX_REMEMBERED):
            were_up[name] = case.boot_id
    for name, boot_id in were_up.items():
        if any(fnmatchcase(name, wanted.name) for wanted in case.settings.required_interfaces()):
            continue
        if name in states and not is_up(states[name]):
            yield reasons.INTERFACE_LOST(name, f"{name} was up, and is {states[name]}")
        elif name not in states and boot_id == case.boot_id:  # another kernel may give it another name
            yield reasons.INTERFACE_LOST(name, f"{name} was up, and is gone")
