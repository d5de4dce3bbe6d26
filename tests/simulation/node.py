"""One machine: what is really wrong with it, its jobs and hooks, and what people and Slurm do to it."""

import math
from collections import deque

from agent.drain import messages as m
from agent.text import drain_reason
from tests.simulation.agent import Agent
from tests.simulation.record import Record, RefusedError
from tests.simulation.rules import Referee
from tests.simulation.slurmctld import NoAnswerError
from tests.simulation.timeline import HOUR, cancel
from tests.simulation.troubles import LOAD, XID

SLURMD_TIMEOUT_SECONDS = 300
_MOST_JOBS, _JOB_SECONDS, _ARRIVAL_SECONDS = 2, 1200, 120
_PROLOG_PATIENCE_SECONDS = 12  # how long a job waits for a `validate` in progress


class Node:
    def __init__(self, fleet, name, group):
        self.fleet, self.timeline, self.random = fleet, fleet.timeline, fleet.random
        self.name, self.group = name, group
        self.record = Record(fleet.version, fleet.wall, (group.name,), fleet.return_to_service)
        self.owner = None  # who took it out: "us", or "them" for an administrator and Slurm
        self.troubles = []
        self.powered, self.boot_id, self.booted_at = True, "0", -86400.0
        self.next_boot = {}  # the arguments of `_boot`, for a reboot that Slurm issues
        self.running_jobs, self.started, self.bounced = [], 0, 0  # a running job is the timer of its end
        self._arrival, self._awake_until = None, 0.0
        self.trace = deque(maxlen=30)
        self.agent, self.referee = Agent(self), Referee(self)

    def note(self, what):
        self.trace.append((self.timeline.now, what))

    def stir(self, what):
        """Something happened that was not the controller's doing, so its time to react starts anew."""
        self.wake()
        self.note(what)
        self.referee.stirred_at = self.timeline.now

    # A node at rest costs nothing: it has no timers, and its jobs are drawn when it wakes.

    def rest(self):
        if self.timeline.now >= self._awake_until:
            del self.fleet.awake[self.name]
            self.agent.sleep()
            if self.fleet.churn:
                self._drop_jobs()

    def next_hourly_look(self):
        """Seconds from now, for a node at rest."""
        wait = self.agent.standing.look_at - self.agent.now().uptime
        return wait if wait > 0 else wait % HOUR

    def wake(self, seconds=0):
        self._awake_until = max(self._awake_until, self.timeline.now + seconds)
        if self.name in self.fleet.awake:
            return
        self.fleet.awake[self.name] = self
        self.agent.standing.look_at = self.agent.now().uptime + self.next_hourly_look()
        self.agent.set_timer()
        if self.fleet.churn:
            for _ in range(self.random.randint(0, _MOST_JOBS)):
                self.record.start_job()
                self._run_job(self.random.expovariate(1 / _JOB_SECONDS))
            self._expect_job()

    # What is wrong.

    def begin(self, trouble, at_once=False):
        self.stir(f"{trouble.cause}: {trouble.finding}")
        self.troubles.append(trouble)
        self._changed(trouble, at_once or trouble == XID)

    def end(self, trouble):
        if trouble in self.troubles:
            self.stir(f"over: {trouble.finding.marker}")
            self.troubles.remove(trouble)
            self._changed(trouble, False)

    def _changed(self, trouble, at_once):
        self.referee.note_change(trouble)
        if trouble.cause == "config":
            self.agent.reload(trouble.check)
        else:
            self.agent.notice(trouble.check, at_once)

    def probe(self, check):
        found = [trouble for trouble in self.troubles if trouble.check == check]
        found = [trouble for trouble in found if trouble.cause == "broken"][:1] or found
        self.referee.note_result(check, found)
        return tuple(trouble.finding for trouble in found)

    def note_validate(self, denial):
        self.note(f"validate: {denial or 'admit'}")
        if not denial:
            self.stir("validated")
            self.referee.owes = False

    # healthctl's commands to Slurm.

    def command(self, work, nodes=1):
        self.referee.note_command()
        return self.fleet.slurm.command(work, nodes)

    def read(self):
        self.referee.note_reading()
        return self.record.show()

    def update(self, move, why):
        self.wake()
        self.note(f"we {move}: {why}")
        self.referee.note_update(move)
        if move == "drain":
            self.record.drain(why)
            self.owner = "us"
            self.referee.note_drain(why)
        elif move == "reboot":
            self.record.reboot()
        else:
            getattr(self.record, move)(" ")
        self._slurm_reacts()

    # Administrators and operators.

    def scontrol(self, method, *arguments, **options):
        """An administrator calls a method of `Record`."""
        self.stir(f"scontrol {method} {arguments or ''}{options or ''}")
        try:
            getattr(self.record, method)(*arguments, **options)
        except RefusedError:
            return
        if method in ("drain", "down"):
            self.owner = "them"
        self._slurm_reacts()

    def clear(self, check=None):
        """`healthctl clear`, of the node or of a check."""
        self.stir(f"clear {check or 'node'}")
        if check == LOAD:
            self.agent.verdict = ()
        elif check:
            self.end(XID)
            self.agent.probe([check])
        self.agent.changed()
        self.referee.note_clear(check)
        self.agent.step(m.Cleared(check))

    def silence(self, check, silenced=True):
        self.stir(f"silence {check}: {silenced}")
        (self.agent.silenced.add if silenced else self.agent.silenced.discard)(check)
        self.referee.note_silence(check, silenced)
        self.agent.changed(m.Silenced())

    def pause(self, seconds):
        """A story: `healthctl pause`, and later `resume`."""
        self.stir("pause")
        self.agent.paused = self.referee.owes = True
        self.agent.changed()
        yield seconds
        while not self.agent.running:
            yield 60
        self.agent.grace.clear()
        yield from self.agent.validate(despite_pause=True)
        self.stir("the pause ends")
        self.agent.paused = False
        self.agent.changed()
        self.agent.notice_all()

    def crash(self, seconds):
        """A story: the agent is away."""
        if self.agent.running:
            boot_id = self.boot_id
            self.stir("the agent stops")
            self.agent.stop()
            yield seconds
            if self.boot_id == boot_id and self.powered:
                self.agent.start()

    def power_cycle(self, **how):
        if self.powered:
            self.timeline.start(self._boot(**how))

    def _boot(self, seconds=200, late=(), late_seconds=10, valid=True):
        self.stir("power off")
        self.powered = False
        self.agent.stop()
        self._drop_jobs()
        yield min(seconds, SLURMD_TIMEOUT_SECONDS)
        if seconds > SLURMD_TIMEOUT_SECONDS:
            self.record.time_out()
            self._slurm_reacts()
            yield seconds - SLURMD_TIMEOUT_SECONDS
        self.boot_id, self.booted_at = str(int(self.boot_id) + 1), self.timeline.now - 20
        self.agent.grace.clear()
        self.referee.note_boot()
        while XID in self.troubles:
            self.end(XID)
        for trouble in late:
            self.begin(trouble)
            self.timeline.after(late_seconds, self.end, trouble)
        self.agent.start()
        yield self.random.uniform(1, 8)
        while self.fleet.slurm.mood in ("dead", "frozen"):
            yield 10
        self.powered = True
        self.record.register(valid)
        self.stir(f"slurmd registers: {self.record.show()}")
        self._slurm_reacts()

    # Slurm's own doing.

    def _slurm_reacts(self):
        record = self.record
        if self.powered and record.issue_reboot():
            how, self.next_boot = self.next_boot, {}
            self.timeline.start(self._boot(**how or self.fleet.draw_boot()))
        if "DOWN" in record.flags:
            self._drop_jobs()
        self.owner = (self.owner or "them") if record.is_out else None
        self.referee.note_record()
        self._expect_job()

    def _takes_jobs(self):
        return self.powered and not self.record.is_out and self.record.jobs < _MOST_JOBS

    def _expect_job(self):
        if self.fleet.churn and not self._arrival and self._takes_jobs():
            queued = self.random.random() < 0.3
            wait = self.random.expovariate(2 if queued else 1 / _ARRIVAL_SECONDS)
            self._arrival = self.timeline.after(wait, self._arrive)

    def _arrive(self):
        self._arrival = None
        if self.fleet.slurm.mood in ("dead", "frozen"):
            self._arrival = self.timeline.after(_ARRIVAL_SECONDS, self._arrive)
        else:
            self.offer_job(self.random.expovariate(1 / _JOB_SECONDS))
            self._expect_job()

    def offer_job(self, seconds=math.inf, scontrol_works=True):
        if self._takes_jobs():
            self.wake(60)
            self.record.start_job()
            self.timeline.start(self._prolog(seconds, scontrol_works))

    def _prolog(self, seconds, scontrol_works):
        """config/slurm/prolog.sh."""
        boot_id, record = self.boot_id, self.record
        for _ in range(_PROLOG_PATIENCE_SECONDS):
            if self.agent.validating:
                yield 1
        if not (self.powered and record.jobs):
            return
        if not (denial := self.agent.ask_prolog()):
            self.started += 1
            self.referee.note_admit()
            self._run_job(seconds)
            return
        self.bounced += 1
        self.note(f"job denied: {denial.finding}")
        reason = drain_reason(str(denial.finding))
        try:
            if scontrol_works and _prolog_drains((yield from self.command(self.read)), reason):
                yield from self.command(lambda: self.update("drain", reason))
        except NoAnswerError:
            pass
        if self.boot_id == boot_id and record.jobs > len(self.running_jobs):
            if not record.is_out:
                self.referee.note_update("drain")
                self.owner = "us"
            record.end_job("Prolog")
            self._slurm_reacts()

    def _run_job(self, seconds):
        job = []
        job.append(self.timeline.after(seconds, self.end_job, "", job))
        self.running_jobs.append(job)

    def end_job(self, failed_hook="", job=None):
        job = job or self.running_jobs[0]
        cancel(job[0])
        self.running_jobs = [other for other in self.running_jobs if other is not job]
        if self.record.is_out or failed_hook:
            self.stir(f"a job ends {failed_hook}")
        self.agent.note_job_end()
        self.record.end_job(failed_hook)
        self._slurm_reacts()

    def _drop_jobs(self):
        for timer in (self._arrival, *(job[0] for job in self.running_jobs)):
            cancel(timer)
        self._arrival, self.running_jobs, self.record.jobs = None, [], 0


def _prolog_drains(shown, reason):
    if any(flag.startswith("REBOOT") for flag in shown.flags):
        return False
    if not shown.is_out:
        return True
    is_new = shown.reason.split(":")[:2] != reason.split(":")[:2]
    return shown.reason.startswith("hc: ") and is_new and not reason.startswith("hc: VALIDATION")
