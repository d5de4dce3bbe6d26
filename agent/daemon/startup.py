"""Starting the agent, in the order that keeps it small."""

import faulthandler
import gc
import os
import signal
import socket
import sys

from agent.children import server
from agent.daemon.systemd import Systemd
from agent.errors import UsageError


def serve(config_file: str | None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the loop takes it over
    systemd = Systemd()
    config_file = config_file and os.path.abspath(config_file)
    if named := os.environ.get("HEALTHCTL_CONFIG"):
        os.environ["HEALTHCTL_CONFIG"] = os.path.abspath(named)
    python = [sys.executable, *(["-I"] if sys.flags.isolated else [])]
    command = [*python, "-m", "agent", "serve", *(["--config", config_file] if config_file else [])]

    # Before the agent's other modules are imported: every probe pays for the size of the process it is forked from.
    gc.freeze()
    again = _run(config_file, systemd, server.fork())
    if again and systemd.supervises:
        raise UsageError("stopping, for systemd to start the agent again")
    if again:
        os.execv(sys.executable, command)


def _run(config_file: str | None, systemd: Systemd, forked: tuple[socket.socket, int] | None) -> bool:
    """True if the agent must start again."""
    import asyncio
    import logging

    from agent import logs
    from agent.children.launcher import Launcher
    from agent.config import credentials
    from agent.engine.configuration import read_or_last_good

    logs.start(logging.INFO)
    config, rejection = read_or_last_good(config_file, lambda tried: credentials.read(tried.agent))
    os.chdir("/")
    if systemd.watchdog_seconds:
        faulthandler.enable()  # the watchdog's SIGABRT then logs where we froze
    from agent.daemon.daemon import Daemon

    async def main() -> bool:
        return await Daemon(config_file, config, systemd, Launcher(forked)).run(rejection)

    # Not asyncio.run, whose clean-up waits for tasks that may never end.
    try:
        return asyncio.new_event_loop().run_until_complete(main())
    finally:
        logs.finish()
