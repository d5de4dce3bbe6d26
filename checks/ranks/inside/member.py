"""A rank's side of the protocol. It gets a plan as its argument, and its place in its environment.

All ranks name the same steps on descriptor 3, each before taking it: a stage, once, then `STAGE: CALL`
for its calls. So the number of steps that a rank has named says how far behind the others it is.
"""

from __future__ import annotations

import faulthandler
import json
import os
import signal
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

CHANNEL = 3
ANSWER = "answer"  # the author of what all nodes brought to a meeting


class Member(ABC):
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        self.report: dict[str, Any] = {}
        self.stage = ""
        self._meetings = 0

    @abstractmethod
    def run(self) -> None:
        """Go through the stages, from `import` to `exit`."""

    def send(self, step: str | None = None) -> None:
        """With no step, only the report is brought up to date."""
        os.write(CHANNEL, json.dumps({"step": step, "value": self.report}).encode() + b"\n")

    def enter(self, stage: str) -> None:
        self.stage = stage
        self.send(stage)

    def calling(self, call: str) -> None:
        self.send(f"{self.stage}: {call}")

    def meet(self, notes: dict[str, str] | None = None) -> dict[str, str]:
        """Wait for all ranks to get here, without the library under test. Gives the notes of them all."""
        self.calling("waiting for the other ranks")
        return self.exchange(notes or {})

    def exchange(self, notes: dict[str, str]) -> dict[str, str]:
        """`meet`, without a step. Across nodes, healthctl collects the notes and leaves one answer."""
        self._meetings += 1
        folder, meeting = self.plan["folder"], self._meetings
        leave_notes(folder, meeting, self.local_rank, notes)
        authors = [ANSWER] if self.plan.get("spans_nodes") else range(self.local_ranks)
        while (found := read_notes(folder, meeting, authors)) is None:
            time.sleep(0.01)
        return found


def leave_notes(folder: str, meeting: int, author: object, notes: dict[str, str]) -> None:
    path = f"{folder}/meeting-{meeting}.{author}"
    with open(f"{path}.draft", "w") as draft:
        json.dump(notes, draft)
    os.rename(draft.name, path)


def read_notes(folder: str, meeting: int, authors: Iterable[object]) -> dict[str, str] | None:
    """None until all of them have come."""
    names = [f"meeting-{meeting}.{author}" for author in authors]
    if not set(os.listdir(folder)).issuperset(names):
        return None
    notes: dict[str, str] = {}
    for name in names:
        with open(f"{folder}/{name}") as file:
            notes.update(json.load(file))
    return notes


def serve(kind: type[Member]) -> None:
    rank = kind(json.loads(sys.argv[1]))
    faulthandler.enable()
    # Python drops the handler as it exits, and asking a rank that hangs there for a stack must not kill it.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(CHANNEL, False)
    try:
        rank.run()
    except Exception as error:
        traceback.print_exc()
        rank.report["error"] = f"{type(error).__name__}: {error}"[:1500]
        rank.send("failed")
        os._exit(1)  # exit handlers would wait for work that cannot finish
