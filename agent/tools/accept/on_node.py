"""One node's part in a soak's round or a group's storage test. It runs as root."""

import contextlib

from msgspec import structs

from agent.config.schema import Config, Spec
from agent.engine import on_demand
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Record
from agent.errors import UsageError
from agent.tasks import in_thread
from agent.tools import client
from agent.tools.accept.allocation import Task
from agent.tools.burnin.drift import measurements_of
from agent.tools.burnin.results import CheckRun
from checks.compute import timeout_for
from checks.contract.judging import plain


async def run(node: Node, monitor: Monitor, task: Task, config_file: str | None) -> list[CheckRun]:
    asked = Run(job=task.job)
    if task.compute_seconds:
        record = await _compute(node.config, monitor, task, config_file)
    elif task.check:
        record = await monitor.run_once(named(node.config, task.check, "storage_bench"), asked)
    else:
        report = await on_demand.check(node, monitor, node.config.passive(), asked, named=False)
        return [CheckRun(1, result) for result in report.checks]
    return [CheckRun(1, record.result, measurements_of(record))]


def named(config: Config, name: str, check_type: str) -> Spec:
    if not (spec := config.checks.get(name)) or spec.type != check_type:
        raise UsageError(f"this node's config has no {check_type} check called {name}")
    return spec


async def _compute(config: Config, monitor: Monitor, task: Task, config_file: str | None) -> Record:
    configured = [spec for spec in config.checks.values() if spec.type == "compute"]
    spec = (configured or await on_demand.choose(config, ["compute"]))[0]
    if spec.type != "compute":
        raise UsageError('a soak needs a check with type = "compute", since the config has taken that name')
    settings = structs.replace(spec.settings, seconds=task.compute_seconds)
    for_a_round = structs.replace(spec, settings=settings, timeout_seconds=timeout_for(settings), named=True)
    record = await monitor.run_once(for_a_round, Run(job=task.job))
    if record.result.status == "fail":  # the agent takes it over, as it does a burn-in's
        verdicts = {spec.key: (spec.settings, structs.replace(record, case=None))}
        with contextlib.suppress(UsageError):
            await in_thread(client.post, config_file, "/v1/burnin", plain(verdicts))
    return record
