"""What can be wrong with a port, and the counters that tell."""

from msgspec import Struct

from checks import Code, Reason

CODE = Code("RDMA_LINK")
_CABLE = "Clean and reseat the cable and transceivers, then replace them"

MISSING = CODE.reason(
    "MISSING",
    "A port that is configured, expected or was active before is gone.",
    action="Read the kernel log and power-cycle the node. "
    "If the card was taken out on purpose, run healthctl clear rdma --why TEXT or correct the config.",
    repair="reset",
)
DOWN = CODE.reason(
    "DOWN",
    "The port has no link.",
    action="Check the cable and the switch port. "
    "If it was unplugged on purpose, run healthctl clear rdma --why TEXT.",
)
NO_SUBNET_MANAGER = CODE.reason(
    "NO_SUBNET_MANAGER",
    "The link is up, but no subnet manager has made the port active.",
    action="Check the subnet manager with sminfo, from a node that works.",
    scope="shared",
)
CANNOT_OPEN = CODE.reason(
    "CANNOT_OPEN",
    "The port is active, but its uverbs device is gone, so no job can use it. One that only root can open warns.",
    action="Try ibv_devinfo as a job's user. Load ib_uverbs and run udevadm trigger, or reload the RDMA driver.",
)
SLOW = CODE.reason(
    "SLOW",
    "The link runs below expected_rate_gbps, or below both its siblings and its own earlier rate.",
    action=f"{_CABLE}. If the rate is meant, run healthctl clear rdma --why TEXT or correct the config.",
)
RATE_DIFFERS = CODE.reason(
    "RATE_DIFFERS",
    "The link runs below its siblings or its own earlier rate, but not both, so it may be meant to.",
    action="Set expected_rate_gbps and expected_count. If the rate is meant, run healthctl clear rdma --why TEXT.",
    status="warn",
)
FLAPPING = CODE.reason(
    "FLAPPING",
    "The link went down and came back flap_count times within flap_window_seconds.",
    action=f"{_CABLE}. It lapses after quiet_seconds, or with healthctl clear rdma --why TEXT.",
)
LINK_ERRORS = CODE.reason(
    "LINK_ERRORS",
    "A counter of faults on the physical link grew by more than its hourly limit.",
    action=f"{_CABLE}. It lapses after quiet_seconds, or with healthctl clear rdma --why TEXT.",
)
LINK_NOISE = CODE.reason(
    "LINK_NOISE",
    "The link often recovers from errors, or receives many bad packets.",
    action="Compare the cable's bit error rate with its neighbours' (mlxlink), and reseat it when convenient.",
    status="warn",
)
TRAFFIC_ERRORS = CODE.reason(
    "TRAFFIC_ERRORS",
    "Packets are discarded or resent. Congestion, a peer or the job itself can be the cause.",
    action="See whether other nodes of the same job or switch report it too.",
    status="warn",
    scope="shared",
)
COUNTER_SATURATED = CODE.reason(
    "COUNTER_SATURATED",
    "A counter is stuck at its maximum, and can show no new errors.",
    action="Reset the port's counters with perfquery -R.",
    status="warn",
)


class ErrorCounter(Struct, frozen=True):
    reason: Reason
    per_hour: int


# The failing limits are NVSentinel's. The warning ones are what its rates add up to in ten minutes.
ERROR_COUNTERS = {
    "symbol_error": ErrorCounter(LINK_ERRORS, 120),
    "local_link_integrity_errors": ErrorCounter(LINK_ERRORS, 0),
    "excessive_buffer_overrun_errors": ErrorCounter(LINK_ERRORS, 0),
    "link_error_recovery": ErrorCounter(LINK_NOISE, 50),
    "port_rcv_errors": ErrorCounter(LINK_NOISE, 6000),
    "port_xmit_discards": ErrorCounter(TRAFFIC_ERRORS, 60000),
    "roce_slow_restart": ErrorCounter(TRAFFIC_ERRORS, 6000),
    "local_ack_timeout_err": ErrorCounter(TRAFFIC_ERRORS, 600),
    # NVSentinel fails on this one, but a job that posts no receives raises it on a sound link.
    "rnr_nak_retry_err": ErrorCounter(TRAFFIC_ERRORS, 0),
}
DROP_COUNTERS = ("link_downed", "carrier_down_count")
# InfiniBand's port counters are narrow, and stick at their top rather than wrap.
CEILINGS = {
    "link_downed": 0xFF,
    "symbol_error": 0xFFFF,
    "local_link_integrity_errors": 0xF,
    "excessive_buffer_overrun_errors": 0xF,
    "link_error_recovery": 0xFF,
    "port_rcv_errors": 0xFFFF,
    "port_xmit_discards": 0xFFFF,
}
