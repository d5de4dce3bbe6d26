"""The findings that come from the agent and its operators rather than from a check."""

from checks import Code
from checks.contract.findings import CHECK_ERROR

AGENT = Code("AGENT")
CONFIG_REJECTED = AGENT.reason(
    "CONFIG_REJECTED",
    "The config on disk is bad, so the agent runs on the last good one.",
    action="Correct the key in the detail, confirm with healthctl config validate, then reload the agent.",
    status="warn",
    scope="agent",
)
RESTART_NEEDED = AGENT.reason(
    "RESTART_NEEDED",
    "A reload changed [paths] or agent.listen, which take effect only at a start.",
    action="Restart the agent.",
    status="warn",
    scope="agent",
)
NOT_LISTENING = AGENT.reason(
    "NOT_LISTENING",
    "The TCP port cannot be used. Gates still answer on the socket, and the agent keeps trying.",
    action="Find what holds the port with ss -ltnp, or change agent.listen.",
    status="warn",
    scope="agent",
)
STATE_DAMAGED = AGENT.reason(
    "STATE_DAMAGED",
    "The state file was damaged and is kept aside. Remembered faults and hardware may be missing.",
    action="Check the state disk and the node's parts, then remove the file named in the detail.",
    status="warn",
    scope="agent",
)
STATE_UNSAVED = AGENT.reason(
    "STATE_UNSAVED",
    "The state cannot be written. The agent carries on from memory, which a restart would lose.",
    action="Free space in state_dir or make it writable. The agent then saves by itself.",
    status="warn",
    scope="agent",
)
SLURM_UNREACHABLE = AGENT.reason(
    "SLURM_UNREACHABLE",
    "Slurm does not answer, so the node's drain state may not match its gate.",
    action="Try scontrol show node here. The agent keeps trying, with back-off.",
    status="warn",
    scope="agent",
)
FLEET_GUARD = AGENT.reason(
    "FLEET_GUARD",
    "So many nodes are drained for this same reason that this one keeps taking jobs.",
    action="Look for one cause across the fleet, such as a config, a package or a driver.",
    status="warn",
    scope="shared",
)

MAINTENANCE = Code("MAINTENANCE")
PAUSED = MAINTENANCE.reason(
    "PAUSED",
    "An operator or a burn-in holds the maintenance lease.",
    action="Run healthctl resume when the work is done.",
)
DRILL = MAINTENANCE.reason(
    "DRILL",
    "A fake failure that an operator started to prove drain, alert and return.",
    action="Nothing is wrong. It ends by itself, or with healthctl drill --stop.",
)

NODE = Code("REPEAT_OFFENDER")
REPEAT_OFFENDER = NODE.reason(
    "DRAINS",
    "The node was drained for hardware faults again and again.",
    action="Read healthctl history and have the hardware seen to, then run healthctl clear node --why TEXT.",
    repair="replace",
)

CODES = (CHECK_ERROR, AGENT, MAINTENANCE, NODE)
