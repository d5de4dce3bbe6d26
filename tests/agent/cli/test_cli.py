import json
import os
import pty
import re
import subprocess

import pytest

from tests.node import HEALTHCTL, REPOSITORY
from tests.plugins import Puppet
from tests.share import Share


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["chek"], "invalid choice"),
        (["check", "vst"], "did you mean vast?"),
        (["check", "--set", "path=/x"], "exactly one check"),
        (["check", "vast", "--set", "pth=/x"], "--set: checks.vast.pth: unknown key; did you mean path?"),
        (["check", "--budget", "soon"], "not a duration"),
        (["check", "vast", "--set", "expected_source_pattern=a{99999999999}"], "not a regular expression"),
        (["gate", "prolog"], "--local needs no agent"),
        (["gate", "night", "--local"], "there are: prolog, validate"),
        (["status"], "Start it with healthctl serve"),
    ],
)
def test_a_usage_error_exits_3_with_its_cause(node, arguments, words):
    done = node.healthctl(*arguments)
    assert (done.returncode, done.stdout) == (3, "")
    assert words in done.stderr


@pytest.mark.slow
def test_a_list_of_logs_is_refused_rather_than_passed_unread(node):
    bad = node.write("kern.log.1", "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n")
    good = node.write("kern.log", "Linux version 6.1.0\n")
    for logs in ([bad, "--log", good], [bad, good], ["-"]):
        done = node.healthctl("check", "xid", "--log", *logs, stdin=f"{bad}\n{good}\n")
        assert (done.returncode, done.stdout, "zcat -f" in done.stderr) == (3, "", True)


def test_a_gate_gives_its_exit_code_with_every_stream_closed(node):
    node.configure(Share(node).table)
    command = ["sh", "-c", '"$0" gate prolog --local <&- >&- 2>&-', HEALTHCTL]
    assert subprocess.run(command, env=node.env).returncode == 0


def test_check_needs_no_config_and_prints_plain_lines_into_a_pipe(node):
    done = node.healthctl("check", "vast_mount", "--set", "path=/no/share")
    assert done.returncode == 2
    assert (
        done.stdout
        == "FAIL vast: VAST_NOT_READY[NOT_MOUNTED]: /no/share is not a mount point; writes would land on / (ext4)\n"
    )


def test_the_report_has_the_documented_shape(node):
    report = json.loads(node.healthctl("check", "vast", "--json").stdout)
    assert (report["schema"], report["node"], report["status"]) == (1, os.uname().nodename, "fail")
    (check,) = report["checks"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ", check["checked_at"])
    assert {"name", "type", "status", "duration_seconds"} <= check.keys()
    assert {"status", "code", "reason", "subject", "detail", "scope", "action"} <= check["findings"][0].keys()
    assert "disk" in report["not_covered"]


@pytest.mark.slow
def test_check_goes_through_the_agent_but_a_check_that_it_lacks_leaves_no_trace(node):
    node.configure("[checks.disk]\nmin_free_percent = 0")
    node.serve()
    assert node.check("disk")["run_id"] == node.report()["disk"]["run_id"]
    assert node.check("disk", "--local")["run_id"] != node.report()["disk"]["run_id"]
    assert node.check("vast")["status"] == "fail"
    assert (list(node.report()), node.gate()) == (["disk"], "ADMIT")
    assert "gate prolog: admit" in node.healthctl("status").stdout


@pytest.mark.slow
def test_a_terminal_gets_colour_and_the_remedy_but_never_the_node_s_escape_codes(node):
    puppet = Puppet(node, "p")
    puppet.do("fail", "\x1b]0;owned\x07 [bold]x")
    node.configure(puppet.table + Share(node).table)
    ours, theirs = pty.openpty()
    env = {**node.env, "TERM": "xterm", "COLUMNS": "200"}
    env.pop("NO_COLOR", None)
    with (
        subprocess.Popen([HEALTHCTL, "check"], stdout=theirs, env=env) as process,
        open(ours, "rb", 0) as terminal,
    ):
        os.close(theirs)
        screen = b""
        with pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                screen += terminal.read(4096)
    assert process.returncode == 2
    for shown in [b"\x1b[1;31mFAIL", b"\x1b[1;32mPASS", b"-> Tell it to pass.", rb"\x1b]0;owned\x07 [bold]x"]:
        assert shown in screen
    assert b"\x1b]0;" not in screen


@pytest.mark.slow
def test_explain_takes_a_drain_reason_as_slurm_shows_it(node):
    done = node.healthctl("explain", "hc: VAST_NOT_READY[HUNG]: /vast gave no answer")
    assert done.stdout.startswith("VAST_NOT_READY[HUNG]  (vast: fail, scope shared)")
    assert "umount -l" in done.stdout
    assert "did you mean NOT_MOUNTED?" in node.healthctl("explain", "notmounted").stderr


def test_the_page_of_reasons_is_current(node):
    assert node.healthctl("explain", "--markdown").stdout == (REPOSITORY / "docs/reasons.md").read_text(), (
        "make docs"
    )
