"""One check, once: its probe under a deadline, then its judge. Nothing that either does gets out of here."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from agent.config.schema import Spec
from agent.engine.context import ProbeContext
from checks import CRASHED, TIMEOUT, Case, Finding
from checks.contract.judging import Verdict, decide, error_finding, plain

# Builds the case around an observation, at the moment of judging, so that it has the latest memory.
CaseBuilder = Callable[[Any], Case[Any, Any, Any]]


class Examination(Struct):
    verdict: Verdict
    case: Case[Any, Any, Any] | None = None

    @classmethod
    def of(cls, finding: Finding) -> "Examination":
        return cls(Verdict([finding]))


async def examine(spec: Spec, context: ProbeContext, build_case: CaseBuilder) -> Examination:
    started = time.monotonic()
    probe = asyncio.create_task(_observe(spec, context))
    try:
        # Not wait_for, which would wait for a probe that ignores its cancellation.
        while not probe.done() and (left := context.allowance.deadline - time.monotonic()) > 0:
            await asyncio.wait([probe], timeout=left)
        if not probe.done():
            return Examination.of(
                TIMEOUT("", f"{spec.name} gave no result in {time.monotonic() - started:.1f} s")
            )
    finally:
        probe.cancel()
        context.close()
    if probe.cancelled():
        return Examination.of(CRASHED("", "the probe cancelled itself"))
    if isinstance(observation := probe.result(), Finding):
        return Examination.of(observation)
    case = build_case(observation)
    return Examination(decide(spec.check, case), case)


async def is_unchanged(spec: Spec, context: ProbeContext) -> bool:
    """The check's quick look after a job."""
    assert spec.check.unchanged_by_job
    try:
        return await spec.check.unchanged_by_job(context, spec.settings)
    except Exception:
        return False  # the probe then meets the same trouble, and reports it
    finally:
        context.close()


async def _observe(spec: Spec, context: ProbeContext) -> Any:
    try:
        return plain(await spec.check.probe(context, spec.settings))
    except SystemExit:
        return CRASHED("", "the probe tried to exit")
    except Exception as error:
        return error_finding(error, "probe")
