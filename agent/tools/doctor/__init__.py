"""Examining an installation, topic by topic. Any file may be on a dead share, so each topic has a child."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterator

from msgspec import structs

from agent.children import server
from agent.children.group import ChildGroup
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.drain import slurm
from agent.errors import SlurmError
from agent.tools.doctor import ignored_gpus, permissions, readiness, running, site, slurm_settings, units
from agent.tools.doctor.notes import UNANSWERED, Look, Note, Notes
from agent.tools.doctor.site import Site
from checks import Outcome, ProbeError, Skip, Step
from checks.catalog import built_in, built_in_types

_TOPICS: dict[str, Callable[[Site, Look], Iterator[Note]]] = {
    "permissions": permissions.examine,
    "units": units.examine,
    "agent": running.examine_agent,
    "mounts": running.examine_mounts,
    "validate": readiness.examine,
    "slurm": slurm_settings.examine,
    "gpus": ignored_gpus.examine,
}


def examine(config_file: str | None, executable: str, seconds: float) -> dict[str, Notes]:
    """`seconds` is for reading the config, and again for each other topic and each call to Slurm."""
    for check_type in built_in_types():
        built_in(check_type)  # now, so that on a slow node no topic spends its time importing
    launcher = Launcher(server.fork())

    def children(leases: Leases | None = None) -> ChildGroup:
        return ChildGroup(launcher, leases, "doctor", None, time.monotonic() + seconds + 0.5)

    async def main() -> dict[str, Notes]:
        try:
            return await _examine(children, (config_file, executable, seconds))
        finally:
            launcher.close()

    return asyncio.new_event_loop().run_until_complete(main())


async def _examine(
    children: Callable[..., ChildGroup], request: tuple[str | None, str, float]
) -> dict[str, Notes]:
    reading = await children().call(site.read, request)
    if reading.end != "done" or reading.value is None:
        return {"config": _notes(structs.replace(reading, value=None))}  # type: ignore[arg-type]
    found, config_notes = reading.value
    if found.slurm_conf:
        os.environ.setdefault("SLURM_CONF", found.slurm_conf)

    async def topic(name: str, seen: Site = found) -> Notes:
        return _notes(await children().call(_in_child, (name, seen)))

    async def ask_slurm() -> Notes:
        # Leases of our own: a dead controller must not make the agent's calls wait for ours.
        leases = Leases(f"{found.runtime}/doctor")
        try:
            shown = await slurm.show_config(children(leases), found.slurm)
        except slurm.NotInstalledError as error:
            return Notes.of(slurm_settings.not_installed(found, str(error)))
        except (SlurmError, ProbeError) as error:
            return Notes.of(slurm_settings.unreachable(str(error)))
        seen = structs.replace(found, slurm_settings=slurm_settings.parse_config(shown))
        try:
            node = await slurm.read_node(children(leases), found.slurm)
            seen.slurm_reason = node.reason if node.is_out else ""
        except SlurmError as error:
            seen.slurm_node_error = str(error)
            seen.slurm_knows_node = not isinstance(error, slurm.UnknownNodeError)
        return await topic("slurm", seen)

    async def ask_about_gpus() -> Notes:
        if not found.agent.ignore_gpus:
            return Notes.of(Skip("no GPU is under ignore_gpus"))
        gres = None
        with contextlib.suppress(SlurmError, ProbeError):  # the slurm topic says why
            gres = await slurm.gres(children(Leases(f"{found.runtime}/doctor-gpus")), found.slurm)
        return await topic("gpus", structs.replace(found, slurm_gres=gres))

    asking = {"slurm": ask_slurm, "gpus": ask_about_gpus}
    work: list[Awaitable[Notes]] = [asking[name]() if name in asking else topic(name) for name in _TOPICS]
    return {"config": config_notes, **dict(zip(_TOPICS, await asyncio.gather(*work), strict=True))}


def _in_child(step: Step, request: tuple[str, Site]) -> Notes:
    name, seen = request
    notes = Notes()
    for note in _TOPICS[name](seen, lambda what: step(what, notes)):
        notes.add(note)
    return notes


def _notes(outcome: Outcome[Notes]) -> Notes:
    """What the child had found by the time that it ended or was stopped."""
    notes = outcome.value or Notes()
    if outcome.hung:
        notes.add(UNANSWERED(outcome.step, f"{outcome.step} gave no answer in {outcome.seconds:.0f} s"))
    elif outcome.end != "done":
        notes.add(outcome.failure(""))
    return notes
