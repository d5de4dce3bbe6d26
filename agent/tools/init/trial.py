"""Trying the drafted config on the node, which proves it and shows how long each check takes."""

import math
import os
import time
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, structs

from agent.config import files
from agent.config.build import read_documents
from agent.config.schema import AgentTable, Config
from agent.engine import on_demand
from agent.engine.configuration import build
from agent.engine.context import ProbeContext, Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Result
from agent.errors import UsageError
from agent.text import printable
from agent.tools.init import draft, inventory
from agent.tools.init.draft import Table
from checks import Finding, ProbeError, Status
from checks.contract.findings import worst

_MARGIN = 4  # a node under a job is slower than the idle one that was measured
_LONGEST_PROBE = 55  # so that a run still ends within a gate's default max_age_seconds
_PROBE = "probe_timeout_seconds"


class Proposal(Struct):
    text: str
    status: Status
    troubles: list[str]


def starting_config(config_file: str | None) -> Config:
    """Of the present config only `[paths]`, `autodetect` and longer timeouts carry over."""
    return build([(file, _carried(table)) for file, table in read_documents(config_file)], only=["gpu"])


async def propose(node: Node, monitor: Monitor, budget: float, job: str | None) -> Proposal:
    """`node` has the `starting_config`."""
    present = node.config
    paths = files.merge(present.documents)[0].get("paths")
    footer = [Table("paths", ["As in the config that init was run with."], paths)] if paths else []
    context = ProbeContext(node.services, Run(), present.checks["gpu"], time.monotonic() + budget)
    try:
        found = await inventory.take(context)
    except ProbeError as error:
        raise UsageError(f"cannot take stock of this node: {error.finding.detail}") from None
    finally:
        context.close()
    tables = [*draft.tables(found), *footer]
    patient = dict.fromkeys(_probe_defaults(tables, present.agent), budget)
    node.adopt(_read(_timed(tables, present.agent, patient, budget)))
    report = await on_demand.check(node, monitor, node.config.passive(), Run(job=job), named=False)
    unread = [outcome.failure(card) for card, outcome in found.cards.items() if outcome.end != "done"]
    return conclude(tables, present.agent, report.checks, unread)


def _carried(table: dict[str, Any]) -> dict[str, Any]:
    agent = table.get("agent")
    kept = ("autodetect", "budget_seconds", "per_check_timeout_seconds")
    return {
        "paths": table.get("paths", {}),
        "agent": {key: agent[key] for key in kept if key in agent} if isinstance(agent, dict) else {},
    }


def _probe_defaults(tables: list[Table], agent: AgentTable) -> dict[str, float]:
    """The default probe timeout of each named check that has one."""
    specs = _read(_timed(tables, agent, {}, 0)).passive()
    return {s.name: getattr(s.settings, _PROBE) for s in specs if s.named and hasattr(s.settings, _PROBE)}


def _timed(
    tables: list[Table], agent: AgentTable, probes: Mapping[str, float], longest: float
) -> list[Table]:
    """With these probe timeouts, and an `[agent]` table whose timeouts nest around the `longest`."""
    per_check = max(agent.per_check_timeout_seconds, math.ceil(longest) + 2)
    budget = agent.budget_seconds if per_check <= agent.budget_seconds - 3 else per_check + 3
    keys: dict[str, Any] = {"per_check_timeout_seconds": per_check, "budget_seconds": budget}
    timed = [Table("agent", [], keys | ({} if agent.autodetect else {"autodetect": False}))]
    for table in tables:
        seconds = probes.get(table.name.removeprefix("checks.")) if "." in table.name else None
        timed.append(structs.replace(table, keys=table.keys | {_PROBE: seconds}) if seconds else table)
    return timed


def _read(tables: list[Table]) -> Config:
    # Through the text, so that what is tried is what is printed.
    return build([("init", files.parse(_text(tables)))])


def _text(tables: list[Table]) -> str:
    return "\n".join(map(str, tables))


def conclude(
    tables: list[Table], agent: AgentTable, results: list[Result], unread: list[Finding]
) -> Proposal:
    """The config with timeouts that fit the trial's `results`. `unread` is for RDMA cards that gave nothing."""
    # How long a hung part took to time out says nothing about a sound one.
    took = {result.name: result.duration_seconds for result in results if result.status in ("pass", "warn")}
    needs = {name: min(math.ceil(_MARGIN * seconds), _LONGEST_PROBE) for name, seconds in took.items()}
    defaults = _probe_defaults(tables, agent)
    probes = {name: max(default, needs.get(name, 0)) for name, default in defaults.items()}
    timed = _timed(tables, agent, probes, max([0, *needs.values(), *probes.values()]))
    measured = ", ".join(f"{name} {seconds:.2f}s" for name, seconds in took.items()) or "nothing"
    timed[0].comments = [f"Timeouts are {_MARGIN} times what was measured, or else the defaults: {measured}."]

    findings = [*(("rdma", f) for f in unread), *((r.name, f) for r in results for f in r.findings)]
    troubles = [printable(f"{f.status.upper()} {name}: {f}") for name, f in findings if f.status != "pass"]
    status = worst([*(result.status for result in results), *(finding.status for finding in unread)])
    verdict = "It did NOT pass there:" if status in ("fail", "error") else "It passed there."
    header = [
        f"Written by healthctl init on {os.uname().nodename}, for nodes of its kind. {verdict}",
        *troubles,
        "What that node already lacked is not asked for: compare the counts with what it should have.",
    ]
    return Proposal(_text([Table("", header), *timed]), status, troubles)
