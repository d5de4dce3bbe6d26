"""Giving each node's agent the run's word on it."""

import asyncio

from msgspec import structs

from agent import display
from agent.gates.verdicts import Handover, Verdict
from agent.tools.collective.bandwidth import is_noisy
from agent.tools.collective.model import Blame, Conclusion, Figure, Options
from agent.tools.collective.nodes import Nodes
from checks import counted

_SPEED, _ROUGH_SPEED = ", judged for speed", ", roughly judged for speed"


def handovers(conclusion: Conclusion, *, drain: bool) -> dict[str, Handover]:
    """By node. A pass lifts an earlier verdict with or without `drain`, if it could have shown that fault."""
    options, job = conclusion.options, conclusion.run.job or ""
    speeds = [_ROUGH_SPEED] if is_noisy(options) else [_SPEED, _ROUGH_SPEED]

    def test(of: Figure | Blame, gpus: int, speed: str) -> str:
        on = f" on {counted(gpus, 'GPU')} a node" if gpus else ""
        return f"{of.test} on the path {of.path} with {options.backend}{on}{speed}"

    figures: dict[str, list[Figure]] = {node: [] for node in conclusion.passed}
    for row in conclusion.rows:
        for node in figures.keys() & (set(row.nodes) - set(row.without)):
            figures[node] += row.figures
    found = {node: Handover(job) for node in figures}
    for node, own in figures.items():
        doubted = {(figure.test, figure.path) for figure in own if figure.status != "pass"}
        found[node].passed.update(
            test(figure, gpus, speed)
            for figure in own
            if (figure.test, figure.path) not in doubted
            for gpus in range(len(conclusion.nodes[node].gpus) + 1)  # ranks take the first GPUs
            for speed in ["", *(speeds if _was_compared(figure, options) else ())]
        )
    for blame in conclusion.blames if drain else ():
        name = test(blame, len(conclusion.nodes[blame.node].gpus), speeds[0] if blame.how == "slow" else "")
        found.setdefault(blame.node, Handover(job)).failed.append(Verdict(name, blame.finding))
    return found


def _was_compared(figure: Figure, options: Options) -> bool:
    """With like groups, with a published figure, or among its own pairs."""
    return bool(figure.like_gbps or figure.published_gbps) or (figure.nodes > 2 and not options.beside_load)


async def hand_over(nodes: Nodes, conclusion: Conclusion, *, drain: bool) -> Conclusion:
    """The conclusion, with what came of it."""
    words = handovers(conclusion, drain=drain)
    replies = await asyncio.gather(*(nodes.tell(node, word) for node, word in words.items()))
    notes, steps = list(conclusion.notes), list(conclusion.next_steps)
    for (node, word), told in zip(words.items(), replies, strict=True):
        if word.failed and told.problem:
            notes.append(f"The verdict on {node} was NOT handed to its agent: {told.problem}")
            display.complain(notes[-1])
            reason = word.failed[0].finding.marker
            steps.append(f"{node}: scontrol update NodeName={node} State=DRAIN Reason='{reason}'")
        elif word.failed:
            notes.append(f"The agent of {node} has the verdict.")
            steps.append(f"{node}: After the repair, run there: healthctl clear collective --why TEXT")
        elif told.lifted:
            notes.append(f"This pass lifted the earlier verdict on {node}.")
    return structs.replace(conclusion, notes=notes, next_steps=steps)
