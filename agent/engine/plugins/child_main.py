"""What runs in a plugin's child: it is imported, and then described, or probed and judged."""

import asyncio
import math
import pkgutil
import time
from types import CodeType
from typing import Any

import msgspec
import msgspec.inspect
from msgspec import structs

from agent.children import server
from agent.children.allowance import Allowance
from agent.children.launcher import Launcher
from agent.children.leases import Leases
from agent.clock import Clock
from agent.config.files import ConfigError
from agent.config.schema import Spec
from agent.config.tables import Tables
from agent.engine import runner
from agent.engine.context import ProbeContext, Run, Services
from agent.engine.plugins.messages import Description, PluginMessage, PluginRequest
from agent.engine.runner import Examination
from agent.engine.watchers import Watchers
from agent.events.kinds import Progress
from agent.events.stream import Stream
from agent.state import keys
from agent.state.store import Store
from checks import MISCONFIGURED, Active, Case, Check, ProbeError, Sample, Step
from checks.contract.judging import Verdict, decide

_MOST_PROGRESS = 20_000  # messages; well below what counts as a flood


class _Context(ProbeContext):
    """Passes on to the agent what only it can act on."""

    def __init__(self, step: Step, services: Services, run: Run, spec: Spec, allowance: Allowance) -> None:
        super().__init__(services, run, spec, allowance)
        self._step = step
        self._shown: dict[str, tuple[str, float | None]] = {}
        self._sent = 0

    def watch_mount(self, path: str) -> None:
        self._step("probe", PluginMessage(mount=path))

    def watch_devices(self, subsystem: str) -> None:
        self._step("probe", PluginMessage(subsystem=subsystem))

    def progress(self, label: str, fraction: float | None = None, *, subject: str = "") -> None:
        shown = label[:200], None if fraction is None else round(fraction, 2)
        if shown != self._shown.get(subject) and self._sent < _MOST_PROGRESS:
            self._shown[subject] = shown
            self._sent += 1
            self._step("probe", PluginMessage(progress=Progress(self.name, subject, *shown)))

    async def save_checkpoint(self, value: object) -> None:
        await super().save_checkpoint(value)
        self._step("probe", PluginMessage(checkpoint=value))


def describe(step: Step, asked: tuple[str, dict[str, Any]]) -> Description:
    check = _load(step, asked[0])
    described = Description(check.description, check.codes, check.part, check.active, _probe_settings(check))
    described.after_job = check.after_job
    try:
        settings = Tables({}).convert("", asked[1], check.settings)
    except ConfigError as error:
        key, _, problem = str(error).partition(": ")
        described.problem = (key.lstrip("."), problem)
    else:
        described.active = _active(check, settings)
    return described


def judge(step: Step, request: PluginRequest) -> Verdict:
    check = _load(step, request.plugin)
    step("judge")
    return _fit_for_json(decide(check, _typed(check, request.case)))


def examine(step: Step, request: PluginRequest) -> PluginMessage:
    deadline = time.monotonic() + request.own_seconds
    launcher = Launcher(server.fork())  # for the plugin's own children, before its import can start a thread
    check = _load(step, request.plugin)
    case = _typed(check, request.case)
    check = structs.replace(check, active=_active(check, case.settings))
    if check.active and not request.active:
        # It could not be imported when the config was read, or has changed since.
        why = f"{request.plugin} loads the hardware, which the agent did not know; reload the agent"
        raise ProbeError(MISCONFIGURED("", why))
    spec = Spec(
        request.name,
        request.type,
        check,
        case.settings,
        case.named,
        True,
        False,
        {},
        None,
        request.own_seconds,
    )

    def build_case(observation: Any) -> Case[Any, Any, Any]:
        step("judge")
        return structs.replace(case, observation=observation, now=time.time(), uptime=time.monotonic())

    async def probe_and_judge() -> Examination:
        store = Store(None)
        store.put(keys.CHECKPOINT + spec.key, request.checkpoint)
        services = Services(
            request.paths,
            Clock(request.paths.procfs),
            launcher,
            Leases(request.leases),
            Watchers(request.paths, None),
            Stream(),
            store,
            request.evidence_folder,
            finished_jobs=request.finished_jobs,
        )
        run = Run(job=request.job, urgent=request.urgent, id=request.run_id)
        try:
            return await runner.examine(
                spec, _Context(step, services, run, spec, Allowance(deadline, request.deadline)), build_case
            )
        finally:
            await launcher.shut_down()

    step("probe")
    # Not asyncio.run, which would wait for a probe that ignores its cancellation.
    examination = asyncio.new_event_loop().run_until_complete(probe_and_judge())
    as_written = examination.case and structs.replace(examination.case, settings=request.case.settings)
    return PluginMessage(Examination(_fit_for_json(examination.verdict), as_written))


def _load(step: Step, plugin: str) -> Check[Any, Any, Any]:
    step("import")
    try:
        check = pkgutil.resolve_name(plugin)
    except (Exception, SystemExit) as error:
        raise ProbeError(
            MISCONFIGURED("", f"cannot import {plugin}: {type(error).__name__}: {error}")
        ) from None
    check = getattr(check, "CHECK", check)
    if not isinstance(check, Check):
        raise ProbeError(MISCONFIGURED("", f"{plugin} is not a checks.Check"))
    return check


def _active(check: Check[Any, Any, Any], settings: Any) -> Active | None:
    active = check.active_for(settings) if check.active_for else check.active
    if active and check.timeout_for:
        return structs.replace(active, timeout_seconds=check.timeout_for(settings))
    return active


def _probe_settings(check: Check[Any, Any, Any]) -> tuple[str, ...]:
    """Where a plugin does not say: all but its thresholds, which are numbers that its judge alone names."""
    if check.probe_settings is not None:
        return check.probe_settings
    judges_own = _names_in(check.judge) - _names_in(check.probe)
    return tuple(
        field.encode_name
        for field in structs.fields(check.settings)
        if not (field.name in judges_own and _is_number(msgspec.inspect.type_info(field.type)))
    )


def _names_in(function: object) -> set[str]:
    code = getattr(function, "__code__", function)
    inner = [constant for constant in getattr(code, "co_consts", ()) if isinstance(constant, CodeType)]
    return set(getattr(code, "co_names", ())).union(*map(_names_in, inner))


def _is_number(kind: msgspec.inspect.Type) -> bool:
    numbers = (msgspec.inspect.IntType, msgspec.inspect.FloatType, msgspec.inspect.NoneType)
    return all(isinstance(each, numbers) for each in getattr(kind, "types", [kind]))


def _typed(check: Check[Any, Any, Any], case: Case[Any, Any, Any]) -> Case[Any, Any, Any]:
    try:
        return structs.replace(case, settings=msgspec.convert(case.settings, check.settings))
    except msgspec.ValidationError as error:
        raise ProbeError(MISCONFIGURED("", f"bad settings: {error}")) from None


def _fit_for_json(verdict: Verdict) -> Verdict:
    """A NaN, or a number as a label, must not cost the findings."""
    samples = [
        Sample(sample.metric, sample.value, {name: str(value) for name, value in sample.labels.items()})
        for sample in verdict.samples
        if math.isfinite(sample.value)
    ]
    return structs.replace(verdict, samples=samples)
