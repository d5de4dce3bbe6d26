"""The agent's parts in the test's own process, with results that the test makes up."""

import asyncio
import contextlib
import os

import msgspec

from agent.children.launcher import Launcher
from agent.clock import iso
from agent.daemon.parts import assemble
from agent.engine.configuration import read_config
from agent.engine.node import Node
from agent.engine.results import Result, new_run_id
from agent.events import kinds
from agent.record import verdict
from agent.state.entries import Query
from agent.state.store import Store
from checks import Finding
from checks.contract.findings import TIMEOUT, worst
from checks.contract.judging import plain

CHECKS = "[checks.xid]\n[checks.host]\n"
GPU0, GPU1 = "0008:06:00.0", "0009:06:00.0"
BROKEN = TIMEOUT("xid", "it hung")


def xid(number, gpu=GPU0, status="fail"):
    detail = f"GPU {gpu}: Xid {number} (index 0, GPU-5ca1ab1e, serial 165{gpu[3]})"
    return Finding(status, "XID_ERROR", str(number), gpu, detail, "node", "Reset the GPU.")


class Scene:
    def __init__(self, node):
        self.store = Store(str(node.state_dir), writable=True)
        self.node = Node(read_config(str(node.config)), self.store, Launcher(), watch=False)
        self.parts = assemble(self.node, saves_grace=False)
        self.publish = self.node.events.publish
        self._signatures = {}

    def result(self, *findings, check="xid"):
        result = Result(check, check, worst((f.status for f in findings), "pass"), None, 0, list(findings))
        differs, self._signatures[check] = self._signatures.get(check) != result.signature, result.signature
        shared = {name: getattr(result, name) for name in ("status", "findings", "headline", "signature")}
        more = {"active": False, "at": self.node.clock.now(), "run_id": new_run_id(), "job": None}
        self.publish(
            kinds.ResultStored(check=check, key=f"{check}.{check}", differs=differs, **shared, **more)
        )

    def prolog(self, job, **answer):
        self.publish(kinds.GateAnswered(gate="prolog", run_id="", job=job, **{"admits": True} | answer))

    def epilog(self, job):
        self.publish(kinds.JobEnded(job))

    async def history(self, **query):
        await self.store.flush()
        return await self.store.history(Query(**query))

    async def verdict(self, job):
        events = [plain(entry) | {"at": iso(entry.at)} for entry in await self.history(job=job)]
        return verdict.judge(msgspec.convert(events, list[verdict.Event])).verdict


def play(node, story):
    """Await `story(scene)`. Each call is one life of the agent, on the same state."""

    async def main():
        scene = Scene(node)
        try:
            return await story(scene)
        finally:
            await scene.store.flush()
            await scene.node.services.launcher.shut_down()

    try:
        return asyncio.run(main())
    finally:  # a store keeps its folder locked for as long as the process lives
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}") == str(node.state_dir):
                    os.close(int(descriptor))
