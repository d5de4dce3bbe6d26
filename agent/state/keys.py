"""The key of every stored fact.

Keys and the field names inside their values outlive an upgrade. A value may gain a field with a default; any
other change of shape takes a new key, and its reader migrates the old one.
"""

OVERRIDES = "overrides"  # Overrides
STANDING = "slurm/standing"  # Standing
EPISODE, DRAIN_HISTORY = "slurm/episode", "slurm/record"  # of release 0.1.0; migrated into STANDING
FINISHED_JOBS = "jobs"  # the boot id, and the uptime at which each job ended
RUNNING_JOBS = "jobs/running"  # the boot id, and the uptime at which each job started
OPEN_FINDINGS = "findings"  # list[Open] by `Spec.key`
HARDWARE_DRAINS = "drains"  # how many there have been, by check
COLLECTIVE = "collective"  # list[Verdict], from tests across nodes
LAST_GOOD_CONFIG = "config"  # list[Document]

# These are followed by a check's `Spec.key`.
MEMORY = "memory/"  # the judge's own
VERDICT = "verdict/"  # an active check's Record
CHECKPOINT = "checkpoint/"  # an active probe's own
STATUS = "status/"  # the signature of the last result in history

# Followed by another key: a copy of that fact, made when it could not be decoded.
UNDECODABLE = "undecodable/"

_MAY_DENY = (OVERRIDES, STANDING, EPISODE, DRAIN_HISTORY, MEMORY, VERDICT, COLLECTIVE)


def of_check(key: str) -> list[str]:
    return [kind + key for kind in (MEMORY, VERDICT, CHECKPOINT, STATUS)]


def may_deny(key: str) -> bool:
    """Whether the node could be unfit because of what this fact says."""
    return key.startswith(_MAY_DENY)
