"""Giving each node's agent the run's word on it."""

import asyncio

from msgspec import structs

from agent import display
from agent.gates.verdicts import Handover, Verdict
from agent.tools.collective.model import Blame, Conclusion, Figure
from agent.tools.collective.nodes import Nodes


def handovers(conclusion: Conclusion, *, drain: bool) -> dict[str, Handover]:
    """By node. A pass lifts an earlier verdict with or without `drain`."""

    def test(of: Figure | Blame) -> str:
        return f"{of.test} on the path {of.path} with {conclusion.options.backend}"

    job = conclusion.run.job or ""
    found = {node: Handover(job) for node in conclusion.passed}
    figures = [
        (node, figure)
        for row in conclusion.rows
        for node in found.keys() & (set(row.nodes) - set(row.without))
        for figure in row.figures
    ]
    doubted = {(node, test(figure)) for node, figure in figures if figure.status != "pass"}
    for node, figure in figures:
        if (node, test(figure)) not in doubted:
            found[node].passed.add(test(figure))
    for blame in conclusion.blames if drain else ():
        found.setdefault(blame.node, Handover(job)).failed.append(Verdict(test(blame), blame.finding))
    return found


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
