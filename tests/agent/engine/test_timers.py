from hypothesis import given
from hypothesis import strategies as st

from agent.engine.timers import next_due


@given(st.floats(0, 1e7), st.floats(0, 0.99))
def test_a_node_keeps_its_own_phase_and_never_waits_more_than_an_interval(now, phase):
    due = next_due(30, now, phase)
    assert now - 1e-6 < due <= now + 30 + 1e-6
    assert abs((due / 30 - phase + 0.5) % 1 - 0.5) < 1e-6
