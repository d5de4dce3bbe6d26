"""One folder for many nodes: only_on, preset = "auto", and validating it from elsewhere."""

import json
import os

import pytest
from msgspec import structs

from agent.config import boards, files, presets, reading
from agent.config.files import ConfigError
from agent.config.tables import _constraints
from agent.engine.configuration import build, preset_warning, read_config
from agent.tools import validation
from checks.catalog import built_in, built_in_types
from tests.node import markers
from tests.standins.nvml import add_pci_device, install_gpus

HOST = os.uname().nodename
H100, H100_PCIE, H200, B200, GB200, GB300, L40S = 0x2330, 0x2331, 0x2335, 0x2901, 0x2941, 0x31C2, 0x26B9


def fragment(node, name, text):
    return str(node.write(f"etc/conf.d/{name}.toml", text))


def on_bus(node, devices, switch=False):
    for number, device in enumerate(devices):
        folder = add_pci_device(node.sysfs, f"0000:{number:02x}:00.0", driver=None)
        (folder / "device").write_text(f"{device:#06x}\n")
    if switch:
        add_pci_device(node.sysfs, "0000:ff:00.0", pci_class="0x068000")


@pytest.mark.parametrize(
    ("only_on", "host", "applies"),
    [
        ('"gpu[001-072]"', "gpu007", True),
        ('"gpu[001-072]"', "GPU007.example.org", True),
        ('"gpu[001-072]"', "gpu7", False),
        ('"gpu[001-072]"', "gpu0071", False),
        ('["cpu1", "login*"]', "login-a", True),
        ('"r[1-2]n?"', "r2n5", True),
        ('"r[1-2]n?"', "r3n5", False),
        ('"*.east.example.org"', "n1.west.example.org", False),
    ],
)
def test_only_on_names_hosts(only_on, host, applies):
    assert files.applying([("f", files.parse(f"only_on = {only_on}"))], host) == [("f", {})] * applies


def test_a_node_answers_to_its_slurm_name_and_not_to_a_hooks_environment(node, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "b")
    node.configure('[slurm]\nnode = "a"')
    fragment(node, "a", 'only_on = "a"\n[checks.disk]')
    other = fragment(node, "b", 'only_on = "b"\n[checks.vast]\ntypo = 1')
    config = read_config(str(node.config))
    assert (list(config.checks), config.source.left_out) == (["disk"], (other,))
    assert "b.toml: checks.vast.typo" in validation.here(str(node.config)).warnings[0]


@pytest.mark.parametrize("value", ['""', "[]", "3", '"gpu[1-"', '"gpu[9-1]"', '"n[1-99999999]"'])
def test_a_bad_only_on_is_refused_on_every_node(node, value):
    fragment(node, "a", f"only_on = {value}")
    with pytest.raises(ConfigError, match=r"a\.toml: only_on: "):
        read_config(str(node.config))


@pytest.mark.parametrize("rest", ["", "\n[broken"])
def test_a_command_finds_its_own_nodes_socket(node, rest):
    fragment(node, "a", f'only_on = "{HOST}"\n[paths]\nsocket = "/ours"{rest}')
    fragment(node, "b", f'only_on = "elsewhere"\n[paths]\nsocket = "/theirs"{rest}')
    assert files.locate(str(node.config))["socket"] == "/ours"


@pytest.mark.parametrize(
    ("devices", "switch", "machine", "preset"),
    [
        ([], False, "", ""),
        ([H100] * 8, True, "", "h100"),
        ([H100] * 7, False, "", "h100"),
        ([H100] * 4, True, "", "h100"),
        ([H100] * 4, False, "", ""),
        ([H100] * 16, True, "", ""),
        ([H200] * 8, True, "", "h200"),
        ([H100_PCIE] * 8, False, "", ""),
        ([H100] * 8 + [L40S], True, "", ""),
        ([B200] * 4, False, "", "b200"),
        ([B200] * 4, False, "Standard PC (QEMU)", ""),
        ([B200] * 8, False, "Standard PC (QEMU)", "b200"),
        ([GB300] * 3, False, "", "gb300"),
        ([GB300] * 3, False, "Virtual Machine", ""),
        ([GB300], False, "", ""),
        ([GB200] * 4, False, "GB200 NVL4", ""),
        ([GB200] * 3, False, "GB200 NVL72", "gb200"),
    ],
)
def test_auto_picks_only_where_it_is_sure(node, devices, switch, machine, preset):
    on_bus(node, devices, switch)
    node.write("sys/class/dmi/id/product_name", machine)
    node.configure('preset = "auto"')
    config = read_config(str(node.config))
    assert config.agent.preset == preset
    assert config.source.choice.startswith(f"auto picked {preset or 'none'} (")
    assert preset_warning(config) is None


def test_auto_knows_a_virtual_machine_by_its_cpu_and_passes_over_an_ignored_display_card(node):
    on_bus(node, [L40S] + [H100] * 7, switch=True)
    node.configure('preset = "auto"', agent='ignore_gpus = ["00000000:00:00.0"]')
    assert read_config(str(node.config)).agent.preset == "h100"
    node.write("proc/cpuinfo", "processor : 0\nflags : fpu hypervisor sse\n")
    assert read_config(str(node.config)).agent.preset == ""


def test_every_preset_has_a_board_with_its_count():
    for name in presets.names():
        config = build([("f", {"preset": name})])
        assert config.checks["gpu"].settings.expected_count == boards.BOARDS[name].gpus


@pytest.mark.parametrize(
    ("preset", "device", "shown"),
    [("gb300", H100, "H100"), ("h100", H200, "H200"), ("a100", L40S, "10de:26b9"), ("h100", H100_PCIE, None)],
)
def test_a_preset_for_another_gpu_warns(node, preset, device, shown):
    on_bus(node, [device] * 8)
    node.configure(f'preset = "{preset}"')
    warning = preset_warning(read_config(str(node.config)))
    assert shown in warning.detail if shown else warning is None


def test_the_documents_that_are_stored_mean_the_same_anywhere(node):
    on_bus(node, [GB300] * 4)
    node.configure(agent='preset = "h100"')
    fragment(node, "a", f'only_on = "{HOST}"\npreset = "auto"')
    stored = files.merge(read_config(str(node.config)).documents)[0]
    assert ("only_on" in stored, "preset" in stored, stored["agent"]["preset"]) == (False, False, "gb300")


def test_nodes_with_the_same_files_have_the_same_digest():
    def digest(host, *texts):
        written = [(str(number), files.parse(text)) for number, text in enumerate(texts)]
        return reading.settle(written, host, reading.from_hardware).source.digest

    shared = 'only_on = "a"\n[checks.disk]'
    assert digest("a", shared) == digest("b", f"# a remark\n{shared}", '[slurm]\nnode = "b"')
    assert digest("a", shared) != digest("a", shared, "[agent]\nenforce = false")
    assert digest("a", shared) != digest("a", 'only_on = "a"')


def test_a_folder_is_judged_as_each_named_node_would_see_it(node):
    node.configure('preset = "auto"', agent='autodetect = false\ntoken_file = "/missing"')
    fragment(node, "a", 'only_on = "gpu*"\n[checks.scratch]\ntype = "vast"')
    fragment(node, "b", 'only_on = "gpu[1-2],login2"\n[checks.scratch]\npath = "/scratch"')
    node.config.chmod(0o666)
    views = validation.by_content(str(node.config), "gpu[1-3],login1", None)
    assert {view.nodes: list(view.config.checks) for view in views} == {
        "gpu[1-2]": ["scratch"],
        "gpu3": ["scratch"],
        "login1": [],
    }
    assert "imex" in validation.by_content(str(node.config), "gpu1", "gb300")[0].config.checks
    with pytest.raises(ConfigError, match=r"^on login2: .*no check of type scratch"):
        validation.by_content(str(node.config), "gpu1,login[1-2]", None)


@pytest.mark.parametrize(
    "text",
    [
        '[checks.scratch]\npath = "/scratch"\nseverity = { NO_SPACE = "warn" }',
        "[checks.command]\nactive = true",
        '[agent]\ntls_key_file = "/key"\nper_check_timeout_seconds = 40',
        '[gates.night]\nchecks = ["scratch"]',
        'only_on = "other*"\npreset = "auto"',
    ],
)
def test_a_fragment_may_lean_on_other_files(node, text):
    file = node.write("source", text)
    file.chmod(0o666)
    assert next(validation.of_fragment(str(file)).lines()) == f"valid as a fragment: {file}"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[checks.scratch]\npath = "scratch"', "must be absolute"),
        ('[checks.scratch]\nmin_free_gib = 1\npth = "/a"', "checks.scratch.pth: unknown key"),
        ('[checks.scratch]\ntype = "vsat"', "did you mean vast"),
        ('[checks.vast]\nexpected_source_pattern = "("', "not a regular expression"),
        ('[checks.vast]\nseverity = { NOSPACE = "warn" }', "did you mean NO_SPACE"),
        ('[agent]\nlisten = "19400"', "HOST:PORT"),
        ("[slurm]\nmanag = true", "did you mean manage"),
        ("[gates.night]\nbudget_seconds = 0", "gates.night.budget_seconds"),
        ('only_on = "a["', "unmatched bracket"),
        ('onlyon = "a"', "did you mean only_on"),
        ('preset = "gb3000"', "no preset gb3000"),
        ("agent = 1", "must be a table"),
    ],
)
def test_a_fragment_is_refused_for_what_no_other_file_could_mend(node, monkeypatch, text, words):
    monkeypatch.setattr("agent.engine.plugins.installed", dict)
    with pytest.raises(ConfigError, match=words):
        validation.of_fragment(str(node.write("source", text)))


@pytest.mark.parametrize("flag", ["--fragment", "--content-only"])
def test_ansible_can_validate_a_file_that_others_could_write(node, flag):
    file = node.write("tmp/source", '[agent]\ntoken_file = "/not/there/yet"')
    file.chmod(0o666)
    done = node.healthctl("config", "validate", flag, file)
    assert (done.returncode, done.stderr) == (0, "")


def test_every_pattern_has_plain_words_for_a_refusal():
    for name in built_in_types():
        for field in structs.fields(built_in(name).settings):
            assert all(m.description for m in _constraints(field.type) if m.pattern), (name, field.name)


@pytest.mark.slow
def test_a_replay_under_another_config_takes_the_name_and_the_board_from_the_snapshot(node):
    install_gpus(node, "gb300", count=3)
    node.configure('[checks.gpu]\n[slurm]\nnode = "tray7"')
    node.healthctl("snapshot", "--output", snapshot := node.root / "snapshot.json")
    new = node.write("new/config.toml", "[agent]\nautodetect = false")
    node.write("new/conf.d/trays.toml", 'only_on = "tray*"\npreset = "auto"')
    done = node.healthctl("check", "gpu", "--replay", snapshot, "--config", new, "--json")
    assert done.returncode == 2, done.stderr
    assert markers(json.loads(done.stdout)["snapshots"][0]["checks"][0]) == ["GPU_UNHEALTHY[MISSING]"]


def test_one_file_of_conf_d_is_not_taken_for_the_whole_config_of_a_node(node):
    file = node.write("etc/conf.d/gpu.toml", 'only_on = "gpu[1-4]"')
    done = node.healthctl("config", "validate", file, "--node", "gpu1")
    assert done.returncode == 3
    assert "name the config.toml beside conf.d" in done.stderr
