"""Taking a snapshot, the same way in the agent and in a command on its own."""

import os
import platform
import typing
from collections.abc import Awaitable, Callable
from typing import Any

from agent import __version__
from agent.clock import iso
from agent.config import boards, files
from agent.config.schema import PROLOG, Config
from agent.config.secrets import REMOVED
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Latest
from agent.gates.gates import Gates
from agent.gates.reports import Reports
from agent.state.entries import Query
from agent.tasks import in_thread
from agent.tools.snapshots import secrets
from agent.tools.snapshots.file import Evidence, GateState, Snapshot
from checks.contract.judging import plain
from checks.readers.sysfs import attribute

_EVENTS = 500


async def take(
    node: Node,
    monitor: Monitor,
    gates: Gates,
    reports: Reports,
    note: str,
    ticket: Callable[[], Awaitable[object]] | None = None,
) -> dict[str, Any]:
    """The latest results as plain data without secrets. Only a passive check that lacks a fresh one runs."""
    unrun = [each.spec.name for each in monitor.all_latest() if not (each.record or each.spec.check.active)]
    await monitor.run(unrun, Run(node.config.agent.budget_seconds))
    await gates.consult(PROLOG)
    history = await node.store.history(Query(limit=_EVENTS))

    config, now, report = node.config, node.clock.now(), reports.latest()
    decisions = {name: gates.peek(name) for name in config.gates}
    snapshot = Snapshot(
        note=note,
        node=report.node,
        taken_at=iso(now.wall),
        boot_id=now.boot_id,
        status=report.status,
        versions={},
        gates={n: GateState("admit" if d.admits else "deny", d.objections) for n, d in decisions.items()},
        agent_findings=reports.agent_findings(),
        silenced=reports.silenced(),
        silences=reports.silences(),
        checks=[_evidence(latest) for latest in monitor.all_latest()],
        history=history,
        config=files.merge(config.documents)[0],
    )
    content = plain(snapshot) | ({"ticket": plain(await ticket())} if ticket else {})
    return await in_thread(_finish, content, config)


def _evidence(latest: Latest) -> Evidence:
    record = latest.record
    return Evidence(latest.result, record.case if record else None, record.at.boot_id if record else None)


def _finish(content: dict[str, Any], config: Config) -> dict[str, Any]:
    content["versions"] = versions(config)
    content["auto_preset"] = (
        config.agent.preset
        if config.source.choice
        else boards.pick(config.paths.sysfs, config.paths.procfs, config.agent.ignore_gpus).preset
    )
    if command := content["config"].get("notify", {}).get("command"):
        command[1:] = [REMOVED] * len(command[1:])  # a webhook's address is a secret in no known shape
    tokens = [attribute(config.agent.token_file)] if config.agent.token_file else []
    kinds: list[Any] = [Snapshot]
    for spec in config.checks.values():
        kinds += [
            spec.check.settings,
            spec.check.memory,
            typing.get_type_hints(spec.check.probe).get("return"),
        ]
    return secrets.remove(content, tokens, os.environ, secrets.vocabulary(kinds))


def versions(config: Config) -> dict[str, str]:
    procfs, sysfs = config.paths.procfs, config.paths.sysfs
    try:
        system = platform.freedesktop_os_release().get("PRETTY_NAME", "")
    except OSError:
        system = ""
    found = {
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
    return {name: version for name, version in found.items() if version}
