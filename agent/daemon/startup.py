"""Starting the agent, in the order that keeps it small."""

import asyncio
import faulthandler
import gc
import logging
import os
import signal
import sys

from agent import logs
from agent.children.launcher import Launcher
from agent.config import credentials
from agent.daemon.systemd import Systemd
from agent.engine.configuration import read_or_last_good
from agent.errors import UsageError


def serve(config_file: str | None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the loop takes it over
    logs.start(logging.INFO)
    systemd = Systemd()
    config_file = config_file and os.path.abspath(config_file)
    if named := os.environ.get("HEALTHCTL_CONFIG"):
        os.environ["HEALTHCTL_CONFIG"] = os.path.abspath(named)
    config, rejection = read_or_last_good(config_file, lambda tried: credentials.read(tried.agent))
    python = [sys.executable, *(["-I"] if sys.flags.isolated else [])]
    command = [*python, "-m", "agent", "serve", *(["--config", config_file] if config_file else [])]
    os.chdir("/")

    # After the checks are imported, so that the two processes share them, and before the HTTP stack is.
    gc.freeze()
    launcher = Launcher()
    launcher.fork_server()
    if systemd.watchdog_seconds:
        faulthandler.enable()  # the watchdog's SIGABRT then logs where we froze
    from agent.daemon.daemon import Daemon

    async def main() -> bool:
        return await Daemon(config_file, config, systemd, launcher).run(rejection)

    # Not asyncio.run, whose clean-up waits for tasks that may never end.
    try:
        again = asyncio.new_event_loop().run_until_complete(main())
    finally:
        logs.finish()
    if again and systemd.supervises:
        raise UsageError("stopping, for systemd to start the agent again")
    if again:
        os.execv(sys.executable, command)
