"""A rank's environment: the same test whether the agent, a shell or a job's prolog asks for it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from checks.ranks.settings import PLACEMENT

_TUNING = ("CUDA_MPS_", "CUDA_LAUNCH_BLOCKING")
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",  # for C's stdout too, or a library's last words die with the rank
}


def cleaned(inherited: Mapping[str, str], tuning: tuple[str, ...]) -> dict[str, str]:
    """Without a job's placement, and the variables that start with any of `tuning`."""
    dropped = (*_TUNING, *tuning)
    kept = {k: v for k, v in inherited.items() if not (k.startswith(dropped) or PLACEMENT.fullmatch(k))}
    return kept | _DEFAULTS


class Seat(NamedTuple):
    """A rank's place in its communicator."""

    rank: int
    ranks: int


def placement(local: Seat, seat: Seat, visible: Sequence[str]) -> dict[str, str]:
    """`visible` holds the UUIDs of the only GPUs that CUDA may see, if there are others."""
    return {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        **({"CUDA_VISIBLE_DEVICES": ",".join(visible)} if visible else {}),
        "RANK": str(seat.rank),
        "WORLD_SIZE": str(seat.ranks),
        "LOCAL_RANK": str(local.rank),
        "LOCAL_WORLD_SIZE": str(local.ranks),
    }
