"""A rank's side of the protocol. It gets a plan as its argument, and RANK and WORLD_SIZE in its environment.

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
from typing import Any

CHANNEL = 3


class Member(ABC):
    def __init__(self, plan: dict[str, Any]) -> None:
        self.plan = plan
        self.rank, self.ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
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

    def meet(self, message: bytes = b"") -> bytes:
        """Wait for all ranks to get here, without the library under test. Gives rank 0's message."""
        self.calling("waiting for the other ranks")
        self._meetings += 1
        notes = [f"{self.plan['folder']}/meeting-{self._meetings}.{rank}" for rank in range(self.ranks)]
        with open(f"{notes[self.rank]}.draft", "wb") as draft:
            draft.write(message)
        os.rename(draft.name, notes[self.rank])
        for note in notes:
            while os.path.basename(note) not in os.listdir(self.plan["folder"]):
                time.sleep(0.01)
        with open(notes[0], "rb") as first:
            return first.read()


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
