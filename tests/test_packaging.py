"""The lock, what the builder refuses, and the install scripts. tests/lab/ builds and installs the packages."""

import importlib
import itertools
import re
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from decoding import decode
from tests.node import REPOSITORY

LOCKS = REPOSITORY / "packaging/lock"
PROJECT = decode((REPOSITORY / "pyproject.toml").read_text(), syntax="toml")
TARGETS = list(itertools.product(["x86_64", "aarch64"], ["3.10", "3.11", "3.12", "3.13", "3.14"]))


@pytest.fixture
def stage(monkeypatch):
    monkeypatch.syspath_prepend(REPOSITORY / "packaging")
    return importlib.import_module("stage")


@pytest.fixture
def assemble(stage):
    return importlib.import_module("assemble")


def versions(stage, lock, target):
    found = {}
    for pin, hashes in stage.pins(LOCKS / lock, target):
        [exact] = pin.specifier
        assert exact.operator == "=="
        assert hashes
        assert pin.name not in found
        found[pin.name] = exact.version
    return found


@pytest.mark.parametrize(
    ("lock", "wanted"),
    [("runtime.txt", PROJECT["project"]["dependencies"]), ("tools.txt", PROJECT["build-system"]["requires"])],
)
def test_the_lock_meets_pyproject_on_every_target(stage, lock, wanted):
    for target in itertools.starmap(stage.Target, TARGETS):
        locked = versions(stage, lock, target)
        for requirement in filter(target.needs, map(Requirement, wanted)):
            version = locked.get(canonicalize_name(requirement.name))
            assert version, f"{requirement} is not locked for {target}: run `make lock`"
            assert version in requirement.specifier, f"{requirement} is locked at {version}: run `make lock`"


def test_the_lock_has_no_dependency_that_pyproject_dropped():
    entries = re.split(r"\n(?=\w)", (LOCKS / "runtime.txt").read_text())
    direct = {entry.partition("==")[0] for entry in entries if "(pyproject.toml)" in entry}
    assert direct == {
        canonicalize_name(Requirement(text).name) for text in PROJECT["project"]["dependencies"]
    }


def test_the_lock_names_no_host_or_folder():
    for lock in LOCKS.iterdir():
        assert not re.search(r"://|^-(?!c runtime)|\s/", lock.read_text(), re.MULTILINE), lock


def test_markers_are_judged_for_the_target_and_not_for_this_python(stage):
    old, new = (stage.Target("aarch64", python) for python in ("3.10", "3.12"))
    assert "tomli" in versions(stage, "runtime.txt", old)
    assert "tomli" not in versions(stage, "runtime.txt", new)
    assert all(pin.marker is None for pin, _ in stage.pins(stage.LOCK, old))


def test_either_name_of_an_architecture_is_taken_and_an_rpm_is_for_rhel_9(assemble):
    assert assemble.choose_target("deb", "arm64", "3.12") == ("aarch64", "3.12")
    assert assemble.choose_target("rpm", "aarch64", "") == ("aarch64", "3.11")


@pytest.mark.parametrize(
    ("architecture", "python", "cause"),
    [
        ("riscv64", "3.12", "ARCH=arm64"),
        ("amd64", "3.9", "3.10 or later"),
        ("amd64", "3.12.1", "PYTHON=3.12"),
    ],
)
def test_a_target_without_a_package_is_refused(assemble, architecture, python, cause):
    with pytest.raises(SystemExit, match=cause):
        assemble.choose_target("deb", architecture, python)


@pytest.mark.parametrize(
    ("holds", "restarts"), [("is-enabled", True), ("is-active", True), ("neither", False)]
)
def test_an_upgrade_does_not_start_an_agent_that_was_disabled_and_stopped(holds, restarts):
    script = f""". {REPOSITORY}/packaging/functions.sh
        systemd_runs() {{ true; }}
        systemctl() {{ case $* in *{holds}*) ;; *is-*) return 1 ;; *) echo "$*" ;; esac; }}
        restart_agent systemctl"""
    calls = subprocess.check_output(["sh", "-ec", script], text=True).splitlines()
    assert calls == ["daemon-reload", *["restart healthctl.service"] * restarts]
