"""One step of bringing the node's state in Slurm into line with its `prolog` gate."""

import asyncio
import time

from msgspec import Struct

from agent.children.group import ChildGroup
from agent.clock import Moment
from agent.config.schema import PROLOG, VALIDATE
from agent.drain import slurm as commands
from agent.drain.plan import Episode, Move, Situation, guard_trips, marker_in, plan
from agent.drain.slurm import NodeState
from agent.engine.node import Node
from agent.events.kinds import GuardTripped, HoldsChanged, SlurmUpdated
from agent.gates.gates import Gates
from agent.gates.policy import Decision, Objection
from agent.reasons import PAUSED
from agent.state import keys
from agent.state.entries import Query
from agent.state.overrides import Overrides
from agent.text import drain_reason, span

_RECOUNT_SECONDS = 300.0  # a listing of the whole cluster is costly, and many nodes ask at once
_GUARD_SECONDS = 3600.0  # how long a count serves if the controller stops answering
_SETTLING_SECONDS = 15.0  # after a drain, while nodes that failed with us may still be draining
_VALIDATE_RETRY_SECONDS = (60.0, 1800.0)


class DrainHistory(Struct):
    """The node's past, which `healthctl clear node` wipes."""

    drains: list[Moment] = []
    rebooted_for: list[str] = []


class Step(Struct, frozen=True):
    move: Move
    why: str


class Link:
    def __init__(self, node: Node, gates: Gates, overrides: Overrides) -> None:
        self._node, self._gates, self._overrides = node, gates, overrides
        self.episode = self._node.store.get(keys.EPISODE, Episode)
        self._turn = asyncio.Lock()
        self._counted_at: dict[str, float] = {}
        self._drained_at: dict[str, float] = {}
        self._validate_at, self._validate_wait = 0.0, 0.0

    def observe(self, decision: Decision) -> None:
        """Keep track of how long the gate has been open, and of what the node must prove."""
        # A gate that only grace or the guard holds open is no reason to return a node.
        troubles = [o for o in decision.objections if o.waived not in ("observe_only", "silenced")]
        if decision.denials:
            self.episode = self.episode or Episode()
        if self.episode:
            self.episode.needs_validate |= any(
                self._part(o) == "gpu" or o.finding.reason == PAUSED.name for o in decision.denials
            )
            self.episode.open_since = None if troubles else self.episode.open_since or self._node.clock.now()
        self._node.store.put(keys.EPISODE, self.episode)

    def open_for(self) -> float:
        since = self.episode and self.episode.open_since
        now = self._node.clock.now()
        return min(now.since(since), now.uptime) if since else -1.0

    async def step(self) -> Step:
        """Raises SlurmError, having written nothing if the node's state could not be read."""
        async with self._turn:
            step = await self._step()
            if step.move == "validate":  # it passed, but minutes may have gone by since the state was read
                step = await self._step()
            return step

    async def _step(self) -> Step:
        config = self._node.config
        slurm, decision = config.slurm, (await self._gates.consult(PROLOG)).decision
        if not self._node.config.agent.enforce:
            would = f"; would drain: {decision.objections[0].finding}" if decision.objections else ""
            return Step("leave", f"observing only{would}")
        node = await commands.read_node(self._children(), slurm)
        ours = marker_in(node.reason) is not None or await self._is_our_prolog_error(node)
        backing_out = await self._guard(node)
        if self._node.config is not config:  # a check that it added has no result yet
            return Step("wait", "the config was reloaded meanwhile")
        decision = self._gates.peek(PROLOG)  # the calls above took time
        for_a_gpu = self._blames_a_gpu(node.reason)
        if ours:  # perhaps by the prolog with no agent running, so that the reason is all there is to go by
            self.episode = self.episode or Episode()
            self.episode.needs_validate |= for_a_gpu and not self.episode.validated
        self.observe(decision)
        denials = decision.denials
        situation = Situation(
            node,
            ours,
            denials[0].finding.marker if denials else None,
            slurm.undrain_after_seconds if backing_out else self.open_for(),
            # The guard excuses the fault that it has tripped for, and no earlier one.
            bool(self.episode and self.episode.needs_validate and not (backing_out and for_a_gpu)),
            self._wants_reboot(denials),
        )
        move, why = plan(slurm, situation)
        step = await self._make(
            move, "the fleet guard has tripped" if backing_out and not denials else why, denials
        )
        if denials and (ours or move == "drain"):
            self._count_drain(denials)
        if not denials and step.move in ("undrain", "resume", "leave"):
            self.episode, self._validate_at, self._validate_wait = None, 0.0, 0.0
        self._node.store.put(keys.EPISODE, self.episode)
        return step

    async def _make(self, move: Move, why: str, denials: list[Objection]) -> Step:
        slurm = self._node.config.slurm
        if move == "drain":
            why = drain_reason(str(denials[0].finding))
            await commands.update_node(self._children(), slurm, "State=DRAIN", f"Reason={why}")
        elif move in ("undrain", "resume"):
            await commands.update_node(self._children(), slurm, f"State={move.upper()}")
        elif move == "reboot":
            if not await self._note_reboot(denials):
                return Step("wait", "no reboot is asked for while the state cannot be saved")
            await commands.request_reboot(self._children(), slurm)
        elif move == "validate":
            return await self._validate()
        else:
            return Step(move, why)
        self._node.events.publish(SlurmUpdated(move, why, denials[0].check if denials else ""))
        return Step(move, why)

    async def _validate(self) -> Step:
        if time.monotonic() < self._validate_at:
            return Step(
                "wait", f"validate denied, and runs again in {span(self._validate_at - time.monotonic())}"
            )
        answer = await self._gates.ask(VALIDATE, act=True)
        if self.episode and answer.decision.admits:
            self.episode.needs_validate, self.episode.validated = False, True
            return Step("validate", "it admits")
        first, last = _VALIDATE_RETRY_SECONDS
        self._validate_wait = min(2 * self._validate_wait or first, last)
        self._validate_at = time.monotonic() + self._validate_wait
        return Step("wait", f"validate denies: {answer.reason}")

    def retry_validate(self) -> None:
        """A job has ended, and may have been all that kept `validate` from running."""
        self._validate_at = 0.0

    async def _guard(self, node: NodeState) -> bool:
        """Renew the fleet guard's counts. True if this node is drained and should not be."""
        slurm = self._node.config.slurm
        overrides, now = self._overrides, self._node.clock.now()
        markers = {
            o.finding.marker
            for o in self._gates.peek(PROLOG).objections
            if o.waived in ("", "fleet_guard")
            and o.check != "agent"
            and (o.finding.status == "error" or {o.finding.code, o.finding.marker} & set(slurm.guard_codes))
        }
        before = overrides.guarded_markers(now)
        overrides.guarded = {marker: overrides.guarded[marker] for marker in markers & before}
        drained_for = marker_in(node.reason)
        self._drained_at = {drained_for: self._drained_at.get(drained_for, now.uptime)} if drained_for else {}
        self._counted_at = {
            marker: at for marker, at in self._counted_at.items() if marker in markers & before
        }
        due = [
            marker
            for marker in markers
            if now.uptime - self._counted_at.get(marker, -_RECOUNT_SECONDS) >= _RECOUNT_SECONDS
            and now.uptime - self._drained_at.get(marker, now.uptime) < _SETTLING_SECONDS
        ]
        # A node that stays out for something else has no use for the count.
        if due and all(o.finding.marker in markers for o in self._gates.peek(PROLOG).denials):
            fleet = await commands.fleet(self._children(), slurm)
            for marker in due:
                overrides.guarded.pop(marker, None)
                if guard_trips(slurm, fleet, commands.node_name(slurm), marker):
                    overrides.guarded[marker] = now.later(_GUARD_SECONDS)
                    self._counted_at[marker] = now.uptime
        overrides.save(self._node.store)
        for marker in overrides.guarded.keys() - before:
            self._node.events.publish(GuardTripped(marker))
        return drained_for in overrides.guarded

    async def _is_our_prolog_error(self, node: NodeState) -> bool:
        """Another script's failure gives the same words, so ours must have come just before them."""
        if node.reason != "Prolog error" or node.reason_at is None:
            return False
        ours = False
        for event in await self._node.store.history(Query(since=node.reason_at - 60, limit=10_000)):
            if event.at <= node.reason_at + 10:  # the controller's clock is not ours
                ours |= (event.kind, event.name, event.status) == ("gate", PROLOG, "deny") and bool(event.job)
                ours &= not (event.kind == "slurm" and event.name in ("undrain", "resume"))
        return ours

    def _count_drain(self, denials: list[Objection]) -> None:
        slurm = self._node.config.slurm
        faults = [o for o in denials if self._part(o) in ("gpu", "device") and o.finding.scope == "node"]
        if not (faults and self.episode) or self.episode.counted:
            return
        self.episode.counted = True
        record, now = self._record(), self._node.clock.now()
        record.drains = [*(at for at in record.drains if now.since(at) < slurm.drain_window_seconds), now]
        self._node.store.put(keys.DRAIN_HISTORY, record)
        if len(record.drains) >= slurm.max_drains:
            often = f"{len(record.drains)} times in {span(slurm.drain_window_seconds)}"
            self._overrides.repeat_offender = f"drained {often}, last for {faults[0].finding}"
            self._overrides.save(self._node.store)
            self._node.events.publish(HoldsChanged())

    def _wants_reboot(self, denials: list[Objection]) -> bool:
        # Not for a part that must be replaced anyway, nor under an operator's hands.
        if any(o.finding.repair == "replace" or o.check == "agent" for o in denials):
            return False
        faults = _resettable(denials)
        return bool(faults and self.episode and not self.episode.rebooted) and faults.isdisjoint(
            self._record().rebooted_for
        )

    async def _note_reboot(self, denials: list[Objection]) -> bool:
        """On disk before Slurm is asked: a node that forgot would reboot for ever."""
        assert self.episode
        store, record = self._node.store, self._record()
        store.put(
            keys.DRAIN_HISTORY,
            DrainHistory(record.drains, [*record.rebooted_for, *_resettable(denials)][-200:]),
        )
        self.episode.rebooted = self.episode.needs_validate = True
        store.put(keys.EPISODE, self.episode)
        if not await store.flush():
            store.put(keys.DRAIN_HISTORY, record)
            self.episode.rebooted = False
        return self.episode.rebooted

    def _record(self) -> DrainHistory:
        return self._node.store.get(keys.DRAIN_HISTORY, DrainHistory) or DrainHistory()

    def _part(self, objection: Objection) -> str:
        """What a failure blames. An error blames nothing."""
        spec = self._node.config.checks.get(objection.check)
        return spec.check.part if spec and objection.finding.status == "fail" else ""

    def _blames_a_gpu(self, reason: str) -> bool:
        checks = [spec.check for spec in self._node.config.checks.values() if spec.check.part == "gpu"]
        return (marker_in(reason) or "").partition("[")[0] in {code.name for c in checks for code in c.codes}

    def _children(self) -> ChildGroup:
        return self._node.children("slurm", self._node.config.slurm.timeout_seconds + 1)


def _resettable(denials: list[Objection]) -> set[str]:
    findings = [o.finding for o in denials if o.finding.status == "fail" and o.finding.repair == "reset"]
    return {f"{finding.marker} {finding.subject}" for finding in findings}
