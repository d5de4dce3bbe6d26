"""Bus bandwidth as nccl-tests defines it, and what healthy nodes are known to reach."""

import re
from collections.abc import Sequence

from checks.all_reduce.observation import Rank
from checks.ranks.observation import Attempt

_SIZES_MIB = (1, 16, 64, 256, 1024, 8192)
# GB/s by product name and number of GPUs; the lower figure where two are published. docs/checks/all_reduce.md
# gives the sources. PCIe and NVL cards have no switch, so the names must not match them.
_PUBLISHED = (
    (r"\bA100-SXM", 8, (25, 109, 167, 214, 228, 235)),
    (r"\bH100 80GB HBM3$", 8, (67, 237, 362, 422, 466, 480)),
    (r"\bH200$", 8, (40, 220, 347, 432, 464, 477)),
    (r"\bB200$", 8, (36, 255, 401, 646, 723, 839)),
    (r"\bGB200$", 4, (80, 331, 551, 594, 647, 680)),
)


def published_gbps(names: Sequence[str], message_mib: int) -> float | None:
    """A figure holds only at its own size and number of GPUs, so none is interpolated."""
    for pattern, count, figures in _PUBLISHED:
        if len(names) == count and all(re.search(pattern, name) for name in names):
            return dict(zip(_SIZES_MIB, figures, strict=True)).get(message_mib)
    return None


def collective_seconds(attempt: Attempt[Rank]) -> float:
    """No rank can finish before the GPUs do, so the shortest time has the least of the host's noise."""
    return min(rank.report.seconds for rank in attempt.ranks)


def bus_gbps(attempt: Attempt[Rank], message_mib: int, test: str = "all_reduce") -> float | None:
    """None for one rank, which moves no data."""
    ranks, seconds = len(attempt.ranks), collective_seconds(attempt)
    if ranks == 1 or seconds <= 0:
        return None
    return (message_mib << 20) / seconds / 1e9 * (2 if test == "all_reduce" else 1) * (ranks - 1) / ranks
