import json

import pytest

from agent.config import files, presets
from agent.config.files import ConfigError
from agent.config.show import as_toml, effective
from agent.engine.configuration import build
from tests.node import markers
from tests.standins.imex import install_imex
from tests.standins.nvml import install_gpus

KINDS = {
    "a100": (8, 12, "nvlink"),
    "b200": (8, 18, "nvlink"),
    "gb200": (4, 18, "mnnvl"),
    "gb300": (4, 18, "mnnvl"),
    "h100": (8, 18, "nvlink"),
    "h200": (8, 18, "nvlink"),
}


def config(*texts):
    return build([(f"{number}.toml", files.parse(text)) for number, text in enumerate(texts)])


def expects(*texts):
    checks = effective(config(*texts))["checks"]
    return (
        checks["gpu"]["expected_count"],
        checks["nvlink"]["expected_links"],
        checks["all_reduce"]["transport"],
    )


def test_each_preset_sets_what_its_kind_has():
    assert {name: expects(f'preset = "{name}"') for name in presets.names()} == KINDS


def test_the_sites_keys_win_from_any_file():
    assert expects("[checks.gpu]\nexpected_count = 2", '[agent]\npreset = "GB300"') == (2, 18, "mnnvl")
    assert expects('[agent]\npreset = "gb300"', 'preset = "a100"') == KINDS["a100"]
    assert expects('preset = "gb300"', 'preset = ""') == (None, None, "nvlink")
    assert "nvlink" not in config('preset = "h100"\n[checks.nvlink]\nenabled = false').checks
    own = config('preset = "h100"\n[checks.gpu]\ntype = "command"\ncommand = ["true"]')
    assert own.checks["gpu"].type == "command"


@pytest.mark.parametrize("key", ['mode = "per_job"', "enabled = false"])
def test_a_rack_with_no_standing_imex_daemon_is_not_asked_for_mnnvl(key):
    assert expects(f'preset = "gb200"\n[checks.imex]\n{key}') == (4, 18, "nvlink")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ('preset = "gb3000"', "0.toml: preset: no preset gb3000; did you mean gb300"),
        ('preset = "../slurm/x"', "use one of: a100, b200"),
        ("preset = true", "no preset True"),
        ('preset = "h100"\n[agent]\npreset = "a100"', "keep one"),
        ('preset = "h100"\nagent = 1', "agent: must be a table"),
        ('preset = "h100"\nchecks = 1', "checks: must be a table"),
        ('preset = "h100"\n[checks]\ngpu = 1', "0.toml: checks.gpu: must be a table"),
    ],
)
def test_a_bad_preset_is_refused_with_the_fix(text, problem):
    with pytest.raises(ConfigError, match=problem):
        config(text)


def test_config_show_names_the_preset_and_means_the_same():
    first = config('preset = "gb300"\n[checks.hbm]\nenabled = false')
    shown = as_toml(first)
    assert 'preset = "gb300"' in shown
    assert effective(config(shown)) == effective(first)


@pytest.mark.parametrize("kind", ["a100", "b200", "gb300"])
def test_a_healthy_node_passes_its_preset_and_the_report_says_what_it_left_out(node, kind):
    gpus = install_gpus(node, kind)
    install_imex(node)
    node.configure(f'preset = "{kind}"')
    report = json.loads(node.healthctl("check", "--json").stdout)
    assert {check["status"] for check in report["checks"]} == {"pass"}, report
    assert {"nvme", "nvme_selftest", "rdma", "vast", "all_reduce"} <= set(report["not_covered"])
    assert not {"gpu", "nvlink", "hbm", "xid"} & set(report["not_covered"])
    if kind == "gb300":
        gpus.remove(1)
        assert markers(node.check("gpu")) == ["GPU_UNHEALTHY[MISSING]"]
