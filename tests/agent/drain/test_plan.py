import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule

from agent.config.schema import SlurmTable
from agent.drain.plan import Situation, guard_trips, marker_in, plan
from agent.drain.slurm import NodeState, parse_fleet, parse_node
from agent.errors import SlurmError
from agent.text import drain_reason

OURS = "hc: X[A]: bad"


def node(state, reason=""):
    return NodeState(frozenset(state.split("+")), reason)


@pytest.mark.parametrize(
    ("state", "reason", "seen", "table", "move"),
    [
        ("MIXED+PLANNED", "", {"denial": "X[A]"}, {}, "drain"),
        ("IDLE+DRAIN", OURS, {"denial": "X[A]"}, {}, "wait"),
        ("IDLE+DRAIN", OURS, {"denial": "X[B]"}, {}, "drain"),
        ("IDLE+DRAIN", OURS, {"open_for": 119}, {}, "wait"),
        ("IDLE+DRAIN", OURS, {"open_for": 120}, {}, "undrain"),
        ("IDLE+DRAIN", OURS, {"open_for": 120, "needs_validate": True}, {}, "validate"),
        ("IDLE+DRAIN", "", {"open_for": 120}, {}, "leave"),
        ("DOWN+DRAIN", OURS, {"open_for": 120}, {}, "wait"),
        ("DOWN+DRAIN", OURS, {"open_for": 120}, {"resume_down": True}, "resume"),
        ("DOWN", "Not responding", {"open_for": 120}, {"resume_down": True}, "leave"),
        ("IDLE+DRAIN", OURS, {"denial": "X[A]", "wants_reboot": True}, {}, "wait"),
        ("IDLE+DRAIN", OURS, {"denial": "X[A]", "wants_reboot": True}, {"reboot": True}, "reboot"),
        ("MIXED+DRAIN", OURS, {"denial": "X[A]", "wants_reboot": True}, {"reboot": True}, "wait"),
    ],
)
def test_the_move(state, reason, seen, table, move):
    situation = Situation(node(state, reason), reason == OURS, **{"denial": None, **seen})
    assert plan(SlurmTable(**table), situation)[0] == move


class DrainMachine(RuleBasedStateMachine):
    """Faults, time and an administrator in any order: we touch only what is ours, and get it right."""

    def __init__(self):
        super().__init__()
        self.flags, self.reason, self.denial, self.open_for = {"IDLE"}, "", None, 0

    @rule(denial=st.sampled_from([None, "X[A]", "X[B]"]))
    def gate(self, denial):
        self.denial, self.open_for = denial, 0

    @rule(seconds=st.sampled_from([1, 119, 120]))
    def wait(self, seconds):
        self.open_for += seconds

    @rule(
        flag=st.sampled_from(["DRAIN", "FAIL", "DOWN", "REBOOT_REQUESTED"]),
        reason=st.sampled_from([None, "fan", "NHC: x"]),
    )
    def administrator(self, flag, reason):
        self.flags.add(flag)
        self.reason = reason or self.reason

    @rule()
    def resume(self):
        self.flags, self.reason = {"IDLE"}, ""

    @rule()
    def step(self):
        ours = marker_in(self.reason) is not None
        seen = Situation(NodeState(frozenset(self.flags), self.reason), ours, self.denial, self.open_for)
        move = plan(SlurmTable(), seen)[0]
        if self.flags & {"DOWN", "REBOOT_REQUESTED"} or not (ours or self.flags == {"IDLE"}):
            assert move in ("leave", "wait")
            return
        if move == "drain":
            self.flags, self.reason = self.flags | {"DRAIN"}, drain_reason(f"{self.denial}: bad")
        elif move == "undrain":
            assert self.open_for >= 120
            self.flags, self.reason = {"IDLE"}, ""
        if self.denial:
            assert ("DRAIN" in self.flags, marker_in(self.reason)) == (True, self.denial)
        elif self.open_for >= 120:
            assert "DRAIN" not in self.flags


TestDrainMachine = DrainMachine.TestCase


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(0, 40))
def test_of_nodes_that_drained_together_exactly_the_limit_stay_drained(times, healthy):
    drained = {f"n{n}": NodeState(frozenset(), OURS, at) for n, at in enumerate(times)}
    fleet = drained | {f"h{n}": NodeState(frozenset(), "hc: X[B]: other") for n in range(healthy)}
    limit = max(3, -(-len(fleet) // 4))
    assert sum(not guard_trips(SlurmTable(), fleet, name, "X[A]") for name in drained) == min(
        limit, len(drained)
    )
    assert guard_trips(SlurmTable(), fleet, "latecomer", "X[A]") == (len(drained) >= limit)


@given(st.text())
def test_any_finding_makes_a_reason_that_comes_back_from_slurm_as_ours(detail):
    reason = drain_reason(f"X[A]: {detail}")
    assert (reason.isascii(), reason.isprintable(), len(reason) <= 200) == (True, True, True)
    shown = f"NodeName=n1 Arch=x86_64\n   State=IDLE+DRAIN ThreadsPerCore=1\n   Reason={reason} [root@1700000000]\n"
    assert parse_node(shown) == NodeState(frozenset(["IDLE", "DRAIN"]), reason, 1700000000)
    assert marker_in(parse_fleet(f"n1|1700000000|{reason}\nn2|Unknown|none\n")["n1"].reason) == "X[A]"


def test_a_long_comment_or_reason_is_read_in_one_go():
    reason = "a [" + "@" * 300_000
    shown = "   Comment=" + "\n" * 300_000 + f"end\n   State=IDLE\n   Reason={reason}\n"
    assert parse_node(shown) == NodeState(frozenset(["IDLE"]), reason)


def test_an_answer_with_no_state_is_an_error():
    with pytest.raises(SlurmError, match="Node n1 not found"):
        parse_node("Node n1 not found\n")
