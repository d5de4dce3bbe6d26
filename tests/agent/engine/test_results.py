import pytest

from agent.clock import Moment
from agent.engine import results
from agent.engine.configuration import build
from checks import Outcome
from checks.command import Observation
from checks.contract.judging import encode
from checks.testing import Bench

DIED = "Traceback (most recent call last):\nsubprocess.CalledProcessError: Command '['ipmitool', '-P', '{}']'"


def recorded(outcome, **settings):
    spec = build([("test", {"checks": {"site": {"type": "command", **settings}}})], ["site"]).checks["site"]
    verdict = Bench(spec.check, **settings).judge(Observation(outcome))
    return encode(results.record(spec, verdict, Moment(0, 0, ""))).decode()


@pytest.mark.parametrize("secret", ["hunter2", "s3c", "a/b'c\\d-efg"])
@pytest.mark.parametrize("place", ["env", "argument", "script"])
def test_no_result_holds_a_password_or_an_env_value(secret, place):
    settings = {
        "env": {"command": ["check"], "env": {"BMC": secret}},
        "argument": {"command": ["check", "-P", secret]},
        "script": {"command": ["sh", "-c", f'ipmitool -P "{secret}" sdr']},
    }[place]
    printed = encode({"status": "fail", "subject": secret, "detail": secret, "action": secret}).decode()
    for code, stdout, stderr in [
        (1, "", DIED.format(secret)),
        (0, f"OK {secret}", ""),
        (2, printed, ""),
        (0, encode({"metric": secret, "value": 1}).decode(), ""),
    ]:
        record = recorded(Outcome("done", exit_code=code, stdout=stdout, stderr=stderr), **settings)
        assert "REDACTED" in record
        assert secret[:3] not in record


def test_a_password_that_the_cap_on_output_cuts_goes_too():
    outcome = Outcome("done", exit_code=9, stderr="x" * 490 + "correct-horse-battery")
    assert "correct" not in recorded(outcome, command=["check"], env={"BMC": "correct-horse-battery"})


def test_a_short_value_stays_inside_other_words():
    outcome = Outcome("done", exit_code=0, stdout="WARNINGS: 22")
    assert "WARNINGS: 22" in recorded(outcome, command=["check"], env={"DEBUG": "WARN", "TIMEOUT": "22"})
