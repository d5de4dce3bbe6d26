"""What a topic has to say. A fault of the installation is a finding like any other, with its remedy."""

from collections.abc import Callable

from msgspec import Struct

from checks import Code, Finding, Reason, Skip, Status, Summary
from checks.contract.findings import worst

Note = Finding | Summary | Skip
Look = Callable[[str], None]  # names what is about to be touched, in case it never answers

INSTALL = Code("INSTALL")


def fault(name: str, meaning: str, action: str, status: Status = "fail") -> Reason:
    return INSTALL.reason(name, meaning, action=action, status=status, scope="agent")


UNANSWERED = fault(
    "UNANSWERED",
    "A file, systemd or Slurm gave no answer, so a part of the installation was not examined.",
    "If it is a file, it may be on a hung share. Else try --timeout.",
    "error",
)


class Notes(Struct):
    findings: list[Finding] = []
    summary: str = ""
    skipped: bool = False

    @classmethod
    def of(cls, note: Note) -> "Notes":
        notes = cls()
        notes.add(note)
        return notes

    def add(self, note: Note) -> None:
        if isinstance(note, Skip):
            self.summary, self.skipped = note.why, True
        elif isinstance(note, Summary):
            self.summary = note.text
        elif note not in self.findings:
            self.findings.append(note)

    @property
    def status(self) -> Status:
        return worst((finding.status for finding in self.findings), "skip" if self.skipped else "pass")
