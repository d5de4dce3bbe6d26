"""Third-party checks. The agent never imports one: it is described, probed and judged in children."""

import asyncio
import concurrent.futures
import pkgutil
import time
from typing import Any

import msgspec
from msgspec import Struct, structs

from agent import runner
from agent.children.brood import Brood
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock
from agent.config.files import ConfigError
from agent.config.schema import Spec
from agent.config.tables import Tables
from agent.context import ProbeContext, Progress, Run, Services
from agent.events import Events
from agent.runner import Examination, Framer
from agent.state.store import Store
from checks import MISCONFIGURED, Active, Case, Check, Code, Judgement, Paths, ProbeError, Step
from checks.contract.judging import Verdict, decide, error_finding

GROUP = "healthctl.checks"
_DESCRIBE_SECONDS = 20


class Description(Struct):
    text: str = ""
    codes: tuple[Code, ...] = ()
    part: Any = "service"
    active: Active | None = None
    problem: tuple[str, str] | None = None  # a key of its settings, and what is wrong with it


class Errand(Struct):
    plugin: str
    name: str
    type: str
    case: Case[Any, Any, Any]
    paths: Paths = Paths()
    leases: str = ""
    evidence_folder: str = ""
    run_id: str = ""
    urgent: bool = False
    deadline: float = 0.0
    finished_jobs: dict[str, float] = {}
    checkpoint: Any = None
    active: bool = False  # as far as the agent knows


class Tidings(Struct):
    """What the child has to tell so far."""

    examination: Examination | None = None
    checkpoint: Any = None
    progress: Progress | None = None
    mounts: list[str] = []
    subsystems: list[str] = []


def installed() -> dict[str, str]:
    from importlib.metadata import entry_points

    return {entry.name: entry.value for entry in entry_points(group=GROUP)}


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
    )
    return check, described.problem


async def examine(spec: Spec, context: ProbeContext, frame: Framer) -> Examination:
    services = context.services
    errand = Errand(
        spec.plugin,
        spec.name,
        spec.type,
        frame(None),
        services.paths,
        services.leases.folder,
        services.evidence_folder,
        context.run.id,
        context.urgent,
        time.monotonic() + context.remaining() - min(0.2, context.remaining() / 4),
        services.finished_jobs,
        context.checkpoint(object),
        bool(spec.check.active),
    )

    def relay(tidings: Tidings) -> None:
        if tidings.checkpoint is not None:
            services.store.put(f"checkpoint/{spec.key}", tidings.checkpoint)
        if told := tidings.progress:
            context.progress(told.label, told.fraction, subject=told.subject)

    context.on_value = relay
    try:
        tidings = (await context.call(_examine, errand, lease=f"plugin:{spec.name}")).result(spec.name)
    except ProbeError as error:
        return Examination.of(error.finding)
    finally:
        context.close()
    for path in tidings.mounts:
        context.watch_mount(path)
    for subsystem in tidings.subsystems:
        context.watch_devices(subsystem)
    assert tidings.examination
    return tidings.examination


async def judge(spec: Spec, brood: Brood, case: Case[Any, Any, Any]) -> Verdict:
    """Judge a stored case again."""
    try:
        return (await brood.call(_judge, Errand(spec.plugin, spec.name, spec.type, case))).result(spec.name)
    except ProbeError as error:
        return Verdict([error.finding])


async def _ask_description(plugin: str, settings: dict[str, Any]) -> Description:
    launcher = Launcher()
    try:
        brood = Brood(launcher, Leases(""), plugin, None, time.monotonic() + _DESCRIBE_SECONDS)
        outcome = await brood.call(_describe, (plugin, settings))
    finally:
        await launcher.shut_down()
    return outcome.value or Description(f"cannot be loaded: {outcome.failure(plugin).detail}")


async def _in_child_only(context: object, settings: object) -> None:
    raise AssertionError("a plugin is probed in a child")


def _judged_in_child_only(case: object) -> Judgement:
    raise AssertionError("a plugin is judged in a child")


# From here on, all runs in a child.


def _load(step: Step, plugin: str) -> Check[Any, Any, Any]:
    step("import")
    try:
        check = pkgutil.resolve_name(plugin)
    except Exception as error:
        raise ProbeError(
            MISCONFIGURED("", f"cannot import {plugin}: {type(error).__name__}: {error}")
        ) from None
    check = getattr(check, "CHECK", check)
    if not isinstance(check, Check):
        raise ProbeError(MISCONFIGURED("", f"{plugin} is not a checks.Check"))
    return check


def _describe(step: Step, asked: tuple[str, dict[str, Any]]) -> Description:
    check = _load(step, asked[0])
    described = Description(check.description, check.codes, check.part, check.active)
    try:
        settings = Tables({}).convert("", asked[1], check.settings)
    except ConfigError as error:
        key, _, problem = str(error).partition(": ")
        described.problem = (key.lstrip("."), problem)
    else:
        active = described.active = _active(check, settings)
        if active and check.timeout_for:
            described.active = structs.replace(active, timeout_seconds=check.timeout_for(settings))
    return described


def _active(check: Check[Any, Any, Any], settings: Any) -> Active | None:
    return check.active_for(settings) if check.active_for else check.active


def _typed(check: Check[Any, Any, Any], case: Case[Any, Any, Any]) -> Case[Any, Any, Any]:
    try:
        return structs.replace(case, settings=msgspec.convert(case.settings, check.settings))
    except msgspec.ValidationError as error:
        raise ProbeError(MISCONFIGURED("", f"bad settings: {error}")) from None


def _judge(step: Step, errand: Errand) -> Verdict:
    check = _load(step, errand.plugin)
    step("judge")
    return decide(check, _typed(check, errand.case))


def _examine(step: Step, errand: Errand) -> Tidings:
    check = _load(step, errand.plugin)
    case = _typed(check, errand.case)
    if _active(check, case.settings) and not errand.active:  # it would load the node beside a job
        why = "is an active check that could not be loaded when the config was read; reload the agent"
        raise ProbeError(MISCONFIGURED("", f"{errand.name} {why}"))
    spec = Spec(errand.name, errand.type, check, case.settings, case.named, True, False, {}, None, 0)
    tidings = Tidings()

    class Context(ProbeContext):
        def watch_mount(self, path: str) -> None:
            tidings.mounts.append(path)

        def watch_devices(self, subsystem: str) -> None:
            tidings.subsystems.append(subsystem)

        def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
            step("probe", Tidings(progress=Progress(self.name, subject, label, fraction)))

        async def save_checkpoint(self, value: object) -> None:
            step("probe", Tidings(checkpoint=value))

    def frame(observation: Any) -> Case[Any, Any, Any]:
        step("judge")
        return structs.replace(case, observation=observation, now=time.time(), uptime=time.monotonic())

    async def probe_and_judge() -> Examination:
        store = Store(None)
        store.put(f"checkpoint/{spec.key}", errand.checkpoint)
        services = Services(
            errand.paths,
            Clock(errand.paths.procfs),
            Launcher(),
            Leases(errand.leases),
            Events(errand.paths, None),
            store,
            errand.evidence_folder,
            finished_jobs=errand.finished_jobs,
        )
        run = Run(urgent=errand.urgent, id=errand.run_id)
        return await runner.examine(spec, Context(services, run, spec, errand.deadline), frame)

    step("probe")
    try:
        # Not asyncio.run, which would wait for a probe that ignores its cancellation.
        tidings.examination = asyncio.new_event_loop().run_until_complete(probe_and_judge())
    except Exception as error:
        tidings.examination = Examination.of(error_finding(error, "probe"))
    return tidings
