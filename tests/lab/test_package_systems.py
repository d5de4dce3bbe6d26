"""The packages for other systems than the guest's: the rpm, another Python, and arm64. The old pip built them."""

import contextlib
import re
import subprocess

import pytest

from agent import __version__
from tests.lab.chroot import Chroot, assert_it_serves, prepared
from tests.lab.slurm import write_script
from tests.node import REPOSITORY

pytestmark = pytest.mark.full

FILES = "find /etc /usr /var/lib /run -xdev -name '*healthctl*' -prune"
KEPT = {"/etc/healthctl", "/etc/default/healthctl"}
ENABLED = "systemctl is-enabled healthctl.socket healthctl.service"
# Prints each module that had to be compiled. Python quotes the path only if it read bytecode.
COMPILED = """/usr/lib/healthctl/bin/python -IBv /usr/bin/healthctl check --help >/root/imports 2>&1
    grep -q "code object from '/usr/lib/healthctl/" /root/imports
    grep 'code object from /usr/lib/healthctl/' /root/imports || true"""


@pytest.fixture
def system(lab_work, tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda name: stack.enter_context(
            contextlib.closing(Chroot(prepared(lab_work, f"{name}/root"), tmp_path))
        )


def assert_files_are_where_the_docs_say(system, kind):
    page = (REPOSITORY / "docs/packages.md").read_text()
    table = page.partition("\n## What lands where\n")[2].partition("\n## ")[0]
    listed = [path for path, only in re.findall(r"`(/[^`]+)`(?: \((\w+)\))?", table) if only in ("", kind)]
    assert len(listed) > 10
    pages = "".join(page.read_text() for page in (REPOSITORY / "docs").rglob("*.md"))
    named = re.findall(r"/usr/share/healthctl/[\w/*.-]*[\w/]", pages)
    in_checkout = re.findall(r"(?<![\w/])config/((?:slurm|prometheus|grafana|notify)/[\w/*.-]*\w)", pages)
    paths = {*listed, *named, *(f"/usr/share/healthctl/{path}" for path in in_checkout)}
    system.run(f"ls -dL {' '.join(paths)}")
    assert system.run("find -L /usr/share/healthctl/{slurm,notify} -maxdepth 1 -type f ! -perm 755") == ""
    assert system.run("find /usr/lib/healthctl ! -type l '(' -perm /022 -o ! -user root ')'") == ""
    assert system.run(f"grep -rlF {REPOSITORY} /usr/lib/healthctl || true") == ""


def test_the_rpm_installs_verifies_serves_and_is_removed(system, lab_work, node, monkeypatch):
    rhel = system("bookworm")
    rhel.pose_as_rhel()
    rhel.copy(prepared(lab_work, "*.rpm"))
    said = rhel.run("cd /root; dnf install -y ./healthctl-*.rpm")
    assert "Prolog=/etc/healthctl/slurm/prolog.sh" in said
    assert rhel.run(ENABLED).split() == ["enabled"] * 2
    assert_files_are_where_the_docs_say(rhel, "rpm")
    assert rhel.run(COMPILED) == ""
    assert_it_serves(node, rhel.command_for(node), monkeypatch)
    assert rhel.run("rpm -V healthctl") == ""

    rhel.run("/usr/lib/healthctl/bin/python -IO /usr/bin/healthctl --version")  # leaves more bytecode
    assert "warning" not in rhel.run("dnf remove -y healthctl").lower()
    assert set(rhel.run(FILES).split()) == KEPT


def test_the_rpm_upgrades_and_goes_back_and_keeps_what_the_site_changed(system, lab_work):
    rhel = system("bookworm")
    rhel.pose_as_rhel()
    rhel.copy(prepared(lab_work, "older-rpm/*.rpm"), "/root/older")
    rhel.copy(prepared(lab_work, "*.rpm"))
    rhel.run("""rpm -i /root/older/*.rpm; systemctl disable healthctl
        echo '# ours' >>/etc/healthctl/config.toml""")
    for command, version in [("install -y ./", __version__), ("downgrade -y older/", "0.0.1")]:
        rhel.run(f"cd /root; dnf {command}healthctl-*.rpm; rpm -V healthctl")
        assert rhel.run("healthctl --version").split()[-1] == version
        assert ("# older" in rhel.run("cat /etc/healthctl/slurm/prolog.sh")) == (version == "0.0.1")
        assert rhel.run("tail -1 /etc/healthctl/config.toml") == "# ours\n"
        assert rhel.run(ENABLED, check=False).split() == ["disabled"] * 2


def test_a_deb_for_a_python_that_the_builder_lacks_works_there(system, lab_work, node, monkeypatch):
    debian = system("trixie")
    deb = debian.copy(prepared(lab_work, "*py3.13_amd64.deb"))
    assert ".pyc" not in debian.run(f"dpkg -c {deb}")
    assert "warning" not in debian.run(f"dpkg -i {deb}")
    assert debian.run(COMPILED) == ""
    assert_files_are_where_the_docs_say(debian, "deb")
    assert_it_serves(node, debian.command_for(node), monkeypatch)
    assert debian.run("dpkg -V healthctl") == ""

    assert "healthctl doctor" in debian.run("man healthctl")
    bash = """. /usr/share/bash-completion/bash_completion; _completion_loader healthctl || true
        complete -p healthctl"""
    assert "_shtab_healthctl" in debian.run(bash)
    assert debian.run("zsh -c 'autoload compinit; compinit -D; echo $_comps[healthctl]'") == "_healthctl\n"

    assert "/usr/lib/healthctl" not in debian.run("dpkg -P healthctl")  # as a folder that is not empty
    assert debian.run(FILES) == ""


def test_the_arm64_deb_serves_with_64_kib_pages(system, lab_work, node, monkeypatch):
    root, deb = system("arm64").root, prepared(lab_work, "*_arm64.deb")
    subprocess.run(f"dpkg-deb --fsys-tarfile {deb} | tar -xhC {root}", shell=True, check=True)
    # As a script in the interpreter's place, the emulator also runs the agent's children.
    python = root / "usr/lib/healthctl/bin/python"
    real, qemu = root / python.readlink().relative_to("/"), prepared(lab_work, "qemu/qemu-*")
    python.unlink()
    write_script(python, f'exec {qemu} -L {root} -p 65536 -0 {python} {real} "$@"')
    command = root / "healthctl"
    write_script(command, f'exec {python} -I {root}/usr/bin/healthctl "$@"')

    asking = "import mmap, os, aiohttp._http_parser, psutil; print(os.uname().machine, mmap.PAGESIZE)"
    assert subprocess.check_output([python, "-Ic", asking], text=True) == "aarch64 65536\n"
    assert_it_serves(node, command, monkeypatch)
