"""Reaching the agent, or doing its work here where none is running."""

import os

from agent.cli.hidden_state import why_state_is_hidden
from agent.config.files import SYSTEM_SOCKET
from agent.errors import UsageError
from agent.tools import client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Awaitable, Callable
    from typing import Any

    from agent.daemon.parts import Parts

    Work = Callable[[Parts], Awaitable[object]]


def latest_report(config_file: str | None) -> "Any":
    """Over the socket, or over TCP for a user who may not use that. Raises the socket's UnreachableError."""
    try:
        return client.get(config_file, "/v1/report")
    except client.UnreachableError as unreachable:
        if os.geteuid() == 0:  # a job could have taken the port
            raise
        try:
            return client.get_over_tcp(config_file, "/v1/report")
        except UsageError:
            raise unreachable from None


def perform(config_file: str | None, route: str, body: object, work: "Work", *, query: str = "") -> "Any":
    """Post to `/v1/ROUTE`. With no agent running, do its `work` here, on the stored state."""
    try:
        return client.post(config_file, f"/v1/{route}{query}", body)
    except client.UnreachableError as error:
        # Anyone else would act on a state of their own, which knows nothing of the node's faults.
        if isinstance(error, client.ForbiddenError) or (os.geteuid() and os.path.exists(SYSTEM_SOCKET)):
            raise UsageError(f"only root may run healthctl {route.replace('/', ' ')} on this node") from None
    return run_without_agent(config_file, work, state="write")


def run_without_agent(config_file: str | None, work: "Work", *, state: str) -> "Any":
    """`work`'s result under the config that the agent would run on. `state` is `read` or `write`."""
    from agent.daemon import local
    from agent.engine.configuration import read_or_last_good

    config, rejection = read_or_last_good(config_file)
    if why := why_state_is_hidden(config.paths.state_dir):
        raise UsageError(f"{why}; run this as root, or read the gates in healthctl status")
    return local.run(config, work, state=state, gating=True, rejection=rejection)
