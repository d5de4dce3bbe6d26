import gzip
import os

import msgspec
import pytest

from agent.cli.adhoc import with_settings
from agent.config import files, hostlist
from agent.config.tables import Tables
from agent.engine import configuration
from agent.errors import UsageError
from agent.state import database, keys
from checks.contract.judging import encode
from checks.readers import saved_log

TOO_MUCH = {
    "deep table": ("[" + "a." * 1500 + "a]", "nested"),
    "deep key": ("a." * 300_000 + "a = 1", "nested"),
    "deep list": ("a = " + "[" * 50_000, "nested"),
    "just too deep": ("[" + "a." * 40 + "a]", "nested more than 32 deep"),
    "large": ("#" * (1 << 20), "larger than 1 MiB"),
    "inf": ("[checks.vast]\nmin_free_gib = inf", "checks.vast.min_free_gib: expected a number"),
    "nan": ("[checks.x]\nlimits = [{ a = nan }]", "checks.x.limits.a: expected a number"),
    "huge": (f"[checks.vast]\nmin_free_gib = {10**400}", "<= 9e18"),
    "not UTF-8": ("# caf\udce9", "not UTF-8"),
}


@pytest.fixture
def config(tmp_path):
    """Writes a config whose state folder has a last good one."""
    connection = database.connect(str(tmp_path), create=True)
    database.write(
        connection, {keys.LAST_GOOD_CONFIG: encode([("good", {"agent": {"budget_seconds": 14}})])}, []
    )
    connection.close()

    def write(text):
        text = f'[paths]\nstate_dir = "{tmp_path}"\n{text}\n'
        (tmp_path / "config.toml").write_bytes(text.encode(errors="surrogateescape"))
        return str(tmp_path / "config.toml")

    return write


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_config_past_a_limit_is_refused_and_the_last_good_one_is_used(config, name):
    used, rejection = configuration.read_or_last_good(config(TOO_MUCH[name][0]))
    assert used.agent.budget_seconds == 14
    assert TOO_MUCH[name][1] in rejection.detail


def test_so_is_one_that_breaks_the_code_that_reads_it(config, monkeypatch):
    monkeypatch.setattr("agent.config.reading.settle", lambda *arguments: {}["hunter2"])
    rejection = configuration.read_or_last_good(config(""))[1]
    assert "raised KeyError" in rejection.detail
    assert "hunter2" not in rejection.detail


def test_a_file_with_no_end_or_no_writer_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, words in (("/dev/zero", "larger than"), (str(tmp_path / "pipe"), "pipe with nothing")):
        assert files.locate(path)["listen"]
        with pytest.raises(files.ConfigError, match=words):
            configuration.read_config(path)


def test_many_dots_in_a_string_are_no_nesting():
    oid = "1." * 500 + "1"
    assert files.parse(f'command = ["snmpget", "{oid}"]')["command"][1] == oid


@pytest.mark.parametrize("text", ["a." * 5000 + "a=1", "a=" + "[" * 40 + "]" * 40, "min_free_gib=inf"])
def test_set_has_the_same_limits(text):
    with pytest.raises(UsageError, match=r"--set: .*(nested|finite)"):
        with_settings([], ["vast"], [text])


@pytest.mark.parametrize("text", ["n" + "[1-99999]" * 1000, "n" + "[1]" * 1000, "n" * 100_000 + "[1-99999]"])
def test_a_host_list_past_a_limit_is_refused_in_a_short_line(text):
    with pytest.raises(UsageError, match=r"^.{1,120} (makes the host list longer|gives a name of more)"):
        hostlist.expand(text)


@pytest.mark.parametrize("start", [b"", b"__CURSOR=s\n"])
def test_a_saved_log_with_an_endless_line_is_refused(tmp_path, start):
    (tmp_path / "log").write_bytes(
        gzip.compress(start + b"x" * (1 << 20)) + gzip.compress(b"x" * (1 << 20)) * 1200
    )
    with pytest.raises(saved_log.SavedLogError, match="line of more than 4 MiB"):
        list(saved_log.read(str(tmp_path / "log")))


@pytest.mark.parametrize("key", ["password", "api_token", "passwd", "community", "API_KEY", "argv"])
def test_a_refusal_does_not_quote_a_plugin_s_secret(key):
    with pytest.raises(files.ConfigError, match="expected a string, not what is written"):
        Tables({}).convert("checks.bmc", {key: 12345678}, msgspec.defstruct("Settings", [(key, str)]))
