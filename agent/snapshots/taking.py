"""Taking a snapshot, the same way in the agent and in a command on its own."""

import os
import platform
import typing
from typing import Any

from agent import __version__, reports
from agent.clock import iso
from agent.config import files
from agent.config.schema import Config
from agent.context import Run
from agent.gates import Gates
from agent.monitor import Slot
from agent.snapshots import secrets
from agent.snapshots.file import Evidence, GateState, Snapshot
from agent.state.database import Query
from agent.threads import in_thread
from checks.contract.judging import plain
from checks.readers.sysfs import attribute

_EVENTS = 500


async def take(gates: Gates, note: str) -> dict[str, Any]:
    """The latest results as plain data without secrets. Only a passive check that lacks a fresh one runs."""
    monitor = gates.monitor
    unrun = [name for name, slot in monitor.slots.items() if not (slot.record or slot.spec.check.active)]
    await monitor.run(unrun, Run(monitor.config.agent.budget_seconds))
    await gates.consult("prolog")
    history = await monitor.store.history(Query(limit=_EVENTS))

    config, now, report = monitor.config, monitor.clock.now(), reports.latest(monitor)
    decisions = {name: gates.peek(name) for name in config.gates}
    snapshot = Snapshot(
        note=note,
        node=report.node,
        taken_at=iso(now.wall),
        boot_id=now.boot_id,
        status=report.status,
        versions={},
        gates={n: GateState("admit" if d.admits else "deny", d.objections) for n, d in decisions.items()},
        agent_findings=reports.agent_findings(monitor),
        silenced=[name for name in config.checks if monitor.overrides.silenced(name, now)],
        checks=[_evidence(slot) for slot in monitor.slots.values()],
        history=history,
        config=files.merge(config.documents)[0],
    )
    return await in_thread(_finish, plain(snapshot), config)


def _evidence(slot: Slot) -> Evidence:
    record = slot.record
    return Evidence(
        reports.latest_of(slot), record.case if record else None, record.at.boot_id if record else None
    )


def _finish(content: dict[str, Any], config: Config) -> dict[str, Any]:
    content["versions"] = _versions(config)
    tokens = [attribute(config.agent.token_file)] if config.agent.token_file else []
    kinds: list[Any] = [Snapshot]
    for spec in config.checks.values():
        kinds += [
            spec.check.settings,
            spec.check.memory,
            typing.get_type_hints(spec.check.probe).get("return"),
        ]
    return secrets.remove(content, tokens, os.environ, secrets.vocabulary(kinds))


def _versions(config: Config) -> dict[str, str]:
    procfs, sysfs = config.paths.procfs, config.paths.sysfs
    try:
        system = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    except OSError:
        system = ""
    versions = {
        "healthctl": __version__,
        "python": platform.python_version(),
        "os": system,
        "kernel": attribute(f"{procfs}/sys/kernel/osrelease") or os.uname().release,
        "machine": os.uname().machine,
        "nvidia_driver": attribute(f"{sysfs}/module/nvidia/version"),
        "product": attribute(f"{sysfs}/class/dmi/id/product_name"),
        "product_serial": attribute(f"{sysfs}/class/dmi/id/product_serial"),
        "bios": attribute(f"{sysfs}/class/dmi/id/bios_version"),
    }
    return {name: version for name, version in versions.items() if version}
