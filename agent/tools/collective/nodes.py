"""Our steps on all of a job's nodes, kept from one trial to the next."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence

from msgspec import structs

from agent import __version__
from agent.gates.verdicts import Handover
from agent.tools.collective import messages as m
from agent.tools.collective.model import NodeFacts, Trial
from agent.tools.collective.node_side import FACTS_SECONDS
from agent.tools.collective.outcome import Seen
from agent.tools.collective.settings import Settings
from agent.tools.collective.steps import Srun, Step, allow_many_steps
from agent.tools.collective.trial import Running
from checks import counted
from checks.ranks.observation import Attempt

_LAUNCH_GAP_SECONDS = 0.02  # slurmctld makes one step at a time
_TELLING_SECONDS = 30.0


class Nodes:
    def __init__(self, srun: Srun, settings: Settings, *, beside_load: bool) -> None:
        self._srun, self.settings, self._beside_load = srun, settings, beside_load
        self._steps: dict[str, Step] = {}
        self._ready: dict[str, m.Ready] = {}
        self._launching = asyncio.Lock()
        self._per_node = 0
        self._down: dict[str, dict[int, str]] = {}
        allow_many_steps()

    async def gather_facts(self, nodes: Sequence[str]) -> dict[str, NodeFacts]:
        answers = await asyncio.gather(*(self._start(node, first=True) for node in nodes))
        self._ready = dict(zip(nodes, answers, strict=True))
        counts = Counter(ready.ranks for ready in answers if not ready.facts.error)
        self._per_node = max(counts, key=lambda count: (counts[count], count), default=0)
        # A rail that most nodes lack was never cabled.
        lacking = Counter(rail for ready in answers for rail in ready.down)
        self._down = {
            node: {rail: nic for rail, nic in ready.down.items() if 2 * lacking[rail] <= len(nodes)}
            for node, ready in self._ready.items()
        }
        return {node: structs.replace(r.facts, error=self._unfit(r)) for node, r in self._ready.items()}

    async def run(self, trial: Trial, long_run: float, on_stage: Callable[[str], None]) -> Seen:
        problems = await asyncio.gather(*map(self._revive, trial.nodes))
        if unstarted := {node: why for node, why in zip(trial.nodes, problems, strict=True) if why}:
            return Seen(trial, Attempt([]), unstarted)
        steps = {node: self._steps[node] for node in trial.nodes}
        seen = await Running(trial, steps, self._per_node, self.settings).run(long_run, on_stage)
        seen.down, seen.has_nics = self._down, all(self._ready[node].facts.nics for node in trial.nodes)
        return seen

    async def tell(self, node: str, handover: Handover) -> m.Told:
        """Give a verdict to the node's agent."""
        await self._revive(node)  # a node whose GPUs cannot be used can still be told
        if not (step := self._steps.get(node)):
            return m.Told("no step could start there")
        reply = await step.ask(m.Tell(handover), m.Told, _TELLING_SECONDS)
        return reply if isinstance(reply, m.Told) else m.Told(step.lost or "the node refused")

    async def close(self) -> None:
        await asyncio.gather(*(step.end() for step in self._steps.values()))

    def _unfit(self, ready: m.Ready) -> str:
        if ready.facts.error or ready.ranks == self._per_node:
            return ready.facts.error
        return f"it has {counted(ready.ranks, 'GPU')} to use, and most nodes have {self._per_node}"

    async def _revive(self, node: str) -> str:
        """Start a lost step again. Gives why the node cannot run ranks."""
        step = self._steps.get(node)
        if step and step.lost:
            await step.end()
        if not step or step.lost:
            self._ready[node] = await self._start(node, first=False)
        return self._unfit(self._ready[node])

    async def _start(self, node: str, *, first: bool) -> m.Ready:
        try:
            async with self._launching:
                step = self._steps[node] = Step(await self._srun.start(node))
                await asyncio.sleep(_LAUNCH_GAP_SECONDS)
        except OSError as error:
            return m.Ready(NodeFacts(error=f"srun could not be started: {error.strerror}"))
        waits = self._beside_load and first
        seconds = FACTS_SECONDS + self.settings.startup_timeout_seconds * (2 if waits else 1)
        reply = await step.ask(
            m.Hello(__version__, self.settings, self._beside_load, waits), m.Ready, seconds
        )
        return reply if isinstance(reply, m.Ready) else m.Ready(NodeFacts(error=step.lost))
