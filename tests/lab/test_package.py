"""The deb and its units in the guest. One installation serves the file, until a test removes it."""

import collections
import contextlib
import json
import re
from pathlib import Path

import pytest

from agent import __version__
from tests.lab.chroot import prepared
from tests.lab.nfs import Nfs
from tests.node import REPOSITORY, eventually, markers
from tests.released.nodes import LOST_GPU

pytestmark = pytest.mark.timeout(1500)

SITE = "/etc/healthctl/conf.d/site.toml"
KERNEL_LOG = "/run/log.fifo"
PROLOG = "/etc/healthctl/slurm/prolog.sh"
DROP_IN = "/run/systemd/system/healthctl.service.d"
VAST = '[checks.vast]\nprobe_subdir = "open"\nprobe_user = "nobody"\n'
ENFORCING = "[agent]\nenforce = true\nautodetect = false\n"
# An emulated agent is slow to its first result. Grace, which outlives a restart, then answers for it.
HASTY = "[gates.prolog]\nbudget_seconds = 1\nerror_grace_seconds = 3600\nshared_grace_seconds = 3600\n"
CURL = "curl -s -m 200 --unix-socket /run/healthctl/agent.sock"
FILES = "find /etc /usr/bin /usr/lib /usr/share /var/lib /run -xdev -name '*healthctl*' -prune"


class Installation:
    def __init__(self, guest, lab_work):
        self.guest = guest
        [self.deb] = (lab_work / "deb").glob("*.deb")

    def purge(self):
        print(self.run("journalctl -n 200 -u healthctl"))
        self.run(f"""dpkg -P healthctl
            rm -rf /etc/healthctl /host/healthctl_*.deb {DROP_IN}
            systemctl daemon-reload""")

    def run(self, command, **options):
        return self.guest.run(command, timeout=600, **options).stdout

    def show(self, name):
        return self.run(f"systemctl show healthctl --value -p {name}").strip()

    def gate(self):
        return self.run(f"{CURL} http://localhost/gate/prolog", check=False).strip()

    def check(self, *names):
        reply = self.run(f"{CURL} -d '{json.dumps({'names': names})}' http://localhost/v1/check")
        return json.loads(reply.splitlines()[-1])["result"]["checks"]

    def configure(self, text):
        """A signal, since the unit's own reload starts Python to validate the config as well."""
        reloads = "journalctl -u healthctl -o cat | grep -c 'reloaded the config' || true"
        before = self.run(reloads)
        self.guest.write(SITE, text)
        self.run(f"kill -HUP {self.show('MainPID')}")
        eventually(lambda: self.run(reloads) != before, 90)

    @contextlib.contextmanager
    def gate_callers(self):
        """Counts, at the end, the answers to callers who asked all along."""
        answers = collections.Counter()
        script = self.guest.copy(Path(__file__).with_name("gate_caller.py"))
        self.run(f"(python3 -IS {script} /run/calls.stop; touch /run/calls.done) >/run/calls 2>&1 &")
        try:
            self.run("until test -s /run/calls; do sleep 0.2; done")
            yield answers
        finally:
            ending = "touch /run/calls.stop; until test -e /run/calls.done; do sleep 0.2; done"
            answers.update(self.run(f"{ending}; cat /run/calls; rm /run/calls*").splitlines())


@pytest.fixture(scope="module")
def installed(guest, lab_work):
    """Installed while the share that it watches was hung."""
    with contextlib.closing(Nfs(guest)) as nfs:
        node, server = Installation(guest, lab_work), nfs.mount("/vast")
        guest.write(SITE, f"{VAST}probe_timeout_seconds = 3\n")
        try:
            with nfs.unreachable(server):
                node.run(f"dpkg -i {guest.copy(node.deb)}")
                hung = eventually(lambda: [m for m in markers(node.check("vast")[0]) if "VAST" in m], 200)
                node.first_look = node.show("ActiveState"), hung, node.gate()
            yield node
        finally:
            node.purge()


def test_it_installs_and_starts_observing_while_the_share_is_hung(installed):
    state, vast, gate = installed.first_look
    assert state == "active"
    assert "VAST_NOT_READY[HUNG]" in vast
    assert gate == "ADMIT"
    assert installed.run("systemctl is-enabled healthctl.socket healthctl").split() == ["enabled"] * 2
    assert installed.run("stat -c %a /run/healthctl/agent.sock") == "600\n"


@pytest.mark.full
def test_every_check_sees_in_the_sandbox_what_it_sees_outside(installed, guest):
    def gist(checks):
        return {check["name"]: (check["status"], markers(check)) for check in checks}

    named = '[checks.nvme]\n[checks.rdma]\n[checks.disk]\npaths = ["/", "/usr", "/tmp", "/root"]\n'
    patient = "[agent]\nbudget_seconds = 80\nper_check_timeout_seconds = 80\n"
    with guest.roce_port():
        installed.configure(f"{patient}{named}{VAST}probe_timeout_seconds = 60\n")
        eventually(lambda: installed.check("vast")[0]["status"] == "pass", 120)
        guest.warn_nvme(4)
        try:
            inside = installed.check()
            outside = json.loads(installed.run("healthctl check --local --json", check=False))["checks"]
        finally:
            guest.warn_nvme(0)
    assert gist(inside) == gist(outside)
    statuses = {check["name"]: check["status"] for check in inside}
    assert "error" not in statuses.values(), inside
    assert [statuses[name] for name in ("vast", "disk", "nvme")] == ["pass", "pass", "fail"]
    assert "skip" not in (statuses["rdma"], statuses["kernel"], statuses["host"])
    pid = installed.show("MainPID")
    assert len(set(installed.run(f"readlink /proc/{{1,{pid}}}/ns/mnt").split())) == 1
    assert "Seccomp:\t2" in guest.read(f"/proc/{pid}/status")


@pytest.mark.full
def test_the_limits_bind_the_agent_but_not_an_active_check(installed, guest):
    limits = "group=/sys/fs/cgroup$(cut -d: -f3 /proc/{}/cgroup); echo $group; cat $group/{{memory,cpu}}.max"
    guest.write("/root/rank", f"#!/bin/bash\n({limits.format('self')}) >/run/rank.saw\n", 0o755)
    rank = (
        '[checks.all_reduce]\nbackend = "torch"\ntorch_backend = "gloo"\nranks = 1\npython = "/root/rank"\n'
    )
    try:
        installed.configure(ENFORCING + rank)
        eventually(lambda: installed.check("all_reduce") and guest.succeeds("test -s /run/rank.saw"), 120)
        group, memory, *cpu = guest.read("/run/rank.saw").splitlines()
    finally:
        installed.run("rm -f /run/rank.saw /root/rank")
    assert re.fullmatch(r"/sys/fs/cgroup/system.slice/healthctl-active-\w+\.scope", group)
    assert (memory, cpu) in [("max", []), ("max", ["max 100000"])]
    agents = installed.run(limits.format(installed.show("MainPID"))).splitlines()
    assert agents[1:] == [str(2 << 30), "400000 100000"]
    eventually(lambda: not installed.run("systemctl list-units -q --all 'healthctl-active-*'"), 60)


@pytest.mark.full
def test_no_request_fails_across_restarts(installed):
    restarts = 20
    installed.configure(ENFORCING + HASTY + VAST)
    eventually(lambda: installed.check("vast")[0]["status"] == "pass", 120)
    with installed.gate_callers() as answers:
        restart = (
            "systemctl restart healthctl; cat /sys/fs/cgroup/system.slice/healthctl.service/cgroup.procs"
        )
        pids = {installed.run(restart).split()[0] for _ in range(restarts)}
    assert len(pids) == restarts
    assert answers.keys() == {"socket ADMIT", "tcp ADMIT"}, answers


@pytest.mark.full
def test_a_restart_waits_for_no_unkillable_process_and_the_watchdog_replaces_a_frozen_agent(installed, guest):
    """One restart serves both: it takes up the shorter watchdog."""
    guest.write(f"{DROP_IN}/lab.conf", "[Service]\nWatchdogSec=6\nTimeoutStopSec=100\n")
    installed.run("systemctl daemon-reload")
    join = "echo $$ >/sys/fs/cgroup/system.slice/healthctl.service/cgroup.procs"
    # A write to a frozen file system cannot be killed.
    installed.run(f"""truncate -s 8M /run/ice.img; mke2fs -q -t ext4 /run/ice.img
        mount --mkdir -o loop /run/ice.img /run/ice; fsfreeze -f /run/ice
        sh -c '{join}; exec mkdir /run/ice/stuck' & echo $! >/run/ice.pid
        sh -c '{join}; exec sleep 1000' & echo $! >/run/stray.pid
        until grep -q percpu_rwsem /proc/$(cat /run/ice.pid)/wchan; do sleep 0.1; done""")
    try:
        installed.run("systemctl restart healthctl")
        assert "disk sleep" in installed.run("cat /proc/$(cat /run/ice.pid)/status")
        assert not guest.succeeds("test -d /proc/$(cat /run/stray.pid)")
        assert "timed out" not in installed.run("journalctl -u healthctl -o cat _PID=1")
    finally:
        installed.run("fsfreeze -u /run/ice; umount -l /run/ice; rm -rf /run/ice* /run/stray.pid")

    # The running agent keeps the short watchdog. Under emulation, its successor could miss it while answering.
    # systemd follows SIGABRT with SIGCONT, which could let the stopped agent accept the request as it dies.
    guest.write(f"{DROP_IN}/lab.conf", "[Service]\nWatchdogSignal=SIGKILL\n")
    installed.run("systemctl daemon-reload")
    frozen = installed.show("MainPID")
    installed.run(f"kill -STOP {frozen}")
    # Asked of the frozen agent, and answered by its successor.
    assert installed.gate() == "ADMIT", installed.run("journalctl -n 30 -u healthctl")
    assert installed.show("MainPID") != frozen
    assert "Watchdog timeout" in installed.run("journalctl -u healthctl -o cat")


@pytest.mark.full
def test_removal_keeps_only_config_and_state_and_a_purge_keeps_nothing(installed):
    installed.run(f"rm -rf {DROP_IN}; dpkg -r healthctl")
    left = {path for path in installed.run(FILES).split() if not path.startswith("/var/lib/dpkg/")}
    assert left == {"/etc/healthctl", "/etc/default/healthctl", "/var/lib/healthctl"}
    assert installed.run("systemctl list-units -q --all 'healthctl*'; ss -Hltn sport 19400") == ""
    assert "/usr/lib/healthctl" not in installed.run("ps -eo args")
    installed.run("dpkg -P healthctl")
    assert installed.run(FILES) == ""


@pytest.fixture
def bare(guest, lab_work):
    """Without the package. Its kernel log is a FIFO, so a later agent knows a record only from the state."""
    node = Installation(guest, lab_work)
    node.run(f"dpkg -P healthctl; mkfifo {KERNEL_LOG}; sleep infinity <>{KERNEL_LOG} & echo $! >/run/log.pid")
    yield node
    node.purge()
    node.run(f"kill $(cat /run/log.pid); rm {KERNEL_LOG} /run/log.pid")


@pytest.mark.full
def test_the_released_package_upgrades_and_comes_back_with_its_config_and_fault(bare, guest, lab_work):
    released = guest.copy(prepared(lab_work, "release/*.deb"))
    patient = "budget_seconds = 80\nper_check_timeout_seconds = 80\n"
    guest.write(SITE, f'{ENFORCING}{patient}[checks.xid]\n[paths]\nkmsg = "{KERNEL_LOG}"\n')
    bare.run(f"dpkg -i {released}")
    assert bare.gate() == "ADMIT"
    bare.run(f"""echo "4,0,$(cut -d. -f1 /proc/uptime)000000,-;{LOST_GPU}" >{KERNEL_LOG}
        echo '# ours' | tee -a /etc/healthctl/config.toml /etc/healthctl/slurm/epilog.sh""")
    assert bare.gate().startswith("DENY XID_ERROR[79]")
    kept = f"cat {SITE} /etc/healthctl/config.toml /etc/healthctl/slurm/epilog.sh"
    before, released_prolog = bare.run(kept), guest.read(PROLOG)

    def change_to(package, version):
        with bare.gate_callers() as answers:
            said = bare.run(f"dpkg -i {package}")
        assert {answer.partition(":")[0] for answer in answers} == {
            f"{way} DENY XID_ERROR[79]" for way in ("socket", "tcp")
        }, answers
        assert f'version="{version}"' in bare.run("curl -s http://127.0.0.1:19400/metrics")
        assert bare.run(kept) == before
        assert "hc: XID_ERROR[79]" in bare.run(f"! SLURM_JOB_ID=1 {PROLOG} 2>&1")
        assert bare.run("systemctl is-enabled healthctl.socket healthctl").split() == ["enabled"] * 2
        return said

    assert "epilog.sh.new" in change_to(guest.copy(bare.deb), __version__)
    assert guest.read(PROLOG) == (REPOSITORY / "config/slurm/prolog.sh").read_text()
    change_to(released, "0.1.0")
    assert guest.read(PROLOG) == released_prolog
