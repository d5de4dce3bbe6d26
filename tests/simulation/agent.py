"""The daemon around the product's policy, grace and controller, as agent/drain/link.py and calls.py are."""

import math

from agent.clock import Moment
from agent.config.schema import GateTable
from agent.drain import controller, guard
from agent.drain import messages as m
from agent.gates import policy
from agent.reasons import PAUSED
from agent.state.standing import Standing
from checks import NO_RESULT
from tests.simulation.record import RefusedError
from tests.simulation.slurmctld import NoAnswerError
from tests.simulation.timeline import cancel
from tests.simulation.troubles import CHECKS, LOAD, PASSIVE, broken

PROLOG = GateTable()
VALIDATE = GateTable(run=(LOAD,), max_age_seconds=0, error_grace_seconds=0, shared_grace_seconds=0)
INTERVAL_SECONDS, VALIDATE_SECONDS = 30, 60
_CODES = {name: frozenset([code]) for name, (_, code) in CHECKS.items()}
_BUSY = broken(LOAD).finding


class Agent:
    def __init__(self, node):
        self.node, self.fleet, self.timeline = node, node.fleet, node.fleet.timeline
        # On disk. Grace lasts one boot.
        self.standing, self.grace, self.verdict = Standing(), {}, ()
        self.configs, self.paused, self.silenced = dict.fromkeys(CHECKS, 0), False, set()
        self.enforce, self._notes = True, []
        # In memory.
        self.running = self.calling = self.validating = False
        self._results, self._void, self._view = {}, set(), None
        self._life, self._timer = 0, None
        self._phase = self.fleet.random.uniform(0, INTERVAL_SECONDS)

    def now(self):
        return Moment(self.fleet.wall(), self.timeline.now - self.node.booted_at, self.node.boot_id)

    def start(self):
        self.running, self._view = True, None
        self.node.stir("the agent starts")
        self.step(m.LookNow())
        for at in self._notes:
            self.step(m.JobDenied(at))
        self._notes = []
        self._later(self.fleet.random.uniform(0.5, 3), self.probe)

    def stop(self):
        self.running = self.calling = self.validating = False
        self._results, self._void, self._view = {}, set(), None
        self._life += 1
        cancel(self._timer)

    def _later(self, seconds, work, *arguments):
        life = self._life
        self.timeline.after(seconds, lambda: life == self._life and work(*arguments))

    # Checks and gates.

    def notice(self, check, at_once=False):
        """The check's next run will find something new."""
        if self.running and check != LOAD:
            wait = 0.02 if at_once else (self._phase - self.timeline.now) % INTERVAL_SECONDS
            self._later(wait, self.probe, [check])

    def notice_all(self):
        for check in PASSIVE:
            self.notice(check)

    def reload(self, check):
        self.configs[check] += 1
        if self.running:
            self._void.add(check)
            self.changed()
            self._later(0.5, self.probe, [check])

    def probe(self, checks=PASSIVE, despite_pause=False):
        if self.paused and not despite_pause:
            return
        for check in checks:
            findings = self.node.probe(check)
            if findings != self._results.get(check) or check in self._void:
                self._results[check] = findings
                self._void.discard(check)
                self.grace[check] = self._grace(check).after(findings, self.now().uptime)
                self._view = None
                if self.running:
                    self.step()

    def changed(self, news=None):
        self._view = None
        self.step(news)

    def _grace(self, check):
        return self.grace.get(check) or policy.Grace()

    def _decide(self, gate, now, with_pause=True):
        entries = [
            policy.CheckFindings(
                check, findings, self._grace(check), silenced=findings * (check in self.silenced)
            )
            for check in CHECKS
            if (findings := self._findings(check))
        ]
        holds = [PAUSED("", "paused")] if self.paused and with_pause else []
        return policy.decide(gate, entries, uptime=now.uptime, enforce=self.enforce, holds=holds)

    def _findings(self, check):
        if check == LOAD:
            return self.verdict
        return self._results[check] if check in self._results else (NO_RESULT(check, "no result yet"),)

    def gate(self):
        """The prolog gate's decision, from memory."""
        now = self.now()
        decision = self._viewed(now)[0]
        return policy.with_standing(
            decision, self.standing, now, guard=True, debts=True, enforce=self.enforce
        )

    def ask_prolog(self):
        """The first denial, if any. With no agent, `--local` answers and leaves a note of a denial."""
        stored = self.standing
        self.probe([check for check in PASSIVE if check not in self._results or check in self._void])
        if not self.running:
            self.standing, _ = controller.step(stored, self._observe(None, self.now()), self.now())
        denial = next(iter(self.gate().denials), None)
        if self.running:
            if denial:
                self.step(m.JobDenied(self.fleet.wall()))
        else:
            self.stop()
            self.standing = self.standing if denial else stored
            self._notes += [self.fleet.wall()] if denial else []
        return denial

    def note_job_end(self):
        if self.running:
            self.probe()
            if self.standing.episode:
                self.step(m.JobFinished())

    def validate(self, despite_pause=False):
        """A story: the `validate` gate, for the controller or for an operator."""
        life = self._life

        def denial():
            now = self.now()
            decision = self._decide(VALIDATE, now, with_pause=not despite_pause)
            whole = policy.with_standing(
                decision, self.standing, now, guard=False, debts=False, enforce=self.enforce
            )
            return next((o.finding for o in whole.denials if o.check != LOAD), None)

        yield 1
        if life != self._life:
            return
        self.probe(despite_pause=despite_pause)
        found = denial() or (_BUSY if self.node.running_jobs else None)
        if not found:
            yield VALIDATE_SECONDS
            if life != self._life:
                return
            self.verdict = self.node.probe(LOAD)
            self.changed()
            found = denial() or next(iter(self.verdict), None)
        self.node.note_validate(found)
        self.step(m.Validated(found))

    # The controller.

    def step(self, news=None):
        if not self.running:
            return
        now = self.now()
        self.fleet.steps += 1
        seen = self._observe(news, now)
        self.standing, actions = controller.step(self.standing, seen, now)
        for action in actions:
            if isinstance(action, m.SlurmCall):
                self.calling = True
                self.node.referee.note_call(action)
                self.timeline.start(self._call(action))
            elif isinstance(action, m.Validate):
                self.validating = True
                self.timeline.start(self._validate_for_controller())
        self.set_timer()
        self.node.referee.check()

    def set_timer(self):
        """The daemon polls for the end of grace and of a count's hour. Here they are worked out."""
        now = self.now()
        wake = controller.wake_at(self.standing, self._observe(None, now), now)
        ends = [count.at.uptime + policy.GUARD_SECONDS for count in self.standing.counts]
        wait = min(wake, self._view[2], *(end for end in ends if end > now.uptime)) - now.uptime
        cancel(self._timer)
        self._timer = self.timeline.after(max(wait, 0) + 0.001, self.step) if wait < math.inf else None

    def is_at_rest(self):
        """Nothing is due but the hourly look, which is the only wait of over 375 s."""
        busy = self.calling or self.validating or self.gate().objections
        return self.running and not busy and self.standing.look_at - self.now().uptime > 400

    def sleep(self):
        cancel(self._timer)

    def _observe(self, news, now):
        decision, checks, _ = self._viewed(now)
        return m.Observation(
            name=self.node.name,
            slurm=self.fleet.table,
            enforce=self.enforce,
            decision=decision,
            checks=checks,
            validate_runs=VALIDATE.run,
            may_call=self.running and not self.calling,
            may_validate=self.running and not self.validating,
            validating=self.validating,
            news=news,
        )

    def _viewed(self, now):
        if not self._view or now.uptime >= self._view[2]:
            self._view = self._look_around(now)
        return self._view

    def _look_around(self, now):
        """The gate's decision, the checks' states, and the uptime until which those hold."""
        checks = {}
        for check, (part, _) in CHECKS.items():
            findings = self.verdict if check == LOAD else self._results.get(check)
            status = None if findings is None else findings[0].status if findings else "pass"
            checks[check] = m.CheckState(
                part, _CODES[check], self.configs[check], status, check in self._void
            )
        ends = [
            grace.failing_since + seconds
            for grace in self.grace.values()
            if grace.failing_since is not None
            for seconds in (PROLOG.shared_grace_seconds, PROLOG.error_grace_seconds)
        ]
        return self._decide(PROLOG, now), checks, min((e for e in ends if e > now.uptime), default=math.inf)

    def _validate_for_controller(self):
        life = self._life
        yield from self.validate()
        if life == self._life:
            self.validating = False
            self.step()

    def _call(self, call):
        life = self._life
        try:
            answer = yield from self._make(call)
        except (NoAnswerError, RefusedError) as error:
            answer = m.CallFailed(call, str(error))
        if life == self._life:
            self.calling = False
            self.step(answer)

    def _make(self, call):
        node = self.node
        if isinstance(call, m.ReadNode):
            return m.NodeRead((yield from node.command(node.read)))
        if isinstance(call, m.Update):
            yield from node.command(lambda: node.update(call.move, call.why))
            return m.Updated(call)
        yield from node.command(lambda: None)  # the partitions
        names = guard.sample(self.fleet.table, node.group, node.name, neighbours=call.neighbours)
        by_name = self.fleet.by_name
        if names is None:
            node.referee.note_listing()
            # The answer holds every node of the cluster, whichever partition is wanted.
            listed = yield from node.command(
                lambda: {name: by_name[name].record.show() for name in node.group}, len(by_name)
            )
            return m.PeersRead(call, listed)
        peers = {}
        for name in names:
            peers[name] = yield from node.command(by_name[name].record.show)
        return m.PeersRead(call, peers, True)
