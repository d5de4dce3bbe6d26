"""Have a release write its fixtures and its list of public names. Needs root, for private namespaces.

Usage: python -m tests.released.make CHECKOUT NAME [PART ...]
  CHECKOUT  the release's source, such as from `git archive`
  NAME      its folder in tests/released/fixtures/
  PART      faulty, draining, held, burnin or names (default: all)
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.node import HEALTHCTL, REPOSITORY, Node, eventually
from tests.released import names
from tests.released.nodes import FIXTURES, FullNode, SmallNode, set_clocks
from tests.standins.dcgm import ISOLATE, document, outcome

# Paths and the host's name get into what is stored, so the release runs under neutral ones.
_ISOLATED = """
checkout=$1 repository=$2 python=$3 && shift 3
hostname gpu001
ip link set lo up
mount -t tmpfs -o mode=755 srv /srv
mkdir /srv/healthctl && cd /srv/healthctl
cp -r "$checkout"/* . && rm -rf tests && cp -r "$repository/tests" .
exec env -i PATH=/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH="$PWD" "$python" -m tests.released.make --inside "$@"
"""


def run(node, *arguments, codes=(0,)):
    done = node.healthctl(*arguments)
    assert done.returncode in codes, done
    return done.stdout


def boot(node, number):
    """The boots are 25 minutes apart, and the third is the last."""
    if number > 1:
        node.reboot()
    set_clocks(node, (number - 3) * 1500)
    node.serve()


def keep_state(node, out):
    node.stop()
    shutil.copytree(node.state_dir, out / "state", ignore=shutil.ignore_patterns("evidence"))
    (out / "history.json").write_text(run(node, "history", "--json"))


def faulty(node, out):
    """Every check's memory, grace, the fleet guard, a failed verdict, a checkpoint, a silence and a drill."""
    full = FullNode(node)
    tray = full.tray
    tray.gpus.set(0, remap_pending=1)
    for number in (1, 2, 3):
        boot(node, number)
    tray.gpus.heal(0)
    full.connect("vast")
    run(node, "check", codes=(2,))
    node.stop()
    set_clocks(node, 70)  # the grace of scratch is over
    node.serve()
    # The guard counts only for a node that nothing else keeps out.
    run(node, "silence", "hbm", "--for", "1m", "--why", "a second look")
    full.slurm.others_drained_for("hc: VAST_NOT_READY[TRANSPORT_DEGRADED]: the server is down")
    assert full.slurm.sync() == "leave"
    run(node, "silence", "hbm", "--stop")
    node.request("/v1/epilog?job=41", "POST")
    full.dcgm.answer(document(memory={1: outcome("Fail", "A memory mismatch was detected", ISOLATE)}), 226)
    run(node, "check", "dcgm", codes=(2,))
    tray.log_xid(1, 48, "pid=41877, name=python3, An uncorrectable double bit error (DBE) has been detected")
    node.log_kernel("EDAC MC0: 1 UE memory read error on CPU_SrcID#0_MC#0_Chan#0_DIMM#0")
    tray.imex.start("INITIALIZING")
    run(node, "check", codes=(2,))
    run(node, "silence", "kernel", "--for", "2h", "--why", "the DIMM is on order")
    run(node, "drill", "--for", "2h", "--why", "testing the pager")
    assert node.gate(job=42).startswith("DENY")
    run(node, "snapshot", "--note", "Made up, on stand-in hardware.", "-o", out / "snapshot.json")
    tray.drives[0].plan(pace=0)
    with subprocess.Popen([HEALTHCTL, "check", "nvme_selftest"], env=node.env, stderr=subprocess.DEVNULL):
        eventually(lambda: len(tray.drives[0].commands("self-test-log")) > 3)
        node.stop(signal.SIGKILL)
    keep_state(node, out)
    shutil.copytree(f"{node.socket}.grace", out / "run/agent.sock.grace")
    del node.env["HEALTHCTL_CONFIG"]
    (out / "replay.json").write_text(
        run(node, "check", "--replay", out / "snapshot.json", "--json", codes=(2,))
    )


def drain_twice(small):
    """Once with a reboot, and once more in the last boot."""
    node = small.node
    boot(node, 1)
    small.drain()
    assert small.slurm.sync() == "reboot"
    boot(node, 2)
    assert small.slurm.sync() == "undrain"
    boot(node, 3)
    small.drain()
    small.clear()


def draining(node, out):
    """Drained for a fault that is now cleared, so it owes `validate`."""
    drain_twice(SmallNode(node))
    keep_state(node, out)


def held(node, out):
    """A repeat offender that is paused, and an agent that has refused a config."""
    small = SmallNode(node)
    drain_twice(small)
    for _ in range(2):
        assert small.slurm.sync() == "undrain"
        small.drain()
        small.clear()
    run(node, "pause", "--for", "2h", "--why", "new firmware")
    node.config.write_text(f"misspelt = true\n{node.config.read_text()}")
    node.agent.send_signal(signal.SIGHUP)
    eventually(lambda: "CONFIG_REJECTED" in node.log())
    keep_state(node, out)


def burnin(node, out):
    """Every stage, and one of them fails."""
    loaded = names.LoadedNode(node)
    loaded.dcgm.answer(document(memory={1: outcome("Fail", "A memory mismatch was detected", ISOLATE)}), 226)
    set_clocks(node, 0)
    run(node, "burnin", "--output", node.root / "results", codes=(2,))
    [result] = node.root.glob("results/*/burnin.json")
    shutil.copy(result, out)
    (out / "report.json").write_text(
        run(node, "report", out, "--json", "--csv", out / "report.csv", codes=(2,))
    )


def public_names(node, out):
    for stem, found in [*names.of_the_command(node), ("package", names.of_the_package())]:
        (out / f"{stem}.txt").write_text("".join(f"{name}\n" for name in sorted(found)))


PARTS = {"faulty": faulty, "draining": draining, "held": held, "burnin": burnin, "names": public_names}


def inside(folder, *parts):
    for part in parts or PARTS:
        with contextlib.closing(Node("/srv/node")) as node:
            out = Path("/srv", part)
            out.mkdir()
            PARTS[part](node, out)
        shutil.rmtree(node.root)
        shutil.rmtree(Path(folder, part), ignore_errors=True)
        shutil.copytree(out, Path(folder, part))


def main(checkout, name, *parts):
    script = ["sh", "-ec", _ISOLATED, "make", Path(checkout).resolve(), REPOSITORY, sys.executable]
    os.execvp("unshare", ["unshare", "--mount", "--uts", "--net", *script, FIXTURES / name, *parts])


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    inside(*sys.argv[2:]) if sys.argv[1] == "--inside" else main(*sys.argv[1:])
