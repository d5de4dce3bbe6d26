"""The JSON that reports and gates give, the same from the agent and from a command on its own."""

import asyncio
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from agent import results
from agent.clock import iso
from agent.config import files
from agent.config.load import build, resolve
from agent.config.schema import Spec
from agent.context import Run
from agent.gates import Answer
from agent.monitor import Monitor, Slot
from agent.reasons import FLEET_GUARD
from agent.results import Report, Result
from agent.threads import in_thread
from checks import NO_RESULT, TIMEOUT, Finding
from checks.contract.findings import worst


def latest(monitor: Monitor) -> Report:
    found = [latest_of(slot) for slot in monitor.slots.values()]
    return results.report([*found, *_about_agent(monitor, agent_findings(monitor))], monitor.last_run_id)


def agent_findings(monitor: Monitor) -> list[Finding]:
    now = monitor.clock.now()
    guard = [
        FLEET_GUARD(marker, f"too many nodes are drained for {marker}, so this one keeps taking jobs")
        for marker in sorted(monitor.overrides.guarded_markers(now))
    ]
    return [*monitor.holds(now), *guard, *monitor.notices.values(), *monitor.store.findings()]


def gate(monitor: Monitor, answer: Answer) -> dict[str, Any]:
    table = monitor.config.gates.get(answer.gate)
    covered = [monitor.slots[spec.name] for spec in monitor.config.covered_by(table)] if table else []
    found = [*map(latest_of, covered), *_about_agent(monitor, agent_findings(monitor))]
    return structs.asdict(results.report(found, answer.run_id)) | {
        "gate": answer.gate,
        "verdict": answer.verdict,
        "reason": answer.reason,
        "objections": answer.decision.objections,
    }


async def choose(monitor: Monitor, words: Sequence[str]) -> list[Spec]:
    """The checks that `healthctl check WORDS` means. Raises ConfigError for one that does not exist."""
    config = monitor.config
    if not words:
        return config.passive()
    names = resolve(words, files.merge(config.documents)[0].get("checks"))
    strangers = [name for name in names if name not in config.checks]
    others = (await in_thread(build, config.documents, strangers)).checks if strangers else {}
    return [config.checks.get(name) or others[name] for name in names]


async def check(
    monitor: Monitor, specs: Sequence[Spec], *, named: bool, budget: float | None, job: str | None
) -> Report:
    """Run checks now: the passive ones together, then each active one alone."""
    await monitor.services.events.take_in()
    run = Run(budget or monitor.config.agent.budget_seconds, job)
    batches = [([spec for spec in specs if not spec.check.active], run.budget)]
    batches += [([spec], budget) for spec in specs if spec.check.active]
    found: dict[str, Result] = {}
    for batch, batch_budget in batches:
        found |= await _run_batch(monitor, batch, Run(batch_budget, job, id=run.id), named)
    await monitor.store.settle()
    warnings = [] if named else [f for f in agent_findings(monitor) if f.status == "warn"]
    return results.report([*(found[spec.name] for spec in specs), *_about_agent(monitor, warnings)], run.id)


async def _run_batch(monitor: Monitor, specs: list[Spec], run: Run, named: bool) -> dict[str, Result]:
    ours = asyncio.create_task(monitor.run([spec.name for spec in specs], run))
    again = Run(run.budget, run.job, id=run.id, started=run.started)

    async def one(spec: Spec) -> Result:
        if spec.name not in monitor.slots:
            return (await monitor.run_once(spec, run)).result
        if not (record := (await ours).get(spec.name)):
            return _without_record(
                spec, TIMEOUT("", f"an earlier probe of {spec.name} outlasted this run's budget")
            )
        if named and not spec.named and record.result.status == "skip":
            # A check that the command names always runs, but what it finds must not close the gate of a
            # node that never claimed to have the hardware.
            record = await monitor.run_once(structs.replace(spec, named=True), again)
        return record.result

    return {result.name: result for result in await asyncio.gather(*map(one, specs))}


def latest_of(slot: Slot) -> Result:
    spec = slot.spec
    if slot.record:
        return slot.record.result
    if spec.check.active:
        return Result(spec.name, spec.type, "skip", None, 0.0, [], "an active check that has not run")
    return _without_record(spec, NO_RESULT(spec.name, f"{spec.name} has no result yet"))


def _without_record(spec: Spec, finding: Finding) -> Result:
    return Result(spec.name, spec.type, "error", None, 0.0, [finding])


def _about_agent(monitor: Monitor, findings: list[Finding]) -> list[Result]:
    status, now = worst(finding.status for finding in findings), iso(monitor.clock.now().wall)
    return [Result("agent", "agent", status, now, 0.0, findings)] if findings else []
