"""The node's hardware drains: counting them, and keeping the kernel's records of each."""

import asyncio
import collections
import logging
import re
import time

from agent.engine.node import Node
from agent.events.kinds import DrainCounted
from agent.state import evidence, keys
from agent.tasks import Tasks, in_thread
from checks import KernelRecord

log = logging.getLogger(__name__)

FOLDER = "hardware.drains"  # below the evidence folder, where no check can have this name
FILE = "kernel.log"

_AFTERMATH_SECONDS = 1.0  # a fault's follow-ons come just after it
_CONTEXT = 50
_MOST_ABOUT_THE_PART = 500
_LAST = 500


class Excerpt:
    """A digest of the log: the records that name a part, with those around them, and the log's end."""

    def __init__(self, subject: str) -> None:
        self._name = log_name(subject)
        self._last: collections.deque[KernelRecord] = collections.deque(maxlen=_LAST)
        # A part is first named at boot, and a storm has no end, so both the first and the last are kept.
        self._first: dict[int, KernelRecord] = {}
        self._latest: collections.deque[KernelRecord] = collections.deque(maxlen=_MOST_ABOUT_THE_PART)
        self._since_named = _LAST

    def add(self, record: KernelRecord) -> bool:
        self._last.append(record)
        self._since_named += 1
        if self._name and self._name in record.text.lower():
            unkept = min(_CONTEXT + 1, max(1, self._since_named - _CONTEXT), len(self._last))
            for back in range(unkept, 0, -1):
                self._keep(self._last[-back])
            self._since_named = 0
        elif self._since_named <= _CONTEXT:
            self._keep(record)
        return False

    def summary(self) -> str:
        records = self._first | {record.sequence: record for record in (*self._latest, *self._last)}
        lines: list[str] = []
        for sequence, record in sorted(records.items()):
            if lines and sequence - 1 not in records:
                lines.append("...\n")
            lines.append(f"[{record.uptime:12.6f}] {record.text}\n")
        return "".join(lines)

    def _keep(self, record: KernelRecord) -> None:
        if len(self._first) < _MOST_ABOUT_THE_PART:
            self._first[record.sequence] = record
        else:
            self._latest.append(record)


def log_name(subject: str) -> str:
    """What the kernel calls the part, in lower case: an Xid leaves out the PCI function, and mlx5 the port."""
    return re.sub(r"(?<=:[0-9a-f]{2})\.[0-7]$|:\d$", "", subject.lower())


class Drains:
    def __init__(self, node: Node) -> None:
        self._node, self._tasks = node, Tasks()
        self.counts = node.store.get(keys.HARDWARE_DRAINS, dict[str, int]) or {}  # by check; never cleared
        node.events.subscribe(DrainCounted, self._on_drain)

    def _on_drain(self, event: DrainCounted) -> None:
        self.counts[event.check] = self.counts.get(event.check, 0) + 1
        self._node.store.put(keys.HARDWARE_DRAINS, self.counts)
        if self._node.store.writable:
            self._tasks.start(self.keep_evidence(event, _AFTERMATH_SECONDS))

    async def keep_evidence(self, event: DrainCounted, after: float) -> None:
        run, finding = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{event.check}", event.finding
        await asyncio.sleep(after)
        records = await excerpt(self._node, finding.subject)
        content = f"# {finding.marker} {finding.subject}\n{records}".encode(errors="backslashreplace")
        folder = f"{self._node.store.folder}/evidence/{FOLDER}"
        if path := await in_thread(evidence.keep, folder, run, FILE, content):
            log.info("the kernel's records of %s are in %s", finding.marker, path)
        else:
            log.warning("cannot keep the kernel's records of %s in %s", finding.marker, folder)


async def excerpt(node: Node, subject: str) -> str:
    """From what the kernel's log holds now."""
    reader = f"excerpt {time.monotonic_ns()}"
    try:
        read = await node.watchers.kernel.read(reader, lambda: Excerpt(subject))
    finally:
        node.watchers.kernel.forget(reader)
    return f"# {read.error}\n" if read.error else str(read.summary)
