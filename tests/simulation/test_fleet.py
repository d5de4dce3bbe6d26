"""Small fleets in which everything goes wrong often, and proof that the referees notice a faulty controller."""

import os

import pytest
from msgspec import structs

from agent.drain import controller, debts, guard, plan
from agent.drain.messages import CallFailed
from agent.gates import policy
from agent.state.standing import NodeState
from tests.simulation import events, troubles
from tests.simulation.fleet import Fleet
from tests.simulation.rules import TO_RETURN_SECONDS, BrokenRuleError
from tests.simulation.timeline import HOUR, MINUTE

SEEDS = range(int(os.environ.get("HEALTHCTL_SEEDS", "4")))
EVERYTHING = dict.fromkeys([*events.ON_A_NODE, *events.ON_THE_FLEET], 8) | {events.hardware_fault: 30}


def troubled_fleet(seed, rates, size=8):
    """`rates` are events a day in the whole fleet. The seed chooses the site's Slurm and settings too."""
    fleet = Fleet(
        size,
        seed=seed,
        churn=True,
        version=["24.11", "22.05", "26.05"][seed % 3],
        return_to_service=2 * (seed % 4 == 3),
        resume_down=seed % 2 == 1,
        reboot=seed % 5 == 2,
    )
    for event, per_day in rates.items():
        fleet.timeline.start(events.at_random(fleet, event, per_day))
    fleet.timeline.start(events.operator(fleet))
    return fleet


@pytest.mark.parametrize("seed", SEEDS)
def test_the_rules_hold_whatever_happens(seed):
    fleet = troubled_fleet(seed, EVERYTHING)
    fleet.run(5 * HOUR)
    assert fleet.tally["drains for a fault, a pause or a validate"]
    assert sum(node.started for node in fleet.nodes)


def test_a_seed_gives_the_same_run_each_time():
    def traces():
        fleet = troubled_fleet(1, EVERYTHING)
        fleet.run(HOUR)
        return [list(node.trace) for node in fleet.nodes]

    first = traces()
    assert any(first)
    assert traces() == first


def test_a_group_too_large_to_list_keeps_to_its_share_beside_one_that_is_listed():
    fleet = Fleet(264, 12)
    error = troubles.broken("licence")
    fleet.timeline.start(events.everywhere(fleet, lambda _: error, 8 * MINUTE, at_once=True))
    fleet.run(5 * MINUTE + 5)
    assert all(node.record.is_out for node in fleet.nodes[:264]), "in the same instant, all count zero"
    fleet.run(MINUTE)
    assert [sum(fleet.by_name[name].record.is_out for name in group) for group in fleet.groups] == [66, 3]
    fleet.run(TO_RETURN_SECONDS)
    assert not fleet.awake


def the_prolog_ignores_a_validate_that_is_owed(patch):
    real = policy.with_standing
    patch.setattr(policy, "with_standing", lambda *given, **how: real(*given, **how | {"debts": False}))
    return 1, {events.xid: 60}


def the_guard_returns_a_node_whose_check_broke_after_a_real_fault(patch):
    def fail_then_break(fleet, node):
        node.begin(troubles.POWER_SUPPLY)
        yield MINUTE
        yield from events.everywhere(fleet, lambda _: troubles.broken("licence"), HOUR)

    real = debts.is_excusable
    patch.setattr(debts, "is_excusable", lambda *given: given[2].finding.status == "error" or real(*given))
    return 1, {fail_then_break: 10}


def a_reason_that_slurm_kept_is_taken_for_a_drain(patch):
    real = NodeState.is_out.fget
    patch.setattr(NodeState, "is_out", property(lambda node: bool(node.reason.strip()) or real(node)))
    return 1, {events.hardware_fault: 60, events.administrators_drain: 200, events.administrators_resume: 200}


def a_node_that_is_down_does_not_say_so(patch):
    real = plan.Plan
    patch.setattr(plan, "Plan", lambda move, why, obstacle="": real(move, why))
    return 2, {events.hardware_fault: 60, events.reboot: 60}


def a_slow_answer_ends_the_guards_counting(patch):
    real = controller._take_news

    def forgetful(state, seen, now):
        if isinstance(seen.news, CallFailed):
            state.counts = tuple(
                structs.replace(count, next_after=None, out_since=now) for count in state.counts
            )
        return real(state, seen, now)

    def break_and_freeze(fleet, _):
        fleet.timeline.start(events.bad_config(fleet, HOUR))
        yield 1.2
        fleet.upset_slurm("frozen", 20)

    patch.setattr(controller, "_take_news", forgetful)
    return 3, {break_and_freeze: 50}


def a_mistake_in_a_config_is_taken_for_hardware(patch):
    patch.setattr(debts, "note_configs", lambda state, seen: None)
    return 3, {events.bad_config: 50}


def a_link_that_is_late_at_a_boot_counts(patch):
    patch.setattr(debts, "note_boot", lambda state: None)
    return 4, {events.reboot: 100}


def a_power_request_is_not_seen(patch):
    patch.setattr(plan, "_POWER_REQUESTS", ())
    return 5, {events.storage_outage: 30, events.power_request: 200}


def every_group_is_listed(patch):
    patch.setattr(guard, "sample", lambda *given, **how: None)
    return 6, {events.hardware_fault: 60}, 300


@pytest.mark.parametrize(
    "put_back",
    [
        the_prolog_ignores_a_validate_that_is_owed,
        the_guard_returns_a_node_whose_check_broke_after_a_real_fault,
        a_reason_that_slurm_kept_is_taken_for_a_drain,
        a_node_that_is_down_does_not_say_so,
        a_slow_answer_ends_the_guards_counting,
        a_mistake_in_a_config_is_taken_for_hardware,
        a_link_that_is_late_at_a_boot_counts,
        a_power_request_is_not_seen,
        every_group_is_listed,
    ],
)
def test_a_fault_that_is_put_back_breaks_its_rule(monkeypatch, put_back):
    rule, *how = put_back(monkeypatch)

    def run_seeds():
        for seed in range(20):
            troubled_fleet(seed, *how).run(4 * HOUR)

    with pytest.raises(BrokenRuleError, match=rf"^rule {rule}, seed \d+, .*\n +\d+\.\d  \w"):
        run_seeds()
