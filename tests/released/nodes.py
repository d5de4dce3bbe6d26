"""The nodes on which a release wrote the fixtures. The tests build the same nodes again, to open them."""

import os
import shutil
import time
from pathlib import Path

from tests.share import ROOT
from tests.standins.dcgm import Dcgm
from tests.standins.nvme import devices_key
from tests.standins.tray import install_tray

HERE = Path(__file__).parent
FIXTURES = HERE / "fixtures"

# When the last boot of each fixture was written: 2026-01-05T10:00:00Z, an hour after that boot.
WALL, UPTIME = 1_767_607_200, 3600
LAST_BOOT = "boot-3"
SERVERS = {"vast": 8, "scratch": 9}  # the last byte of each share's server address
LOST_GPU = "NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus."

_SCONTROL = """#!/bin/sh
case $* in
*show*) /bin/cat "${0%/*}/shown" ;;
*) echo "$*" >>"${0%/*}/orders" ;;
esac
"""


def set_clocks(node, seconds):
    """From now on, the node's new processes live `seconds` after WALL and UPTIME."""
    node.env["SHIFT_CLOCKS"] = f"{WALL + seconds - time.time()} {UPTIME + seconds - time.monotonic()}"
    node.env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(HERE / "clock"), os.environ.get("PYTHONPATH")])
    )


def restore(node, fixture):
    """Give the node what a release left, ten minutes later in the same boot."""
    shutil.copytree(fixture / "state", node.state_dir)
    if (fixture / "run").exists():
        shutil.copytree(fixture / "run", node.socket.parent)
    node.write("proc/sys/kernel/random/boot_id", f"{LAST_BOOT}\n")
    set_clocks(node, 600)


class Slurm:
    """Scripts in place of Slurm's commands, for the node gpu001. `table` goes in its config."""

    def __init__(self, node):
        self._node = node
        self.table = f'[slurm]\nnode = "gpu001"\nbin_dir = "{node.root}/bin"\nundrain_after_seconds = 0\n'
        node.write("bin/scontrol", _SCONTROL).chmod(0o755)
        node.write("bin/orders", "")
        self.show("")
        self.others_drained_for("")

    def show(self, reason):
        state = f"   State=IDLE+DRAIN\n   Reason={reason} [root@10]\n" if reason else "   State=IDLE\n"
        self._node.write("bin/shown", state)

    def others_drained_for(self, reason):
        rows = "".join(f"echo 'gpu00{number}|{number}|{reason}'\n" for number in (2, 3, 4))
        self._node.write("bin/sinfo", f"#!/bin/sh\necho 'gpu001|Unknown|none'\n{rows}").chmod(0o755)

    def orders(self):
        return (self._node.root / "bin/orders").read_text().splitlines()

    def sync(self):
        """The move of one `healthctl slurm sync`. A drain or a return then shows in the node's state."""
        done = self._node.healthctl("slurm", "sync")
        assert done.returncode == 0, done.stderr
        move, _, why = done.stdout.strip().partition(": ")
        if move in ("drain", "undrain"):
            self.show(why if move == "drain" else "")
        return move


class FullNode:
    """A healthy tray with every passive check, two active ones and a second share, `scratch`."""

    def __init__(self, node):
        self.node, self.tray, self.slurm, self.dcgm = node, install_tray(node), Slurm(node), Dcgm(node)
        (node.root / "scratch").mkdir()
        self.mount()
        self.connect(*SERVERS)
        self.tray.configure(
            f'[checks.scratch]\ntype = "vast"\npath = "{node.root}/scratch"\nmin_established_peers = 1\n'
            "[checks.imex]\nstart_grace_seconds = 300\n[checks.dcgm]\n"
            f"[checks.nvme_selftest]\n{devices_key(self.tray.drives[:1])}\n"
            "poll_seconds = 0.05\nmax_wait_minutes = 60\n"
            f'{self.slurm.table}guard_codes = ["VAST_NOT_READY"]\n',
            vast="min_established_peers = 1",
        )

    def mount(self, root="rw"):
        lines = (
            f"{40 + n} 1 0:{60 + n} / {self.node.root / name} rw - nfs server:/{name} "
            f"rw,vers=3,proto=tcp,addr=198.51.100.{n}\n"
            for name, n in SERVERS.items()
        )
        self.node.write("proc/self/mountinfo", ROOT.replace("rw", root) + "".join(lines))

    def connect(self, *shares):
        """Only these shares have a connection to their server."""
        lines = (f"0: 2C0200C0:02BC {SERVERS[name]:02X}6433C6:0801 01 00000000:00000000\n" for name in shares)
        self.node.write("proc/net/tcp", "sl local_address rem_address st\n" + "".join(lines))


class SmallNode:
    """Only `xid` can drain it, and `validate` runs `dcgm`. Its fourth drain makes it a repeat offender."""

    def __init__(self, node):
        self.node, self.slurm, self.dcgm = node, Slurm(node), Dcgm(node)
        node.configure(
            '[checks.xid]\nrepeat_window_seconds = 1\n[checks.dcgm]\n[gates.validate]\nrun = ["dcgm"]\n'
            f'[gates.site]\nchecks = ["dcgm"]\n{self.slurm.table}reboot = true\nmax_drains = 4\n'
        )

    def drain(self):
        self.node.log_kernel(LOST_GPU)
        assert self.slurm.sync() == "drain"

    def clear(self):
        assert self.node.healthctl("clear", "xid", "--why", "reset by hand").returncode == 0
