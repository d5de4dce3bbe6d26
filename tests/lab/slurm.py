"""A real Slurm cluster on loopback. Each node is a `tests.node.Node` with a host name and a slurmd."""

import contextlib
import ctypes
import itertools
import os
import re
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.node import HEALTHCTL, REPOSITORY, Node, eventually

LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWUTS = 0x04000000
PORTS = itertools.count(21000)  # Below the ephemeral range, and never reused.
HOOKS = REPOSITORY / "config/slurm"
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL"}
VERSIONS = os.environ.get("HEALTHCTL_LAB_SLURM", "").split()
LIB = "usr/lib/x86_64-linux-gnu"


@contextlib.contextmanager
def installed(unpacked):
    """Lay what slurm.prepare unpacked over /usr, where hooks and the agent look for Slurm's commands."""
    with contextlib.ExitStack() as mounts:

        def mount(folder, *how):
            subprocess.run(["mount", *how, f"/{folder}"], check=True)
            mounts.callback(subprocess.run, ["umount", "--lazy", f"/{folder}"], check=True)

        for folder in ("usr/bin", "usr/sbin", LIB):
            mount(folder, "-t", "overlay", "-o", f"lowerdir={unpacked / folder}:/{folder}", "slurm")
        # This hides the plugins of any Slurm that the machine has itself.
        mount(f"{LIB}/slurm-wlm", "--bind", unpacked / LIB / "slurm-wlm")
        yield


def write_script(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


class Host:
    """A UTS namespace. It names a machine, and marks every process started there, daemons too."""

    def __init__(self, name):
        self.holder = subprocess.Popen(
            ["unshare", "--uts", "sh", "-c", f"hostname {name}; echo; exec sleep infinity"],
            stdout=subprocess.PIPE,
        )
        with self.holder.stdout as ready:
            ready.readline()
        self.namespace = f"/proc/{self.holder.pid}/ns/uts"

    @contextlib.contextmanager
    def entered(self):
        """Processes that this thread starts meanwhile run on this host."""
        with open("/proc/thread-self/ns/uts") as outside, open(self.namespace) as inside:
            assert LIBC.setns(inside.fileno(), CLONE_NEWUTS) == 0
            try:
                yield
            finally:
                assert LIBC.setns(outside.fileno(), CLONE_NEWUTS) == 0

    def power_off(self):
        if self.holder.returncode is not None:  # it is off already
            return
        ours = os.readlink(self.namespace)
        for pid in psutil.pids():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if os.readlink(f"/proc/{pid}/ns/uts") == ours:
                    os.kill(pid, signal.SIGKILL)
        self.holder.wait()


class SlurmNode(Node):
    """Hooks and jobs on this node get `hook_env`, on top of what Slurm gives them."""

    def __init__(self, cluster, name):
        super().__init__(cluster.root / name)
        self.cluster, self.name, self.host = cluster, name, Host(name)
        self.env["SLURM_CONF"] = str(cluster.conf)
        self.slurmd = None
        self.hook_env = {}
        self.set_env(HEALTHCTL_SOCKET=self.socket, HEALTHCTL_CONFIG=self.config, HEALTHCTL_BIN=HEALTHCTL)

    def set_env(self, **variables):
        self.hook_env |= {name: str(value) for name, value in variables.items()}
        self.write("env", "".join(f"export {name}={value}\n" for name, value in self.hook_env.items()))
        self.write("env.sh", "".join(f"export {k}={shlex.quote(v)}\n" for k, v in self.hook_env.items()))

    def set_hook(self, key, program):
        """Give this node another program for a key of the cluster's `hooks`: a path, or shell text."""
        body = f"exec {shlex.quote(str(program))}" if isinstance(program, Path) else program
        write_script(self.root / key, f". {self.root}/env.sh\n{body}")

    def serve(self, settled=True):
        with self.host.entered():
            return super().serve(settled)

    def healthctl(self, *arguments, **options):
        with self.host.entered():
            return super().healthctl(*arguments, **options)

    def start_slurmd(self, *flags):
        """With `-b`, slurmd reports that the node has rebooted."""
        with self.host.entered():
            self.slurmd = self.cluster.spawn(self.name, "slurmd", "-D", "-N", self.name, *flags)

    def stop_slurmd(self):
        self.slurmd.kill()
        self.slurmd.wait()

    def state(self):
        """Such as `{"IDLE", "DRAIN"}`."""
        return set(
            re.search(r"\bState=(\S+)", self.cluster.scontrol("show", "node", self.name))[1].split("+")
        )

    def reason(self):
        """The reason that Slurm shows, or the empty string.

        Only `state()` tells whether the node is out: 24.11 keeps the reason of a node that has returned.
        """
        listing = self.cluster.run("sinfo", "-hN", "-n", self.name, "-o", "%E").stdout
        reason = listing.partition("\n")[0].strip()  # it has a line for each partition
        return "" if reason == "none" else reason

    def update(self, *settings):
        """Such as `update("state=drain", "reason=fan")`."""
        self.cluster.scontrol("update", f"nodename={self.name}", *settings)


class Cluster:
    """Nodes `node1` and up, in partition `main`.

    `conf` is added to slurm.conf. `hooks` maps its keys (Prolog, Epilog, HealthCheckProgram, RebootProgram)
    to every node's program, as `SlurmNode.set_hook` takes it. `version` is Slurm's, such as "24.11".
    `files` has the text of others beside slurm.conf, such as topology.conf, by name.
    """

    def __init__(self, version, nodes=1, conf="", hooks=None, files=None):
        assert 1 <= nodes <= 6
        self.version = version
        hooks = hooks or {}
        self._folder = tempfile.TemporaryDirectory(prefix="hc-slurm-")
        self.root = Path(self._folder.name)
        self.root.chmod(0o755)  # munged insists.
        self.conf = self.root / "slurm.conf"
        self.env = {**os.environ, "SLURM_CONF": str(self.conf)}
        self.host = Host("lab")
        self.daemons = []
        self.nodes = [SlurmNode(self, f"node{n + 1}") for n in range(nodes)]
        here = f"read -r node </proc/sys/kernel/hostname; node={self.root}/$node"
        write_script(self.root / "TaskProlog", f'{here}; exec /bin/cat "$node/env"')
        for key, program in hooks.items():
            write_script(self.root / key, f'{here}; exec "$node/{key}"')
            for node in self.nodes:
                node.set_hook(key, program)
        lines = [
            "ClusterName=lab",
            "SlurmctldHost=lab(127.0.0.1)",
            f"SlurmctldPort={next(PORTS)}",
            "SlurmUser=root",
            f"AuthInfo=socket={self.root}/munge.sock",
            f"StateSaveLocation={self.root}/state",
            f"SlurmctldPidFile={self.root}/slurmctld.pid",
            f"SlurmdPidFile={self.root}/%n/slurmd.pid",
            f"SlurmdSpoolDir={self.root}/%n/spool",
            "ProctrackType=proctrack/linuxproc",
            "MpiDefault=none",
            *(f"{key}={self.root / key}" for key in ["TaskProlog", *hooks]),
            "NodeName=DEFAULT CPUs=1",
            *(line for line in conf.splitlines() if line.startswith("NodeName=DEFAULT")),  # before the nodes
            *(f"NodeName={n.name} NodeHostname={n.name} Port={next(PORTS)}" for n in self.nodes),
            "PartitionName=main Nodes=ALL Default=YES",
        ]
        if "SchedulerParameters" not in conf:
            lines.append("SchedulerParameters=batch_sched_delay=0")
        self.conf.write_text("\n".join([*lines, conf, ""]))
        for name, text in (files or {}).items():
            (self.root / name).write_text(text)
        (self.root / "cgroup.conf").write_text("CgroupPlugin=disabled\n" if version != "22.05" else "")

    def start(self):
        self.run("mungekey", "--create", f"--keyfile={self.root}/munge.key")
        files = [f"--{kind}-file={self.root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        with self.host.entered():
            self.spawn("munged", "munged", "-F", "-f", f"--socket={self.root}/munge.sock", *files)
        eventually((self.root / "munge.sock").exists)
        self.start_controller()
        for node in self.nodes:
            node.start_slurmd()
        eventually(lambda: all(node.state() == {"IDLE"} for node in self.nodes))
        return self

    def close(self):
        for node in self.nodes:
            node.close()
            node.host.power_off()
        self.host.power_off()
        for daemon in self.daemons:
            daemon.wait()
        print(self.logs())  # pytest shows this if the test failed.
        self._folder.cleanup()

    def spawn(self, log_name, *command):
        with (self.root / f"{log_name}.log").open("a") as log:
            daemon = subprocess.Popen(command, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.daemons.append(daemon)
        return daemon

    def logs(self):
        """What the controller, each slurmd and each agent logged."""
        logs = sorted([*self.root.glob("*.log"), *self.root.glob("*/agent.log")])
        return "".join(f"--- {log.relative_to(self.root)}\n{log.read_text()}" for log in logs)

    def start_controller(self):
        with self.host.entered():
            self.controller = self.spawn("slurmctld", "slurmctld", "-D")
        eventually(lambda: "UP" in self.run("scontrol", "ping", check=False).stdout)

    def stop_controller(self):
        self.controller.terminate()
        self.controller.wait(60)

    @contextlib.contextmanager
    def frozen_controller(self):
        """It accepts connections and answers none."""
        self.controller.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.controller.send_signal(signal.SIGCONT)

    def run(self, *command, check=True, timeout=60):
        """Run a Slurm command in the cluster's folder."""
        done = subprocess.run(
            command, env=self.env, cwd=self.root, input="", capture_output=True, text=True, timeout=timeout
        )
        assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done

    def scontrol(self, *arguments):
        return self.run("scontrol", *arguments).stdout

    def sbatch(self, script, *options):
        """Submit a script's path, or shell text, and return the job's id."""
        what = [script] if isinstance(script, Path) else ["--wrap", script]
        return self.run("sbatch", "--parsable", *options, *what).stdout.strip()

    def job_state(self, job):
        return self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").stdout.strip()

    def job_output(self, job):
        return (self.root / f"slurm-{job}.out").read_text()

    def wait(self, job, timeout=60):
        """The state in which a job ends."""
        return eventually(lambda: {self.job_state(job)} & ENDED, timeout).pop()

    def runs_a_job(self, node):
        """Submit a job to a node that Slurm will schedule on, and say whether it got past the prolog."""
        proof = Path(tempfile.mkdtemp(dir=self.root)) / "ran"
        self.wait(self.sbatch(f"touch {proof}", "--no-requeue", "-w", node.name))
        return proof.exists()
