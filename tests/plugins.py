"""Third-party checks for tests: one that does as a file says, passive or active."""

import asyncio
import ctypes
import json
import os
import signal
import sys
import time
from pathlib import Path

from msgspec import Struct

from checks import BUSY, Active, BaseSettings, Check, Code, Metric, Remember, Skip, Summary


class Settings(BaseSettings, frozen=True):
    folder: str


class Memory(Struct):
    latched: bool = False


PUPPET = Code("PUPPET")
BAD = PUPPET.reason("BAD", "It was told to fail.", action="Tell it to pass.")
RESET = PUPPET.reason("RESET", "It needs a reset.", action="Reboot.", repair="reset")
LATCHED = PUPPET.reason("LATCHED", "It once failed.", action="Clear it.")
OUTAGE = PUPPET.reason("OUTAGE", "Something shared failed.", action="Wait.", scope="shared")
MEH = PUPPET.reason("MEH", "It was told to warn.", action="Look.", status="warn")
VALUE = Metric("puppet_value", "Always 7.")
SPEED = Metric("puppet_speed", "As told for each run.", better="higher")


async def probe(context, settings) -> dict[str, str]:
    with open(f"{settings.folder}/runs", "a") as runs:  # noqa: ASYNC230
        runs.write(f"{os.getpid()}\n")
    while True:
        with open(f"{settings.folder}/orders") as file:  # noqa: ASYNC230
            orders = json.load(file)
        if orders["do"] != "wait":
            break
        await asyncio.sleep(0.02)
    if orders["do"] == "latch once":
        Path(settings.folder, "orders").write_text(json.dumps(orders | {"do": "pass"}))
        orders["do"] = "latch"
    if orders["do"] == "speeds":  # the detail has one for each run
        run = len(Path(settings.folder, "runs").read_text().split())
        orders["detail"] = orders["detail"].split()[:run][-1]
    misbehave(orders["do"])
    return orders


def misbehave(how):
    if how == "raise":
        raise RuntimeError("told to")
    if how == "segfault":
        ctypes.string_at(0)
    if how == "exit":
        os._exit(0)
    while how == "flood":
        sys.stdout.write("x" * 65536)
    if how == "ignore":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)


def judge(case):
    do, detail = case.observation["do"], case.observation["detail"]
    misbehave(do.removeprefix("judge "))
    latched = do == "latch" or (case.memory.latched and not case.cleared("part"))
    yield Remember(Memory(latched))
    yield VALUE(float("nan") if detail == "nan" else 7, part=detail)
    if do == "speeds":
        yield SPEED(float(detail))
    if do.startswith("busy"):
        yield BUSY("other", "as told")
        do = do.removeprefix("busy and ")
    if reason := LATCHED if latched else {"fail": BAD, "reset": RESET, "outage": OUTAGE, "warn": MEH}.get(do):
        yield reason("part", detail)
    elif do == "skip":
        yield Skip("as told")
    elif do != "nothing":
        yield Summary("as told")


def _check(**more):
    return Check(
        description="Does as told.",
        settings=Settings,
        codes=(PUPPET,),
        probe=probe,
        judge=judge,
        memory=Memory,
        **more,
    )


puppet = _check()
gpu_puppet = _check(part="gpu")
load_puppet = _check(part="gpu", active=Active(60))
choosy_puppet = _check(active_for=lambda settings: Active(60))
boot_puppet = _check(part="gpu", active=Active(60, at_boot_after=("puppet",)))


class Puppet:
    """One such check on a node. `table` goes in the node's config."""

    def __init__(self, node, name, kind="puppet", more=""):
        self.node, self.folder = node, node.root / "puppets" / name
        self.table = f'[checks.{name}]\ntype = "{kind}"\nfolder = "{self.folder}"\n{more}\n'
        kinds = ["puppet", "gpu_puppet", "load_puppet", "choosy_puppet", "boot_puppet"]
        entries = (
            "".join(f"{k} = tests.plugins:{k}\n" for k in kinds) + "broken = tests.no_such_module:CHECK\n"
        )
        node.write("site/puppets-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: puppets\nVersion: 1\n")
        node.write("site/puppets-1.dist-info/entry_points.txt", f"[healthctl.checks]\n{entries}")
        node.env["PYTHONPATH"] = str(node.root / "site")
        node.write(self.folder / "runs", "")
        self.do("pass")

    def do(self, what, detail="as told"):
        self.node.write(self.folder / "orders", json.dumps({"do": what, "detail": detail}))

    def runs(self):
        """The process id of each run so far."""
        return [int(pid) for pid in (self.folder / "runs").read_text().split()]
