import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config import files
from agent.config.files import ConfigError
from agent.config.show import as_toml, effective, toml_value
from agent.engine.configuration import build, read_config


@pytest.fixture
def write(tmp_path):
    def write(text, name="config.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(tmp_path / name)

    return write


def test_no_config_is_needed():
    config = build([])
    assert not config.checks["disk"].named
    assert "vast" not in config.checks
    assert config.agent.listen == "127.0.0.1:19400"
    assert (config.gates["prolog"].budget_seconds, config.gates["validate"].budget_seconds) == (15, 300)


def test_later_files_win_key_by_key(write):
    main = write('[checks.vast]\npath = "/a"\nmin_free_gib = 1')
    write('[checks.vast]\npath = "/c"', "conf.d/20.toml")
    write('[checks.vast]\npath = "/b"', "conf.d/10.toml")
    write("not toml", "conf.d/30.toml.bak")
    settings = read_config(main).checks["vast"].settings
    assert (settings.path, settings.min_free_gib) == ("/c", 1)


def test_an_error_names_the_file_that_has_the_key(write):
    main, extra = write("[checks.vast]"), write("[checks.vast]\npth = 1", "conf.d/site.toml")
    with pytest.raises(ConfigError, match=f"^{extra}: checks.vast.pth: unknown key; did you mean path"):
        read_config(main)


def test_a_check_can_be_renamed_aliased_or_disabled(write):
    text = '[checks.scratch]\ntype = "vast"\n[checks.vast_mount]\n[checks.disk]\nenabled = false'
    checks = read_config(write(text)).checks
    assert (checks["scratch"].type, checks["vast_mount"].type, "disk" in checks) == ("vast", "vast", False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[agent]\nintervall_seconds = 5",
            "agent.intervall_seconds: unknown key; did you mean interval_seconds?",
        ),
        ("[agent]\ninterval = 5", "did you mean interval_seconds?"),
        ("[Agent]", "Agent: unknown table; did you mean agent?"),
        ("enforce = false", "enforce: belongs in the [agent] table"),
        ("[vast]", "did you mean [checks.vast]?"),
        ("[checks.VAST]", "no check of type VAST; did you mean vast?"),
        ('[agent]\nbudget_seconds = "15s"', 'expected a number, not "15s"; write it with no quotes or unit'),
        ('[agent]\nenforce = "false"', "agent.enforce: expected true or false"),
        ("[agent]\nbudget_seconds = 0", "agent.budget_seconds: expected a number > 0"),
        ("[agent]\nbudget_seconds = inf", "agent.budget_seconds: expected a number <="),
        ("[agent]\nbudget_seconds = nan", "agent.budget_seconds: expected a number"),
        ('[agent]\nlisten = "19400"', "agent.listen: listen must be HOST:PORT"),
        ("[agent]\nper_check_timeout_seconds = 20", "20 is above budget_seconds (15)"),
        (
            "[checks.vast]\ntimeout_seconds = 20",
            "checks.vast.timeout_seconds: 20 is above agent.budget_seconds",
        ),
        ("[checks.vast]\nprobe_timeout_seconds = 13", "13 is above the check's timeout (12)"),
        ("[agent]\ninterval_seconds = 100", "agent.interval_seconds: disk runs every 100 s"),
        ("[gates.prolog]\nmax_age_seconds = 10", "gates.prolog.max_age_seconds: disk runs every 30 s"),
        ('[checks.vast]\npath = "vast"', "must be absolute"),
        ('[checks.vast]\nexpected_fstypes = "nfs"', 'write ["nfs"]'),
        (
            '[checks.vast]\nexpected_source_pattern = "("',
            "expected_source_pattern is not a regular expression",
        ),
        ('[checks.vast]\nseverity = { NOSPACE = "warn" }', "no such reason; did you mean NO_SPACE?"),
        ('[checks.vast]\nseverity = { NO_SPACE = "ignore" }', "use one of: skip, pass, warn"),
        ("[checks.vast]\nrequired = true", "applies to active checks alone"),
        ('[gates.night]\nchecks = ["dsk"]', "dsk is not an enabled check; did you mean disk?"),
        ("[gates.night]\nchecks = []", "would admit unchecked"),
        ('[gates.prolog]\nrun = ["disk"]', "disk is not an enabled active check"),
        (
            '[slurm]\nguard_codes = ["VAST_NOTREADY"]',
            "no check has the code VAST_NOTREADY; did you mean VAST_NOT_",
        ),
        ('[slurm]\nguard_codes = ["vast_not_ready"]', "did you mean VAST_NOT_READY?"),
        ('[slurm]\nguard_codes = ["VAST_NOT_READY[HUNGG]"]', "has no reason HUNGG; did you mean HUNG?"),
        ('[slurm]\nguard_codes = ["VAST_NOT_READY[HUNG"]', "slurm.guard_codes: write CODE or CODE[REASON]"),
        ('[checks.gpu]\nignore = ["0000:18:00.0", "3"]', 'a PCI address, such as "0000:3b:00.0", not "3"'),
        ('[agent]\nignore_gpus = ["GPU-5ca1"]', "agent.ignore_gpus: expected a PCI address"),
        ("[checks.gpu]\nignore_gpus = []", "belongs in the [agent] table"),
        ('[checks.dcgm]\nparameters = ["x"]', "expected TEST.PARAMETER=VALUE"),
        ('[checks.kernel]\npatterns = [{ reason = "x", pattern = "y" }]', "a name in capitals"),
        ('[checks.kernel]\npatterns = [{ reason = "X" }]', "needs the key pattern, in item 1"),
        ('[checks.vast]\nprobe_subdir = ""', "expected some text"),
        ("[checks.vast]\nexpected_fstypes = []", "is empty; give it one item or more"),
        ("[checks.command]", "needs the key command"),
        ('[checks.vast]\nonly_on = "a"', "belongs at the top of the file"),
        ('only_on = "a"', "only_on: belongs in a file in conf.d"),
        ("checks = 3", "checks: must be a table"),
        ("[gates.Prolog]\nmax_age_seconds = 60", "no hook asks; did you mean prolog?"),
        ('[checks.vast]\nseverity = { NO_SPACE = "WARN" }', "'WARN'; use one of"),
        ("[agent]\nenforce = False", "in lower case"),
        ("[agent]\nenforce =\xa0false", "no-break or zero-width space"),
        ("[agent\n", "not valid TOML"),
        ("[checks.vast]\npath = \u201c/vast\u201d", "typographic quotes"),
        (b"[agent]\n\0\0", "NUL bytes"),
        (b"\n# caf\xe9\n", "line 2 has a byte that is not UTF-8"),
    ],
)
def test_a_mistake_is_refused_with_the_file_the_key_and_a_fix(write, text, words):
    file = write(text)
    with pytest.raises(ConfigError) as refusal:
        read_config(file)
    assert str(refusal.value).startswith(f"{file}: ")
    assert words in str(refusal.value)


@pytest.mark.parametrize(
    "code", ["VAST_NOT_READY", "XID_ERROR[999]", "COMMAND_FAILED[OURS]", "KERNEL_FAULT[EVICTED]"]
)
def test_the_guard_takes_a_check_that_this_node_lacks_and_a_sites_own_reason(write, code):
    pattern = '[[checks.kernel.patterns]]\nreason = "EVICTED"\npattern = "evicted"'
    assert read_config(write(f'{pattern}\n[slurm]\nguard_codes = ["{code}"]')).slurm.guard_codes == (code,)


def test_the_guard_takes_an_undeclared_code_only_where_a_command_could_print_it(write):
    text = '[slurm]\nguard_codes = ["BMC[PSU_LOST]"]\n[checks.command]\ncommand = ["/bin/true"]\n'
    assert read_config(write(text)).slurm.guard_codes == ("BMC[PSU_LOST]",)
    with pytest.raises(ConfigError, match="no check has the code BMC"):
        read_config(write(text + 'format = "nagios"'))


def test_a_default_timeout_is_cut_to_fit_a_short_budget(write):
    assert (
        read_config(write("[agent]\nbudget_seconds = 3\n[checks.vast]")).checks["vast"].timeout_seconds == 3
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_reads_the_same_however_it_was_saved(write, encoding, newline):
    text = '[checks.vast]\npath = "/data/"  # caf\xe9\n'.replace("\n", newline)
    assert read_config(write(text.encode(encoding))).checks["vast"].settings.point == "/data"


def test_a_named_file_must_exist(tmp_path):
    with pytest.raises(ConfigError, match="No such file"):
        read_config(str(tmp_path / "none.toml"))


def test_root_refuses_a_config_that_others_can_write(write):
    file = write("")
    os.chmod(file, 0o666)
    if os.geteuid() == 0:
        with pytest.raises(ConfigError, match=r"others can write .* has mode 666"):
            read_config(file)
    else:
        assert read_config(file).documents == [(file, {})]


def test_the_state_is_found_even_from_a_broken_config(write):
    assert files.locate(write('[agent\n[paths] # ours\nstate_dir = "/s"\n???'))["state_dir"] == "/s"


def test_what_config_show_prints_is_a_config_that_means_the_same(write):
    config = read_config(
        write('[agent]\nbudget_seconds = 4\n[checks.vast]\nseverity = { "VAST_NOT_READY[HUNG]" = "warn" }')
    )
    again = read_config(write(as_toml(config), "again.toml"))
    assert effective(again)["checks"] == effective(config)["checks"]
    assert not again.checks["disk"].named


VALUES = st.recursive(
    st.booleans() | st.integers(-5, 500) | st.text(max_size=8) | st.sampled_from(["/a", "vast", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=4,
)
KEYS = st.sampled_from(
    ["type", "path", "severity", "listen", "socket", "run", "checks", "interval_seconds", "enabled"]
)


@given(VALUES)
def test_any_value_survives_being_shown(value):
    assert files.parse(f"v = {toml_value(value)}")["v"] == value


@given(st.sampled_from(["agent", "paths", "checks.vast", "checks.x", "gates.prolog", "slurm"]), KEYS, VALUES)
def test_any_value_for_any_key_is_used_or_refused_clearly(table, key, value):
    document = files.parse(f"[{table}]\n{key} = {toml_value(value)}")
    try:
        outcome = build([("f.toml", document)]).documents[0][0]
    except ConfigError as refusal:
        outcome = str(refusal)
    assert outcome.startswith("f.toml")
