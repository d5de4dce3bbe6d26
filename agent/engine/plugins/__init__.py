"""Third-party checks. The agent never imports one: it is described, probed and judged in children."""

import concurrent.futures
import time
from typing import Any

from msgspec import structs

from agent.children.group import ChildGroup, run_alone
from agent.config.schema import Spec
from agent.config.specs import Described
from agent.engine.context import ProbeContext
from agent.engine.plugins import child_main
from agent.engine.plugins.messages import Description, PluginMessage, PluginRequest
from agent.engine.runner import CaseBuilder, Examination
from agent.state import keys
from checks import Case, Check, Judgement, Outcome, ProbeError
from checks.contract.judging import Verdict

GROUP = "healthctl.checks"
_DESCRIBE_SECONDS = 20


def installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value.partition("[")[0].replace(" ", "") for entry in entry_points(group=GROUP)}


def describe(plugin: str, settings: dict[str, Any]) -> Described:
    """A proxy for the plugin's check, with all but its code, and what is wrong with its settings. Blocks.

    A plugin that cannot be described is no config error: each run tries again, and reports why.
    """

    async def ask(children: ChildGroup) -> Outcome[Description]:
        return await children.call(child_main.describe, (plugin, settings))

    with concurrent.futures.ThreadPoolExecutor(1) as own_loop:  # the caller's thread may be running one
        outcome = own_loop.submit(run_alone, plugin, _DESCRIBE_SECONDS, ask).result()
    described = outcome.value or Description(f"cannot be loaded: {outcome.failure(plugin).detail}")
    proxy: Check[Any, Any, Any] = Check(
        description=described.text,
        settings=dict,
        codes=described.codes,
        probe=_in_child_only,
        judge=_judged_in_child_only,
        part=described.part,
        active=described.active,
        probe_settings=described.probe_settings,
        after_job=described.after_job,
    )
    return Described(proxy, described.problem, unloadable=outcome.value is None)


async def examine(spec: Spec, context: ProbeContext, build_case: CaseBuilder) -> Examination:
    services, lease = context.services, f"plugin:{spec.name}"
    await context.wait_for_turn([lease])  # first, since the request says how much time is left
    allowance = context.allowance
    seconds, limit = allowance.own_seconds(), allowance.limit_cutoff - time.monotonic()
    request = PluginRequest(
        spec.plugin,
        spec.name,
        spec.type,
        build_case(None),
        spec.check.active is not None,
        services.paths,
        services.leases.folder,
        context.evidence_folder,
        context.run.id,
        context.run.job,
        context.urgent,
        time.monotonic() + min(seconds, limit) - min(0.2, seconds / 4, limit / 4),
        services.finished_jobs,
        context.checkpoint(object),
        seconds - min(0.2, seconds / 4),
    )

    def relay(message: PluginMessage) -> None:
        if message.checkpoint is not None and spec.check.active:
            services.store.put(keys.CHECKPOINT + spec.key, message.checkpoint)
        if progress := message.progress:
            context.progress(progress.label, progress.fraction, subject=progress.subject)
        if message.mount:
            context.watch_mount(message.mount)
        if message.subsystem:
            context.watch_devices(message.subsystem)

    context.on_value = relay
    try:
        message = (await context.call(child_main.examine, request, lease=lease)).result(spec.name)
        context.on_value = None
        assert message.examination
        return await _with_latest_memory(spec, context, build_case, message.examination)
    except ProbeError as error:
        return Examination.of(error.finding)
    finally:
        context.close()


async def _with_latest_memory(
    spec: Spec, children: ChildGroup, build_case: CaseBuilder, done: Examination
) -> Examination:
    """Judge again if an earlier probe stored its memory while this one waited for the lease."""
    if done.case is None:
        return done
    latest = build_case(done.case.observation)
    if (latest.memory, latest.clears) == (done.case.memory, done.case.clears):
        return done
    return structs.replace(done, verdict=await judge(spec, children, latest), case=latest)


async def judge(spec: Spec, children: ChildGroup, case: Case[Any, Any, Any]) -> Verdict:
    """Judge a stored case again."""
    request = PluginRequest(spec.plugin, spec.name, spec.type, case)
    try:
        return (await children.call(child_main.judge, request)).result(spec.name)
    except ProbeError as error:
        return Verdict([error.finding])


async def _in_child_only(context: object, settings: object) -> None:
    raise AssertionError("a plugin is probed in a child")


def _judged_in_child_only(case: object) -> Judgement:
    raise AssertionError("a plugin is judged in a child")
