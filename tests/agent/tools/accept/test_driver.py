import os
import random
from collections import Counter

import pytest

from agent.errors import SlurmError, UsageError
from agent.reasons import LOST
from agent.tools.accept import driver, tracking
from checks.storage_bench import SLOW_READ
from tests.agent.tools.accept.pretend import NO_WORKLOAD, NODES, Cluster, KilledError, leave

ALL = "".join(NODES)
EVERY_JOB = [
    *(("nodes", "burnin", node) for node in NODES),
    ("racks", "collective", ALL),
    ("racks", "nvloom", "n1n2n3"),
    ("racks", "nvloom", "n4n5n6"),
    ("pods", "collective", ALL),
    ("soak", "soak", ALL),
    ("workloads", "training", "n1n2n3"),
    ("workloads", "training", "n4n5n6"),
]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_LONGEST_PAUSE", 0)
    monkeypatch.setattr(tracking, "_NODES_SECONDS", 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    return Cluster(tmp_path)


def soaks(cluster):
    return [
        (len(e.job.group.nodes), e.job.seconds)
        for e in cluster.entries.values()
        if e.job.test.phase == "soak"
    ]


def test_sound_nodes_go_through_every_phase_in_order_and_a_second_run_submits_nothing(cluster):
    assert (cluster.accept(), cluster.ran) == ({}, EVERY_JOB)
    assert (cluster.accept(), len(cluster.entries)) == ({}, len(EVERY_JOB))


@pytest.mark.parametrize("phase", ["nodes", "racks", "pods", "soak", "workloads"])
def test_a_node_that_fails_is_left_out_from_then_on_and_the_rest_go_on(cluster, phase):
    cluster.faults[phase] = "n5"
    assert cluster.accept() == {"n5": "STOPPED"}
    last = [job for job in cluster.ran if "n5" in job[2]][-1]
    assert (last[0], cluster.ran[-1]) == (phase, ("workloads", "training", "n4n6"))
    before = len(cluster.ran)
    assert (cluster.accept(retry=True), len(cluster.ran)) == ({"n5": "STOPPED"}, before)


@pytest.mark.parametrize(
    ("before", "after"), [(None, "acceptance"), ("hc: XID", "acceptance"), ("fan", "fan")]
)
def test_drain_takes_out_the_node_at_fault_and_keeps_an_operators_reason(cluster, before, after):
    def meanwhile(job, folder):
        if before and job.test.phase == "soak":
            cluster.drained.setdefault("n5", before)

    cluster.faults["soak"], cluster.script = "n5", meanwhile
    assert cluster.accept(drain=True) == {"n5": "STOPPED"}
    assert {node: reason.split()[0] for node, reason in cluster.drained.items()} == {"n5": after}


def test_a_repaired_node_goes_through_again_with_its_partners_and_an_interrupted_rerun_resumes(cluster):
    cluster.faults["soak"] = "n5"
    cluster.accept()
    assert soaks(cluster) == [(6, 100), (5, 70)]
    cluster.faults, cluster.ran = {}, []

    def kill_once(name):
        if len(cluster.ran) == 3:
            cluster.around_call = lambda name: None
            raise KilledError

    cluster.around_call = kill_once
    with pytest.raises(KilledError):
        cluster.accept(rerun=["n5"])
    assert cluster.accept(rerun=["n5"]) == {}
    assert [job[2] for job in cluster.ran] == ["n5", "n4n5n6", "n4n5n6", ALL, ALL, "n4n5n6"]
    assert soaks(cluster)[-1] == (6, 100)


@pytest.mark.parametrize("phase", ["pods", "soak"])
def test_a_failure_that_names_no_node_holds_all_until_a_retry(cluster, phase):
    cluster.faults[phase] = "group"
    assert cluster.accept() == dict.fromkeys(NODES, "STOPPED")
    assert {note.status for [note] in cluster.acceptance.notes.values()} == {"error"}
    cluster.faults = {}
    assert (cluster.accept(), cluster.ran[-1][0]) == (dict.fromkeys(NODES, "STOPPED"), phase)
    assert cluster.accept(retry=True) == {}
    assert Counter(cluster.ran) - Counter(EVERY_JOB) == {cluster.ran[9 if phase == "pods" else 10]: 1}


@pytest.mark.parametrize("seed", range(4))
def test_whenever_it_is_killed_or_slurm_times_out_no_job_is_submitted_twice(cluster, seed):
    chance = random.Random(seed)

    def interfere(name):
        if chance.random() < (0.3 if name.endswith("done") else 0.08):
            raise chance.choice([KilledError(), SlurmError("no answer")])

    cluster.around_call = interfere
    for _ in range(200):
        try:
            notes = cluster.accept()
            break
        except (KilledError, SlurmError):
            continue
    assert (notes, sorted(cluster.ran), len(cluster.entries)) == ({}, sorted(EVERY_JOB), len(EVERY_JOB))


def test_a_request_that_slurm_takes_up_long_after_it_timed_out_is_cancelled_and_never_runs(cluster):
    submit, late = cluster.submit, []

    async def slowly(*arguments):
        if not late:
            late.append(arguments)
            raise SlurmError("sbatch gave no answer")
        if len(cluster.entries) == 8:
            await submit(*late[0])
        return await submit(*arguments)

    cluster.submit = slowly
    assert (cluster.accept(), cluster.ran, cluster.entries["9"].state) == ({}, EVERY_JOB, "CANCELLED")


def test_a_drained_a_queued_and_a_lost_node_are_told_apart_and_hold_up_no_other(cluster):
    def lose_n3(job, folder):
        if job.group.nodes == ["n3"]:
            (folder / "log").write_text("sudo: a password is required\n")
            return "FAILED"
        return None

    cluster.drained, cluster.busy, cluster.script = {"n1": "bad PSU"}, {"n2"}, lose_n3
    cluster.around_call = lambda name: [
        setattr(entry, "state", "RUNNING")  # so that only n2 ever waits
        for entry in cluster.entries.values()
        if entry.state in ("HELD", "PENDING") and entry.job.group.nodes != ["n2"]
    ]
    assert cluster.accept(wait=1e-6) == {"n1": "DRAINED", "n2": "QUEUED", "n3": "LOST"}
    for node, word in {"n1": "bad PSU", "n2": "Resources", "n3": "a password is required"}.items():
        assert word in cluster.acceptance.notes[node][0].detail
    assert cluster.waiting() == []
    cluster.drained, cluster.busy, cluster.script = {}, set(), lambda job, folder: None
    assert cluster.accept() == {"n3": "LOST"}
    assert cluster.accept(retry=True) == {}


def test_a_job_that_waits_for_a_node_drained_since_is_replaced_by_one_without_it(cluster):
    def drain(name):
        if name == "sbatch done" and len(cluster.entries) == 11:
            cluster.drained["n2"] = "fan"

    cluster.around_call = drain
    assert cluster.accept() == {"n2": "DRAINED"}
    assert (cluster.entries["11"].state, soaks(cluster)) == ("CANCELLED", [(6, 100), (5, 100)])


@pytest.mark.parametrize("left", [{"finished_at": None}, {"findings": [LOST("all", "srun failed")]}])
def test_a_node_that_goes_down_in_the_soak_is_not_accepted_when_it_is_back(cluster, left):
    def crash(job, folder):
        if job.test.phase == "soak" and "n1" in job.group.nodes:
            leave(job, folder, 40, **left)
            cluster.drained["n1"] = "Not responding"
            return "NODE_FAIL"
        return None

    cluster.script = crash
    assert (cluster.accept(), soaks(cluster)) == ({"n1": "LOST"}, [(6, 100), (5, 60)])
    cluster.drained = {}
    assert cluster.accept(retry=True) == {"n1": "LOST"}


def test_a_soak_goes_on_after_a_partitions_time_limit_but_not_if_it_gets_nowhere(cluster):
    progress = iter([45, 45, 0])
    cluster.script = lambda job, folder: (
        job.test.phase == "soak" and (leave(job, folder, next(progress), finished_at=None) or "TIMEOUT")
    )
    assert cluster.accept() == dict.fromkeys(NODES, "LOST")
    assert soaks(cluster) == [(6, 100), (6, 55), (6, 10)]


def test_a_node_with_no_partner_and_a_skipped_phase_are_not_green(cluster):
    cluster.drained = dict.fromkeys(["n1", "n2"], "fan")
    assert cluster.accept(skip=["soak"])["n3"] == "ALONE ALONE LEFT_OUT"
    cluster.drained = {}
    assert cluster.accept() == {}


@pytest.mark.parametrize("call", ["squeue", "sbatch"])
def test_it_gives_up_on_a_controller_that_is_silent_or_refuses(cluster, call):
    def refuse(name):
        if name == call:
            raise SlurmError("invalid partition")

    cluster.around_call = refuse
    with pytest.raises(SlurmError, match="burnin on n1: " * (call == "sbatch") + "invalid partition"):
        cluster.accept(wait=0.01 if call == "squeue" else 3600)
    assert {note.reason for [note] in cluster.acceptance.notes.values()} == {"UNFINISHED"}
    cluster.around_call = lambda name: None
    assert (cluster.accept(), cluster.ran) == ({}, EVERY_JOB)


def test_cancel_succeeds_only_once_the_job_is_gone_and_the_soak_then_resumes(cluster, monkeypatch):
    def kill_in_soak(job, folder):
        if job.test.phase == "soak":
            leave(job, folder, 25, finished_at=None)
            cluster.script = lambda job, folder: "RUNNING"
            raise KilledError

    cluster.script = kill_in_soak
    with pytest.raises(KilledError):
        cluster.accept()
    monkeypatch.setattr(tracking, "_CANCEL_SECONDS", 0)
    cluster.unkillable = True
    with pytest.raises(UsageError, match="job 11 is still COMPLETING"):
        cluster.accept(cancel=True)
    cluster.entries["11"].state, cluster.script = "CANCELLED", lambda job, folder: None
    cluster.accept(cancel=True)
    assert (cluster.accept(), soaks(cluster)) == ({}, [(6, 100), (6, 75)])


def stop_when(cluster, phase, state, **left):
    """Kill the command as it first looks at a running job of that phase."""

    def kill(job, folder):
        if job.test.phase == phase:
            leave(job, folder, 60, **left)
            cluster.script = lambda job, folder: state
            raise KilledError

    cluster.script = kill
    with pytest.raises(KilledError):
        cluster.accept()


def test_a_burn_in_that_fails_for_the_shared_storage_blames_and_drains_no_node(cluster):
    cluster.faults["nodes"], cluster.burn_in_fault = "n5", SLOW_READ("/vast", "it is slow")
    assert (cluster.accept(drain=True), cluster.drained) == ({"n5": "STOPPED"}, {})
    cluster.faults = {}
    assert cluster.accept(retry=True) == {}


@pytest.mark.parametrize(("fault", "soaked"), [("n5", 5), ("group", 6)])
def test_skipping_a_phase_later_lets_unproven_nodes_go_on_but_none_that_failed_it(cluster, fault, soaked):
    cluster.faults["racks"] = fault
    cluster.accept(skip=["soak", "workloads"])
    cluster.accept(skip=["racks"])
    assert soaks(cluster) == [(soaked, 100)]


@pytest.mark.parametrize("known_from", ["the nodes", "an earlier run"])
def test_a_workload_that_the_commands_config_lacks_is_not_green(cluster, known_from):
    if known_from == "the nodes":
        cluster.across = ["training"]
    else:
        cluster.accept(skip=["workloads"])
    assert cluster.accept(config=NO_WORKLOAD) == dict.fromkeys(NODES, "LEFT_OUT")
    assert "training" in cluster.acceptance.notes["n1"][0].detail
    assert (cluster.accept(), cluster.accept(config=NO_WORKLOAD)) == ({}, {})


def test_a_soak_that_is_shortened_after_a_cancel_still_has_to_end_well(cluster):
    stop_when(cluster, "soak", "RUNNING", finished_at=None)
    notes = cluster.acceptance.notes
    cluster.accept(cancel=True, soak_seconds=50, config=NO_WORKLOAD)
    assert cluster.folder.open(NODES, []).notes == notes
    cluster.script = lambda job, folder: None
    assert (cluster.accept(soak_seconds=50), soaks(cluster)) == ({}, [(6, 100), (6, 0)])


def test_cancel_does_not_forgive_a_failure_that_came_while_the_command_was_stopped(cluster):
    stop_when(cluster, "soak", "FAILED", findings=[LOST("all", "wrong data, once")])
    cluster.accept(cancel=True)
    cluster.script = lambda job, folder: None
    assert cluster.accept() == dict.fromkeys(NODES, "STOPPED")


def test_nodes_that_all_go_out_in_the_soak_need_no_repair_and_keep_their_time(cluster):
    stop_when(cluster, "soak", "FAILED", finished_at=None)
    cluster.drained = dict.fromkeys(NODES, "hc: VAST_NOT_READY")
    assert cluster.accept() == dict.fromkeys(NODES, "LOST")
    cluster.drained, cluster.script = {}, lambda job, folder: None
    assert (cluster.accept(retry=True), soaks(cluster)) == ({}, [(6, 100), (6, 40)])


def test_a_slow_epilog_is_waited_for(cluster, monkeypatch):
    monkeypatch.setattr(tracking, "_CANCEL_SECONDS", 0)
    looks = []

    def epilog(name):
        if name == "squeue" and (entry := cluster.entries.get("7")) and entry.state == "COMPLETING":
            looks.append(name)
            entry.state = "COMPLETING" if len(looks) < 4 else "COMPLETED"

    cluster.script = lambda job, folder: job.number == 7 and cluster.finish(job, folder) and "COMPLETING"
    cluster.around_call = epilog
    assert (cluster.accept(), len(looks)) == ({}, 4)


def test_a_damaged_result_is_named_and_holds_up_no_other_node(cluster):
    def cut_short(job, folder):
        if job.group.nodes == ["n2"]:
            cluster.finish(job, folder)
            os.truncate(folder / "run/burnin.json", 100)
            return "COMPLETED"
        return None

    cluster.script = cut_short
    assert cluster.accept() == {"n2": "LOST"}
    assert "cannot read" in cluster.acceptance.notes["n2"][0].detail


def test_a_collectives_job_that_was_killed_between_its_two_files_is_lost_as_the_report_shows_it(cluster):
    def kill(job, folder):
        if job.test.phase == "pods":
            leave(job, folder, 0, finished_at=None)

    cluster.script = kill
    assert cluster.accept() == dict.fromkeys(NODES, "LOST")


def test_an_acceptance_file_that_has_lost_its_groups_is_refused(cluster):
    cluster.folder.save(cluster.folder.open(NODES, []))
    with pytest.raises(UsageError, match=r"cannot read .*acceptance\.json.*groups"):
        cluster.accept()
