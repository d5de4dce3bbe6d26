"""Where each check stands with the rule of grace.

Grace lasts one boot, so it is kept beside the leases rather than in the state file. That also lets
`gate --local`, which writes no state, count from the first hiccup across its runs.
"""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from agent.clock import Moment
from agent.policy import Standing
from checks import Finding
from decoding import decode


class Standings:
    def __init__(self, folder: str, boot_id: str, *, writable: bool) -> None:
        self._folder, self._boot_id, self._writable = folder, boot_id, writable
        self._known: dict[str, Standing] = {}

    def of(self, key: str) -> Standing:
        if key not in self._known:
            self._known[key] = self._read(key)
        return self._known[key]

    def note(self, key: str, findings: Iterable[Finding], at: Moment) -> None:
        self._set(key, self.of(key).after(findings, at.uptime))

    def forget(self, key: str) -> None:
        self._set(key, Standing())

    def _set(self, key: str, standing: Standing) -> None:
        if standing == self.of(key):
            return
        self._known[key] = standing
        if not self._writable:
            return
        path = f"{self._folder}/{key}"
        draft = f"{path}.{os.getpid()}"
        try:
            os.makedirs(self._folder, 0o700, exist_ok=True)
            with open(draft, "wb") as file:
                file.write(msgspec.json.encode((self._boot_id, standing)))
            os.replace(draft, path)
        except OSError:
            for stale in (draft, path):  # no record means no grace, which is the safe side
                with contextlib.suppress(OSError):
                    os.unlink(stale)

    def _read(self, key: str) -> Standing:
        try:
            with open(f"{self._folder}/{key}", "rb") as file:
                boot_id, standing = decode(file.read(), tuple[str, Standing])
        except (OSError, ValueError):
            return Standing()
        return standing if boot_id == self._boot_id else Standing()
