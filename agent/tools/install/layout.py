"""Where an installation's files go, and what slurm.conf must say about them."""

import os
import sys

CONFIG_FOLDER = "/etc/healthctl"
HOOK_FOLDER = f"{CONFIG_FOLDER}/slurm"
ENVIRONMENT_FILE = "/etc/default/healthctl"
UNIT_FOLDER = "/etc/systemd/system"
SERVICE, SOCKET = UNITS = ("healthctl.service", "healthctl.socket")

SLURM_CONF = (
    f"Prolog={HOOK_FOLDER}/prolog.sh",
    f"Epilog={HOOK_FOLDER}/epilog.sh",
    "PrologFlags=Alloc,DeferBatch",
    "SchedulerParameters=nohold_on_prolog_fail",
    f"HealthCheckProgram={HOOK_FOLDER}/healthcheck.sh",
    "HealthCheckInterval=300",
    "HealthCheckNodeState=ANY,CYCLE",
)


def executable() -> str:
    """The `healthctl` that is running. Links stay unresolved: a site may point one at each new release."""
    if os.path.basename(sys.argv[0]) == "healthctl":
        return os.path.abspath(sys.argv[0])
    return os.path.join(os.path.dirname(sys.executable), "healthctl")
