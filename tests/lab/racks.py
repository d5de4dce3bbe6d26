"""Two racks of Slurm nodes with stand-in GPUs and NICs, for `healthctl collective`.

racks = two_racks(slurm)     # rack1 is node[1-3] and rack2 node[4-6]; each is an NVLink clique
racks.spoil("node5")         # or hang, kill or slow; until heal
code, result, progress = racks.run("--scopes", "rack")
"""

import json
import shlex
import shutil
import signal

from tests.node import HEALTHCTL
from tests.standins.cuda import EVERY_RANK, install_cuda
from tests.standins.nvml import install_gpus
from tests.standins.rdma import install_ports

MB_PER_SECOND = 80  # so slow that the host's load hardly shows in a timing


def two_racks(slurm, nodes=6, gpus=1, hooks=None, conf="", gres=False):
    """With `gpus=0` the nodes have no hardware, as for gloo. With `gres`, Slurm hands the GPUs out."""
    half = nodes // 2
    switches = (
        f"SwitchName=rack1 Nodes=node[1-{half}]\nSwitchName=rack2 Nodes=node[{half + 1}-{nodes}]\n"
        "SwitchName=spine Switches=rack[1-2]\n"
    )
    files = {"topology.conf": switches}
    if gres:
        conf += f"\nGresTypes=gpu\nSelectType=select/cons_tres\nNodeName=DEFAULT Gres=gpu:{gpus} CPUs={gpus}"
        devices = ",".join(["/dev/null", "/dev/zero", "/dev/full", "/dev/random"][:gpus])
        files["gres.conf"] = f"Name=gpu File={devices}\n"
    return Racks(slurm(nodes, f"TopologyPlugin=topology/tree\n{conf}", hooks, files), gpus)


def flags(**settings):
    return [word for key, value in settings.items() for word in ("--set", f"{key}={value}")]


class Racks:
    SETTINGS = tuple(flags(message_mib=1, stall_timeout_seconds=5))

    def __init__(self, cluster, gpus):
        self.cluster = cluster
        self.nodes = {node.name: node for node in cluster.nodes}
        self.gpus, self.cuda, self.ports = {}, {}, {}
        for number, (name, node) in enumerate(self.nodes.items() if gpus else ()):
            clique = 1 + (number >= len(self.nodes) // 2)
            self.gpus[name] = install_gpus(node, "gb300", count=gpus)
            self.gpus[name].set_all(clique=clique)
            self.cuda[name] = install_cuda(node, self.gpus[name])
            self.cuda[name].connect(clique=clique, nics=gpus, mb_per_second=MB_PER_SECOND)
            self.ports[name] = install_ports(node, gpus)
            node.set_env(**{variable: node.env[variable] for variable in ("LD_LIBRARY_PATH", "CUDA_STANDIN")})

    def spoil(self, name):
        self.cuda[name].corrupt(EVERY_RANK, "spoil_sent")

    def hang(self, name):
        self.cuda[name].hang(EVERY_RANK, "kernel", call=2)

    def kill(self, name):
        self.cuda[name].signal(EVERY_RANK, "kernel", signal.SIGKILL, call=2)

    def slow(self, name):
        self.cuda[name].slow(EVERY_RANK, "link", 10)

    def heal(self, name):
        self.cuda[name].heal()

    def open_to_all(self):
        """Let any user load the stand-ins."""
        for cuda in self.cuda.values():
            for folder in (cuda.folder, cuda.gpus.folder):
                folder.chmod(0o777)
                for link in folder.glob("*.so.*"):
                    built = link.resolve()
                    link.unlink()
                    shutil.copy(built, link)

    def living(self):
        """The ranks that still hold a GPU."""
        return [pid for cuda in self.cuda.values() for pid in cuda.living()]

    def command(self, *arguments):
        return shlex.join([HEALTHCTL, "collective", *self.SETTINGS, *map(str, arguments)])

    def submit(self, script, *options):
        everyone = f"--nodes={len(self.nodes)}"
        return self.cluster.sbatch(script, everyone, "--exclusive", "--error=slurm-%j.err", *options)

    def progress(self, job):
        file = self.cluster.root / f"slurm-{job}.err"
        return file.read_text() if file.exists() else ""

    def run(self, *arguments, options=(), before=""):
        """The exit code, the JSON and standard error, of a job on all nodes. `options` are sbatch's."""
        job = self.submit(f"{before}\n{self.command('--json', *arguments)}; echo $?", *options)
        self.cluster.wait(job, 380)
        printed, _, code = self.cluster.job_output(job).strip().rpartition("\n")
        print(progress := self.progress(job))
        assert "Traceback" not in progress
        return int(code), printed and json.loads(printed), progress
