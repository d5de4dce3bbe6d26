"""The keys of `[checks.imex]`."""

from typing import Annotated, Literal

from msgspec import Meta

from checks import AbsolutePath, BaseSettings, Seconds

DEFAULT_CONFIG = "/etc/nvidia-imex/config.cfg"


class Settings(BaseSettings, frozen=True):
    mode: Literal["auto", "always_on", "per_job"] = "auto"
    ctl_path: Annotated[str, Meta(pattern=r"^[^\x00]+$", description="a program's name or path")] = (
        "nvidia-imex-ctl"
    )
    config_path: AbsolutePath = DEFAULT_CONFIG
    start_grace_seconds: Annotated[float, Meta(ge=0, le=86400)] = 120
    query_timeout_seconds: Seconds = 5
