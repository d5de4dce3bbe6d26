"""The agent's log: one line for each event, whatever text the node supplied."""

import logging
import os
import sys
import time
import traceback

from agent.text import printable

_PRIORITIES = {logging.INFO: 6, logging.WARNING: 4}


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)[-3:]
            text += f": {error!r} at " + " > ".join(
                f"{os.path.basename(f.filename)}:{f.lineno}" for f in frames
            )
        if "JOURNAL_STREAM" in os.environ:  # which adds the time, and reads the priority
            return f"<{_PRIORITIES.get(record.levelno, 3)}>{printable(text)}"
        return f"{time.strftime('%Y-%m-%dT%H:%M:%S')} {record.levelname.lower():7} {printable(text)}"


def start(level: int) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Formatter())
    logging.raiseExceptions = False
    logging.basicConfig(level=level, handlers=[handler])
