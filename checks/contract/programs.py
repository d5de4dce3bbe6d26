"""What holds for every program of a site's that the agent runs."""

import os
from collections.abc import Sequence

_FOR_THE_AGENT = ("NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_")


def require_command(command: Sequence[str]) -> None:
    program = command[0]
    if not program or ("/" in program and not program.startswith("/")):
        raise ValueError("command must start with an absolute path, or a name to look up in PATH")
    if any("\0" in word for word in command):
        raise ValueError("command cannot hold a NUL character")


def environment() -> dict[str, str]:
    """Ours, without what systemd meant for the agent alone."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_FOR_THE_AGENT)}
