import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from agent.config.schema import GateTable
from agent.gates.policy import CheckFindings, Grace, decide, under_guard
from agent.reasons import DRILL
from checks import TIMEOUT, Reason

GATE = GateTable()
FAIL = Reason("X", "BAD", "", "")("", "bad")
OUTAGE = Reason("X", "OUTAGE", "", "", scope="shared")("", "outage")
WARN = Reason("X", "MEH", "", "", status="warn")("", "meh")
ERROR = TIMEOUT("", "late")


def admits(*history, at=None, **options):
    """`history` is (uptime, findings) for each result of one check."""
    standing = Grace()
    for uptime, findings in history:
        standing = standing.after(findings, uptime)
    return decide(GATE, [CheckFindings("x", findings, standing)], uptime=at or uptime, **options).admits


@pytest.mark.parametrize(
    ("findings", "open_"), [([], True), ([WARN], True), ([FAIL], False), ([ERROR], False), ([OUTAGE], False)]
)
def test_a_node_that_was_never_verified_gets_no_grace(findings, open_):
    assert admits((0, findings)) == open_


@pytest.mark.parametrize(("finding", "grace"), [(ERROR, 300), (OUTAGE, 60)])
def test_grace_counts_from_the_first_trouble(finding, grace):
    history = [(0, []), (100, [finding]), (130, [finding])]
    assert admits(*history, at=100 + grace - 1)
    assert not admits(*history, at=100 + grace)


def test_a_failure_of_the_node_has_no_grace_and_leaves_none():
    assert not admits((0, []), (1, [FAIL]))
    assert not admits((0, []), (1, [FAIL]), (2, [ERROR]))


def test_an_error_does_not_reopen_what_an_outage_closed():
    assert not admits((0, []), (1, [OUTAGE]), (70, [ERROR]))


def test_the_fleet_guard_admits_even_an_unverified_node_but_only_for_its_check_and_cause():
    def guarded(name, *findings):
        decision = decide(GATE, [CheckFindings(name, findings)], uptime=0)
        return under_guard(decision, {("x", "CHECK_ERROR")}).admits

    assert guarded("x", ERROR)
    assert not guarded("x", ERROR, FAIL)
    assert not guarded("y", ERROR)


def test_a_drill_denies_unless_the_agent_only_observes():
    assert not admits((0, []), holds=[DRILL("", "")])
    assert admits((0, [FAIL]), holds=[DRILL("", "")], enforce=False)


@pytest.mark.parametrize(
    ("entry", "waived"), [({"enforce": False}, "observe_only"), ({"silenced": [FAIL]}, "silenced")]
)
def test_a_waived_failure_is_still_reported(entry, waived):
    decision = decide(GATE, [CheckFindings("x", [FAIL], **entry)], uptime=0)
    assert decision.admits
    assert [(o.finding, o.waived) for o in decision.objections] == [(FAIL, waived)]


def test_the_reason_is_the_node_s_own_failure_before_an_outage_or_an_error():
    decision = decide(
        GATE,
        [CheckFindings("a", [ERROR]), CheckFindings("b", [OUTAGE]), CheckFindings("c", [FAIL])],
        uptime=0,
    )
    assert [o.check for o in decision.denials] == ["c", "b", "a"]


class GateMachine(RuleBasedStateMachine):
    """Whatever the order of results, the gate admits only what the written rules allow."""

    def __init__(self):
        super().__init__()
        self.now, self.standing, self.findings = 0.0, Grace(), [ERROR]
        self.streak = None  # the troubled results since the last good one; None if there never was one
        self.closed = False

    @rule(seconds=st.sampled_from([1, 30, 59, 60, 299, 300]))
    def wait(self, seconds):
        self.now += seconds

    @rule(findings=st.lists(st.sampled_from([WARN, ERROR, OUTAGE, FAIL]), max_size=2))
    def result(self, findings):
        self.findings, self.standing = findings, self.standing.after(findings, self.now)
        if set(findings) <= {WARN}:
            self.streak, self.closed = [], False
        elif self.streak is not None:
            self.streak.append((self.now, findings))

    @rule()
    def reboot(self):
        self.__init__()

    @invariant()
    def admits_by_the_rules(self):
        admitted = decide(GATE, [CheckFindings("x", self.findings, self.standing)], uptime=self.now).admits
        if self.streak is None:
            assert not admitted
        elif not self.streak:
            assert admitted
        else:
            seen = {finding for _, findings in self.streak for finding in findings}
            grace = 0 if FAIL in seen else 60 if OUTAGE in seen else 300
            assert admitted == (self.now - self.streak[0][0] < grace)
        assert not (self.closed and admitted), "only a good result reopens the gate"
        self.closed = not admitted


TestGateMachine = GateMachine.TestCase
