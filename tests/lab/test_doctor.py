"""`healthctl doctor` against real Slurm, mount namespaces and a mount that never answers."""

import json
import shutil
import subprocess

from agent.tools.install.layout import HOOK_FOLDER, SLURM_CONF
from tests.lab.slurm import HOOKS
from tests.node import HEALTHCTL, eventually


def doctor(node, *arguments):
    report = json.loads(node.healthctl("doctor", "--json", "--timeout", "30", *arguments).stdout)
    return {
        topic["name"]: {f["reason"]: f["detail"] for f in topic["findings"]} for topic in report["checks"]
    }


def test_it_asks_for_the_lines_that_setup_prints_and_outlasts_a_frozen_controller(slurm):
    cluster = slurm()
    (node,) = cluster.nodes
    assert doctor(node)["slurm"].keys() == {
        "NO_PROLOG",
        "NO_EPILOG",
        "HOLDS_JOBS",
        "LATE_PROLOG",
        "NO_RETURN",
    }

    hooks = shutil.copytree(HOOKS, cluster.root / "hooks")
    subprocess.run(["chmod", "-R", "go-w", hooks], check=True)
    with cluster.conf.open("a") as conf:
        print(*(line.replace(HOOK_FOLDER, str(hooks)) for line in SLURM_CONF), sep="\n", file=conf)
    cluster.scontrol("reconfigure")
    assert doctor(node)["slurm"].keys() == {"STRANDS_NODES"}
    node.configure("[slurm]\nresume_down = true")  # as in the config that setup writes
    assert doctor(node)["slurm"] == {}

    (hooks / "prolog.sh").chmod(0o777)
    node.configure('[slurm]\nnode = "stranger"\nresume_down = true')
    assert doctor(node)["slurm"].keys() == {"WRITABLE", "UNKNOWN_NODE"}

    with cluster.frozen_controller():
        assert "gave no answer" in doctor(node, "--timeout", "3")["slurm"]["UNANSWERED"]


def test_a_hung_mount_is_named_and_hangs_nothing(slurm, hung_mount):
    (node,) = slurm().nodes
    shown = f"ClusterName = lab\nProlog = {hung_mount.path}/prolog.sh\n   State=IDLE"
    node.write("bin/scontrol", f"#!/bin/sh\necho '{shown}'\n").chmod(0o755)
    node.configure(f'[slurm]\nbin_dir = "{node.root}/bin"')
    found = doctor(node, "--timeout", "3")["slurm"]
    assert found["UNANSWERED"].startswith(f"{hung_mount.path}/prolog.sh gave no answer")
    assert {"ON_A_SHARE", "HOLDS_JOBS"} <= found.keys()  # what it had found by then

    found = doctor(node, "--timeout", "1", "--config", hung_mount.path / "config.toml")
    assert str(hung_mount.path) in found["config"]["UNANSWERED"]


def test_an_agent_that_sees_a_share_read_only_is_found_out(slurm):
    (node,) = slurm().nodes
    share = node.root / "share"
    share.mkdir()
    node.configure(f'[checks.vast]\npath = "{share}"')
    subprocess.run(["mount", "-t", "tmpfs", "fleet", share], check=True)
    try:
        sandboxed = f"mount -o remount,bind,ro {share} && exec {HEALTHCTL} serve"
        node.log_file.touch()
        node.agent = subprocess.Popen(["unshare", "--mount", "sh", "-c", sandboxed], env=node.env)
        eventually(node.socket.exists)
        detail = doctor(node)["mounts"]["OTHER_VIEW"]
        assert "ro), but for slurmd on fleet" in detail
    finally:
        node.stop()
        subprocess.run(["umount", "-l", share], check=True)
