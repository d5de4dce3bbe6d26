"""`GET /v1/history`: a page of history for anyone who may read the report."""

import asyncio
import math
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from msgspec import structs

from agent.clock import iso
from agent.config import secrets
from agent.config.schema import Config
from agent.engine.node import Node
from agent.errors import UsageError
from agent.state.entries import KINDS, HistoryEntry, Query

MOST = 1000
_PARAMETERS = ("check", "job", "kind", "since", "limit", "before")
_IDLE_SHARE = 4  # after a read, the next waits this many times as long


class HistoryPages:
    """One read at a time, with rests between: a flood of requests must not keep a fault from being saved."""

    def __init__(self, node: Node) -> None:
        self._node, self._store = node, node.store
        self._turn = asyncio.Lock()
        self._rested_at = 0.0

    async def page(self, parameters: Mapping[str, str]) -> dict[str, Any]:
        query = parse(parameters)
        async with self._turn:
            await asyncio.sleep(self._rested_at - time.monotonic())
            await self._store.flush(1)  # only a saved entry has a place that the next page can start from
            began = time.monotonic()
            entries, older = await self._store.history_page(query)
            self._rested_at = time.monotonic() + min(1, _IDLE_SHARE * (time.monotonic() - began))
        entries = without_secrets(entries, self._node.config)
        return {
            "schema": 1,
            "node": os.uname().nodename,
            "events": [structs.asdict(entry) | {"at": iso(entry.at)} for entry in entries],
            "older": older and "{}.{}".format(*older),
        }


def without_secrets(entries: list[HistoryEntry], config: Config) -> list[HistoryEntry]:
    """Release 0.1.0 recorded findings with their passwords, and its history is still there."""
    checks = {entry.check for entry in entries} & config.checks.keys()
    scrubbers = {name: secrets.of_check(config.checks[name].settings) for name in checks}
    return [
        structs.replace(entry, text=scrub(entry.text)) if (scrub := scrubbers.get(entry.check)) else entry
        for entry in entries
    ]


def parse(parameters: Mapping[str, str]) -> Query:
    if unknown := [name for name in parameters if name not in _PARAMETERS]:
        raise UsageError(f"no parameter named {unknown[0]}; there are: {', '.join(_PARAMETERS)}")
    kinds = tuple(filter(None, parameters.get("kind", "").split(",")))
    if not set(kinds) <= set(KINDS):
        raise UsageError(f"kind takes any of {','.join(KINDS)}")
    limit = parameters.get("limit", "200")
    if not (re.fullmatch(r"[0-9]{1,9}", limit) and 0 < int(limit) <= MOST):
        raise UsageError(f"limit must be between 1 and {MOST}")
    try:
        since = float(parameters.get("since", 0))
    except ValueError:
        since = math.nan
    if not math.isfinite(since):
        raise UsageError("since must be a time in seconds since 1970")
    before = re.fullmatch(r"([0-9]{1,18})\.([0-9]{1,18})", parameters.get("before", ""))
    if "before" in parameters and not before:
        raise UsageError("before must be the value of older in an earlier reply")
    check, job = (_text(parameters.get(name)) for name in ("check", "job"))
    return Query(check, since, job, int(limit), kinds, (int(before[1]), int(before[2])) if before else None)


def _text(value: str | None) -> str | None:
    return None if value is None else value.encode(errors="backslashreplace").decode()
