import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from agent.config.files import ConfigError
from agent.engine.configuration import read_config
from agent.tools.snapshots import secrets
from checks import Outcome


def cleaned(settings, said, tokens=(), environ=None):
    """The config, and `said` as an observation, after a snapshot has been through them."""
    check = {
        "result": {"name": "site", "type": "command"},
        "case": {"settings": settings, "observation": said},
    }
    content = {"format": "", "config": {"checks": {"site": settings}}, "checks": [check]}
    content = secrets.remove(content, tokens, environ or {}, secrets.vocabulary([Outcome[int]]))
    assert content["checks"][0]["case"]["settings"] == content["config"]["checks"]["site"]
    return content["config"]["checks"]["site"], content["checks"][0]["case"]["observation"]


@pytest.mark.parametrize(
    "arguments",
    [
        ["--password", "{}"],
        ["--db-pass={}"],
        ["--api-key", "{}"],
        ["-P", "{}"],
        ["-p{}"],
        ["-u", "admin:{}"],
        ["-H", "X-Auth-Token: {}"],
        ["https://admin:{}@bmc.example/redfish"],
        ["https://bmc.example/?a=1&access_token={}&b=2"],
        ["MYSQL_PWD={}", "mysql"],
        ["-c", "ipmitool -U admin -P '{}' sdr|grep Fan"],
        ["-c", "curl -H 'Authorization: Bearer {}' x"],
        ["-d", '{"password": "{}"}'],
    ],
)
def test_a_password_goes_from_the_command_and_from_what_it_printed(arguments):
    command = ["/usr/bin/tool", *(argument.replace("{}", "hunter2") for argument in arguments)]
    settings, said = cleaned({"command": command}, {"hunter2": ["login with hunter2 failed"]})
    assert "hunter2" not in json.dumps(settings)
    assert settings["command"][0] == "/usr/bin/tool"
    assert said == {"REDACTED": ["login with REDACTED failed"]}


def test_what_only_looks_like_a_password_stays():
    command = [
        "check_disk",
        "-p",
        "/raid",
        "-P",
        "443",
        "--password-file",
        "/etc/pw",
        "--bypass",
        "cache",
        "-w",
        "9",
    ]
    settings = {"command": command, "token_file": "/etc/token", "severity": {"BAD_TOKEN": "warn"}}
    said = "3 tests passed=3 on /raid; tokens=5; sec=sys"
    assert cleaned(settings, said, environ={"PWD": "/raid"}) == (settings, said)


def test_a_short_guess_spares_the_other_checks_evidence():
    def check(name, settings):
        return {
            "result": {"name": name, "type": name},
            "case": {"settings": settings, "observation": "proto=tcp"},
        }

    checks = [check("command", {"command": ["probe", "-p", "tcp"]}), check("vast", {})]
    content = {"format": "", "config": {}, "checks": checks, "history": ["tcp refused"]}
    content = secrets.remove(content, [], {}, set())
    assert [each["case"]["observation"] for each in content["checks"]] == ["proto=REDACTED", "proto=tcp"]
    assert content["history"] == ["REDACTED refused"]


def test_every_env_value_goes_without_wrecking_the_evidence():
    env = {"NCCL_DEBUG": "WARN", "N": 1, "LICENCE": "abc-def", "DB_PASSWORD": "done", "DIR": "/scratch"}
    said = {"end": "done", "stderr": "NCCL WARN 1 abc-def on /scratch, login done"}
    settings, said = cleaned({"env": env, "path": "/scratch"}, said)
    assert settings == {"env": dict.fromkeys(env, "REDACTED"), "path": "/scratch"}
    assert said == {"end": "done", "stderr": "NCCL WARN 1 REDACTED on /scratch, login REDACTED"}


@pytest.mark.parametrize(
    ("said", "left"),
    [
        ('json "op\\"en sesame 42"', 'json "REDACTED"'),
        ("url op%22en%20sesame%2042", "url REDACTED"),
        ('cut at op"en ses...', "cut at REDACTED"),
        ("esame 42 is the tail", "REDACTED is the tail"),
        ("inherited xyzzy9", "inherited REDACTED"),
        (
            "from an old config: --token plugh, password=plover",
            "from an old config: --token REDACTED, password=REDACTED",
        ),
    ],
)
def test_a_secret_goes_in_any_spelling(said, left):
    assert cleaned({}, said, ['op"en sesame 42'], {"SITE_TOKEN": "xyzzy9"})[1] == left


def test_a_password_in_a_url_goes_decoded_too():
    command = ["curl", "https://admin:p%40ss%20word@bmc.example/"]
    assert cleaned({"command": command}, "p@ss word was refused")[1] == "REDACTED was refused"


@pytest.mark.parametrize(
    "script",
    ["tool -P 'it'\\''s-hunter2'", r"tool -P hunter\$2", 'tool --password "hunter"2', "tool -P a all"],
)
def test_a_script_goes_whole_if_its_password_cannot_be_cut_out(script):
    assert cleaned({"command": ["sh", "-c", script]}, "")[0] == {"command": ["sh", "-c", "REDACTED"]}


def test_a_password_goes_from_a_shells_trace():
    said = cleaned({"command": ["tool", "-P", "it's-hunter2"]}, r"+ login 'it'\''s-hunter2'")[1]
    assert said == "+ login 'REDACTED'"


def test_a_long_word_that_is_nearly_random_stays():
    """A pattern that backtracks would take minutes over it."""
    command = ["tool", "a1" * 65_000 + "!"]
    assert secrets.masked(command, "command") == command


@example(["abc"], "abc")
@given(st.lists(st.text("-pP:=' \"\\ab;"), max_size=5), st.text("abc'\"\\ $=", min_size=1))
def test_any_command_loses_its_password_and_keeps_its_shape(others, password):
    command = cleaned({"command": ["tool", "--password", password, *others]}, "")[0]["command"]
    assert (command[:3], len(command)) == (["tool", "--password", "REDACTED"], 3 + len(others))


def test_the_agents_token_goes_even_from_an_operators_note(node):
    token = node.write("token", "made-up-token-1\n")
    node.configure("[checks.host]", agent=f'autodetect = false\ntoken_file = "{token}"')
    node.serve()
    node.request("/v1/drill", "POST", body='{"seconds": 600, "why": "try made-up-token-1"}')
    text = node.healthctl("snapshot", "-o", "-").stdout
    assert "made-up-token-1" not in text
    replayed = node.healthctl("check", "--replay", "-", stdin=text).stdout
    assert "gate prolog: DENY (as recorded) MAINTENANCE[DRILL]" in replayed
    assert "try REDACTED" in replayed


@pytest.mark.slow
def test_a_command_that_prints_its_secrets_still_replays(node):
    table = """
[checks.env]
type = "command"
command = ["/bin/sh", "-c", "echo \\"$2 and $LICENCE refused|$LICENCE=1\\"; exit 2", "bmc", "-P", "hunter2"]
env = { LICENCE = "swordfish" }
"""
    node.configure(table)
    node.serve()
    assert node.gate().endswith("REDACTED and REDACTED refused")
    text = node.healthctl("snapshot", "-o", "-").stdout
    assert ("hunter2" in text, "swordfish" in text) == (False, False)
    # Under the real config, whose secrets are no change of the command.
    (replayed,) = json.loads(node.healthctl("check", "--json", "--replay", "-", stdin=text).stdout)[
        "snapshots"
    ]
    assert replayed["checks"] == [check["result"] for check in json.loads(text)["checks"]]
    assert replayed["reason"] == "COMMAND_FAILED[CRITICAL]: REDACTED and REDACTED refused"


@pytest.mark.parametrize(
    "mistake",
    [
        'command = "ipmitool -P 48151623 sdr"',
        'command = ["ipmitool", "-P", 48151623]',
        'command = ["true"]\nenv = { PIN = 48151623 }',
    ],
)
def test_a_refused_config_is_not_quoted_with_its_password(tmp_path, mistake):
    (tmp_path / "config.toml").write_text(f"[checks.command]\n{mistake}\n")
    with pytest.raises(ConfigError, match=r"checks\.command\.(command|env): expected") as refusal:
        read_config(str(tmp_path / "config.toml"))
    assert "48151623" not in str(refusal.value)
