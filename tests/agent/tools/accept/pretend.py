"""Slurm's queue in memory, in which each job leaves the result that the test has chosen."""

import asyncio

from msgspec import Struct

from agent.config.build import build_config
from agent.errors import SlurmError
from agent.reasons import SLOWED
from agent.state.standing import NodeState
from agent.tools.accept import steps
from agent.tools.accept.driver import Driver, Order
from agent.tools.accept.folder import COLLECTIVE_FILE, Folder, read, write
from agent.tools.accept.jobs import Job
from agent.tools.accept.queue import Listed
from agent.tools.burnin.groups import GROUP_FILE, GroupResult
from agent.tools.burnin.results import NodeResult, StageResult
from agent.tools.collective import topology
from agent.tools.collective.model import Blame, Conclusion

NODES = [f"n{number}" for number in range(1, 7)]
RACKS = topology.parse(
    "SwitchName=r1 Nodes=n[1-3]\nSwitchName=r2 Nodes=n[4-6]\nSwitchName=top Switches=r[1-2]"
)
WORKLOAD = {"type": "command", "command": ["train"], "active": True, "across": "rack"}
CONFIG = build_config([("test", {"agent": {"autodetect": False}, "checks": {"training": WORKLOAD}})], None)
NO_WORKLOAD = build_config([("test", {"agent": {"autodetect": False}})], None)
FAULT = SLOWED("gpu", "it is slow")


class KilledError(BaseException):
    pass


class Entry(Struct):
    name: str
    folder: object
    job: Job
    state: str = "HELD"


class Cluster:
    """`faults` has, by phase, the node that fails or "group". `script` may end a job otherwise."""

    def __init__(self, path):
        self.folder = Folder(path)
        self.entries, self.ran = {}, []
        self.faults, self.drained, self.busy = {}, {}, set()
        self.script = lambda job, folder: None
        self.around_call = lambda name: None  # before and after each takes effect
        self.unkillable = False
        self.burn_in_fault, self.across = FAULT, []

    def accept(self, cancel=False, config=CONFIG, **order):
        """Why each node is not through, as reasons."""
        (self.folder.path / "jobs").mkdir(exist_ok=True)
        order = Order(nodes=NODES, folder=self.folder.path, **{"soak_seconds": 100} | order)
        self.acceptance = self.folder.open(NODES, steps.groups_of(topology.arrange(NODES, {}, RACKS), NODES))
        driver = Driver(self.folder, self.acceptance, self, config, order)
        asyncio.run(driver.cancel() if cancel else driver.run())
        return {node: " ".join(f.reason for f in found) for node, found in self.acceptance.notes.items()}

    def waiting(self):
        return [
            number for number, entry in self.entries.items() if entry.state in ("HELD", "PENDING", "RUNNING")
        ]

    async def submit(self, job, name, folder):
        self.around_call("sbatch")
        self.entries[number := str(len(self.entries) + 1)] = Entry(
            name, folder, read(folder / "job.json", Job)
        )
        self.around_call("sbatch done")
        return number

    async def release(self, ids):
        self.around_call("release")
        for number in ids:
            if self.entries[number].state not in ("HELD", "PENDING"):
                raise SlurmError("Job has already finished")
            self.entries[number].state = "PENDING"
        self.around_call("release done")

    async def cancel(self, ids):
        self.around_call("scancel")
        for number in ids:
            self.entries[number].state = "COMPLETING" if self.unkillable else "CANCELLED"

    async def drain(self, node, reason):
        self.drained[node] = reason

    async def listed(self, prefix):
        self.around_call("squeue")
        for entry in self.entries.values():
            if entry.state == "RUNNING":
                entry.state = self.script(entry.job, entry.folder) or self.finish(entry.job, entry.folder)
            elif entry.state == "PENDING" and {*self.drained, *self.busy}.isdisjoint(entry.job.group.nodes):
                entry.state = "RUNNING"
                self.ran.append((entry.job.test.phase, entry.job.test.name, "".join(entry.job.group.nodes)))
        return [
            Listed(n, e.name, e.state.replace("HELD", "PENDING"), "Resources")
            for n, e in self.entries.items()
        ]

    async def nodes(self):
        self.around_call("sinfo")
        out = {node: NodeState(frozenset(["DRAIN"]), why) for node, why in self.drained.items()}
        return dict.fromkeys(NODES, NodeState(frozenset(["IDLE"]))) | out

    def finish(self, job, folder):
        nodes, fault = job.group.nodes, self.faults.get(job.test.phase)
        bad = [fault] * (fault in nodes)
        if job.test.program == "burnin":
            status = "fail" if bad else "pass"
            stage = StageResult("dcgm", status, True, True, 1.0, "", [self.burn_in_fault] * len(bad), [])
            times = {"started_at": "then", "started": 1.0, "finished_at": "now", "stopped": ""}
            rest = {"run_id": "1", "job": None, "rounds": 1, "not_covered": [], "across": self.across}
            (folder / "run").mkdir()
            write(
                folder / "run/burnin.json",
                NodeResult(node=nodes[0], status=status, stages=[stage], **times, **rest),
            )
        elif job.test.program == "collective":
            facts = {"test": "all_reduce", "path": "default", "how": "slow", "part": "", "evidence": []}
            passed = [node for node in nodes if node not in bad and fault != "group"]
            blames = [Blame(node=node, finding=FAULT, **facts) for node in bad]
            result = Conclusion(status="pass", blamed=bad, passed=passed, unproven=[], blames=blames)
            write(folder / COLLECTIVE_FILE, result)
        else:
            soaked = 30 if bad or fault == "group" else job.seconds
            leave(
                job, folder, soaked, by_node={n: [FAULT] for n in bad}, findings=[FAULT] * (fault == "group")
            )
        return "COMPLETED"


def leave(job, folder, soaked, finished_at="now", **found):
    times = {"started": 1.0, "started_at": "then", "finished_at": finished_at}
    soaked *= job.test.program == "soak"
    result = GroupResult(
        test=job.test.name, group=job.group, job=None, status="pass", soaked_seconds=soaked, **times, **found
    )
    write(folder / GROUP_FILE, result)
