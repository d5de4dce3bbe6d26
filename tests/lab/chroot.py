"""A system from package.prepare, in which a test may install packages. Its changes end with the test."""

import contextlib
import os
import shutil
import subprocess

from tests.lab.slurm import write_script
from tests.released.nodes import LOST_GPU

ENV = {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}
# RHEL 9's names for what Debian has put in the chroot, of which rpm knows nothing.
AS_RHEL = """\
Name: base-system
Version: 9
Release: 1
Summary: base
License: none
Provides: python3.11, glibc = 2.34, libstdc++, /bin/sh, coreutils, curl, findutils, gawk, grep, sed
Provides: systemd, util-linux, system-release(releasever) = 9
%description
%files
"""


def prepared(lab_work, pattern):
    found = list((lab_work / "package").glob(pattern))
    assert len(found) == 1, f"no {pattern}: set HEALTHCTL_LAB_FULL=1 and add package to HEALTHCTL_LAB_PREPARE"
    return found[0].resolve()


class Chroot:
    def __init__(self, image, folder):
        self.root, self._mounts = folder / "root", contextlib.ExitStack()
        changes = folder / "changes"
        self._mount(changes, "-t", "tmpfs", "changes")
        for name in ("upper", "work"):
            (changes / name).mkdir()
        layers = f"lowerdir={image},upperdir={changes}/upper,workdir={changes}/work"
        self._mount(self.root, "-t", "overlay", "-o", layers, "system")
        self._mount(self.root / "proc", "-t", "proc", "proc")

    def _mount(self, folder, *how):
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", *how, folder], check=True)
        self._mounts.callback(subprocess.run, ["umount", "--lazy", folder], check=True)

    def close(self):
        self._mounts.close()

    def path(self, inside):
        return self.root / str(inside).lstrip("/")

    def run(self, command, check=True):
        """What `bash -ec COMMAND` printed, on either stream."""
        done = subprocess.run(
            [shutil.which("chroot"), self.root, "bash", "-ec", command],
            env=ENV,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert not check or done.returncode == 0, f"exit {done.returncode}: {command}\n{done.stdout}"
        return done.stdout

    def copy(self, file, folder="/root"):
        os.makedirs(self.path(folder), exist_ok=True)
        shutil.copy(file, self.path(folder))
        return f"{folder}/{file.name}"

    def pose_as_rhel(self):
        self.path("/root/base.spec").write_text(AS_RHEL)
        self.run("""mkdir -p /etc/rpm; echo '%_dbpath /var/lib/rpm' >/etc/rpm/macros
            rpmbuild -bb /root/base.spec; rpm -i /root/rpmbuild/RPMS/*/*.rpm""")

    def command_for(self, node):
        """A script that runs this system's healthctl on the node's files."""
        self._mount(self.path(node.root), "--bind", node.root)
        script = self.root.with_name("healthctl")
        write_script(script, f'exec chroot {self.root} /usr/bin/healthctl "$@"')
        return script


def assert_it_serves(node, command, monkeypatch):
    """With `command` as the node's healthctl: a probe runs in a child, the gate admits, and then denies."""
    monkeypatch.setattr("tests.node.HEALTHCTL", str(command))
    patient = "autodetect = false\nbudget_seconds = 80\nper_check_timeout_seconds = 80"
    node.configure('[checks.xid]\n[checks.disk]\npaths = ["/"]\nenforce = false\n', agent=patient)
    node.patience = 200
    node.serve()
    assert node.report()["disk"]["status"] != "error"
    assert node.gate() == "ADMIT"
    node.log_kernel(LOST_GPU)
    assert node.gate().startswith("DENY XID_ERROR[79]")
    assert "XID_ERROR[79]" in node.healthctl("status").stdout
    assert node.metric("check_status", check="xid", status="fail") == 1
    assert node.stop() == 0
    assert "Traceback" not in node.log()
