import json
import os
import re
import shutil
import stat

import pytest

from agent.config import files, shipped
from agent.engine.configuration import build
from agent.errors import UsageError
from agent.tools.install import layout
from agent.tools.install.setup import install
from tests.node import HEALTHCTL, REPOSITORY

CONFIG, SERVICE = "etc/healthctl/config.toml", "etc/systemd/system/healthctl.service"
PROLOG, EPILOG = "etc/healthctl/slurm/prolog.sh", "etc/healthctl/slurm/epilog.sh"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def setup(root, executable="/opt/healthctl/bin/healthctl"):
    return {os.path.relpath(c.path, root): c.outcome for c in install(str(root), executable)}


def test_it_writes_an_observing_installation_that_names_this_healthctl(node, root):
    mask = os.umask(0)
    try:
        done = node.healthctl("setup", "--root", root)
    finally:
        os.umask(mask)
    assert done.returncode == 0
    assert f"\nExecStart={HEALTHCTL} serve\n" in (root / SERVICE).read_text()
    assert "/usr/bin/healthctl" not in (root / SERVICE).read_text()
    assert f'HEALTHCTL_BIN="{HEALTHCTL}"' in (root / "etc/default/healthctl").read_text()
    assert not [path for path in root.rglob("*") if path.stat().st_mode & 0o022]
    hooks = re.findall(r"^\w+=/(.+)$", done.stdout, re.MULTILINE)
    assert [stat.S_IMODE((root / hook).stat().st_mode) for hook in hooks] == [0o755] * 3
    agent = build([files.read_document(str(root / CONFIG))]).agent
    assert (agent.enforce, agent.listen) == (False, "0.0.0.0:19400")

    again = json.loads(node.healthctl("setup", "--root", root, "--json").stdout)
    assert {file["outcome"] for file in again["files"]} == {"kept", "unchanged"}


def test_an_upgrade_replaces_our_files_and_keeps_the_site_s(root, tmp_path, monkeypatch):
    setup(root)
    (root / EPILOG).write_text("ours")
    (root / SERVICE).unlink()
    (root / SERVICE).symlink_to(os.devnull)
    config = (root / CONFIG).read_text()
    assert setup(root)[EPILOG] == "kept"
    assert not list(root.rglob("*.new"))

    release = tmp_path / "release"
    for folder in ("config", "systemd"):
        shutil.copytree(shipped.path(folder), release / folder)
    for name in ("config/config.toml", "config/slurm/prolog.sh", "config/slurm/epilog.sh"):
        (release / name).write_text("# new")
    monkeypatch.setattr(shipped, "path", lambda relative: str(release / relative))
    outcomes = setup(root)
    assert [outcomes[name] for name in (PROLOG, EPILOG, CONFIG, SERVICE)] == ["updated", *["kept"] * 3]
    texts = [(root / name).read_text() for name in (PROLOG, EPILOG, f"{EPILOG}.new", CONFIG)]
    assert texts == ["# new", "ours", "# new", config]
    assert (root / SERVICE).is_symlink()


def test_files_that_were_there_first_are_the_site_s(root):
    for name in (CONFIG, PROLOG):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("ours")
    for _ in range(2):
        setup(root)
        assert [(root / name).read_text() for name in (CONFIG, PROLOG)] == ["ours", "ours"]


def test_a_lost_hook_comes_back_but_not_the_config_that_would_end_enforcement(root):
    setup(root)
    (root / CONFIG).unlink()
    (root / PROLOG).unlink()
    setup(root)
    assert [(root / name).exists() for name in (CONFIG, PROLOG)] == [False, True]


def test_a_package_s_units_are_not_hidden(root):
    shutil.copytree(shipped.path("systemd"), root / "lib/systemd/system")
    assert SERVICE not in setup(root)


def test_an_awkward_path_is_quoted_or_refused(root):
    setup(root, "/opt/node health/healthctl")
    assert 'ExecStart="/opt/node health/healthctl" serve' in (root / SERVICE).read_text()
    with pytest.raises(UsageError, match="plainer path"):
        setup(root, "/opt/100%/healthctl")


def test_a_root_that_is_no_folder_is_named(node):
    done = node.healthctl("setup", "--root", node.config)
    assert done.returncode == 3
    assert re.fullmatch(f"healthctl: {node.config}/.*: Not a directory\n", done.stderr)


def test_the_first_config_s_comments_are_valid_and_its_defaults_true():
    text = (REPOSITORY / "config/config.toml").read_text()
    as_shipped = build([("config", files.parse(text))])
    uncommented = build([("config", files.parse(re.sub(r"(?m)^# (\[\S+\]$|\w+ = )", r"\1", text)))])
    assert {"vast", "scratch"} <= uncommented.checks.keys()
    assert (uncommented.slurm, uncommented.gates) == (as_shipped.slurm, as_shipped.gates)


def test_the_deployment_page_has_the_lines_that_setup_prints():
    assert "\n".join(layout.SLURM_CONF) in (REPOSITORY / "docs/deployment.md").read_text()
