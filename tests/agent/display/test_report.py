import time

import pytest

from agent import display
from agent.clock import iso
from agent.display import report
from agent.reasons import PAUSED
from checks.contract.findings import BUSY, NO_RESULT
from checks.contract.judging import plain
from checks.contract.wording import size
from tests.agent.record.scene import GPU0, xid


def shown(found, terminal=False, **more):
    """`found` has each check's findings. The check `disk` passes."""
    checks = [
        {"name": name, "status": findings[0].status if findings else "pass", "findings": plain(findings)}
        | {"summary": "" if findings else "fine", "checked_at": iso(time.time() - 600), "duration_seconds": 1}
        for name, findings in ({"disk": []} | found).items()
    ]
    data = {"node": "gpu1", "status": "fail" if found else "pass", "checks": checks, "not_covered": []} | more
    lines = report.lines(plain(data), terminal=terminal, heading=True, coverage=True)
    return ["".join(piece if isinstance(piece, str) else piece[0] for piece in line) for line in lines]


def test_the_node_comes_first_then_the_cause_with_its_remedy_and_age_then_the_rest():
    at, blind = iso(time.time() - 7300), NO_RESULT(GPU0, "it is lost")
    assert shown(
        {"hbm": [blind], "xid": [xid(79)]},
        raised=[{"check": "xid", "code": "XID_ERROR", "reason": "79", "subject": GPU0, "at": at}],
        gates={"prolog": "deny"},
        objections={"prolog": [{"finding": xid(79), "waived": ""}, {"finding": blind, "waived": ""}]},
    ) == [
        "gpu1: FAIL",
        f"FAIL xid: {xid(79)}",
        "  -> Reset the GPU.",
        f"  raised 2 h ago, at {at}",
        "ERROR hbm: CHECK_ERROR[NO_RESULT]: it is lost",
        "gate prolog: deny",
        f"  for XID_ERROR[79] on {GPU0} and 1 more",
        "PASS disk: fine",
    ]


def test_planned_work_is_no_failure_on_a_terminal_and_hides_none():
    found = {"agent": [PAUSED("", "paused")], "gpu": [BUSY("", "the node is paused")]}
    on_terminal = "\n".join(shown(found, terminal=True, planned=["paused"]))
    assert on_terminal.startswith("gpu1: PLANNED work\n")
    assert ("FAIL" in on_terminal, "ERROR" in on_terminal) == (False, False)
    assert "FAIL agent: MAINTENANCE[PAUSED]: paused" in shown(found, planned=["paused"]), "scripts read this"
    assert shown(found | {"xid": [xid(79)]}, planned=["paused"])[0] == "gpu1: PLANNED work, and FAIL"


def test_a_healthy_node_says_what_would_keep_a_failure_from_denying():
    silence = {"check": "xid", "reason": "119", "subject": GPU0, "until": "T", "who": "root", "why": "known"}
    assert shown({}, observed=["host"], silences=[silence])[1:3] == [
        "only observed: host",
        f"silenced: xid 119 on {GPU0}, by root until T: known",
    ]
    assert shown({}, enforce=False)[1].startswith("observing only: no gate denies")


def test_a_terminal_has_local_times_and_a_pipe_utc(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1")
        time.tzset()
        piped = display.local_time("2026-01-05T10:00:00Z")
        patch.setattr(display, "on_terminal", lambda: True)
        on_terminal = [*map(display.local_time, ["2026-01-05T10:00:00Z", "no time"])]
    time.tzset()
    assert (piped, on_terminal) == ("2026-01-05T10:00:00Z", ["2026-01-05T11:00:00+0100", "no time"])


@pytest.mark.parametrize(("count", "text"), [(0, "0 B"), (3 << 19, "1.5 MiB"), (421888 << 30, "412.0 TiB")])
def test_a_size_is_in_the_unit_that_fits(count, text):
    assert size(count) == text
