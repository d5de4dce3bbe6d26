"""The step on each node. It starts and watches that node's ranks as it is told, and ends with its input."""

import asyncio
import contextlib
import glob
import os
import sys
import time
from collections.abc import Iterator

from msgspec import structs

from agent import __version__
from agent.engine.context import ProbeContext, Run
from agent.engine.node import Node
from agent.errors import UsageError
from agent.gates.verdicts import Handover
from agent.tasks import in_thread
from agent.tools import client
from agent.tools.collective import facts, paths
from agent.tools.collective import messages as m
from agent.tools.collective.model import NodeFacts
from checks import BUSY, ProbeError
from checks.all_reduce.observation import Rank
from checks.all_reduce.probe import program_for
from checks.contract.judging import plain
from checks.ranks import idle, running
from checks.ranks.environment import Seat
from checks.ranks.inside import member
from checks.ranks.running import POLL_SECONDS, Program, Ranks

FACTS_SECONDS = 60.0
_SPARE_SECONDS = 60.0  # after a trial's time, by when the command must have ended it
_LEAST_ITERATIONS = 8
_KEPT_CHARACTERS = 16384  # of each of a rank's streams


class NodeSide:
    """`node` has the config of this node's all_reduce."""

    def __init__(self, node: Node) -> None:
        self._node, self._spec = node, node.config.checks["all_reduce"]
        self._orders: asyncio.Queue[m.Message] = asyncio.Queue()

    async def serve(self) -> None:
        """However the command ends, srun closes our input. Our ranks then end with us."""
        tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._obey())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=5)
        done.pop().result()

    async def _listen(self) -> None:
        lines = asyncio.StreamReader(limit=1 << 24)
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(lines), sys.stdin
        )
        async for line in lines:
            try:
                if order := m.message_in(line, m.Order):
                    self._orders.put_nowait(order)
            except ValueError as error:
                raise UsageError(f"healthctl {__version__} here cannot follow the command: {error}") from None

    async def _obey(self) -> None:
        while True:
            match await self._orders.get():
                case m.Hello() as hello:
                    _say(await self._get_ready(hello))
                case m.Start() as start:
                    try:
                        await self._run(start)
                    except ProbeError as error:
                        _say(m.Refused(error.finding.detail))
                case m.Tell(handover):
                    _say(await _tell_agent(handover))

    @contextlib.contextmanager
    def _context(self, seconds: float) -> Iterator[ProbeContext]:
        context = ProbeContext(self._node.services, Run(), self._spec, time.monotonic() + seconds)
        with contextlib.closing(context):
            yield context

    async def _get_ready(self, hello: m.Hello) -> m.Ready:
        own = self._spec.settings
        self._beside_load = hello.beside_load
        self._settings = structs.replace(
            hello.settings, ignore=(*hello.settings.ignore, *own.ignore), ignore_gpus=own.ignore_gpus
        )
        if hello.version != __version__:
            return m.Ready(NodeFacts(error=f"it has healthctl {__version__}, not {hello.version}"))
        try:
            with self._context(FACTS_SECONDS) as context:
                self._has = await facts.gather(context, self._settings, must_be_idle=not hello.beside_load)
            if hello.wait_for_load:
                await self._wait_for_load()
        except ProbeError as error:
            return m.Ready(NodeFacts(error=error.finding.detail))
        return m.Ready(self._has.facts, len(self._has.gpus), self._has.down)

    async def _wait_for_load(self) -> None:
        """A load starts only on idle GPUs, so it must be there before our ranks."""
        seconds = self._settings.startup_timeout_seconds
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._settings.on_nvidia:
                with self._context(FACTS_SECONDS) as context:
                    if any(gpu.pids for gpu in (await idle.survey(context, self._settings, idle=False))[1]):
                        return
            # Only root can read root's leases, so others do not wait. These ranks do not stop a load's start.
            elif os.geteuid() != 0 or self._node.leases.holder("gpus"):
                return
            await asyncio.sleep(0.5)
        raise ProbeError(BUSY("", f"--beside-load was given, but no load came in {seconds:g} s"))

    async def _run(self, start: m.Start) -> None:
        settings = self._settings
        with self._context(settings.trial_seconds(start.long_run) + _SPARE_SECONDS) as context:
            async with contextlib.nullcontext() if self._beside_load else context.lease("gpus"):
                if settings.on_nvidia and not self._beside_load:
                    with self._context(FACTS_SECONDS) as reading:
                        await idle.idle_gpus(reading, settings)
                async with running.started(context, self._program(start)) as ranks:
                    await self._attend(context, ranks)
        _say(m.Stopped([rank.outlived_kill for rank in ranks.examined], ranks.oom_killed))

    def _program(self, start: m.Start) -> Program[Rank]:
        has, rails = self._has, start.path == "rails"
        count = len(has.gpus)
        program = program_for(
            structs.replace(self._settings, message_mib=start.message_mib), has.gpus, has.visible
        )
        plan = {
            "spans_nodes": True,
            "test": start.test,
            "rails": rails,
            "seconds": start.long_run,
            "iterations": max(program.plan["iterations"], _LEAST_ITERATIONS),
        }
        return structs.replace(
            program,
            plan={**program.plan, **plan},
            env=paths.environment(os.environ, self._settings, start.path, bool(has.facts.nics)),
            seats=[
                Seat(start.position, start.nodes)
                if rails
                else Seat(start.position * count + number, start.nodes * count)
                for number in range(count)
            ],
            log_variable=paths.LOG_VARIABLE,
        )

    async def _attend(self, context: ProbeContext, ranks: Ranks[Rank]) -> None:
        """Report the ranks' moves and carry their meetings, until told to stop."""
        meeting, arrived, last_state = 1, False, None
        while context.remaining():
            seen = ranks.look()
            if (state := [(rank.position, rank.broke, rank.finished) for rank in seen]) != last_state:
                last_state = state
                _say(m.Moved([_trimmed(rank, "", "") for rank in seen]))
            if (
                not arrived
                and (notes := member.read_notes(ranks.folder, meeting, range(len(seen)))) is not None
            ):
                arrived = True
                _say(m.Arrived(notes))
                for note in glob.glob(f"{ranks.folder}/meeting-{meeting - 1}.*"):  # a long run has many
                    os.unlink(note)
            if self._orders.empty():
                await asyncio.sleep(POLL_SECONDS)
                continue
            match self._orders.get_nowait():
                case m.Answer(notes):
                    member.leave_notes(ranks.folder, meeting, member.ANSWER, notes)
                    meeting, arrived = meeting + 1, False
                case m.Examine():
                    _say(await _examine(ranks))
                case m.Stop():
                    return


async def _examine(ranks: Ranks[Rank]) -> m.Examined:
    seen = await ranks.examine()
    routes = [await in_thread(_route, running.log_file(ranks.folder, rank.number)) for rank in seen]
    trimmed = [
        # NCCL's warnings go where the local check has them.
        _trimmed(rank, "\n".join([*route.warnings, rank.outcome.stdout]), rank.outcome.stderr)
        for rank, route in zip(seen, routes, strict=True)
    ]
    return m.Examined(trimmed, routes)


def _route(log: str) -> paths.Route:
    try:
        with open(log, errors="replace") as lines:
            return paths.route_in(lines)
    except OSError:
        return paths.Route()


def _trimmed(rank: Rank, stdout: str, stderr: str) -> Rank:
    streams = {"stdout": stdout[:_KEPT_CHARACTERS], "stderr": stderr[-_KEPT_CHARACTERS:]}
    return structs.replace(rank, outcome=structs.replace(rank.outcome, **streams))


async def _tell_agent(handover: Handover) -> m.Told:
    try:
        receipt = await in_thread(client.post, None, "/v1/collective", plain(handover))
    except client.ForbiddenError:
        return m.Told("only root may use the agent's socket")
    except UsageError as error:
        return m.Told(str(error))
    unsaved = "the agent has it, but cannot write its state, so a restart would lose it"
    return m.Told("" if receipt["saved"] else unsaved, receipt["lifted"])


def _say(reply: m.Message) -> None:
    sys.stdout.buffer.write(m.line_of(reply))
    sys.stdout.buffer.flush()
