"""examples/ansible, run by real Ansible inside a chroot. systemd does not run there, so nothing starts."""

import contextlib
import json
import re
import shutil

import pytest

from tests.lab.chroot import Chroot, prepared
from tests.node import REPOSITORY

pytestmark = pytest.mark.full

EXAMPLE = "/root/examples/ansible"
CONFIG = "cd /etc/healthctl; tail -n +1 config.toml conf.d/*"


class Site:
    def __init__(self, system, package):
        self.system, self.fleet = system, system.path(f"{EXAMPLE}/fleet")
        shutil.copytree(REPOSITORY / "examples/ansible", system.path(EXAMPLE))
        system.copy(package, "/root/dist")
        local = "ansible_connection=local ansible_python_interpreter=/usr/bin/python3 ansible_pipelining=true"
        system.path(f"{EXAMPLE}/inventory").write_text(f"node {local}\n")

    def play(self, options="", fails=False):
        """Run the README's command. Gives its output, and keeps the number of changes."""
        [command] = re.findall(r"```sh\n(.*)\n```", self.system.path(f"{EXAMPLE}/README.md").read_text())
        said = self.system.run(f"cd {EXAMPLE}; {command} {options}", check=not fails)
        assert f"failed={int(fails)}" in said, said
        self.changes = int(re.search(r"changed=(\d+)", said)[1])
        return said

    def enforces(self):
        return json.loads(self.system.run("healthctl config show --json"))["agent"]["enforce"]


@pytest.mark.parametrize(("name", "package"), [("trixie", "*py3.13_amd64.deb"), ("bookworm", "*.rpm")])
def test_the_role_installs_observing_and_then_changes_nothing(lab_work, tmp_path, name, package):
    with contextlib.closing(Chroot(prepared(lab_work, f"{name}/root"), tmp_path)) as system:
        if package.endswith("rpm"):
            system.pose_as_rhel()
        site = Site(system, prepared(lab_work, package))
        (site.fleet / "conf.d/eager.toml").write_text("[agent]\nenforce = true\n")
        site.play()
        assert not site.enforces()
        assert 'only_on = "gpu*"' in system.run(CONFIG)
        site.play()
        assert site.changes == 0


def test_a_config_takes_effect_only_if_the_whole_folder_is_valid(lab_work, tmp_path):
    with contextlib.closing(Chroot(prepared(lab_work, "bookworm/root"), tmp_path)) as system:
        site = Site(system, prepared(lab_work, "*.rpm"))
        system.run("rpm -i --nodeps /root/dist/*.rpm; echo '# by hand' >/etc/healthctl/conf.d/own.toml")
        before = system.run(CONFIG)
        enforce = "--tags config -e healthctl_enforce=true"
        # Valid alone, but no file has this check.
        (site.fleet / "conf.d/gate.toml").write_text('[gates.prolog]\nchecks = ["scratch"]\n')
        assert "scratch" in site.play(enforce, fails=True)
        assert system.run(CONFIG) == before
        assert system.run("find /run -name 'healthctl-draft-*'") == ""

        shutil.rmtree(site.fleet / "conf.d")
        site.play(enforce)
        assert site.enforces()
        assert system.run("ls /etc/healthctl/conf.d").split() == ["own.toml.removed", "zz-enforce.toml"]
