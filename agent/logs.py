"""The agent's log: one line for each event, whatever text the node supplied."""

import contextlib
import logging
import os
import queue
import threading
import time
import traceback

from agent.text import printable

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}
_WAITING_LINES = 1000
_MAX_LINE = 4000
_LAST_SECONDS = 1.0


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            text += f": {error!r} at " + " > ".join(
                f"{os.path.basename(f.filename)}:{f.lineno}" for f in frames
            )
        text = text[:_MAX_LINE]
        if "JOURNAL_STREAM" in os.environ:  # which adds the time, and reads the priority
            return f"<{_PRIORITIES.get(record.levelno, 3)}>{printable(text)}"
        return f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {record.levelname.lower():7} {printable(text)}"


class _Handler(logging.Handler):
    """Writes in a thread, and drops lines rather than wait for a reader that has stalled."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str | threading.Event] = queue.Queue(_WAITING_LINES)
        self._writer: threading.Thread | None = None
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record) + "\n"
        if self._dropped:
            note = f"{self._dropped} lines were dropped, since nothing read this log"
            text = f"{self.format(logging.LogRecord('', logging.WARNING, '', 0, note, None, None))}\n{text}"
        try:
            self._lines.put_nowait(text)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1
        if self._writer is None:  # only now, since the fork server must be made before any thread
            with contextlib.suppress(RuntimeError):
                writer = threading.Thread(target=self._write, daemon=True)
                writer.start()
                self._writer = writer

    def flush(self) -> None:
        written = threading.Event()
        with contextlib.suppress(queue.Full):
            self._lines.put_nowait(written)
            written.wait(_LAST_SECONDS if self._writer else 0)

    def _write(self) -> None:
        while True:
            if isinstance(item := self._lines.get(), threading.Event):
                item.set()
                continue
            data = item.encode(errors="backslashreplace")
            with contextlib.suppress(OSError):
                while data:
                    data = data[os.write(2, data) :]


def start(level: int) -> None:
    handler = _Handler()
    handler.setFormatter(_Formatter())
    logging.raiseExceptions = False
    logging.basicConfig(level=level, handlers=[handler])


def finish() -> None:
    """Wait a moment for the last lines, before the process ends."""
    logging.shutdown()
