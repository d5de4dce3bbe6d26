import json

from agent.record.verdict import Event
from agent.state.entries import About
from agent.tools.fleet import asking, of_job, ranking, targets
from checks.vast.reasons import HUNG
from tests.agent.record.scene import GPU0, GPU1, xid
from tests.agent.tools.test_fleet import impostor

RAN = [Event("T0", "job", "start"), Event("T9", "job", "end")]


def event(at, finding, kind="finding", serial=""):
    about = About.of(finding, finding.scope == "node", serial)
    return Event(at, kind, "raised", finding.status, f"{finding.marker}: ...", "check", about)


def text(lines):
    return ["".join(p if isinstance(p, str) else p[0] for p in line).rstrip() for line in lines]


def test_the_node_whose_part_failed_is_named_before_the_nodes_that_felt_it():
    answers = {f"n{n}": [RAN[0], event("T1", HUNG("/vast", "")), RAN[1]] for n in (1, 2, 3)}
    answers["n2"].insert(2, event("T2", xid(79)))
    answers |= {"n4": RAN, "n5": [], "n6": "connection refused", "other": []}
    overview = of_job.fold("7", answers, its_nodes={"n4", "n5"})
    assert overview.status == "fail"
    assert text(of_job.lines(overview)) == [
        "FAIL n2 check (1 node, at T2)",
        "  XID_ERROR[79]: ...",
        "FAIL n[1-3] check (3 nodes, at T1)",
        "  VAST_NOT_READY[HUNG]: ... (as on n1)",
        "UNREACHABLE n6: connection refused",
        "",
        "hardware  n2: a part of the node failed",
        "fault     n[1,3]: a check failed, though not for a part of the node",
        "unknown   n5: the agent has no record of it running, so it cannot tell",
        "clean     n4: no fault was found",
        "job 7: HARDWARE on n2",
    ]


def test_a_job_is_clean_only_if_every_one_of_its_nodes_says_so():
    def verdict(its_nodes=(), **answers):
        return of_job.fold("7", answers, its_nodes).verdict

    assert verdict(a=RAN, b=[]) == "clean"
    assert verdict("ab", a=RAN, b=[]) == verdict(a=RAN, b="no answer") == verdict(a=[]) == "unknown"


def test_nodes_are_ranked_by_drains_and_a_swapped_part_is_another_part():
    answers = {
        "once": [event("T5", xid(48), "drain", "A")],
        "lemon": [event(f"T{n}", xid(79, GPU1), "drain", serial) for n, serial in enumerate("BCC")],
        "sound": [],
        "dead": "no answer",
    }
    assert [line.split() for line in text(ranking.lines(ranking.fold(answers, 30 * 86400)))] == [
        line.split()
        for line in (
            "node drains part serial last for",
            f"lemon 3 {GPU1} C T2 XID_ERROR[79] x2",
            f"{GPU1} B T0 XID_ERROR[79]",
            f"once 1 {GPU0} A T5 XID_ERROR[48]",
            "UNREACHABLE dead: no answer",
            "",
            "4 hardware drains in 30 d: 2 nodes with any, 1 with none, 1 unreachable",
        )
    ]


def test_an_old_agent_or_an_impostor_is_not_taken_for_a_node_with_no_faults():
    endless = json.dumps({"events": [], "older": "1.0"}).encode()
    with impostor(405) as old, impostor(200, b"{}") as other, impostor(200, endless) as looping:
        nodes = targets.from_hostlist(f"{old},{other},{looping}", 1)
        assert list(asking.recall_all(nodes, asking.Access(30), lambda _: [{}]).values()) == [
            "its healthctl is too old to serve history",
            "its reply is not a healthctl history",
            "it has over 20000 such events; run healthctl history there",
        ]
