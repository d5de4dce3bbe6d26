"""Runs the controller on this node: tells it what happens, and carries out what it asks for."""

import asyncio
import logging
import time
import zlib

from msgspec import Struct, structs

from agent.clock import Moment
from agent.config.schema import PROLOG, VALIDATE, Config, SlurmTable
from agent.drain import calls, controller, fallback, slurm
from agent.drain import messages as m
from agent.engine.monitor import Monitor
from agent.engine.node import Node
from agent.errors import SlurmError
from agent.events import kinds
from agent.gates.gates import Gates
from agent.gates.notices import Notices
from agent.gates.operators import NODE
from agent.reasons import SLURM_UNREACHABLE
from agent.state.standing import StoredStanding
from agent.tasks import Tasks, in_thread
from checks.contract.judging import encode, error_finding

log = logging.getLogger(__name__)

_WATCH_SECONDS = 0.25  # no event says that grace, a silence or a drill has ended
_LONGEST_SLEEP_SECONDS = 15.0  # no event says that a result has gone stale
_NOTES_SECONDS = 15.0  # a prolog that could not reach us may have drained the node


class Step(Struct, frozen=True):
    """What `healthctl slurm sync` did."""

    move: str
    why: str


class Link:
    """It calls Slurm only after `follow` or during `sync`. Otherwise it just keeps the standing up to date."""

    def __init__(
        self, node: Node, monitor: Monitor, gates: Gates, standing: StoredStanding, notices: Notices
    ) -> None:
        self._node, self._monitor, self._gates = node, monitor, gates
        self._standing, self._notices = standing, notices
        self._tasks = Tasks()
        self._following = self._calling = False
        self._syncs: list[list[m.News]] = []  # for each sync in progress, the answers to its calls
        self._idle = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self._digests: tuple[Config | None, dict[str, tuple[frozenset[str], int]]] = (None, {})
        self._marked_unfit: bool | None = None
        self._taken_notes: set[tuple[str, float]] = set()  # by path and time, since a note can be read twice
        self._quiet: set[str] = set()  # checks whose last result, if it comes again, can change nothing
        node.events.subscribe(kinds.Event, self._on_event)
        self._step()

    def table(self) -> SlurmTable:
        """`[slurm]`, with the node's name filled in."""
        table = self._node.config.slurm
        return structs.replace(table, node=table.node_name(self._standing.current.name))

    def follow(self) -> None:
        """From now on, act unasked: validate the node when it owes that, and with `manage` call Slurm."""
        self._following = True
        self._tasks.start(self._watch_fallback_notes())
        self._step(m.LookNow())

    def stop(self) -> None:
        self._following = False
        self._tasks.cancel()
        if self._timer:
            self._timer.cancel()

    async def sync(self, name: str = "") -> Step:
        """Bring Slurm into line now, with or without `manage`. Raises SlurmError."""
        self._step(m.Hooked(name))
        await self._gates.consult(PROLOG)
        answers: list[m.News] = []
        while self._calling:  # that reading may be from before the request  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._syncs.append(answers)
        try:
            self._step(m.LookNow())
            while self._calling or self._standing.validating:
                self._idle.clear()
                await self._idle.wait()
        finally:
            self._syncs = [other for other in self._syncs if other is not answers]
        if updates := [answer.asked for answer in answers if isinstance(answer, m.Updated)]:
            return Step(updates[-1].move, updates[-1].why)
        if failures := [answer.cause for answer in answers if isinstance(answer, m.CallFailed)]:
            raise SlurmError(failures[0])
        return Step(self._standing.current.move, self._standing.current.why)

    def _on_event(self, event: kinds.Event) -> None:
        standing = self._standing.current
        match event:
            case kinds.GateAnswered(gate=gate, acted=True) if gate == VALIDATE:
                self._step(m.Validated(None if event.admits else event.finding))
            case kinds.GateAnswered(admits=False, acted=True) if event.job:
                self._step(m.JobDenied(time.time()))
            case kinds.JobAnnounced() if not standing.hooked:
                self._step(m.Hooked())
            case kinds.HookCalled(name) if name != standing.name:
                self._step(m.Hooked(name))
            case kinds.JobEnded():
                self._tasks.start(self.take_fallback_notes())
                if standing.episode:
                    self._step(m.JobFinished())
            case kinds.OperatorActed(action="clear"):
                is_node = event.check == NODE and NODE not in self._monitor
                self._step(m.Cleared(None if is_node else event.check))
            case kinds.OperatorActed(action="silence"):
                self._step(m.Silenced())
            case kinds.ResultStored(differs=False) if event.check in self._quiet:
                pass  # the same good result again, as nearly all are
            case kinds.Change():
                self._step()

    def _step(self, news: m.News | None = None) -> None:
        if PROLOG not in self._node.config.gates:  # a command that runs only the checks that it names
            return
        before, now = self._standing.current, self._node.clock.now()
        seen = self._observe(news)
        state, actions = controller.step(before, seen, now)
        self._standing.save(state)
        calm = not (seen.decision.objections or state.episode or state.unproven or state.faults)
        self._quiet = {
            name for name, check in seen.checks.items() if calm and check.status and not check.void
        }
        for action in actions:
            if isinstance(action, m.SlurmCall):
                self._calling = True
                self._tasks.start(self._call(action))
            elif isinstance(action, m.Validate):
                self._standing.validating = True
                self._tasks.start(self._validate())
        if self._following:
            self._set_timer(seen, now)
            unreachable = state.unreachable and seen.slurm.manage
            self._notices.set(
                SLURM_UNREACHABLE, SLURM_UNREACHABLE("slurm", state.unreachable) if unreachable else None
            )
            if not seen.enforce and seen.decision.objections and state.why != before.why:
                log.warning("slurm: %s", state.why)
        self._write_unfit_marker()
        # Last, since a subscriber may bring about the next step.
        for action in actions:
            if isinstance(action, kinds.Event):
                self._node.events.publish(action)

    def _observe(self, news: m.News | None) -> m.Observation:
        config, checks = self._node.config, {}
        if self._digests[0] is not config:
            self._digests = config, _describe_checks(config)
        for name, (codes, digest) in self._digests[1].items():
            latest = self._monitor.latest(name)
            is_active = latest.spec.check.active is not None
            status = latest.result.status if latest.record or is_active else None
            checks[name] = m.CheckState(
                latest.spec.check.part, codes, digest, status, latest.void and not is_active
            )
        acting = self._following or bool(self._syncs)
        return m.Observation(
            name=config.slurm.node_name(self._standing.current.name),
            slurm=config.slurm,
            enforce=config.agent.enforce,
            decision=self._gates.peek_without_standing(PROLOG),
            checks=checks,
            validate_runs=config.gates[VALIDATE].run,
            may_call=(bool(self._syncs) or (self._following and config.slurm.manage)) and not self._calling,
            may_validate=acting and not self._standing.validating,
            validating=self._standing.validating,
            news=news,
        )

    def _set_timer(self, seen: m.Observation, now: Moment) -> None:
        if self._timer:
            self._timer.cancel()
        state = self._standing.current
        seen = structs.replace(
            seen, may_call=seen.may_call and not self._calling, may_validate=not self._standing.validating
        )
        may_change_soon = seen.slurm.manage and (seen.decision.objections or state.episode)
        wait = min(
            controller.wake_at(state, seen, now) - now.uptime,
            _WATCH_SECONDS if may_change_soon else _LONGEST_SLEEP_SECONDS,
        )
        self._timer = asyncio.get_running_loop().call_later(max(wait, 0) + 0.001, self._step)

    def _write_unfit_marker(self) -> None:
        unfit = self._standing.current.is_unfit
        if self._node.store.writable and unfit != self._marked_unfit:
            self._marked_unfit = unfit
            self._tasks.start(
                in_thread(
                    fallback.mark_unfit, self._node.config.paths.state_dir, lambda: bool(self._marked_unfit)
                )
            )

    async def _call(self, call: m.SlurmCall) -> None:
        table = self.table()
        answer: m.News
        try:
            if isinstance(call, m.ReadNode):
                await self.take_fallback_notes()
            if isinstance(call, m.Update) and call.move == "reboot" and not await self._node.store.flush():
                answer = m.RebootNotSaved()
            else:
                answer = await calls.make(
                    call, lambda: self._node.children("slurm", table.timeout_seconds + 1), table
                )
        except SlurmError as error:
            answer = m.CallFailed(call, str(error), isinstance(error, slurm.UnknownNodeError))
        except Exception as error:  # whatever it was, a node must not be left unmanaged
            answer = m.CallFailed(call, repr(error))
        for answers in self._syncs:
            answers.append(answer)
        self._calling = False
        self._idle.set()  # before the step, so that a sync ends even if that fails
        self._step(answer)

    async def _validate(self) -> None:
        """The gate's answer reaches the controller as a `GateAnswered` event, whoever asked."""
        try:
            await self._gates.ask(VALIDATE, act=True)
        except Exception as error:
            self._step(m.Validated(error_finding(error, "gate")))
        finally:
            self._standing.validating = False
            self._idle.set()
        self._step()

    async def _watch_fallback_notes(self) -> None:
        while True:
            await self.take_fallback_notes()
            await asyncio.sleep(_NOTES_SECONDS)

    async def take_fallback_notes(self) -> None:
        """Record each denial once, and remove its note when the facts that `assemble` took from it are saved."""
        if not self._node.store.writable:
            return
        folder = self._node.config.paths.state_dir
        notes = await in_thread(fallback.read_notes, folder)
        new = [note for path, note in notes.items() if (path, note.at) not in self._taken_notes]
        self._taken_notes.update((path, note.at) for path, note in notes.items())
        for note in new:
            if note.denied:
                self._marked_unfit = None  # the fallback may have written the mark
                self._step(m.JobDenied(note.at))
                self._node.events.publish(note.answer())
        if notes and await self._node.store.flush():
            await in_thread(fallback.remove_notes, list(notes))


def _describe_checks(config: Config) -> dict[str, tuple[frozenset[str], int]]:
    """The codes of each check that the prolog gate covers, and a digest of what the config says of it."""
    return {
        spec.name: (
            frozenset(code.name for code in spec.check.codes),
            zlib.crc32(
                encode([spec.type, spec.settings, spec.severity, spec.named, spec.enforce, spec.required])
            ),
        )
        for spec in config.covered_by(config.gates[PROLOG])
    }
