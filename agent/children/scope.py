"""The way out of the agent's memory and CPU limits, under which an active check would measure the limit.

The unit names itself in HEALTHCTL_UNIT. What runs in a scope keeps the unit's sandbox and ends with it.
"""

import os

UNIT_VARIABLE = "HEALTHCTL_UNIT"


def needed() -> bool:
    return bool(os.environ.get(UNIT_VARIABLE))


def wrap(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `argv` in a new scope, as the same process."""
    env = dict(os.environ)
    unit = env.pop(UNIT_VARIABLE)
    properties = [f"BindsTo={unit}", "TasksMax=infinity", "KillSignal=SIGKILL", "TimeoutStopSec=2"]
    return [
        "systemd-run",
        "--scope",
        "--quiet",
        "--collect",
        f"--unit=healthctl-active-{os.urandom(4).hex()}",
        "--description=an active check of healthctl",
        *(f"--property={text}" for text in properties),
        "--",
        *argv,
    ], env
