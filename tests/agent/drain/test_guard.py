import math

from hypothesis import given
from hypothesis import strategies as st

from agent.config.schema import SlurmTable
from agent.drain import guard
from agent.state.standing import NodeState

OUT, IN = frozenset(["DRAIN"]), frozenset(["IDLE"])
KEY = ("licence", "CHECK_ERROR")
OURS = "hc: CHECK_ERROR[TIMEOUT]: check licence: late"


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 40))
def test_of_nodes_that_drained_together_exactly_the_limit_stay_drained(times, others):
    drained = {f"n{n}": NodeState(OUT, OURS, at) for n, at in enumerate(times)}
    fleet = drained | {f"h{n}": NodeState(OUT, "hc: X[B]: other") for n in range(others)}
    limit = max(3, math.ceil(len(fleet) / 4))
    assert sum(not guard.trips(SlurmTable(), fleet, name, KEY) for name in drained) == min(
        limit, len(drained)
    )
    assert guard.trips(SlurmTable(), fleet, "latecomer", KEY) == (len(drained) >= limit)


def trips_beside(flags, reason):
    return guard.trips(SlurmTable(), {f"n{n}": NodeState(flags, reason, 1) for n in range(3)}, "me", KEY)


def test_only_nodes_that_are_out_for_the_same_check_count():
    assert trips_beside(OUT, "hc: CHECK_ERROR[CRASHED]: check licence: died")
    assert not trips_beside(OUT, "hc: CHECK_ERROR[TIMEOUT]: check scratch: late")
    assert not trips_beside(IN, OURS)


def test_nodes_on_the_first_release_count_though_they_name_no_check():
    assert trips_beside(OUT, "hc: CHECK_ERROR[TIMEOUT]: licence gave no result in 12.0 s")


@given(st.integers(257, 700), st.sampled_from([0.1, 0.25, 0.5]))
def test_the_cells_of_a_large_group_keep_to_the_share_with_few_readings(size, share):
    table, group = SlurmTable(max_drained_fraction=share), [f"n{n:03}" for n in range(size)]
    fleet, stay = {name: NodeState(OUT, OURS, 1) for name in group}, 0
    for name in group:
        cell = guard.sample(table, group, name, neighbours=False)
        assert len(cell) <= 36
        stay += not guard.trips(table, {n: fleet[n] for n in [name, *cell]}, name, KEY, sampled=True)
    assert 0.7 * share * size <= stay <= share * size
