"""Third-party checks. The agent never imports one: it is described, probed and judged in children."""

import asyncio
import concurrent.futures
import time
from typing import Any

from msgspec import structs

from agent.children.brood import Brood
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.config.schema import Spec
from agent.context import ProbeContext
from agent.plugins import inside
from agent.plugins.errands import Description, Errand, Tidings
from agent.runner import Examination, Framer
from checks import Case, Check, Judgement, ProbeError
from checks.contract.judging import Verdict

GROUP = "healthctl.checks"
_DESCRIBE_SECONDS = 20
_UNLOADABLE = "cannot be loaded: "


def installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value.partition("[")[0].replace(" ", "") for entry in entry_points(group=GROUP)}


def stand_in(plugin: str, settings: dict[str, Any]) -> tuple[Check[Any, Any, Any], tuple[str, str] | None]:
    """What the agent may know of a plugin, and what is wrong with its settings. Blocks.

    A plugin that cannot be described is no config error: each run tries again, and reports why.
    """
    with concurrent.futures.ThreadPoolExecutor(1) as own_loop:
        described = own_loop.submit(asyncio.run, _ask_description(plugin, settings)).result()
    check: Check[Any, Any, Any] = Check(
        description=described.text,
        settings=dict,
        codes=described.codes,
        probe=_in_child_only,
        judge=_judged_in_child_only,
        part=described.part,
        active=described.active,
        probe_settings=described.probe_settings,
    )
    return check, described.problem


def unloadable(check: Check[Any, Any, Any]) -> bool:
    """Whether this stand-in knows nothing of its plugin, not even if it is active."""
    return check.description.startswith(_UNLOADABLE)


async def examine(spec: Spec, context: ProbeContext, frame: Framer) -> Examination:
    services = context.services
    errand = Errand(
        spec.plugin,
        spec.name,
        spec.type,
        frame(None),
        spec.check.active is not None,
        services.paths,
        services.leases.folder,
        services.evidence_folder,
        context.run.id,
        context.run.job,
        context.urgent,
        time.monotonic() + context.remaining() - min(0.2, context.remaining() / 4),
        services.finished_jobs,
        context.checkpoint(object),
    )

    def relay(tidings: Tidings) -> None:
        if tidings.checkpoint is not None and spec.check.active:
            services.store.put(f"checkpoint/{spec.key}", tidings.checkpoint)
        if told := tidings.progress:
            context.progress(told.label, told.fraction, subject=told.subject)
        if tidings.mount:
            context.watch_mount(tidings.mount)
        if tidings.subsystem:
            context.watch_devices(tidings.subsystem)

    context.on_value = relay
    try:
        tidings = (await context.call(inside.examine, errand, lease=f"plugin:{spec.name}")).result(spec.name)
        context.on_value = None
        assert tidings.examination
        return await _with_latest_memory(spec, context, frame, tidings.examination)
    except ProbeError as error:
        return Examination.of(error.finding)
    finally:
        context.close()


async def _with_latest_memory(spec: Spec, brood: Brood, frame: Framer, done: Examination) -> Examination:
    """An earlier probe may have landed while this one waited for the lease. What it remembered must stay."""
    if done.case is None:
        return done
    latest = frame(done.case.observation)
    if (latest.memory, latest.clears) == (done.case.memory, done.case.clears):
        return done
    return structs.replace(done, verdict=await judge(spec, brood, latest), case=latest)


async def judge(spec: Spec, brood: Brood, case: Case[Any, Any, Any]) -> Verdict:
    """Judge a stored case again."""
    errand = Errand(spec.plugin, spec.name, spec.type, case)
    try:
        return (await brood.call(inside.judge, errand)).result(spec.name)
    except ProbeError as error:
        return Verdict([error.finding])


async def _ask_description(plugin: str, settings: dict[str, Any]) -> Description:
    launcher = Launcher()
    try:
        brood = Brood(launcher, Leases(""), plugin, None, time.monotonic() + _DESCRIBE_SECONDS)
        outcome = await brood.call(inside.describe, (plugin, settings))
    finally:
        await launcher.shut_down()
    return outcome.value or Description(_UNLOADABLE + outcome.failure(plugin).detail)


async def _in_child_only(context: object, settings: object) -> None:
    raise AssertionError("a plugin is probed in a child")


def _judged_in_child_only(case: object) -> Judgement:
    raise AssertionError("a plugin is judged in a child")
