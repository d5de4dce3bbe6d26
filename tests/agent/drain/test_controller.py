"""Short scenes on simulated nodes. The simulation's referees judge the six rules in each of them too."""

import pytest
from msgspec import structs

from agent.drain import controller
from tests.simulation import events, troubles
from tests.simulation.fleet import Fleet
from tests.simulation.timeline import HOUR, MINUTE
from tests.simulation.troubles import HEAT, LOAD, PORT, STORAGE, SWITCH, WRONG_PORT, WRONG_SUMS, XID, broken

GRACE = 300  # of an error
RETURN = 30 + 120 + 5  # a check's interval, and undrain_after_seconds
BOOT = 210


@pytest.fixture
def fleet():
    return Fleet(8)


@pytest.fixture
def node(fleet):
    """The last in the guard's order."""
    return fleet.nodes[-1]


def one_node(**settings):
    fleet = Fleet(1, **settings)
    return fleet, fleet.nodes[0]


def begin(nodes, trouble, wait=0):
    for node in nodes:
        node.begin(trouble, at_once=True)
    node.fleet.run(wait + 1)


def end(nodes, trouble, wait=RETURN):
    for node in nodes:
        node.end(trouble)
    node.fleet.run(wait)


def out(fleet):
    return [number for number, node in enumerate(fleet.nodes) if node.record.is_out]


def takes_a_job(node, **how):
    before = node.started
    node.offer_job(**how)
    node.fleet.run(15)
    return node.started > before


def moves(node):
    return [line.split()[1].rstrip(":") for _, line in node.trace if line.startswith("we ")]


def validations(node):
    return [line.removeprefix("validate: ") for _, line in node.trace if line.startswith("validate: ")]


def reboot(node, **how):
    node.next_boot = {"seconds": 200}
    node.scontrol("reboot", **how)
    node.fleet.run(BOOT)


def drained_then_registered_invalid(**settings):
    fleet, node = one_node(resume_down=True, **settings)
    begin([node], XID)
    node.power_cycle(valid=False)
    fleet.run(HOUR)
    return fleet, node


def denial(node):
    return next((objection.finding.marker for objection in node.agent.gate().denials), None)


# The moves.


def test_a_fault_drains_once_and_a_new_one_renews_the_reason(fleet, node):
    assert takes_a_job(node)
    begin([node], PORT, HOUR)
    assert (moves(node), node.record.reason) == (["drain"], f"hc: {PORT.finding}")
    begin([node], HEAT)
    end([node], PORT, 31)
    assert node.record.reason == f"hc: {HEAT.finding}"


def test_a_node_returns_when_its_gate_has_been_open_long_enough(fleet, node):
    begin([node], PORT, MINUTE)
    node.end(PORT)
    node.agent.probe()
    fleet.run(119)
    assert out(fleet)
    fleet.run(2)
    assert (out(fleet), moves(node), validations(node)) == ([], ["drain", "undrain"], [])


@pytest.mark.parametrize("how", ["drain", "down"])
@pytest.mark.parametrize("reason", ["fan 3", "NHC: check_fs_mount", "Not responding"])
def test_someone_elses_reason_is_left_alone_and_reported(how, reason):
    _, node = one_node(resume_down=True)
    node.scontrol(how, reason)
    begin([node], PORT, MINUTE)
    end([node], PORT, HOUR)
    assert (moves(node), node.record.reason, node.agent.standing.obstacle) == ([], reason, "foreign")


@pytest.mark.parametrize("allowed", [False, True])
def test_a_reboot_is_asked_for_if_allowed_once_idle_and_only_once(allowed):
    fleet, node = one_node(reboot=allowed)
    node.next_boot = {"seconds": 200}
    assert takes_a_job(node)
    begin([node], XID, 10 * MINUTE)
    assert moves(node) == ["drain"]
    node.end_job()
    fleet.run(BOOT + RETURN)
    assert moves(node) == (["drain", "reboot", "undrain"] if allowed else ["drain"])
    begin([node], XID, HOUR)
    assert moves(node).count("reboot") == allowed


def test_a_node_that_is_resumed_with_its_fault_is_drained_again(fleet, node):
    begin([node], PORT, HOUR)
    node.scontrol("resume")
    fleet.run(76)
    assert moves(node) == ["drain", "drain"]


def test_a_restart_of_the_agent_drains_nothing_and_returns_nothing(fleet, node):
    begin([node], PORT)
    for each in (fleet.nodes[0], node):
        fleet.timeline.start(each.crash(10))
    fleet.run(HOUR)
    assert (moves(fleet.nodes[0]), moves(node)) == ([], ["drain"])


# The fleet guard.


def test_nodes_that_break_together_settle_at_the_limit_and_all_return(fleet, node):
    begin(fleet.nodes, broken("licence"), GRACE + 5)
    assert out(fleet) == [0, 1, 2]
    assert takes_a_job(node)
    end(fleet.nodes, broken("licence"))
    assert out(fleet) == []


@pytest.mark.parametrize("mood", ["slow", "frozen", "dead"])
def test_the_guard_keeps_counting_until_a_count_succeeds(fleet, mood):
    begin(fleet.nodes, broken("licence"), GRACE - 0.4)
    assert len(out(fleet)) == 8
    fleet.upset_slurm(mood, 40)
    fleet.run(40 + 80)
    assert out(fleet) == [0, 1, 2]


def test_a_guarded_timeout_covers_the_same_checks_stale_result(fleet, node):
    begin(fleet.nodes, broken("licence"), GRACE + 5)
    node.end(broken("licence"))
    begin([node], broken("licence", troubles.STALE))
    assert takes_a_job(node)
    assert out(fleet) == [0, 1, 2]


def test_one_checks_breakage_does_not_excuse_another(fleet, node):
    begin(fleet.nodes[:3], broken("licence"), GRACE + 5)
    begin([node], broken("vast"), GRACE + MINUTE)
    assert out(fleet) == [0, 1, 2, 7]


def test_the_guard_does_not_return_a_node_whose_check_broke_after_a_real_fault(fleet, node):
    begin([node], troubles.POWER_SUPPLY)
    begin(fleet.nodes, broken("licence"), HOUR)
    assert out(fleet) == [0, 1, 2, 7]
    assert node.record.reason == f"hc: {troubles.POWER_SUPPLY.finding}"


def test_the_guard_counts_among_the_nodes_of_the_partition():
    fleet = Fleet(32, 200)
    begin(fleet.nodes[:32], broken("gpu"), GRACE + 20)
    assert len(out(fleet)) == 8


def test_a_mistake_in_a_new_config_takes_only_the_guards_share(fleet, node):
    begin(fleet.nodes, WRONG_PORT, 20)
    assert out(fleet) == [0, 1, 2]
    begin([node], PORT, 5)
    assert out(fleet) == [0, 1, 2, 7], "a later fault of that check is the node's own"


def test_peers_that_returned_with_our_reason_do_not_trip_the_guard(fleet, node):
    for peer in fleet.nodes[:3]:
        peer.record.drain("hc: CHECK_ERROR[CRASHED]: died")
        peer.record.undrain()
        assert peer.record.reason
    begin([node], broken("licence"), GRACE + MINUTE)
    assert out(fleet) == [7]


def test_storage_has_its_grace_and_then_may_close_every_node(fleet):
    begin(fleet.nodes, STORAGE, 20)
    end(fleet.nodes, STORAGE)
    assert not any(map(moves, fleet.nodes))
    begin(fleet.nodes, STORAGE, HOUR)
    assert len(out(fleet)) == 8
    end(fleet.nodes, STORAGE)
    assert out(fleet) == []


# History.


def come_and_go(nodes, trouble, times=3):
    for _ in range(times):
        begin(nodes, trouble, 5 * MINUTE)
        end(nodes, trouble)


def test_a_part_that_fails_three_times_keeps_the_node_out_until_it_is_cleared(fleet, node):
    come_and_go([node], PORT)
    fleet.run(HOUR)
    assert node.record.reason.startswith("hc: REPEAT_OFFENDER[DRAINS]")
    node.clear()
    fleet.run(RETURN)
    assert out(fleet) == []


@pytest.mark.parametrize("late", [troubles.LATE_LINK, troubles.LATE_DRIVER])
def test_a_part_that_is_late_at_three_boots_is_no_offence(late):
    fleet, node = one_node(return_to_service=2)
    for _ in range(3):
        node.power_cycle(late=[late], late_seconds=20)
        fleet.run(BOOT + 20 + RETURN)
    assert (moves(node), out(fleet)) == (["drain", "undrain"] * 3, [])


@pytest.mark.parametrize("size", [8, 300])
def test_three_outages_of_a_switch_are_no_offence(size):
    fleet = Fleet(size)
    come_and_go(fleet.nodes[2:4], SWITCH)
    assert out(fleet) == []


def test_a_shared_fault_is_no_offence_of_a_node_that_is_drained_for_it_late(fleet, node):
    node.scontrol("drain", "fan 3")
    begin(fleet.nodes, SWITCH, 10 * MINUTE)
    node.scontrol("resume")
    fleet.run(3 * MINUTE)
    assert (moves(node), node.agent.standing.drains) == (["drain"], ())


def test_a_shared_fault_is_no_offence_of_a_node_that_is_still_out_for_the_same_reason(fleet, node):
    node.power_cycle(late=[SWITCH], late_seconds=5 * MINUTE)
    fleet.run(BOOT + MINUTE)
    node.scontrol("power_down_asap")  # so that it stays out
    fleet.run(HOUR)
    begin(fleet.nodes, SWITCH, 3 * MINUTE)
    assert (moves(node), node.agent.standing.drains) == (["drain"], ())


def test_the_guard_returns_its_nodes_though_another_check_is_in_grace(fleet):
    begin(fleet.nodes, broken("licence"), GRACE - MINUTE)
    begin(fleet.nodes, broken("vast"), 2 * MINUTE)
    assert out(fleet) == [0, 1, 2]


def test_a_fault_of_a_node_that_is_out_for_something_else_is_not_counted_as_a_drain(fleet, node):
    begin([node], troubles.POWER_SUPPLY)
    node.scontrol("power_down_asap")
    begin([node], SWITCH, 5 * MINUTE)
    assert node.agent.standing.drains == ()


def test_a_mistake_in_a_config_is_no_offence_of_a_node_whose_gate_was_closed(fleet, node):
    begin([node], STORAGE, 2 * MINUTE)
    begin([node], WRONG_PORT, 5 * MINUTE)
    assert (node.record.reason, node.agent.standing.drains) == (f"hc: {WRONG_PORT.finding}", ())


# What a node owes.


def test_a_reboot_with_nextstate_resume_takes_no_job_before_validate(fleet, node):
    begin([node], XID)
    reboot(node, asap=True, resume=True)
    assert not takes_a_job(node)
    fleet.run(MINUTE)
    assert validations(node) == ["admit"]
    assert takes_a_job(node)


def test_a_gpu_that_gives_wrong_sums_after_its_reboot_stays_out(fleet, node):
    begin([node], XID)
    begin([node], WRONG_SUMS)
    reboot(node, asap=True, resume=True)
    fleet.run(HOUR)
    assert (out(fleet), node.record.reason) == ([7], f"hc: {WRONG_SUMS.finding}")


def test_a_node_that_is_resumed_while_it_owes_validate_is_taken_out_again(fleet, node):
    assert takes_a_job(node)
    begin([node], XID)
    node.clear("xid")
    fleet.run(HOUR)
    assert node.agent.standing.obstacle == "validate"
    node.scontrol("resume")
    fleet.run(76)
    assert node.record.reason.startswith("hc: VALIDATION[OWED]")
    node.end_job()
    fleet.run(65)
    assert (out(fleet), node.bounced) == ([], 0)


@pytest.mark.parametrize(("check", "owes"), [(None, False), (LOAD, False), ("xid", True)])
def test_which_clear_forgives_a_validate(fleet, node, check, owes):
    assert takes_a_job(node)
    begin([node], XID)
    node.clear("xid")
    node.clear(check)
    fleet.run(RETURN)
    assert node.record.is_out == owes


def test_a_silence_returns_a_node_with_its_fault(fleet, node):
    begin([node], XID)
    node.silence("xid")
    fleet.run(RETURN)
    assert takes_a_job(node)


def test_a_pause_ends_with_validate(fleet, node):
    fleet.timeline.start(node.pause(HOUR))
    fleet.run(HOUR + MINUTE + RETURN)
    assert (moves(node), validations(node)) == (["drain", "undrain"], ["admit"])


def test_a_shared_node_returns_after_an_overheat_without_emptying(fleet, node):
    assert takes_a_job(node)
    come_and_go([node], HEAT, 1)
    assert (out(fleet), validations(node)) == ([], [])


def test_a_fault_that_only_the_fallback_saw_still_owes_validate(fleet, node):
    fleet.timeline.start(node.crash(MINUTE))
    begin([node], XID)
    assert not takes_a_job(node)
    end([node], XID, MINUTE + RETURN)
    assert (out(fleet), validations(node)) == ([], ["admit"])


# Slurm's ways.


def test_a_reason_that_slurm_kept_does_not_stop_a_drain(fleet, node):
    node.scontrol("drain", "fan 3")
    node.scontrol("resume")
    assert node.record.reason == "fan 3"
    begin([node], PORT)
    assert out(fleet) == [7]


@pytest.mark.parametrize("returned_by", ["the agent", "an administrator"])
def test_slurms_own_drain_is_not_lifted_though_it_kept_a_reason_of_ours(fleet, node, returned_by):
    assert takes_a_job(node)
    begin([node], PORT)
    end([node], PORT, RETURN if returned_by == "the agent" else 31)
    if out(fleet):
        node.scontrol("resume")
        fleet.run(RETURN)
    node.end_job("Epilog")
    fleet.run(2 * HOUR)
    assert (out(fleet), node.agent.standing.obstacle) == ([7], "foreign")


@pytest.mark.parametrize("version", ["22.05", "24.11"])
def test_an_invalid_registration_keeps_the_episode_and_its_validate(version):
    fleet, node = drained_then_registered_invalid(version=version)
    assert node.agent.standing.obstacle == "registration"
    node.power_cycle()
    fleet.run(HOUR)
    assert (out(fleet), validations(node)) == ([], ["admit"])


@pytest.mark.parametrize(("version", "seconds"), [("22.05", 200), ("24.11", 600)])
@pytest.mark.parametrize("resume_down", [False, True])
def test_a_node_that_is_down_after_a_power_cycle_returns_or_says_why(version, seconds, resume_down):
    fleet, node = one_node(version=version, resume_down=resume_down)
    begin([node], XID)
    node.power_cycle(seconds=seconds)
    fleet.run(HOUR)
    assert (out(fleet), node.agent.standing.obstacle) == (([], "") if resume_down else ([0], "down"))


@pytest.mark.parametrize(("method", "obstacle"), [("power_down_asap", "power"), ("reboot", "reboot")])
def test_a_request_that_waits_for_a_job_keeps_our_drain(fleet, node, method, obstacle):
    assert takes_a_job(node)
    begin([node], PORT)
    node.scontrol(method)
    end([node], PORT, HOUR)
    assert (moves(node), node.agent.standing.obstacle) == (["drain"], obstacle)


def test_our_drain_is_lifted_when_the_node_only_observes(fleet, node):
    begin([node], XID, MINUTE)
    node.agent.enforce = False
    node.agent.changed()
    fleet.run(1)
    assert out(fleet) == []


def test_a_prolog_error_after_the_fallback_is_lifted(fleet, node):
    fleet.timeline.start(node.crash(10 * MINUTE))
    begin([node], PORT)
    assert not takes_a_job(node, scontrol_works=False)
    assert node.record.reason == "Prolog error"
    end([node], PORT, 10 * MINUTE + RETURN)
    assert out(fleet) == []


def test_our_prolog_error_is_lifted_though_a_reboot_added_to_it(fleet, node):
    node.next_boot = {"seconds": 200}
    assert takes_a_job(node)
    node.scontrol("reboot")
    begin([node], PORT)
    assert not takes_a_job(node)
    end([node], PORT, HOUR)
    node.end_job()
    assert node.record.reason == "Prolog error : reboot issued"
    fleet.run(BOOT + RETURN)
    assert out(fleet) == []


def test_an_invalid_registrations_reason_stays_ours_through_a_slow_reboot():
    fleet, node = drained_then_registered_invalid()
    node.power_cycle(seconds=20 * MINUTE)
    fleet.run(HOUR)
    assert out(fleet) == []


def test_an_invalid_registrations_reason_stays_ours_when_slurm_adds_to_it():
    fleet, node = drained_then_registered_invalid()
    node.next_boot = {"seconds": 200}
    node.scontrol("reboot")
    fleet.upset_slurm("dead", 10 * MINUTE)  # so that the agent first reads the node after it has registered
    fleet.run(HOUR)
    assert out(fleet) == []


def test_an_administrators_reason_on_a_node_with_an_invalid_registration_is_not_ours():
    fleet, node = drained_then_registered_invalid()
    node.scontrol("down", "fan 3")
    fleet.run(HOUR)
    node.power_cycle()
    fleet.run(HOUR)
    assert (out(fleet), node.record.reason, node.agent.standing.obstacle) == ([0], "fan 3", "foreign")


def test_a_node_is_not_returned_under_a_prolog_that_is_about_to_fail():
    fleet, node = one_node(undrain_after_seconds=0)
    node.wake(HOUR)
    node.record.start_job()
    begin([node], PORT)
    node.agent.ask_prolog()
    node.end(PORT)
    node.agent.probe()
    fleet.run(5)
    node.record.end_job("Prolog")
    fleet.run(MINUTE)
    assert out(fleet) == []


def test_a_fault_owes_validate_though_a_storm_voids_every_result(fleet, node):
    state, now = node.agent.standing, node.agent.now()

    def step_in_a_storm():
        node.agent.probe()
        seen = node.agent._observe(None, now)
        checks = {name: structs.replace(check, void=True) for name, check in seen.checks.items()}
        return controller.step(state, structs.replace(seen, checks=checks), now)[0]

    node.begin(XID, at_once=True)
    state = step_in_a_storm()
    assert state.faults
    node.end(XID)
    assert step_in_a_storm().owes_validate


def test_another_scripts_prolog_error_is_not_lifted(fleet, node):
    node.wake(2 * HOUR)
    node.record.start_job()
    node.record.end_job("Prolog")
    node.owner = "them"
    fleet.run(2 * HOUR)
    assert (out(fleet), node.agent.standing.obstacle) == ([7], "foreign")


# Load.


def commands_in(fleet, seconds):
    before = fleet.slurm.commands.total()
    fleet.run(seconds)
    return fleet.slurm.commands.total() - before


def test_a_steady_node_asks_about_once_an_hour():
    fleet, node = one_node()
    node.wake(100 * HOUR)
    assert 90 <= commands_in(fleet, 100 * HOUR) <= 110


def test_a_blip_within_its_grace_asks_nothing():
    fleet, node = one_node()
    fleet.timeline.start(events.lasting(node, STORAGE, 29))
    assert commands_in(fleet, 10 * MINUTE) == 0


def test_a_healthy_node_does_not_press_a_controller_that_is_away():
    fleet, node = one_node()
    fleet.upset_slurm("dead", 3 * HOUR)
    fleet.run(2 * HOUR)
    assert commands_in(fleet, HOUR - 1) <= 16
    begin([node], PORT, 76)
    assert out(fleet) == [0], "a fault shortens the wait"


def test_a_new_slurm_table_is_acted_on_at_once():
    fleet, node = one_node()
    begin([node], XID)
    node.power_cycle(seconds=600)
    fleet.run(HOUR)
    node.stir("a reload")
    fleet.table = structs.replace(fleet.table, resume_down=True)
    node.agent.changed()
    fleet.run(1)
    assert out(fleet) == []
