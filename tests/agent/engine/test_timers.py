from hypothesis import given
from hypothesis import strategies as st

from agent.engine.timers import next_due, wait_for_turn


@given(st.floats(0, 1e7), st.floats(0, 0.99))
def test_a_node_keeps_its_own_phase_and_never_waits_more_than_an_interval(now, phase):
    due = next_due(30, now, phase)
    assert now - 1e-6 < due <= now + 30 + 1e-6
    assert abs((due / 30 - phase + 0.5) % 1 - 0.5) < 1e-6


def test_nodes_that_ran_an_active_check_together_spread_over_its_interval_and_then_keep_to_it():
    week, last, phases = 7 * 86400, 1.8e9, [n / 700 for n in range(700)]
    waits = [wait_for_turn(week, last, phase) for phase in phases]
    days = [int((wait - week / 10) // 86400) for wait in waits]
    assert all(99 <= days.count(day) <= 101 for day in range(7))
    for phase, wait in zip(phases, waits, strict=True):
        assert abs(wait_for_turn(week, last + wait + 70, phase) - (week - 70)) < 1e-3
