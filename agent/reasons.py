"""The findings that come from the agent and its operators rather than from a check."""

from checks import Code, Reason
from checks.contract.findings import CHECK_ERROR

AGENT = Code("AGENT")
CONFIG_REJECTED = AGENT.reason(
    "CONFIG_REJECTED",
    "The config on disk is bad, so the agent runs on the last good one.",
    action="Correct the key in the detail, confirm with healthctl config validate, then reload the agent.",
    status="warn",
    scope="agent",
)
WRONG_PRESET = AGENT.reason(
    "WRONG_PRESET",
    "The config names a preset for another model of GPU, so the checks expect the wrong counts.",
    action='Set preset = "auto", or give these nodes their own preset in a file with only_on.',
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
    "The state file was damaged and is kept aside, with its history. Facts come from the spare copy, if sound.",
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
NOTIFY_FAILED = AGENT.reason(
    "NOTIFY_FAILED",
    "The site's [notify] command failed, so somebody may not have heard of an event.",
    action="Run the command by hand, with an event on standard input. Its next success or a reload ends this.",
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
OUT_OF_SERVICE = AGENT.reason(
    "OUT_OF_SERVICE",
    "The node's checks pass, but Slurm gives it no jobs, and the agent may not or cannot return it.",
    action="Run the command that healthctl status gives for it.",
    status="warn",
    scope="agent",
)

VALIDATION = Code("VALIDATION")
OWED = VALIDATION.reason(
    "OWED",
    "After a GPU's reset, a reboot or a pause, the node takes no job until the validate gate has admitted.",
    action="The agent runs validate as soon as the node is idle. To go without: healthctl clear node --why TEXT.",
    status="error",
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

BURNIN = Code("BURNIN")
NO_VERDICT = BURNIN.reason(
    "NO_VERDICT",
    "A stage that this node needs could not run, skipped itself or was interrupted, so the node is unproven.",
    action="Remove the cause in the detail and run the stage again, with healthctl burnin --only STAGE.",
    status="error",
    scope="agent",
)
LEFT_OUT = BURNIN.reason(
    "LEFT_OUT",
    "--only or --skip left out a stage that this node needs, so the burn-in is partial.",
    action="Run the stage as well; healthctl report merges the runs.",
    status="warn",
    scope="agent",
)
NO_REPORT = BURNIN.reason(
    "NO_REPORT",
    "healthctl report found no readable result for a node.",
    action="Read the node's log beside the results, and run its burn-in again.",
    status="error",
    scope="agent",
)
DRAINED = BURNIN.reason(
    "DRAINED",
    "Slurm has the node drained or down, so it starts no burn-in there.",
    action="Run healthctl burnin on the node itself, or remove the cause and return the node to Slurm.",
    status="error",
    scope="agent",
)
QUEUED = BURNIN.reason(
    "QUEUED",
    "The node's burn-in is waiting in Slurm's queue, or is still running.",
    action="Wait for that job, then run healthctl report again.",
    status="error",
    scope="agent",
)
VOID = BURNIN.reason(
    "VOID",
    "The result is from before a part was swapped, so it describes other hardware.",
    action="Run the whole burn-in on the node with the new part, and then its tests across nodes.",
    status="error",
    scope="agent",
)
DIGEST_CHANGED = BURNIN.reason(
    "DIGEST_CHANGED",
    "The same calculation gave other bits than in an earlier round.",
    action="Run no job here until it is explained: results may be silently wrong. Run healthctl check compute.",
)
SLOWED = BURNIN.reason(
    "SLOWED",
    "In two rounds in a row, a figure was over 15% worse than in the first rounds.",
    action="Look at the part's temperature, power and links. If other nodes slowed too, look at what they share.",
)
OUTLIER = BURNIN.reason(
    "OUTLIER",
    "A measurement is far from that of the other nodes in the report.",
    action="Run the stage again. If it holds, compare the node's links, firmware and cooling with a good one's.",
    status="warn",
)

COLLECTIVE = Code("COLLECTIVE_FAILED")
_THEN_RETEST = "Then run healthctl collective on its rack again."
WRONG_DATA = COLLECTIVE.reason(
    "WRONG_DATA",
    "The node spoiled a collective's data with two partners that pass elsewhere.",
    action=f"Run no job here: results may be silently wrong. Reset the GPU, or replace the part. {_THEN_RETEST}",
    repair="reset",
)
HUNG = COLLECTIVE.reason(
    "HUNG",
    "A collective hung on this node with two partners that pass elsewhere.",
    action=f"Run healthctl check on the node, and look for an Xid or a link that is down. {_THEN_RETEST}",
)
DIED = COLLECTIVE.reason(
    "DIED",
    "A collective ended in a crash or an error on this node with two partners that pass elsewhere.",
    action=f"Read the evidence, run healthctl check on the node, and look for an Xid. {_THEN_RETEST}",
)
SLOW_NODE = COLLECTIVE.reason(
    "SLOW_NODE",
    "The node was far slower than its peers, each time, with two partners that are fast elsewhere.",
    action=f"Check its cables, its NVLink and PCIe links, and whether a GPU is throttled. {_THEN_RETEST}",
)
SWITCH = COLLECTIVE.reason(
    "SWITCH",
    "Only groups whose traffic passes one switch fail or are slow, so none of its nodes is blamed.",
    action="Check the switch and the links above and below it, then run healthctl collective again.",
    scope="shared",
)
SETUP = COLLECTIVE.reason(
    "SETUP",
    "Every group failed, down to each pair of nodes. That points at the software or the fabric, not at a node.",
    action="Look for one cause on all nodes: the library, NCCL_SOCKET_IFNAME, memlock, IMEX or a firewall.",
    status="error",
    scope="shared",
)
SLOW_GROUP = COLLECTIVE.reason(
    "SLOW_GROUP",
    "A group was slow each time, and no node stands out. It fails when it is below min_busbw_gbps.",
    action="Look for what its nodes share: switches, firmware, power limits, ACS and the library's settings.",
    status="warn",
    scope="shared",
)
NO_CULPRIT = COLLECTIVE.reason(
    "NO_CULPRIT",
    "A group failed, but no node could be proven bad: there are too few partners, or all its pairs pass.",
    action="Run healthctl check on these nodes, then healthctl collective with two or more good nodes added.",
    status="error",
    scope="shared",
)
NOT_REPEATED = COLLECTIVE.reason(
    "NOT_REPEATED",
    "A group failed and then passed, so a fault comes and goes. After wrong data this is a failure.",
    action="Read the kernel logs and link counters of these nodes, and soak them with healthctl accept.",
    status="error",
    scope="shared",
)
NOT_TESTED = COLLECTIVE.reason(
    "NOT_TESTED",
    "Ranks could not start, the data took another path, a node had no partner, or the run was stopped.",
    action="Remove the cause in the detail, then run healthctl collective again. The hardware's health is unknown.",
    status="error",
    scope="agent",
)

ACCEPT = Code("ACCEPT")
UNFINISHED = ACCEPT.reason(
    "UNFINISHED",
    "The node has not been through every phase of its acceptance yet.",
    action="Run the same healthctl accept command again, unless it is still running.",
    status="error",
    scope="agent",
)
LOST = ACCEPT.reason(
    "LOST",
    "A job of the acceptance ended without a result, or a node gave none in it.",
    action="Read the job's log, remove the cause, then run healthctl accept again with --retry.",
    status="error",
    scope="agent",
)
STOPPED = ACCEPT.reason(
    "STOPPED",
    "The node or its group did not pass a test, so the node was left out of the later phases.",
    action="After a repair, run healthctl accept again with --rerun NODE. If no node was to blame, use --retry.",
    status="error",
    scope="agent",
)
ALONE = ACCEPT.reason(
    "ALONE",
    "No other node of its group was left, so the node missed a test across nodes.",
    action="Run healthctl accept again once another node of the group is through the earlier phases.",
    status="warn",
    scope="agent",
)
NVLOOM = Code("NVLOOM_FAILED")
NVLOOM_WRONG_DATA = NVLOOM.reason(
    "WRONG_DATA",
    "A copy between two GPUs arrived with other data.",
    action="Run healthctl collective on the rack, which finds the node. The GPU named here only received the copy.",
)
NVLOOM_SLOW = NVLOOM.reason(
    "SLOW",
    "Copies are over 15% slower than those of the rack's other GPUs, or below --nvloom-floor, which fails.",
    action="Look at the NVLinks of the GPU in the detail. If the whole rack is slow, look at its switch trays.",
    status="warn",
)
NVLOOM_NO_RESULT = NVLOOM.reason(
    "NO_RESULT",
    "NVLoom did not run on every node, did not finish, or waived a test.",
    action="Read nvloom.txt beside the job's log. Give the site's MPI launcher with --nvloom.",
    status="error",
    scope="agent",
)

# The prolog's own reason, for when no part of healthctl can run.
AGENT_DOWN = Reason(
    "AGENT_DOWN",
    "PROLOG",
    "The prolog reached neither the agent nor healthctl gate prolog --local. Slurm shows it as hc: AGENT_DOWN.",
    "Run systemctl status healthctl. With [slurm] manage, the agent lifts this drain once it is back.",
    "error",
    "agent",
)

CODES = (CHECK_ERROR, AGENT, VALIDATION, MAINTENANCE, NODE, BURNIN, COLLECTIVE, ACCEPT, NVLOOM)
