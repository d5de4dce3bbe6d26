"""The keys of `[checks.kernel]`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, structs

from checks import AbsolutePath, BaseSettings, Seconds, require_pattern
from checks.kernel.reasons import RESERVED


class Pattern(BaseSettings, frozen=True):
    """A site's own rule. A group named `subject` says what the record is about."""

    reason: Annotated[
        str, Meta(pattern=r"^[A-Z][A-Z0-9_]*\Z", description="a name in capitals, such as LUSTRE_EVICTED")
    ]
    pattern: Annotated[str, Meta(min_length=1)]
    status: Literal["pass", "warn", "fail"] = "warn"
    scope: Literal["node", "shared"] = "node"
    action: str = "Read the kernel log with dmesg."

    def __post_init__(self) -> None:
        require_pattern("pattern", self.pattern)
        if self.reason in RESERVED:
            raise ValueError(f"reason {self.reason} is built in; choose another name")


class Settings(BaseSettings, frozen=True):
    patterns: tuple[Pattern, ...] = ()
    ignore: tuple[Annotated[str, Meta(min_length=1)], ...] = ()
    warn_for_seconds: Seconds = 86400
    paths: tuple[AbsolutePath, ...] | None = None  # None: those that other checks watch

    def __post_init__(self) -> None:
        for pattern in self.ignore:
            require_pattern("ignore", pattern)
        names = [rule.reason for rule in self.patterns]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"patterns has reason {twice} twice; join the two patterns with |")


def complete(settings: Settings, others: Mapping[str, Any]) -> Settings:
    # Asked by what they offer, since importing those checks would cost every command that runs this one.
    watched = {"/", *(path for other in others.values() for path in getattr(other, "watched_paths", ()))}
    return structs.replace(settings, paths=tuple(sorted(watched))) if settings.paths is None else settings
