"""Statuses, reasons and findings, and the runner's own reasons."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, structs

Status = Literal["skip", "pass", "warn", "error", "fail"]
Scope = Literal["node", "shared", "agent"]
Repair = Literal["none", "reset", "replace"]

STATUSES: tuple[Status, ...] = ("skip", "pass", "warn", "error", "fail")  # best to worst
_NAME = re.compile(r"[A-Z0-9][A-Z0-9_]*")


def worst(statuses: Iterable[Status], default: Status = "skip") -> Status:
    return max(statuses, key=STATUSES.index, default=default)


class Finding(Struct, frozen=True):
    """One thing that a check found. `repair` is the part of `action` that a program can act on."""

    status: Status
    code: str
    reason: str
    subject: str
    detail: str
    scope: Scope
    action: str
    repair: Repair = "none"
    injected: bool = False  # a person made the evidence up as a test, so it is no part of the node's history

    @property
    def marker(self) -> str:
        return f"{self.code}[{self.reason}]"

    def __str__(self) -> str:
        return f"{self.marker}: {self.detail}"


class Reason(Struct, frozen=True):
    """One way to be unwell, with its defaults. Calling it gives a finding."""

    code: str
    name: str
    meaning: str
    action: str
    status: Status = "fail"
    scope: Scope = "node"
    repair: Repair = "none"

    def __post_init__(self) -> None:
        if not (_NAME.fullmatch(self.code) and _NAME.fullmatch(self.name)):
            raise ValueError(f"{self.code}[{self.name}]: use capitals, digits and underscores")

    def __call__(self, subject: str, detail: str, **changes: str) -> Finding:
        """`changes` overrides `status`, `scope`, `action` or `repair` for this finding."""
        finding = Finding(
            self.status, self.code, self.name, subject, detail, self.scope, self.action, self.repair
        )
        return structs.replace(finding, **changes) if changes else finding


class Code(Struct):
    """A table of reasons. `unlisted` matches names that `severity` may re-rate though not declared."""

    name: str
    unlisted: str | None = None
    reasons: dict[str, Reason] = {}
    about_unlisted: tuple[str, str] | None = None  # their meaning and remedy, for `healthctl explain`
    written_as: str | None = (
        None  # how else people write a reason: a regular expression whose group is its name
    )

    def reason(
        self,
        name: str,
        meaning: str,
        *,
        action: str,
        status: Status = "fail",
        scope: Scope = "node",
        repair: Repair = "none",
    ) -> Reason:
        self.reasons[name] = Reason(self.name, name, meaning, action, status, scope, repair)
        return self.reasons[name]

    def knows(self, name: str) -> bool:
        return name in self.reasons or bool(self.unlisted and re.fullmatch(self.unlisted, name))


class ProbeError(Exception):
    """Ends a probe or a judge with this one finding."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(str(finding))
        self.finding = finding


CHECK_ERROR = Code("CHECK_ERROR")


def _error(name: str, meaning: str, action: str) -> Reason:
    return CHECK_ERROR.reason(name, meaning, action=action, status="error", scope="agent")


TIMEOUT = _error(
    "TIMEOUT",
    "The check did not finish in time, or an earlier probe is still stuck.",
    "Look at the step and wait channel in the detail. If the node is only slow, raise timeout_seconds.",
)
CRASHED = _error(
    "CRASHED",
    "The check raised an exception, died or flooded its output.",
    "Report the detail to the check's maintainers. It says nothing about the hardware.",
)
NO_RESULT = _error(
    "NO_RESULT",
    "The check has no verdict: it has not run yet, could not start or could not see what it checks.",
    "Remove the cause in the detail, then run healthctl check with the check's name.",
)
STALE = _error(
    "STALE",
    "The last result is too old or was voided by an event, and no new one came in time.",
    "Run healthctl check with the check's name to see what holds it up.",
)
BUSY = _error(
    "BUSY",
    "The check did not run, since a job, another check or maintenance has its resource.",
    "Run it again when the node is idle.",
)
STUCK = _error(
    "STUCK",
    "A process of an active check did not end when a job needed the node.",
    "Look at its wait channel in the detail. A process stuck in a driver usually needs a reboot. "
    "If it is harmless, healthctl clear CHECK --why TEXT lifts the hold.",
)
MISCONFIGURED = _error(
    "MISCONFIGURED",
    "The check cannot run with its settings, its installation or this user's rights.",
    "Correct what the detail names, then run the check again.",
)
STATE_UNREADABLE = _error(
    "STATE_UNREADABLE",
    "Something that was stored cannot be read by this version. It may have held a fault or a pause.",
    "Go back to the version that wrote it, or check the node and run the command in the detail.",
)
