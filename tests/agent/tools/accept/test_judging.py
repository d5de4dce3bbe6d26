"""The soak's rounds, and workloads across nodes."""

import pytest
from msgspec import structs

from agent.engine.results import Result
from agent.reasons import LOST
from agent.tools.accept.allocation import Answers
from agent.tools.accept.soak import Soak
from agent.tools.accept.workloads import judge_command, judge_storage
from agent.tools.burnin.results import CheckRun, Measurement
from agent.tools.collective.model import Blame, Conclusion, Figure, Gpu, NodeFacts, Row
from checks import TIMEOUT, storage_bench
from checks.command import CRITICAL
from checks.compute.reasons import SLOW
from checks.contract.findings import worst
from checks.vast.reasons import NOT_MOUNTED

NODES = ["n1", "n2", "n3"]
BROKEN = CRITICAL("gpu", "it broke")


def run(*findings, status="pass", **figures):
    result = Result("it", "it", worst((f.status for f in findings), status), None, 1.0, [*findings])
    measured = [Measurement(name, {}, value, "higher") for name, value in figures.items()]
    return CheckRun(1, result, measured)


def answers(usual, **others):
    runs = {node: [others.get(node, usual)] for node in NODES}
    return Answers(runs, {node: [*each[0].result.findings] for node, each in runs.items()})


def computed(*findings, digest=7, speed=100):
    return run(*findings, compute_digest=digest, compute_operations_per_second=speed)


def network(gbps=50.0, blamed=(), findings=()):
    figure = Figure(test="all_to_all", path="nics", status="pass", outcome="completed", busbw_gbps=gbps)
    facts = {"test": "all_to_all", "path": "nics", "how": "wrong", "part": "", "evidence": []}
    return Conclusion(
        status="pass",
        blamed=[*blamed],
        passed=[],
        unproven=[],
        blames=[Blame(node=node, finding=BROKEN, **facts) for node in blamed],
        findings=[*findings, *[BROKEN] * len(blamed)],
        rows=[Row(scope="whole", name="all", nodes=NODES, status="pass", figures=[figure])],
    )


def said(verdict):
    found = {"group": verdict.findings, **verdict.by_node}
    return {where: " ".join(f"{f.status} {f.reason}" for f in each) for where, each in found.items() if each}


COMPUTED, PASSIVE = answers(computed()), answers(run())
HUNG = network(None, findings=[TIMEOUT("", "it hung")])


@pytest.mark.parametrize(
    ("later", "round_stopped", "expected"),
    [
        ({}, None, {}),
        ({"compute": answers(computed(SLOW("gpu", "shared", status="warn"), speed=90))}, None, {}),
        ({"compute": answers(computed(), n2=computed(speed=80))}, 3, {"n2": "fail SLOWED"}),
        ({"compute": answers(computed(speed=80))}, 3, {"group": "fail SLOWED"}),
        (
            {"compute": answers(computed(), n2=computed(digest=8))},
            2,
            {"n2": "fail DIGEST_CHANGED fail OUTLIER"},
        ),
        ({"compute": answers(computed(), n3=run(status="skip"))}, 2, {"n3": "error NO_VERDICT"}),
        ({"compute": answers(computed(), n3=run(BROKEN)), "across": HUNG}, 2, {"n3": "fail CRITICAL"}),
        ({"across": network(30)}, 3, {"group": "fail SLOWED"}),
        ({"across": network(None, ["n1"])}, 2, {"n1": "fail CRITICAL"}),
        ({"across": HUNG}, 2, {"group": "error TIMEOUT"}),
        ({"across": LOST("collective", "no result")}, 2, {"group": "error LOST"}),
        ({"passive": answers(run(), n1=run(BROKEN))}, 2, {"n1": "fail CRITICAL"}),
        ({"passive": answers(run(NOT_MOUNTED("/vast", "gone")))}, 2, {"group": "fail NOT_MOUNTED"}),
        (
            {"passive": answers(run(), n1=run(CRITICAL("a", "b", status="warn")))},
            None,
            {"n1": "warn CRITICAL"},
        ),
    ],
)
def test_a_soak_stops_at_what_changes_after_its_first_round(later, round_stopped, expected):
    soak, stopped = Soak(NODES), None
    for number in range(1, 5):
        seen = {"compute": COMPUTED, "across": network(), "passive": PASSIVE} | (later if number > 1 else {})
        soak.see(number, *seen.values())
        if soak.stopped:
            stopped = number
            break
    assert (stopped, said(soak.verdict)) == (round_stopped, expected)


def test_a_digest_that_differs_between_like_nodes_stops_the_first_round():
    soak = Soak(NODES)
    soak.see(1, answers(computed(), n3=computed(digest=8)), network(), PASSIVE)
    assert said(soak.verdict) == {"n3": "fail OUTLIER"}
    assert soak.verdict.by_node["n3"][0].detail.startswith("in round 1, digest 000000000008")


def test_a_soak_records_its_gpus_so_that_a_report_sees_a_swap():
    soak, facts = Soak(NODES), {"n1": NodeFacts(gpus=(Gpu("0008:06:00.0", serial="165"),))}
    soak.see(1, COMPUTED, structs.replace(network(), nodes=facts), PASSIVE)
    assert [part.serial for part in soak.verdict.inventories["n1"].parts] == ["165"]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([run(command_digest=1), run(command_digest=1)], {}),
        ([run(command_digest=1), run(command_digest=2)], {"group": "fail DIGEST_CHANGED"}),
        ([run(BROKEN)], {"group": "fail CRITICAL"}),
        ([run(CRITICAL("n2", "its loss is NaN"))], {"n2": "fail CRITICAL"}),
        ([run(*(CRITICAL(node, "no data set") for node in NODES))], {"group": "fail CRITICAL"}),
        ([run(status="skip")], {"group": "error NO_VERDICT"}),
        ([run(TIMEOUT("", "slow", status="warn"))], {"group": "warn TIMEOUT error NO_VERDICT"}),
    ],
)
def test_a_workload_blames_only_a_node_that_it_names(runs, expected):
    assert said(judge_command(runs, NODES)) == expected


def test_a_groups_storage_rate_is_that_of_its_slowest_node_times_their_number():
    def rates(mb, *findings):
        return run(*findings, **{metric.name: mb * 1e6 for metric in storage_bench.RATES.values()})

    def judged(**others):
        settings = storage_bench.Settings(across="rack", min_group_read_mb_per_second=2500)
        return judge_storage(
            answers(rates(1000, storage_bench.SLOW_READ("", "alone")), **others), settings, NODES
        )

    assert (said(judged()), [figure.value for figure in judged().figures]) == ({}, [3000, 3000])
    [finding] = judged(n2=rates(800)).findings
    assert finding.detail == "3 nodes read 2400 MB/s together, below 2500; the slowest is n2, at 800"
    assert said(judged(n2=run(status="skip"))) == {"n2": "error NO_VERDICT"}
