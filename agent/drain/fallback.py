"""What passes between the agent and a prolog that had to do without it, through files in the state folder.

The fallback cannot write the state file, which a frozen agent may have locked. It leaves a note instead.
config/slurm/prolog.sh knows these names too.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from agent.config.schema import PROLOG, Config
from agent.events.kinds import GateAnswered
from agent.gates.gates import Answer
from agent.reasons import AGENT_DOWN
from agent.state import keys
from agent.state.standing import Standing
from agent.state.store import Store
from checks import Finding
from checks.contract.judging import encode
from decoding import decode

_NOTES = "fallback"
_UNFIT = "unfit"  # exists while `Standing.is_unfit`
_MOST_NOTES = 200


class Note(Struct, kw_only=True):
    at: float
    job: str
    denied: bool = True
    run_id: str = ""
    check: str = ""
    finding: Finding | None = None  # the shell's own notes have none
    facts: dict[str, tuple[Any, Any]] = {}  # as they were, and as the fallback left them

    def answer(self) -> GateAnswered:
        """For history and the log."""
        return GateAnswered(
            gate=PROLOG,
            admits=False,
            run_id=self.run_id,
            job=self.job,
            check=self.check,
            finding=self.finding or AGENT_DOWN("", "the prolog reached no part of healthctl"),
        )


def leave_note(store: Store, config: Config, answer: Answer, job: str) -> None:
    """Raises OSError. An ordinary admission leaves none, so that notes do not pile up while the agent is down."""
    first = next(iter(answer.decision.denials), None)
    if first is None and not store.changed(keys.FINISHED_JOBS):
        return
    stored, unreadable = Store(config.paths.state_dir), store.undecodable()
    apply_notes(stored)
    # What asking a gate can change, and the agent could not learn again by itself.
    wanted = [keys.STANDING, keys.FINISHED_JOBS, *(keys.MEMORY + spec.key for spec in config.passive())]
    facts = {
        key: (stored.get(key), store.get(key))
        for key in wanted
        # A fact that cannot be decoded must stay in place, so that the next reader reports it too.
        if key not in unreadable and stored.get(key) != store.get(key)
    }
    check, finding = (first.check, first.finding) if first else ("", None)
    note = Note(
        at=time.time(),
        job=job,
        denied=bool(first),
        run_id=answer.run_id,
        check=check,
        finding=finding,
        facts=facts,
    )
    if note.denied or keys.FINISHED_JOBS in facts:
        _write(config.paths.state_dir, note)
    if (store.get(keys.STANDING, Standing) or Standing()).is_unfit:
        mark_unfit(config.paths.state_dir, lambda: True)


def _write(state_dir: str, note: Note) -> None:
    folder = f"{state_dir}/{_NOTES}"
    os.makedirs(folder, 0o750, exist_ok=True)
    if len(os.listdir(folder)) < _MOST_NOTES:
        path = f"{folder}/{os.urandom(6).hex()}"
        with open(f"{path}.draft", "wb") as file:
            file.write(encode(note))
        os.replace(f"{path}.draft", f"{path}.json")


def read_notes(state_dir: str) -> dict[str, Note]:
    """By path, oldest first."""
    notes = {}
    with contextlib.suppress(OSError):
        for entry in os.scandir(f"{state_dir}/{_NOTES}"):
            if entry.name.endswith(".json"):
                with contextlib.suppress(OSError, ValueError), open(entry.path, "rb") as file:
                    notes[entry.path] = decode(file.read(), Note)
    return dict(sorted(notes.items(), key=lambda item: item[1].at))


def apply_notes(store: Store) -> None:
    """Before anything reads the store. A fact that an agent has changed meanwhile is newer than the note."""
    for note in read_notes(store.folder).values() if store.folder else ():
        for key, (before, after) in note.facts.items():
            if store.get(key) == before:
                store.put(key, after)


def remove_notes(paths: Iterable[str]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            os.unlink(path)


def mark_unfit(state_dir: str, is_unfit: Callable[[], bool]) -> None:
    """It asks again after writing, so that of two threads the one that ends last leaves the truth."""
    written = None
    with contextlib.suppress(OSError):
        while (unfit := is_unfit()) != written:
            written = unfit
            if unfit:
                os.close(os.open(f"{state_dir}/{_UNFIT}", os.O_WRONLY | os.O_CREAT, 0o644))
            else:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{state_dir}/{_UNFIT}")
