"""The keys of `[checks.host]`. Every part is optional."""

import re
from typing import Annotated

from msgspec import Meta

from checks import AbsolutePath, BaseSettings, Seconds

Versions = str | tuple[str, ...]  # shell patterns, of which one must match

_UNIT = re.compile(r"[\w:.@\\-]+", re.ASCII)
_MODULE = re.compile(r"[\w-]+", re.ASCII)
_INTERFACE = re.compile(r"[^\0\s/:]+")
_USER = re.compile(r"[^\0\n:]+")


class RequiredMount(BaseSettings, frozen=True):
    path: AbsolutePath
    fstype: str | None = None
    writable: bool = True


class RequiredInterface(BaseSettings, frozen=True):
    name: str  # or a shell pattern
    min_speed_gbps: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    mtu: Annotated[int, Meta(ge=68)] | None = None


class Settings(BaseSettings, frozen=True):
    expected_cpus: Annotated[int, Meta(ge=1)] | None = None
    min_memory_gib: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    mounts: tuple[AbsolutePath | RequiredMount, ...] = ()
    units: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    kernel_version: Versions | None = None
    bios_version: Versions | None = None
    driver_versions: dict[str, Versions] = {}
    firmware_versions: dict[str, Versions] = {}
    users: tuple[str, ...] = ()
    clock_sync: bool = False
    raid: bool = True
    blocked_processes: bool = True
    max_blocked_seconds: Seconds = 600
    probe_timeout_seconds: Seconds = 8
    interfaces: tuple[str | RequiredInterface, ...] = ()

    def __post_init__(self) -> None:
        for key, names, shape, what in (
            ("units", self.units, _UNIT, "a systemd unit"),
            ("modules", self.modules, _MODULE, "a kernel module"),
            ("driver_versions", tuple(self.driver_versions), _MODULE, "a kernel module"),
            ("users", self.users, _USER, "a user"),
            ("interfaces", [each.name for each in self.required_interfaces()], _INTERFACE, "an interface"),
        ):
            for name in names:
                if not shape.fullmatch(name):
                    raise ValueError(f"{name!r} in {key} is not the name of {what}")
        for key, versions in (
            ("kernel_version", self.kernel_version),
            ("bios_version", self.bios_version),
            *((f"driver_versions.{name}", each) for name, each in self.driver_versions.items()),
            *((f"firmware_versions.{name}", each) for name, each in self.firmware_versions.items()),
        ):
            if versions is not None and not versions:
                raise ValueError(f"{key} is empty, so no version could match it")

    @property
    def watched_paths(self) -> list[str]:
        """For the kernel check."""
        return [mount.path for mount in self.required_mounts()]

    def required_interfaces(self) -> list[RequiredInterface]:
        return [RequiredInterface(each) if isinstance(each, str) else each for each in self.interfaces]

    def required_mounts(self) -> list[RequiredMount]:
        return [RequiredMount(mount) if isinstance(mount, str) else mount for mount in self.mounts]
