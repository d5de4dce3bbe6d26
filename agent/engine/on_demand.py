"""Running checks now, because someone asked."""

import asyncio
from collections.abc import Sequence

from msgspec import structs

from agent.config import files
from agent.config.build import resolve
from agent.config.schema import Config, Spec
from agent.engine import results
from agent.engine.configuration import build
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Report, Result
from agent.tasks import in_thread
from checks import TIMEOUT


async def choose(config: Config, words: Sequence[str]) -> list[Spec]:
    """The checks that `healthctl check WORDS` means. Raises ConfigError for one that does not exist."""
    if not words:
        return config.passive()
    names = resolve(words, files.merge(config.documents)[0].get("checks"))
    unknown_names = [name for name in names if name not in config.checks]
    others = (await in_thread(build, config.documents, unknown_names)).checks if unknown_names else {}
    return [config.checks.get(name) or others[name] for name in names]


async def check(node: Node, monitor: Monitor, specs: Sequence[Spec], asked: Run, *, named: bool) -> Report:
    """The passive checks run together, then each active one alone. Each such batch has `asked`'s budget."""
    await node.watchers.take_in()
    passive = [spec for spec in specs if not spec.check.active]
    batches = [(passive, asked.budget or node.config.agent.budget_seconds)]
    found: dict[str, Result] = {}
    for batch, budget in [*batches, *(([spec], asked.budget) for spec in specs if spec.check.active)]:
        run = Run(budget, asked.job, evidence_folder=asked.evidence_folder, id=asked.id)
        found |= await _run_batch(monitor, batch, run, named)
    await node.store.settle()
    return results.report([found[spec.name] for spec in specs], asked.id)


async def _run_batch(monitor: Monitor, specs: list[Spec], run: Run, named: bool) -> dict[str, Result]:
    configured = asyncio.create_task(monitor.run([spec.name for spec in specs], run))
    again = Run(run.budget, run.job, id=run.id, started=run.started)

    async def one(spec: Spec) -> Result:
        if spec.name not in monitor:
            return (await monitor.run_once(spec, run)).result
        if not (record := (await configured).get(spec.name)):
            return results.unrun(spec, TIMEOUT("", f"{spec.name} gave no result within this run's budget"))
        if named and not spec.named and record.result.status == "skip":
            # A check that the command names always runs, but what it finds must not close the gate of a
            # node that never claimed to have the hardware.
            record = await monitor.run_once(structs.replace(spec, named=True), again)
        return record.result

    return {result.name: result for result in await asyncio.gather(*map(one, specs))}
