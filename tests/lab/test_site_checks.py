"""A site's own checks: Debian's Nagios plugins as they come, and the example plugin installed with pip."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest

from tests.node import REPOSITORY, markers

PLUGINS = "/usr/lib/nagios/plugins"


def table(name, *command, more=""):
    return f'[checks.{name}]\ntype = "command"\ncommand = {json.dumps(list(map(str, command)))}\n{more}\n'


def test_real_nagios_plugins_give_their_verdicts_and_their_data_as_gauges(node):
    stamp = node.write("stamp", "x" * 42)
    os.chown(stamp, 65534, 65534)  # data, unlike code, may be anyone's
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        commands = {
            "load": "check_load -w 9000,9000,9000 -c 9999,9999,9999",
            "space": f"check_disk -w 0% -c 0% -p {node.root}",
            "procs": "check_procs -c 1:",
            "age": f"check_file_age -w 9000 -c 9999 {stamp}",
            "tcp": f"check_tcp -H 127.0.0.1 -p {port}",
            "warns": "check_dummy 1 soon",
            "usage": "check_load --no-such-option",
            "negated": f"negate {PLUGINS}/check_dummy 2",
        }
        node.configure(
            "".join(
                table(name, *f"{PLUGINS}/{line}".split(), more="enforce = false" * (name == "usage"))
                for name, line in commands.items()
            )
        )
        statuses = {name: result["status"] for name, result in node.serve().report().items()}
        assert statuses == dict.fromkeys(commands, "pass") | {"warns": "warn", "usage": "error"}
        assert node.gate() == "ADMIT"
        assert node.metric("command_value", check="load", label="load15") >= 0
        assert node.metric("command_value", check="procs", label="procs") >= 2
        assert node.metric("command_value_bytes", check="age", label="size") == 42
        assert 0 < node.metric("command_value_seconds", check="tcp", label="time") < 12
        used = shutil.disk_usage(node.root).used
        assert node.metric("command_value_bytes", check="space") == pytest.approx(used, rel=0.2)
        page = node.request("/metrics")[1]
        lint = subprocess.run(["promtool", "check", "metrics"], input=page, text=True, capture_output=True)
        assert lint.returncode == 0, lint.stderr
    assert node.gate("validate").startswith("DENY COMMAND_FAILED[CRITICAL]: connect to address 127.0.0.1")


def test_root_runs_no_script_of_another_user_and_a_dead_share_blocks_nothing(node, hung_mount):
    script = node.write("theirs", f"touch {node.root}/ran\n")
    os.chown(script, 65534, 65534)
    node.configure(
        table("theirs", "sh", script)
        + table("on_share", hung_mount.path / "check", more="timeout_seconds = 2")
        + table("at_share", f"{PLUGINS}/check_file_age", hung_mount.path / "file", more="timeout_seconds = 2")
    )
    report = node.serve().report()
    assert f"{script} belongs to user 65534" in report["theirs"]["findings"][0]["detail"]
    assert not (node.root / "ran").exists()
    assert markers(report["on_share"]) == markers(report["at_share"]) == ["CHECK_ERROR[TIMEOUT]"]
    assert "has been stuck" in node.check("at_share")["findings"][0]["detail"]


@pytest.mark.full
def test_the_example_plugin_installs_beside_healthctl_and_runs(node, lab_work):
    venv, example = node.root / "venv", REPOSITORY / "examples/plugin"
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(lab_work / "wheels"), "PIP_CONFIG_FILE": os.devnull}
    subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
    for package in (*lab_work.glob("healthctl-*.whl"), example):
        subprocess.run([venv / "bin/pip", "install", "-q", "--no-compile", package], env=offline, check=True)

    def healthctl(*arguments):
        done = subprocess.run(
            [venv / "bin/healthctl", *arguments], env=node.env, capture_output=True, text=True
        )
        return done.returncode, done.stdout + done.stderr

    node.write("sys/class/hwmon/hwmon0/fan1_input", "800\n")
    (node.sysfs / "class/hwmon/hwmon0/device").symlink_to("../../../devices/chip")
    node.configure("[checks.fans]")
    assert healthctl("check", "fans") == (0, "PASS fans: fans watched: 1\n")
    code, said = healthctl("check", "fans", "--set", "min_rpm=1000")
    assert (code, said.partition(" turns")[0]) == (2, "FAIL fans: FAN_UNHEALTHY[SLOW]: chip/fan1")
    assert "Replace the fan." in healthctl("explain", "FAN_UNHEALTHY[SLOW]")[1]
    node.configure('preset = "gb300"\n[checks.fans]\nmin_rmp = 1')  # the presets are in the wheel, too
    assert "checks.fans.min_rmp: unknown key; did you mean min_rpm?" in healthctl("config", "validate")[1]


def test_the_example_plugin_s_own_tests_pass():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", REPOSITORY / "examples/plugin"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
