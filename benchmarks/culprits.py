"""The search for bad nodes and switches among 288 simulated nodes. docs/collective-search.md has the figures."""

from collections import Counter

from benchmarks.figures import Figure
from tests.simulation import fabric as simulated


def in_288_nodes(runs=1000):
    """A quarter of the runs each have no fault, one bad node, three bad nodes and a bad leaf switch."""
    wrong, rounds = Counter(), {1: [], 3: [], "leaf": []}
    for seed in range(runs):
        if (case := (0, 1, 3, "leaf")[seed % 4]) == "leaf":
            fabric, leaf, below = simulated.with_bad_leaf(seed)
            bad, leaves = [], [leaf]
        else:
            fabric, bad = simulated.with_bad_nodes(seed, case)
            below, leaves = None, []
        found = fabric.run()
        switches = [switch.name for switch in found.switches]
        wrong["nodes"] += len(set(found.blamed) - set(bad))
        wrong["switches"] += len(set(switches) - set(leaves))
        wrong["not green"] += case == 0 and found.status != "pass"
        if missed := {*bad, *leaves} - {*found.blamed, *switches}:
            wrong["missed"] += len(missed)
        elif case:
            rounds[case].append(max(fabric.rounds_to_name(name, below) for name in [*bad, *leaves]))

    detail = f"{runs:,} runs"
    yield Figure("Simulated: healthy nodes blamed", wrong["nodes"], "", 0, detail=detail)
    yield Figure("Simulated: healthy switches blamed", wrong["switches"], "", 0, detail=detail)
    yield Figure("Simulated: bad nodes and switches missed", wrong["missed"], "", 0, detail=detail)
    yield Figure("Simulated: healthy runs not green", wrong["not green"], "", 0, detail=f"{runs // 4} runs")
    for case, what, must in ((1, "one bad node", 3), (3, "three bad nodes", 5), ("leaf", "a bad leaf", None)):
        mean = f"mean {sum(rounds[case]) / len(rounds[case]):.1f}"
        yield Figure(f"Simulated: most rounds to name {what}", max(rounds[case]), "", must, detail=mean)
