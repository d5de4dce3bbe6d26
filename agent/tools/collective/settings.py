"""all_reduce's settings, as a test across nodes takes them."""

from collections.abc import Sequence
from typing import ClassVar

from msgspec import structs

from agent.config import files
from agent.config.build import Document
from agent.config.tables import Tables
from agent.errors import UsageError
from checks import Seconds
from checks.all_reduce.settings import Settings as LocalSettings

INTERFACES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")  # over which the ranks find each other
NAME = "collective"

# The rest describes one node: its size of message, its floor, its transport and its ignored GPUs.
_FROM_CONFIG = (
    *("backend", "nccl_library", "python", "torch_backend", "ranks", "env"),
    *("startup_timeout_seconds", "stall_timeout_seconds"),
)
_GLOO_MIB = 16


class Settings(LocalSettings, frozen=True):
    MAY_SET: ClassVar[tuple[str, ...]] = INTERFACES

    timeout_seconds: Seconds | None = None  # of one trial

    def trial_seconds(self, long_run: float) -> float:
        own_limits = 2 * self.startup_timeout_seconds + 4 * self.stall_timeout_seconds
        return long_run + (self.timeout_seconds or max(180, own_limits))


def build(local: LocalSettings, given: Sequence[Document]) -> tuple[Settings, bool]:
    """`given` is each `--set`, as keys of a check called `NAME`. Also says whether they set the size."""
    inherited = {key: value for key in _FROM_CONFIG if (value := getattr(local, key)) is not None}
    merged, origins = files.merge([("[checks.all_reduce]", {"checks": {NAME: inherited}}), *given])
    table = merged["checks"][NAME]
    if "transport" in table:
        raise UsageError("--set: transport is for one node; across nodes, choose with --paths")
    tables = Tables({key.removeprefix("checks."): origin for key, origin in origins.items()})
    settings = tables.convert(NAME, table, Settings)
    if settings.torch_backend == "gloo" and "message_mib" not in table:
        settings = structs.replace(settings, message_mib=_GLOO_MIB)
    return settings, "message_mib" in table
