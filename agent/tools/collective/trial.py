"""One trial: starting the ranks of its nodes, carrying their meetings, watching them and seeing them out."""

import asyncio
import time
from collections.abc import Callable, Mapping

from agent.tools.collective import messages as m
from agent.tools.collective.model import Trial
from agent.tools.collective.outcome import NodeRank, Seen
from agent.tools.collective.settings import Settings
from agent.tools.collective.steps import Step
from checks import Outcome
from checks.all_reduce.observation import Rank
from checks.ranks.running import POLL_SECONDS
from checks.ranks.watching import Watch

_ANSWER_SECONDS = 30.0  # for a node to examine its ranks, and again to stop them


class Running:
    """`steps` are those of the trial's nodes, each of which has `per_node` ranks."""

    def __init__(self, trial: Trial, steps: Mapping[str, Step], per_node: int, settings: Settings) -> None:
        self._trial, self._steps, self._settings = trial, steps, settings
        self._first = {node: position * per_node for position, node in enumerate(trial.nodes)}
        self._ranks = [
            NodeRank(first + local, "", Outcome("timeout"), node=node, local=local)
            for node, first in self._first.items()
            for local in range(per_node)
        ]
        self._arrived: dict[str, dict[str, str]] = {}
        self._meetings = 0
        self._began: set[str] = set()
        self._refused: dict[str, str] = {}

    async def run(self, long_run: float, on_stage: Callable[[str], None]) -> Seen:
        trial, steps = self._trial, self._steps
        for position, node in enumerate(trial.nodes):
            steps[node].heard()  # what is left of an earlier trial
            steps[node].send(
                m.Start(
                    trial.test, trial.path, position, len(trial.nodes), self._settings.message_mib, long_run
                )
            )
        watch, deadline = Watch(self._settings), time.monotonic() + self._settings.trial_seconds(long_run)
        while time.monotonic() < deadline and not (self._refused or any(s.lost for s in steps.values())):
            await asyncio.sleep(POLL_SECONDS)
            self._listen()
            if watch.look(self._ranks, self._meetings):
                on_stage(min(self._ranks, key=lambda rank: rank.position).stage)
            if watch.over:
                break
        # Ending one rank changes what the others do, so all are examined first.
        await asyncio.gather(*map(self._examine, trial.nodes))
        seen = Seen(trial, watch.attempt(self._ranks), self._refused)
        for node, step in steps.items():
            if step.lost and node not in seen.unstarted:
                how = seen.lost if step.has_ended else seen.silent
                (how if node in self._began and not step.broke else seen.unstarted)[node] = step.lost
        seen.attempt.oom_killed = any(await asyncio.gather(*map(self._stop, trial.nodes)))
        return seen

    def _listen(self) -> None:
        for node, step in self._steps.items():
            for reply in step.heard():
                match reply:
                    case m.Moved(ranks):
                        self._note(node, ranks)
                    case m.Arrived(notes):
                        self._arrived[node] = notes
                    case m.Refused(why):
                        self._refused[node] = why
        if len(self._arrived) == len(self._steps):
            answer = m.Answer({key: text for notes in self._arrived.values() for key, text in notes.items()})
            self._arrived, self._meetings = {}, self._meetings + 1
            for step in self._steps.values():
                step.send(answer)

    def _note(self, node: str, ranks: list[Rank]) -> None:
        self._began.add(node)
        for rank in ranks:
            ours = self._ranks[self._first[node] + rank.number]
            ours.gpu, ours.outcome = rank.gpu, rank.outcome

    async def _examine(self, node: str) -> None:
        if node in self._refused:
            return
        match await self._steps[node].ask(m.Examine(), m.Examined, _ANSWER_SECONDS):
            case m.Examined(ranks, routes):
                self._note(node, ranks)
                for local, route in enumerate(routes):
                    self._ranks[self._first[node] + local].route = route
            case m.Refused(why):
                self._refused[node] = why

    async def _stop(self, node: str) -> bool:
        """Whether the kernel killed a process there for memory."""
        reply = (
            None
            if node in self._refused
            else await self._steps[node].ask(m.Stop(), m.Stopped, _ANSWER_SECONDS)
        )
        if not isinstance(reply, m.Stopped):
            return False
        for local, seconds in enumerate(reply.outlived_kill):
            self._ranks[self._first[node] + local].outlived_kill = seconds
        return reply.oom_killed
