"""Third-party checks that use the whole of their context."""

import asyncio
import math
import os
import time
from pathlib import Path

from msgspec import Struct

from checks import Active, BaseSettings, Check, Code, Metric, Outcome, Remember, Step, Summary

CODE = Code("SITE")
HUNG = CODE.reason("HUNG", "A part hung.", action="Look.")
VALUE = Metric("site_value", "A number.")


class Settings(BaseSettings, frozen=True):
    folder: str
    load: bool = False
    probe_timeout_seconds: float = 1


class Memory(Struct):
    runs: int = 0


def touch(step: Step, part: str) -> str:
    step(f"reading {part}")
    if part == "bad":
        time.sleep(600)
    return part


async def probe_parts(context, settings) -> dict[str, Outcome[str]]:
    parts = await context.survey(
        touch, {"good": "good", "bad": "bad"}, timeout=settings.probe_timeout_seconds
    )
    return parts | {"program": await context.execute(["echo", "hello"])}


def judge_parts(case):
    yield VALUE(math.nan, part="unread")
    yield VALUE(1, part=7)
    for part, outcome in case.observation.items():
        yield (
            HUNG(part, f"hung at {outcome.step}")
            if outcome.hung
            else Summary(outcome.value or outcome.stdout)
        )


async def probe_mount(context, settings) -> int:
    """Waits for as long as the file `hold` is there."""
    context.watch_mount("/data")
    await context.execute(
        ["sh", "-c", 'echo >>"$0/runs"; while [ -e "$0/hold" ]; do sleep 0.02; done', settings.folder]
    )
    return 0


def judge_runs(case):
    yield Remember(Memory(case.memory.runs + 1))
    yield Summary(f"run {case.memory.runs + 1}")


async def probe_long(context, settings) -> str:
    if (saved := context.checkpoint(dict[str, int])) is not None:
        return f"resumed at {saved['at']}"
    for done in range(60_000):
        context.progress("burning", done / 120_000, subject="part")
    await context.save_checkpoint({"at": 5})
    assert context.checkpoint(dict[str, int]) == {"at": 5}
    await context.keep("log.txt", b"so far")
    await context.launch(
        ["sh", "-c", 'echo $$ >"$0/draft"; mv "$0/draft" "$0/pid"; exec sleep 600', settings.folder]
    )
    await asyncio.sleep(600)
    return "finished"


def judge_long(case):
    yield Summary(case.observation)


def _check(probe, judge, **more):
    return Check(description="A site's.", settings=Settings, codes=(CODE,), probe=probe, judge=judge, **more)


parts = _check(probe_parts, judge_parts)
mount = _check(probe_mount, judge_runs, memory=Memory)
long = _check(probe_long, judge_long, active_for=lambda s: Active(60, needs_idle=False) if s.load else None)


def install(node, **modules):
    """Register the checks above, and each of `modules`, given as its source, under its own name."""
    entries = [f"{name} = tests.agent.plugin_checks:{name}" for name in ("parts", "mount", "long")]
    for name, source in modules.items():
        node.write(f"site/{name}.py", source)
        entries.append(f"{name} = {name}")
    node.write("site/site-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: site\nVersion: 1\n")
    node.write("site/site-1.dist-info/entry_points.txt", "\n".join(["[healthctl.checks]", *entries]))
    node.env["PYTHONPATH"] = os.pathsep.join([str(node.root / "site"), str(Path(__file__).parents[2])])
