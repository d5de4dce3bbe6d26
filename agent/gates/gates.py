"""Asking a gate: stop loads, renew the results that are not fresh, then let the policy decide."""

import asyncio
import time
from collections.abc import Mapping

from msgspec import Struct

from agent.clock import Moment
from agent.config.schema import PROLOG, VALIDATE, GateTable
from agent.engine import exclusive
from agent.engine.context import Run
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.engine.results import Latest, Record
from agent.events.kinds import GateAnswered, JobAnnounced
from agent.gates import burnin_lease, policy
from agent.gates.brief import brief
from agent.gates.grace import GraceFiles
from agent.gates.holds import Holds
from agent.gates.policy import CheckFindings, Decision, Objection
from agent.state import silences
from agent.state.overrides import Overrides
from agent.state.standing import StoredStanding
from agent.text import span
from checks import NO_RESULT, Finding
from checks.contract.findings import STALE

_LEAST_USEFUL_SECONDS = 1.0  # with less, a probe would only time out
_RENEWAL_SHARE = 0.2  # of a budget, kept for renewing the checks that a stopped load had suspended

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

    @property
    def brief_reason(self) -> str | None:
        """For a drain reason."""
        return None if self.decision.admits else str(brief(self.decision.denials[0].finding))


class _Request(Struct):
    """One consultation, and what its phases have found so far."""

    name: str
    gate: GateTable
    run: Run
    ran: dict[str, Record | None] = {}
    stuck_load: Finding | None = None

    def seconds_left(self) -> float:
        return self.run.started + self.gate.budget_seconds - time.monotonic()


class Gates:
    def __init__(
        self,
        node: Node,
        monitor: Monitor,
        holds: Holds,
        overrides: Overrides,
        grace: GraceFiles,
        standing: StoredStanding,
    ) -> None:
        self._node, self._monitor, self._standing = node, monitor, standing
        self._holds, self._overrides, self._grace = holds, overrides, grace
        self._last_objection: dict[str, tuple[str, str] | None] = {}

    async def ask(self, name: str, *, act: bool = False, job: str | None = None) -> Answer:
        """`consult` on behalf of a caller, whose request and answer are published."""
        if job:
            self._node.events.publish(JobAnnounced(job))
        answer = await self.consult(name, act=act, job=job)
        self._publish(answer, act, job)
        if not answer.decision.admits:
            await self._node.store.settle()
        return answer

    async def consult(self, name: str, *, act: bool = False, job: str | None = None) -> Answer:
        """With `act`, as for a prolog, a running load is stopped and the gate's own active checks run."""
        gate = self._node.config.gates[name]
        run = Run(gate.budget_seconds, job, at_prolog=act and (name == PROLOG or not gate.afresh))
        request = _Request(name, gate, run)
        burning = burnin_lease.held_by_another(self._node.leases) if act else None
        if burning and job and job == burning.job and not gate.afresh:
            return Answer(name, run.id, Decision([]))  # the burn-in's own job
        if act and name != VALIDATE:
            await self._wait_for_validate(request)
        # A job that will be turned away must not stop the load of a burn-in or of a validate that is owed.
        must_wait = burning or (name != VALIDATE and self._standing.current.owes_validate)
        may_disturb = act and not (must_wait and self._node.config.agent.enforce)

        await self._node.watchers.take_in()
        await self._stop_load(request, may_disturb)
        await self._renew_passive(request)
        if may_disturb and self._is_fit_for_loads(request):
            await self._run_active(request)
        self._start_grace(request)
        decision = self._decide(name, gate, request.ran, request.stuck_load)
        return Answer(name, run.id, self._with_standing(name, gate, decision))

    def peek(self, name: str) -> Decision:
        """The decision from memory, starting nothing. A result that is being renewed still counts."""
        decision = self._with_standing(name, self._node.config.gates[name], self.peek_without_standing(name))
        if name == VALIDATE and decision.admits and (denial := self._standing.current.validate_denial):
            return Decision(
                [Objection("agent", denial), *decision.objections]
            )  # a load's error is not stored
        return decision

    def peek_without_standing(self, name: str) -> Decision:
        """What the drain controller works from."""
        return self._decide(
            name, self._node.config.gates[name], None, exclusive.stuck_load(self._node.leases)
        )

    async def _wait_for_validate(self, request: _Request) -> None:
        """If `validate` is running, make the job wait instead of denying it."""
        kept = request.gate.budget_seconds * _RENEWAL_SHARE
        while self._standing.validating and request.seconds_left() > kept:  # noqa: ASYNC110
            await asyncio.sleep(0.02)

    async def _stop_load(self, request: _Request, may_disturb: bool) -> None:
        """This comes first, since the load may have suspended checks that must be renewed."""
        if may_disturb:
            patience = request.seconds_left() - request.gate.budget_seconds * _RENEWAL_SHARE
            request.stuck_load = await exclusive.preempt(self._node.leases, request.run.job, patience)
        else:
            request.stuck_load = exclusive.stuck_load(self._node.leases)

    async def _renew_passive(self, request: _Request) -> None:
        await self._renew(request, request.run, self._covered(request.gate))
        if request.ran:
            await self._renew_voided(request)

    async def _renew_voided(self, request: _Request) -> None:
        """Renew what an event or a reload voided while the gate waited. A job's end since then does not count.

        Only once, because events may never stop. After that, run only the checks that a later reload added.
        """
        await self._node.watchers.take_in()
        first = request.run
        due = [latest for latest in self._covered(request.gate) if latest.void and not latest.job_ended]
        while due and request.seconds_left() >= _LEAST_USEFUL_SECONDS:
            # A new run, with none of the old readings.
            await self._renew(request, Run(first.budget, first.job, id=first.id, started=first.started), due)
            due = [
                latest
                for latest in self._covered(request.gate)
                if latest.spec.name not in request.ran
                and not latest.record
                and self._is_due(latest, request.gate, self._node.clock.now())
            ]

    async def _renew(self, request: _Request, run: Run, checks: list[Latest]) -> None:
        now = self._node.clock.now()
        due = [latest.spec.name for latest in checks if self._is_due(latest, request.gate, now)]
        run.urgent = not request.gate.afresh and any(latest.record and latest.void for latest in checks)
        run.max_age = request.gate.max_age_seconds
        request.ran |= dict.fromkeys(due) | await self._monitor.run(due, run)

    def _is_due(self, latest: Latest, gate: GateTable, now: Moment) -> bool:
        if latest.spec.check.active:
            return False
        outdated = not latest.record or latest.void or now.since(latest.record.at) >= gate.max_age_seconds
        return outdated and not self._holds.blocked_reason(latest.spec)

    def _is_fit_for_loads(self, request: _Request) -> bool:
        """Active checks run only if the passive checks admit."""
        if not request.gate.run or request.stuck_load:
            return False
        passive = self._decide(request.name, request.gate, request.ran, None, passive_only=True)
        return self._with_standing(request.name, request.gate, passive).admits

    async def _run_active(self, request: _Request) -> None:
        for name in request.gate.run:  # one load at a time
            spec = self._node.config.checks.get(name)
            if spec and spec.check.active and spec.check.active.needs_idle:
                # Let a run that was just stopped end, or `run` would give its result.
                await self._monitor.wait_for_probes([name], 1)
            request.ran[name] = (await self._monitor.run([name], request.run)).get(name)
        request.stuck_load = await exclusive.preempt(
            self._node.leases, request.run.job, request.seconds_left()
        )
        await self._renew_voided(request)

    def _start_grace(self, request: _Request) -> None:
        """A check that gave nothing in time stored no result, so its grace is counted from this request."""
        now = self._node.clock.now()
        for latest in self._covered(request.gate) if request.ran else ():
            if latest.spec.name not in request.ran or latest.spec.check.active:
                continue
            if lack := self._lack_of_result(latest, request.gate, now, request.ran):
                self._grace.note(latest.spec.key, [*_findings_of(latest), lack], now)

    def _covered(self, gate: GateTable) -> list[Latest]:
        return [self._monitor.latest(spec.name) for spec in self._node.config.covered_by(gate)]

    def _decide(
        self,
        name: str,
        gate: GateTable,
        ran: Ran | None,
        stuck_load: Finding | None,
        *,
        passive_only: bool = False,
    ) -> Decision:
        now, checks = self._node.clock.now(), []
        in_force = self._overrides.silences_at(now)
        for latest in sorted(self._covered(gate), key=lambda latest: latest.change_seq):
            spec = latest.spec
            if not spec.check.active:
                lack = self._lack_of_result(latest, gate, now, ran)
                findings = [*_findings_of(latest), lack] if lack else _findings_of(latest)
            elif passive_only:
                continue
            else:
                findings = active_findings(latest, gate, now, ran or {})
            if not findings:
                continue
            silenced = silences.silenced(in_force, spec.name, findings)
            checks.append(
                CheckFindings(spec.name, findings, self._grace.of(spec.key), spec.enforce, silenced)
            )
        holds = self._holds.findings(now, name)
        if stuck_load and self._overrides.silenced(stuck_load.subject, now):
            stuck_load = None
        return policy.decide(
            gate,
            checks,
            uptime=now.uptime,
            enforce=self._node.config.agent.enforce,
            holds=[*holds, stuck_load] if stuck_load else holds,
        )

    def _with_standing(self, name: str, gate: GateTable, decision: Decision) -> Decision:
        now, enforce = self._node.clock.now(), self._node.config.agent.enforce
        return policy.with_standing(
            decision,
            self._standing.current,
            now,
            guard=not gate.afresh,
            debts=name != VALIDATE,
            enforce=enforce,
        )

    def _lack_of_result(
        self, latest: Latest, gate: GateTable, now: Moment, ran: Ran | None
    ) -> Finding | None:
        """The error for a passive check whose result is missing or too old."""
        spec, name = latest.spec, latest.spec.name
        if latest.record is None:
            return NO_RESULT(name, f"{name} has no result yet")
        age = now.since(latest.record.at)
        if ran is not None:
            stale = name in ran and ((renewed := ran[name]) is None or renewed.busy)
        else:
            # A gate that runs everything afresh has no age limit of its own.
            limit = gate.max_age_seconds or self._node.config.gates[PROLOG].max_age_seconds
            limit = max(limit, spec.interval_seconds or 0)
            stale = age > limit + spec.timeout_seconds and not self._holds.blocked_reason(spec)
        if not stale:
            return None
        return STALE(name, f"the result of {name} is {span(age)} old, and no new one came in time")

    def _publish(self, answer: Answer, act: bool, job: str | None) -> None:
        first = next(iter(answer.decision.denials or answer.decision.objections), None)
        objection = (first.waived, first.finding.marker) if first else None
        repeated = not act and objection == self._last_objection.get(answer.gate)
        self._last_objection[answer.gate] = objection
        self._node.events.publish(
            GateAnswered(
                gate=answer.gate,
                admits=answer.decision.admits,
                acted=act,
                run_id=answer.run_id,
                job=job,
                check=first.check if first else "",
                finding=first.finding if first else None,
                waived=first.waived if first else "",
                repeated=repeated,
            )
        )


def active_findings(latest: Latest, gate: GateTable, now: Moment, ran: Ran) -> list[Finding]:
    """A failure stands until the check passes. Not having run denies only where a pass is demanded."""
    spec, name, record = latest.spec, latest.spec.name, latest.record
    findings = [finding for finding in _findings_of(latest) if finding.status != "error"]
    if gate.afresh and name in ran:
        new = (
            again.result.findings
            if (again := ran[name])
            else [NO_RESULT(name, f"{name} gave no result in time")]
        )
        return [*findings, *(finding for finding in new if finding not in findings)]
    if spec.required and record and record.at.boot_id == now.boot_id and record.result.status != "skip":
        return record.result.findings
    if spec.required:
        return [*findings, NO_RESULT(name, f"{name} is required, and has not passed in this boot")]
    return findings


def _findings_of(latest: Latest) -> list[Finding]:
    return latest.record.result.findings if latest.record else []
