"""The parts of the agent, put together in the same way for the daemon and for a command on its own."""

import functools
from typing import Any

from msgspec import Struct, structs

from agent.drain import fallback, slurm
from agent.drain.link import Link
from agent.drain.telling import Teller
from agent.engine.jobs import Jobs
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Report
from agent.events import kinds, log
from agent.gates.gates import Gates
from agent.gates.grace import GraceFiles
from agent.gates.holds import Holds
from agent.gates.notices import Notices
from agent.gates.operators import Operators
from agent.gates.reports import Reports
from agent.record.drains import Drains
from agent.record.findings import Findings, blames_hardware
from agent.record.jobs import RunningJobs
from agent.state.history import History
from agent.state.overrides import Overrides
from agent.state.standing import StoredStanding


class Parts(Struct, frozen=True):
    node: Node
    overrides: Overrides
    holds: Holds
    notices: Notices
    jobs: Jobs
    monitor: Monitor
    gates: Gates
    reports: Reports
    operators: Operators
    link: Link
    running_jobs: RunningJobs
    findings: Findings
    drains: Drains
    teller: Teller

    def in_full(self, report: Report) -> dict[str, Any]:
        """The report as `status` and `check` give it."""
        return structs.asdict(report) | self.reports.circumstances() | {"raised": self.findings.raised()}


def assemble(node: Node, *, saves_grace: bool) -> Parts:
    """A subscriber hears of an event before those that are made after it, so the order here matters."""
    paths, events = node.config.paths, node.events
    events.subscribe(kinds.Event, log.write)
    events.subscribe(kinds.Event, History(node.store, functools.partial(blames_hardware, node)).write)
    socket_name = paths.socket.rpartition("/")[2]
    grace = GraceFiles(f"{paths.runtime}/{socket_name}.grace", node.clock.boot_id, writable=saves_grace)
    events.subscribe(kinds.ResultStored, grace.on_result)
    fallback.apply_notes(node.store)
    overrides, notices = Overrides.read(node.store), Notices(events)
    standing = StoredStanding(node.store, overrides, list(node.config.checks))
    holds = Holds(node, overrides)
    jobs = Jobs(node, lambda children: slurm.jobs_here(children, link.table()))
    monitor = Monitor(node, holds.blocked_reason, jobs.why_not_idle, holds.is_paused)
    gates = Gates(node, monitor, holds, overrides, grace, standing)
    reports = Reports(node, monitor, holds, overrides, notices, standing)
    operators = Operators(node, monitor, gates, holds, overrides, grace, jobs)
    running_jobs = RunningJobs(node, lambda children: slurm.jobs_here(children, link.table()))
    findings = Findings(node, monitor, gates, running_jobs)
    drains = Drains(node)
    link: Link = Link(node, monitor, gates, standing, notices)
    return Parts(
        node,
        overrides,
        holds,
        notices,
        jobs,
        monitor,
        gates,
        reports,
        operators,
        link,
        running_jobs,
        findings,
        drains,
        Teller(node, link.table),
    )
