"""What can be wrong with this tray's daemon, or with its domain."""

from checks import Code

_LOG = "Read /var/log/nvidia-imex.log"

CODE = Code("IMEX_NOT_READY")
STOPPED = CODE.reason(
    "STOPPED",
    "The IMEX daemon is not running.",
    action="Run systemctl enable --now nvidia-imex. If each job starts its own daemon, set mode to per_job.",
)
STARTING = CODE.reason(
    "STARTING",
    "The daemon runs but is not ready yet, within start_grace_seconds.",
    action="Wait.",
    status="warn",
)
STUCK = CODE.reason(
    "STUCK",
    "The daemon runs but has not become ready within start_grace_seconds.",
    action=f"{_LOG}, then run systemctl restart nvidia-imex.",
)
VERSION_MISMATCH = CODE.reason(
    "VERSION_MISMATCH",
    "Most of the domain refuses this tray's IMEX version.",
    action="Install the driver and IMEX version that the rest of the rack runs.",
)
NODE_LIST_MISMATCH = CODE.reason(
    "NODE_LIST_MISMATCH",
    "Most of the domain has another node list than this tray.",
    action="Copy nodes_config.cfg from a healthy tray, then run systemctl restart nvidia-imex.",
)
AUTHENTICATION = CODE.reason(
    "AUTHENTICATION",
    "Most of the domain cannot authenticate with this tray.",
    action=f"{_LOG}, and correct this tray's keys or certificates.",
)
ISOLATED = CODE.reason(
    "ISOLATED",
    "For start_grace_seconds this tray has reached none of its peers, while they reach one another.",
    action="Look at this tray's network and firewall for IMEX's SERVER_PORT.",
)
DOMAIN_DEGRADED = CODE.reason(
    "DOMAIN_DEGRADED",
    "This tray's daemon is ready, but other trays are down or do not connect.",
    action="Look at the trays in the detail. This one can take jobs that avoid them.",
    status="warn",
    scope="shared",
)
DOMAIN_UNKNOWN = CODE.reason(
    "DOMAIN_UNKNOWN",
    "This tray's daemon is ready, but the domain could not be listed. A dead peer can cause that.",
    action="Run nvidia-imex-ctl -N and read what it says.",
    status="warn",
    scope="shared",
)
