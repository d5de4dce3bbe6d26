"""The node's state in Slurm, as reports show it."""

from msgspec import Struct

from agent.clock import iso
from agent.reasons import OUT_OF_SERVICE
from agent.state.standing import Obstacle, Standing
from checks import Finding

_RESUME = "scontrol update NodeName={node} State=RESUME"
_REMEDIES: dict[Obstacle, str] = {
    "down": f"Run {_RESUME}. With [slurm] resume_down = true the agent does that for its own drains.",
    "foreign": f"If that reason no longer holds, run {_RESUME}",
    "reboot": "Wait for the reboot, or run scontrol cancel_reboot {node}",
    "power": "Run scontrol update NodeName={node} State=POWER_UP, or wait for the power request to end.",
    "registration": "Give the node the resources that slurm.conf says, then run systemctl restart slurmd",
    "validate": "Mend what validate found and run healthctl gate validate, or healthctl clear node --why TEXT",
}


class SlurmReport(Struct, frozen=True):
    node: str
    state: str  # such as IDLE+DRAIN
    in_service: bool
    reason: str
    ours: bool
    partitions: tuple[str, ...]
    checked_at: str
    why: str  # what the agent makes of it
    obstacle: Obstacle  # what keeps the node out though its checks pass
    remedy: str

    def finding(self) -> Finding | None:
        if not self.obstacle:
            return None
        detail = f"the checks pass, but Slurm has the node {self.state}: {self.why}"
        return OUT_OF_SERVICE(self.obstacle, detail, action=self.remedy)


def report(standing: Standing, name: str) -> SlurmReport | None:
    """None until Slurm has been asked."""
    if (seen := standing.seen) is None:
        return None
    base = [flag for flag in ("IDLE", "ALLOCATED", "MIXED", "DOWN") if flag in seen.flags]
    return SlurmReport(
        name,
        "+".join([*base, *sorted(seen.flags.difference(base))]),
        not seen.is_out,
        seen.reason.strip() if seen.is_out else "",
        standing.ours,
        seen.partitions,
        iso(standing.seen_at),
        standing.why,
        standing.obstacle,
        _REMEDIES.get(standing.obstacle, "").format(node=name),
    )
