"""Each check's grace, in a file of its own.

Grace lasts one boot, so it is kept beside the leases rather than in the state file. That also lets
`gate --local`, which writes no state, count from the first error across its runs.
"""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from agent.clock import Moment
from agent.events.kinds import ResultStored
from agent.gates.policy import Grace
from checks import Finding
from decoding import decode


class GraceFiles:
    def __init__(self, folder: str, boot_id: str, *, writable: bool) -> None:
        self._folder, self._boot_id, self._writable = folder, boot_id, writable
        self._known: dict[str, Grace] = {}

    def of(self, key: str) -> Grace:
        if key not in self._known:
            self._known[key] = self._read(key)
        return self._known[key]

    def note(self, key: str, findings: Iterable[Finding], at: Moment) -> None:
        self._set(key, self.of(key).after(findings, at.uptime))

    def on_result(self, event: ResultStored) -> None:
        if event.active and event.status == "skip":
            self.forget(event.key)  # else `required` would be met, by way of grace
        else:
            self.note(event.key, event.findings, event.at)

    def forget(self, key: str) -> None:
        self._set(key, Grace())

    def _set(self, key: str, grace: Grace) -> None:
        if grace == self.of(key):
            return
        self._known[key] = grace
        if not self._writable:
            return
        path = f"{self._folder}/{key}"
        draft = f"{path}.{os.getpid()}"
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(draft, "wb") as file:
                file.write(msgspec.json.encode((self._boot_id, grace)))
            os.replace(draft, path)
        except OSError:
            for stale in (draft, path):  # no record means no grace, which is the safe side
                with contextlib.suppress(OSError):
                    os.unlink(stale)

    def _read(self, key: str) -> Grace:
        try:
            with open(f"{self._folder}/{key}", "rb") as file:
                boot_id, grace = decode(file.read(), tuple[str, Grace])
        except (OSError, ValueError):
            return Grace()
        return grace if boot_id == self._boot_id else Grace()
