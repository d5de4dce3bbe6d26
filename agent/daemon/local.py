"""Doing the agent's work in a command's own process."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agent import display, logs
from agent.children import server
from agent.children.launcher import Launcher
from agent.config.schema import Config
from agent.daemon.parts import Parts, assemble
from agent.engine.node import Node, SavedLog
from agent.state.store import Store
from checks import Finding
from checks.contract.judging import plain

T = TypeVar("T")


def run(
    config: Config,
    work: Callable[[Parts], Awaitable[T]],
    *,
    state: str = "read",
    gating: bool = False,
    rejection: Finding | None = None,
    saved_log: SavedLog | None = None,
) -> Any:
    """`work`'s result as plain data. `state` is `read`, `write` or `none`. Call it before any thread starts."""
    launcher = Launcher(server.fork())
    logs.start(logging.CRITICAL)
    if rejection:
        display.complain(rejection.detail)

    async def main() -> T:
        store = Store(None if state == "none" else config.paths.state_dir, writable=state == "write")
        if gating and store.unreadable:
            display.complain(store.findings()[-1].detail)
        parts = assemble(Node(config, store, launcher, watch=False, saved_log=saved_log), saves_grace=gating)
        try:
            await parts.link.take_fallback_notes()  # left in place, a note could undo what `work` stores
            result = await work(parts)
            await store.flush()
            return result
        finally:
            parts.monitor.close()

    # Not asyncio.run, whose clean-up waits for tasks that may never end.
    loop = asyncio.new_event_loop()
    task = loop.create_task(main())
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    try:
        return plain(loop.run_until_complete(task))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
