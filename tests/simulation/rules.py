"""The six rules, judged by what really happened. Of the controller's state, only what operators see is read."""

import math

from tests.simulation.timeline import HOUR
from tests.simulation.troubles import LOAD, SWITCH

# How long the controller may take, from the last event, while its agent runs and Slurm answers.
TO_DRAIN_SECONDS = 90  # the longest wait between two close looks is 75 s
TO_RETURN_SECONDS = 600  # a check's interval, `undrain_after_seconds`, and the longest wait of 375 s
TO_RETRY_VALIDATE_SECONDS = 1800 + TO_RETURN_SECONDS
TO_SEE_OTHERS_SECONDS = 4600  # the hourly look
TO_SETTLE_SECONDS = 120  # for the guard's count, and for the look at the neighbours
TO_REST_SECONDS = 900
WATCH_SECONDS = 5  # between two counts of a group, for rule 3
# Of one node, in ten minutes.
MOST_COMMANDS, MOST_LISTINGS = 200, 20
LARGEST_LISTED = 256

_REQUESTS = frozenset(["REBOOT_REQUESTED", "REBOOT_ISSUED", "POWER_DOWN"])
_NOT_HARDWARE = ("broken", "config")


class BrokenRuleError(AssertionError):
    def __init__(self, rule, what, node):
        fleet, record = node.fleet, node.record
        lines = sorted([*node.trace, *fleet.trace], key=lambda line: line[0])[-30:]
        super().__init__(
            f"rule {rule}, seed {fleet.seed}, Slurm {fleet.version}, {node.name} at {fleet.timeline.now:.1f} s: "
            f"{what}\n"
            + "".join(f"{at:10.1f}  {line}\n" for at, line in lines)
            + f"Slurm shows {sorted(record.flags)} {record.reason!r}; the agent says {node.agent.standing.why!r}"
        )
        self.rule, self.node = rule, node.name


class Referee:
    """For one node."""

    def __init__(self, node):
        self.node, self.fleet, self.timeline = node, node.fleet, node.timeline
        self.stirred_at = 0.0
        self.unfit = {}  # by check, the node's faults that it has seen and not passed since
        self.owes = False
        self._needs_validate = set()  # checks whose next pass starts that debt
        self._worked = set()  # checks that have passed in this boot
        self._offences = []  # when a part failed that had worked
        self._outage_at, self._saw_it_begin = 0.0, True  # the last outage of its switch
        self._unguarded = set()  # mistakes that came while the gate was closed
        self._reconfigured = set()  # checks yet to run with their new config
        self._like_mistakes = set()  # faults which that run found, and which nobody can tell from a mistake
        self._suspected = set()  # checks that have failed for a mistake, and not passed since
        self._troubled_at = -math.inf  # when it was last out for more than a broken check or a config
        self._drained_at = -math.inf
        self._read_at, self._was_others = -math.inf, False
        self._window, self._commands, self._listings = 0, 0, 0

    def _broken(self, rule, what):
        self.fleet.note_broken(BrokenRuleError(rule, what, self.node))

    # The truth.

    def note_change(self, trouble):
        if trouble == SWITCH and trouble in self.node.troubles:
            self._outage_at = self.fleet.wall()
            self._saw_it_begin = self.node.agent.running and not self.node.agent.paused
        if trouble.cause == "config":
            self._reconfigured.add(trouble.check)
        if trouble not in self.node.troubles:
            self._like_mistakes.discard(trouble)
            self._troubled_at = self.timeline.now
            self._unguarded.discard(trouble)
        elif trouble.cause == "config" and not (self.node.agent.running and self.node.agent.gate().admits):
            self._unguarded.add(trouble)

    def note_result(self, check, found):
        faults = [trouble for trouble in found if trouble.cause in ("own", "late", "switch")]
        if check in self._reconfigured and not any(trouble.cause == "broken" for trouble in found):
            self._reconfigured.remove(check)
            self._like_mistakes |= set(faults) - set(self.unfit.get(check, ()))
        if any(trouble.cause == "config" for trouble in found):
            self._suspected.add(check)
        faults = [fault for fault in faults if fault not in self._like_mistakes]
        if not found:
            self._worked.add(check)
            self._suspected.discard(check)
            self.unfit.pop(check, None)
            if check in self._needs_validate:
                self._needs_validate.remove(check)
                self.owes = True
        elif faults and check not in self.node.agent.silenced:
            if check in self._worked and any(self._is_offence(check, fault) for fault in faults):
                self._offences.append(self.timeline.now)
            self.unfit[check] = faults
            if check != "rdma" and any(fault.finding.repair != "none" for fault in faults):
                self._needs_validate.add(check)

    def _is_offence(self, check, fault):
        return fault.cause == "own" and fault not in self.unfit.get(check, ())

    def note_boot(self):
        self._worked.clear()
        self._needs_validate |= self.unfit.keys() & {"xid", "gpu"}

    def note_clear(self, check):
        if check == LOAD:
            self.unfit.pop(LOAD, None)
            self._needs_validate.discard(LOAD)
        if check in (None, LOAD):
            self.owes = False

    def note_silence(self, check, silenced):
        if silenced:
            self.unfit.pop(check, None)
            self._needs_validate.discard(check)

    def _must_stay_out(self):
        if not self.node.agent.enforce:
            return None
        return next(
            (faults[0].finding for faults in self.unfit.values()), "a validate" if self.owes else None
        )

    def _is_others(self):
        return self.node.owner == "them" or not _REQUESTS.isdisjoint(self.node.record.flags)

    # Rules about one act.

    def note_admit(self):
        if why := self._must_stay_out():
            self._broken(1, f"a job started despite {why}")

    def note_reading(self):
        since = self.timeline.now - self._read_at
        self._read_at, self._was_others = self.timeline.now, self._is_others()
        if since < HOUR / 2 and self.quiet_seconds() - since > TO_REST_SECONDS and self._is_in_order():
            self._broken(6, "a healthy node in service keeps asking Slurm")

    def note_call(self, call):
        if not (move := getattr(call, "move", None)):
            return
        if move in ("undrain", "resume") and (why := self._must_stay_out()):
            self._broken(1, f"the node was returned despite {why}")
        if self._was_others or self.timeline.now - self._read_at > 15:
            self._broken(5, f"{move} of a node that is someone else's, or was not just read")

    def note_update(self, move):
        node, tally = self.node, self.fleet.tally
        # Slurm has no compare-and-set.
        tally["changes lost between our read and our write"] += self._is_others() and not self._was_others
        if move == "drain" and not node.record.is_out:
            causes = {trouble.cause for trouble in node.troubles}
            causes |= {fault.cause for faults in self.unfit.values() for fault in faults}
            if causes & {"own", "switch"} or self.owes or node.agent.paused or self._is_offender():
                tally["drains for a fault, a pause or a validate"] += 1
            elif "late" in causes:
                tally["drains for a late link or driver"] += 1
            elif self.timeline.now < self.fleet.disturbed_until:
                tally["drains in fleet-wide events"] += 1
            else:
                tally["drains of a healthy node"] += 1

    def note_drain(self, reason):
        self._drained_at = self.timeline.now
        if SWITCH.finding.detail in reason:
            self.timeline.after(40, self._ask_for_witness)

    def _ask_for_witness(self):
        """A node can learn of a shared fault only from a neighbour that Slurm shows as out since it began."""
        node, fleet = self.node, self.fleet
        place = node.group.index(node.name)
        near = [fleet.by_name[name].record for name in node.group[max(place - 4, 0) : place + 5]]
        like_ours = [
            r for r in near if r is not node.record and r.is_out and SWITCH.finding.detail in r.reason
        ]
        shown = any(r.reason_at >= int(self._outage_at) for r in like_ours)
        if not (shown and self._saw_it_begin and fleet.slurm.mood == "well"):
            fleet.tally["shared faults with no witness"] += 1
            self._offences.append(self.timeline.now)

    def note_record(self):
        self.fleet.note_service(self.node)

    def note_command(self):
        if (window := self.timeline.now // 600) != self._window:
            self._window, self._commands, self._listings = window, 0, 0
        self._commands += 1
        if self._commands > MOST_COMMANDS:
            self._broken(6, f"over {MOST_COMMANDS} commands in ten minutes")

    def note_listing(self):
        self._listings += 1
        if len(self.node.group) > LARGEST_LISTED or self._listings > MOST_LISTINGS:
            self._broken(6, f"listing number {self._listings} of {len(self.node.group)} nodes in ten minutes")

    # Rules about how long a state lasts.

    def quiet_seconds(self):
        slurm, node = self.fleet.slurm, self.node
        if slurm.mood != "well" or not (node.agent.running and node.powered):
            return 0
        return self.timeline.now - max(self.stirred_at, slurm.well_since)

    def is_healthy(self):
        return not (self.node.troubles or self.unfit or self.node.agent.paused)

    def _is_offender(self):
        return bool(self.node.agent.standing.repeat_offender)

    def check(self):
        node, quiet = self.node, self.quiet_seconds()
        if self.unfit or self.owes or node.agent.paused:
            self._troubled_at = self.timeline.now
        if quiet <= TO_DRAIN_SECONDS:
            return
        if not (node.record.is_out or self._is_others()) and (why := self._must_stay_out()):
            self._broken(1, f"Slurm still offers jobs to a node with {why}")
        settled = min(quiet, self.timeline.now - self._drained_at) > TO_SETTLE_SECONDS
        if settled and (drains := node.agent.standing.drains):
            since = self.timeline.now - self.fleet.table.drain_window_seconds
            counted = sum(drain.wall - self.fleet.EPOCH > since for drain in drains)
            if counted > sum(at > since - TO_SEE_OTHERS_SECONDS for at in self._offences):
                self._broken(4, f"{counted} drains count toward REPEAT_OFFENDER")
        if quiet > TO_RETURN_SECONDS and node.record.is_out and self.is_healthy() and not self._is_offender():
            self._check_stranding(quiet)

    def _check_stranding(self, quiet):
        node, obstacle = self.node, self.node.agent.standing.obstacle
        stays_down = "DOWN" in node.record.flags and not self.fleet.table.resume_down
        if self._is_others() or stays_down or "INVALID_REG" in node.record.flags:
            if not obstacle and (node.owner == "us" or quiet > TO_SEE_OTHERS_SECONDS):
                self._broken(2, "a healthy node is out, and does not say why")
        elif obstacle != "validate" or not (node.running_jobs or quiet < TO_RETRY_VALIDATE_SECONDS):
            self._broken(2, "a healthy node that we took out has not returned")

    def _is_in_order(self):
        return self.is_healthy() and self.node.powered and not (self.node.record.flags or self.owes)

    def is_at_rest(self):
        return self._is_in_order() and self.node.agent.is_at_rest()

    def guarded_causes(self):
        """If it is out for nothing but broken checks and mistakes, which rule 3 limits: those."""
        node, now = self.node, self.timeline.now
        if node.owner != "us":
            return ()
        if (
            self.unfit
            or self.owes
            or node.record.flags != {"DRAIN"}
            or not node.agent.running
            or node.agent.paused
            or node.agent.standing.owes_validate
            or self._is_offender()
            or any(t.cause not in _NOT_HARDWARE or t in self._unguarded for t in node.troubles)
            # Rule 1 comes first: the failure from before the check broke may have been real.
            or any(t.cause == "broken" and t.check in self._suspected for t in node.troubles)
        ):
            self._troubled_at = now
        if now - self._troubled_at < TO_RETURN_SECONDS:
            return ()
        return {(trouble.cause, trouble.check) for trouble in node.troubles}


class GroupReferee:
    """Rule 3, for nodes that are alike."""

    def __init__(self, fleet, group):
        self.fleet, self._group = fleet, group
        table = fleet.table
        self.limit = max(table.min_drained_nodes, math.ceil(table.max_drained_fraction * len(group)))
        self._over_since, self.longest_excess = None, 0.0

    def check(self, nodes):
        fleet, now = self.fleet, self.fleet.timeline.now
        out = [(node, causes) for node in nodes if (causes := node.referee.guarded_causes())]
        allowed = self.limit * len({cause for _, causes in out for cause in causes})
        if len(out) <= allowed or fleet.slurm.mood != "well":
            self._over_since = None
            return
        self._over_since = self._over_since or now - WATCH_SECONDS
        self.longest_excess = max(self.longest_excess, now - self._over_since)
        if now - self._over_since > TO_SETTLE_SECONDS:
            last = max((node for node, _ in out), key=lambda node: (node.record.reason_at or 0, node.name))
            what = f"{len(out)} of {len(self._group)} are out; the limit is {allowed}"
            fleet.note_broken(BrokenRuleError(3, what, last))
