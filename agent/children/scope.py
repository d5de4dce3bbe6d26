"""The way out of the agent's memory and CPU limits, under which an active check would measure the limit.

The unit names itself in HEALTHCTL_UNIT. What runs in a scope keeps the unit's sandbox and ends with it.
"""

import os

UNIT_VARIABLE = "HEALTHCTL_UNIT"
_SCOPE_VARIABLE = "HEALTHCTL_SCOPE"


def needed() -> bool:
    return bool(os.environ.get(UNIT_VARIABLE))


def wrap(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and environment that run `argv` in a new scope, as the same process."""
    env = dict(os.environ)
    unit = env.pop(UNIT_VARIABLE)
    name = env[_SCOPE_VARIABLE] = f"healthctl-active-{os.urandom(4).hex()}"
    properties = [f"BindsTo={unit}", "TasksMax=infinity", "KillSignal=SIGKILL", "TimeoutStopSec=2"]
    return [
        "systemd-run",
        "--scope",
        "--quiet",
        "--collect",
        f"--unit={name}",
        "--description=an active check of healthctl",
        *(f"--property={text}" for text in properties),
        "--",
        *argv,
    ], env


def own() -> str:
    """The scope that `wrap` made for this process, or empty. Its children do not get to see the name."""
    return os.environ.pop(_SCOPE_VARIABLE, "")


def stop(name: str) -> None:
    """End this process and all else in its scope, daemons included."""
    os.execvp("systemctl", ["systemctl", "stop", "--no-block", f"{name}.scope"])
