"""Asking a gate: take in events, refresh what is not fresh, then let the policy decide."""

import asyncio
import collections
import logging
import time
from collections.abc import Callable, Mapping

from msgspec import Struct

from agent import load, policy
from agent.burnin import lease as burn_in
from agent.clock import Moment
from agent.config.schema import GateTable
from agent.context import Run
from agent.monitor import Monitor, Slot
from agent.policy import Decision, Entry
from agent.results import Record
from agent.text import span
from checks import NO_RESULT, Finding
from checks.contract.findings import STALE

log = logging.getLogger(__name__)

_LEAST_USEFUL_SECONDS = 1.0  # with less, a probe would only time out
_REFRESH_SHARE = 0.2  # of a budget, kept for the checks that a load which gave way had suspended

Ran = Mapping[str, Record | None]  # the checks that a request ran; None for one that gave nothing in time


class Answer(Struct, frozen=True):
    gate: str
    run_id: str
    decision: Decision

    @property
    def verdict(self) -> str:
        return "admit" if self.decision.admits else "deny"

    @property
    def reason(self) -> str | None:
        return None if self.decision.admits else str(self.decision.denials[0].finding)


class Gates:
    def __init__(self, monitor: Monitor) -> None:
        self.monitor = monitor
        self.requests: collections.Counter[tuple[str, str]] = collections.Counter()
        self.on_job_denied: Callable[[], None] = lambda: None
        self._last_told: dict[str, str] = {}

    async def ask(self, name: str, *, act: bool = False, job: str | None = None) -> Answer:
        """`consult` on behalf of a caller, so that the answer is counted and a denial is in history."""
        if job:
            self.monitor.jobs.announce(job)
        answer = await self.consult(name, act=act, job=job)
        if job and not answer.decision.admits:
            self.monitor.jobs.withdraw(job)
            self.on_job_denied()
        self.requests[name, answer.verdict] += 1
        self._tell(answer, act, job)
        if not answer.decision.admits:
            await self.monitor.store.settle()
        return answer

    async def consult(self, name: str, *, act: bool = False, job: str | None = None) -> Answer:
        """With `act`, background loads give way and the gate's own active checks run."""
        monitor = self.monitor
        gate = monitor.config.gates[name]
        run = Run(gate.budget_seconds, job, at_prolog=act and (name == "prolog" or not gate.afresh))
        if act and (burning := burn_in.held_by_another(monitor.services.leases)):
            if job and job == burning.job and not gate.afresh:
                return Answer(name, run.id, Decision([]))
            act = not monitor.config.agent.enforce  # a job that is turned away must not stop the load
        await monitor.services.events.take_in()
        leases = monitor.services.leases
        patience = gate.budget_seconds * (1 - _REFRESH_SHARE)
        stuck = await load.make_way(leases, job, patience) if act else load.left_behind(leases)
        # Only now, since the load that gave way may have had checks suspended.
        ran = await self._refresh(gate, run, self._slots(gate))
        ran |= await self._catch_up(gate, run) if ran else {}
        # After the passive checks: loading a GPU that is known to be bad teaches nothing.
        if act and gate.run and not stuck and self._decide(gate, ran, None, passive_only=True).admits:
            ran |= dict.fromkeys(gate.run)
            ran |= await self._run_active(gate, run)
            stuck = await load.make_way(leases, job, run.started + gate.budget_seconds - time.monotonic())
            ran |= await self._catch_up(gate, run)
        return Answer(name, run.id, self._decide(gate, ran, stuck))

    def peek(self, name: str) -> Decision:
        """The decision from memory, starting nothing. A result that is being renewed still counts."""
        gate = self.monitor.config.gates[name]
        return self._decide(gate, None, load.left_behind(self.monitor.services.leases))

    async def _refresh(self, gate: GateTable, run: Run, slots: list[Slot]) -> dict[str, Record | None]:
        now = self.monitor.clock.now()
        due = [slot.spec.name for slot in slots if self._is_due(slot, gate, now)]
        run.urgent = not gate.afresh and any(slot.record and slot.covers < slot.needs for slot in slots)
        return dict.fromkeys(due) | await self.monitor.run(due, run)

    async def _catch_up(self, gate: GateTable, run: Run) -> dict[str, Record | None]:
        """Renew what an event or a reload voided while the gate waited. Once only, since a storm has no end."""
        if time.monotonic() > run.started + gate.budget_seconds - _LEAST_USEFUL_SECONDS:
            return {}
        await self.monitor.services.events.take_in()
        again = Run(run.budget, run.job, id=run.id, started=run.started)  # with none of the old readings
        return await self._refresh(gate, again, [s for s in self._slots(gate) if s.covers < s.needs])

    async def _run_active(self, gate: GateTable, run: Run) -> dict[str, Record]:
        records: dict[str, Record] = {}
        for name in gate.run:  # one load at a time
            flights = list(slot.flights.values()) if (slot := self.monitor.slots.get(name)) else []
            if flights and slot and slot.spec.check.active and slot.spec.check.active.needs_idle:
                await asyncio.wait(flights, timeout=1)  # the run that gave way has yet to say so
            records |= await self.monitor.run([name], run)
        return records

    def _slots(self, gate: GateTable) -> list[Slot]:
        slots = self.monitor.slots
        return [slots[spec.name] for spec in self.monitor.config.covered_by(gate) if spec.name in slots]

    def _is_due(self, slot: Slot, gate: GateTable, now: Moment) -> bool:
        if slot.spec.check.active:
            return False
        outdated = (
            not slot.record or slot.covers < slot.needs or now.since(slot.record.at) >= gate.max_age_seconds
        )
        return outdated and not self.monitor.held_up(slot.spec)

    def _decide(
        self, gate: GateTable, ran: Ran | None, stuck: Finding | None, *, passive_only: bool = False
    ) -> Decision:
        monitor = self.monitor
        now, overrides = monitor.clock.now(), monitor.overrides
        entries = []
        for slot in sorted(self._slots(gate), key=lambda slot: slot.changed):
            spec = slot.spec
            if not spec.check.active:
                findings = self._passive_findings(slot, gate, now, ran)
            elif passive_only:
                continue
            else:
                findings = active_findings(slot, gate, now, ran or {})
            standing = monitor.standings.of(spec.key)
            entries.append(
                Entry(spec.name, findings, standing, spec.enforce, overrides.silenced(spec.name, now))
            )
        ends_pause = monitor.despite_pause and gate == monitor.config.gates["validate"]
        holds = [h for h in monitor.holds(now) if not (h.reason == "PAUSED" and not h.subject and ends_pause)]
        return policy.decide(
            gate,
            entries,
            uptime=now.uptime,
            enforce=monitor.config.agent.enforce,
            guarded=frozenset() if gate.afresh else overrides.guarded_markers(now),
            holds=[*holds, stuck] if stuck else holds,
        )

    def _passive_findings(self, slot: Slot, gate: GateTable, now: Moment, ran: Ran | None) -> list[Finding]:
        name, record = slot.spec.name, slot.record
        if record is None:
            missing = NO_RESULT(name, f"{name} has no result yet")
        else:
            age = now.since(record.at)
            if ran is not None:
                stale = name in ran and ((renewed := ran[name]) is None or renewed.busy)
            else:
                limit = gate.max_age_seconds or self.monitor.config.gates["prolog"].max_age_seconds
                limit = max(limit, slot.spec.interval_seconds or 0)  # where the gate looks afresh
                stale = age > limit + slot.spec.timeout_seconds and not self.monitor.held_up(slot.spec)
            if not stale:
                return record.result.findings
            missing = STALE(name, f"the result of {name} is {span(age)} old, and no new one came in time")
        findings = [*(record.result.findings if record else ()), missing]
        if ran and name in ran:
            self.monitor.standings.note(slot.spec.key, findings, now)  # grace runs from here
        return findings

    def _tell(self, answer: Answer, act: bool, job: str | None) -> None:
        """Every job's denial is told. Anyone can poll a gate, so a GET is told only when it changes."""
        objections = answer.decision.denials or answer.decision.objections
        first = objections[0] if objections else None
        gist = f"{first.waived} {first.finding.marker}" if first else ""
        if first and (act or gist != self._last_told.get(answer.gate)):
            status = f"admit ({first.waived})" if first.waived else "deny"
            job_text = f" job={job}" if job else ""
            log.warning(
                "gate %s: %s: %s run=%s%s", answer.gate, status, first.finding, answer.run_id, job_text
            )
            self.monitor.store.log(
                "gate",
                answer.gate,
                str(first.finding),
                status=status,
                run_id=answer.run_id,
                job=job,
                check=first.check,
            )
        self._last_told[answer.gate] = gist


def active_findings(slot: Slot, gate: GateTable, now: Moment, ran: Ran) -> list[Finding]:
    """A failure stands until the check passes. Not having run denies only where a pass is demanded."""
    name, record = slot.spec.name, slot.record
    findings = [f for f in record.result.findings if f.status != "error"] if record else []
    if gate.afresh and name in ran:
        latest = (
            new.result.findings if (new := ran[name]) else [NO_RESULT(name, f"{name} gave no result in time")]
        )
        return [*findings, *(finding for finding in latest if finding not in findings)]
    if slot.spec.required and record and record.at.boot_id == now.boot_id and record.result.status != "skip":
        return record.result.findings
    if slot.spec.required:
        return [*findings, NO_RESULT(name, f"{name} is required, and has not passed in this boot")]
    return findings
