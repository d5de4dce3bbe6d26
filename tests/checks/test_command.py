import json
import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from checks import Outcome, ProbeError
from checks.command import CHECK, Observation, nagios, workload
from checks.command.vetting import code_of, vet
from checks.testing import Bench
from tests.node import eventually, markers


def judged(code=0, stdout="", stderr="", *, end="done", cut=False, **settings):
    outcome = Outcome(end, exit_code=code, stdout=stdout, stderr=stderr)
    return Bench(CHECK, command=["/opt/check_it"], **settings).judge(Observation(outcome, cut))


def line(status, **fields):
    return json.dumps({"status": status, **fields}) + "\n"


def script(node, text, name="script"):
    file = node.write(name, f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


TRACEBACK = 'Traceback (most recent call last):\n  File "x", line 1\nImportError: no torch\n'
STRICT = {"format": "json"}


@pytest.mark.parametrize(
    ("ran", "settings", "status", "reasons"),
    [
        ((0, "OK"), {}, "pass", []),
        ((0,), {}, "pass", []),
        ((1, "WARNING"), {}, "warn", ["WARNING"]),
        ((2,), {}, "fail", ["CRITICAL"]),
        ((3, "Usage:"), {}, "error", ["UNKNOWN"]),
        ((4, "OK"), {}, "error", ["UNEXPECTED_EXIT"]),
        ((126, "OK"), {}, "error", ["UNEXPECTED_EXIT"]),
        ((127, line("pass")), {}, "error", ["UNEXPECTED_EXIT"]),
        ((137, "OK"), {}, "error", ["UNEXPECTED_EXIT"]),
        ((1, "ERROR:  nhc:  Health check failed"), {"exit_codes": {"1": "fail"}}, "fail", ["CRITICAL"]),
        ((77, "no BMC"), {"exit_codes": {"77": "skip"}}, "skip", []),
        ((1, "", TRACEBACK), {}, "error", ["CRASHED"]),
        ((1, "starting", TRACEBACK), {"exit_codes": {"1": "fail"}}, "error", ["CRASHED"]),
        ((2, "", '/opt/x: 3: Syntax error: "fi" unexpected'), {}, "error", ["CRASHED"]),
        ((0, line("pass")), STRICT, "pass", []),
        ((0, line("skip")), {}, "skip", []),
        ((0, line("skip") + line("pass")), {}, "pass", []),
        ((0, "starting\n" + line("pass") + line("fail", reason="fan stopped")), {}, "fail", ["FAN_STOPPED"]),
        ((1, line("fail")), {}, "fail", ["CRITICAL"]),
        ((1, line("warn")), {}, "warn", ["WARNING"]),
        ((1, line("pass")), {}, "error", ["UNEXPECTED_EXIT"]),
        ((2, line("warn")), {}, "error", ["UNEXPECTED_EXIT", "WARNING"]),
        ((0, line("pass") + '{"status": "fa'), {}, "error", ["BAD_OUTPUT"]),
        ((0, line("fail") + "{oops"), {}, "fail", ["CRITICAL", "BAD_OUTPUT"]),
        ((0, line("fine")), {}, "error", ["BAD_OUTPUT"]),
        ((0, '{"ok": false}'), {}, "error", ["BAD_OUTPUT"]),
        ((0, '[{"status": "fail"}]'), {}, "error", ["BAD_OUTPUT"]),
        ((0, json.dumps([{"status": "fail"}], indent=2)), {}, "error", ["BAD_OUTPUT"]),
        ((0, '{"a":' + "[" * 50_000), {}, "error", ["BAD_OUTPUT"]),
        ((0, ""), STRICT, "error", ["BAD_OUTPUT"]),
        ((0, "fine\n" + line("pass")), STRICT, "error", ["BAD_OUTPUT"]),
        ((0, '{"temperature": 40}'), {"format": "nagios"}, "pass", []),
        ((0, line("pass") * 9), {"cut": True}, "error", ["BAD_OUTPUT"]),
        ((-9, line("pass")), {"end": "crashed"}, "error", ["CRASHED"]),
        ((None, line("fail") + '{"sta'), {"end": "timeout"}, "fail", ["CRITICAL", "TIMEOUT"]),
        ((None, "OK"), {"end": "flooded"}, "error", ["CRASHED"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_only_what_was_checked_passes(ran, settings, status, reasons):
    verdict = judged(*ran, **settings)
    assert (verdict.status, [finding.reason for finding in verdict.findings]) == (status, reasons)
    assert "judge raised" not in str(verdict.findings)


def test_a_finding_keeps_its_own_words_and_takes_the_rest_from_the_settings():
    own = line("fail", code="BMC", reason="FAN", subject="fan3", detail="0 rpm", scope="node", action="Swap.")
    first, second = judged(0, own + line("warn"), scope="shared", action="See the wiki.").findings
    assert (str(first), first.subject, first.scope, first.action) == (
        "BMC[FAN]: 0 rpm",
        "fan3",
        "node",
        "Swap.",
    )
    assert (second.marker, second.scope, second.action) == (
        "COMMAND_FAILED[WARNING]",
        "shared",
        "See the wiki.",
    )


def test_the_detail_is_the_status_line_or_else_the_complaint():
    assert judged(2, "DISK CRITICAL - full | /=9B\nmore").findings[0].detail == "DISK CRITICAL - full"
    assert judged(2, "", "a\nno fan\n").findings[0].detail == "check_it exited with code 2: no fan"


def values(stdout, **more):
    samples = judged(0, stdout, **more).samples
    return {s.labels["label"]: (s.metric.name.removeprefix("command_"), s.value) for s in samples if s.labels}


def test_performance_data_becomes_gauges_in_base_units():
    assert values(
        "OK | rta=250ms;1;2;0; 'it''s a=b'=50% /=2MB;;;0;9 gone=U junk x=1.2.3 huge=1e999 rta=7s\n"
        "text=1 that is not data\nlast | load=1,5;;\nsent=12c temp=-3.5C"
    ) == {
        "rta": ("value_seconds", 0.25),
        "it's a=b": ("value_ratio", 0.5),
        "/": ("value_bytes", 2 << 20),
        "load": ("value", 1.5),
        "sent": ("value", 12),
        "temp": ("value", -3.5),
    }
    assert values('{"metric": "step", "value": 20, "unit": "ms"}') == {"step": ("value_seconds", 0.02)}


def test_labels_are_bounded_and_half_a_number_is_dropped():
    many = values("OK|" + " ".join(f"{n}{'x' * 300}=1" for n in range(150)))
    assert (len(many), max(map(len, many))) == (100, 100)
    assert list(values("OK|a=1\n|b=12", cut=True)) == ["a"]
    assert list(values("OK|a=1 b=12", cut=True)) == ["a"]


@given(st.text(alphabet="|='; \n{}[]\":,.-e19a%sB") | st.text(), st.integers(1, 255))
def test_no_output_breaks_the_judge_or_passes_a_bad_exit(stdout, code):
    verdict = judged(code, stdout)
    assert verdict.status in ("warn", "fail", "error")
    assert "judge raised" not in str(verdict.findings)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\n"), min_size=1), st.floats(-1e30, 1e30))
def test_any_quoted_label_and_number_come_back(label, number):
    quoted = label.replace("'", "''")
    assert nagios.parse(f"OK | '{quoted}'={number}s;1;2")[1] == [nagios.Value(label, number, "s")]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"command": ["bin/check"]}, "absolute path"),
        ({"command": []}, "length >= 1"),
        ({"exit_codes": {"127": "pass"}}, "was not found"),
        ({"exit_codes": {"one": "fail"}}, "from 0 to 255"),
        ({"env": {"A=B": ""}}, "without ="),
    ],
)
def test_bad_settings_are_refused(settings, problem):
    with pytest.raises(msgspec.ValidationError, match=problem):
        Bench(CHECK, **{"command": ["true"]} | settings)


def refusal(*argv):
    try:
        vet(lambda name: None, (tuple(map(str, argv)), os.defpath))
    except ProbeError as error:
        return str(error)
    return ""


def test_a_missing_program_or_script_is_a_misconfiguration(node):
    assert "MISCONFIGURED]: no-such-check is not in PATH" in refusal("no-such-check")
    assert "each argument as an item" in refusal("/bin/true -w 5")
    assert "not an executable file" in refusal(node.config)
    assert "No such file" in refusal("sh", "-e", node.root / "gone")
    assert refusal("sh", "-ec", "test -e /gone", "/gone") == ""


@pytest.mark.parametrize(
    "argv",
    [["ipmitool -U admin -P hunter2 sdr"], ["/bin/tool x/hunter2"], ["X=hunter2 y"], ["sh", "ab/hunter2"]],
)
def test_a_refusal_quotes_no_argument(argv):
    with pytest.raises(ProbeError) as refused:
        vet(lambda name: pytest.fail(name) if "hunter2" in name else None, (tuple(argv), os.defpath))
    assert "hunter2" not in repr(refused.value.finding)


def test_root_refuses_code_that_others_can_write_but_not_data(node, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    loose = script(node, "true")
    loose.chmod(0o777)
    for argv in ([loose], ["sh", "-o", "errexit", loose], ["timeout", "5", "env", "A=1", "sh", loose]):
        assert f"root will not run {loose}, which others can write" in refusal(*argv)
    python = node.root / "python3"
    python.symlink_to("/bin/true")
    assert list(code_of([str(python), "-E", str(loose), "/data"], "")) == [str(python), str(loose)]
    assert "root will not run" in refusal("cat", loose.rename(node.root / "train.py"))
    assert refusal("cat", (node.root / "train.py").rename(loose)) == ""


@pytest.mark.slow
def test_the_agent_runs_commands_contains_them_and_gates_on_an_active_one(node):
    ran, pid = node.root / "ran", node.root / "pid"
    commands = {
        "plugin": script(node, 'echo "OK $1 $SITE|t=5ms"', "plugin"),
        "killed": script(node, "echo OK; kill -9 $$", "killed"),
        "flood": script(node, "exec yes OK", "flood"),
        "hangs": script(node, f"sleep 300 & echo $! >{pid}; trap '' TERM; wait", "hangs"),
    }
    extra = {"plugin": "env = { SITE = '42' }", "hangs": "timeout_seconds = 2"}
    node.configure(
        "".join(
            f"[checks.{name}]\ntype = 'command'\ncommand = ['{file}', '$HOME;']\n"
            f"enforce = false\n{extra.get(name, '')}\n"
            for name, file in commands.items()
        )
        + "[checks.train]\ntype = 'command'\nactive = true\ntimeout_seconds = 900\n"
        + f"command = ['sh', '-c', 'touch {ran}; echo NaN; exit 2']"
    )
    report = node.serve().report()
    assert report["plugin"]["summary"] == "OK $HOME; 42"
    assert node.metric("command_value_seconds", check="plugin", label="t") == 0.005
    assert markers(report["killed"]) == markers(report["flood"]) == ["CHECK_ERROR[CRASHED]"]
    assert markers(report["hangs"]) == ["CHECK_ERROR[TIMEOUT]"]
    eventually(lambda: gone(pid.read_text().strip()))
    assert (node.gate(), ran.exists()) == ("ADMIT", False)
    assert node.check("train")["status"] == "fail"
    assert node.gate() == "DENY COMMAND_FAILED[CRITICAL]: NaN"
    assert [file.read_text() for file in node.state_dir.glob("evidence/train/*/stdout.txt")] == ["NaN\n"]


def gone(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return ") Z " in stat.read()
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize(
    ("ran", "reasons"),
    [
        ((0, "OK | tokens=100 digest=ab"), []),
        ((0, '{"metric": "tokens", "value": 100}\n{"digest": "ab"}'), []),
        ((0, "OK | tokens=120 tokens=99.5\ndigest=ab"), ["BELOW_FLOOR"]),
        ((0, "OK | tokens=nan digest=ab"), ["BAD_OUTPUT"]),
        ((0, "OK | tokens=120 tokens=-NaN digest=ab"), ["BAD_OUTPUT"]),
        ((0, "OK | tokens=120 tokens=U digest=ab"), ["BAD_OUTPUT"]),
        ((0, "OK | tokens=120 tokens=1e999 digest=ab"), ["BAD_OUTPUT"]),
        ((0, "OK | tokens=100"), ["BAD_OUTPUT"]),
        ((2, "it diverged"), ["CRITICAL"]),
    ],
)
def test_a_workload_owes_its_figures_and_its_digest(ran, reasons):
    assert [f.reason for f in judged(*ran, floors={"tokens": 100}, digest=True).findings] == reasons


def test_digests_count_in_any_order():
    assert workload.digest("digest=a\ndigest=b") == workload.digest('{"digest": "b"}\nOK | digest=a')
    assert workload.digest("digest=a\ndigest=b") != workload.digest("digest=a\ndigest=c")
