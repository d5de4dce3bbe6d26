"""Whether a command that works without the agent can see the node's state."""

import os

from agent.config.files import SYSTEM_SOCKET, SYSTEM_STATE, default_places


def why_state_is_hidden(state_dir: str) -> str:
    """Empty unless this user would work on another state than the node's, or on none."""
    if os.geteuid() == 0:
        return ""
    if state_dir == default_places()["state_dir"] and any(map(os.path.exists, (SYSTEM_SOCKET, SYSTEM_STATE))):
        state_dir = SYSTEM_STATE
    else:
        try:
            os.close(os.open(f"{state_dir}/state.sqlite", os.O_RDONLY))
            return ""
        except OSError as error:
            if not isinstance(error, PermissionError):
                return ""
    return f"this user cannot see the pauses and remembered faults in {state_dir}"
