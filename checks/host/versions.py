"""Kernel, BIOS, driver and firmware versions against the patterns that the config allows."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from checks import NO_RESULT, Finding
from checks.host.probe import Observation
from checks.host.reasons import VERSION
from checks.host.settings import Settings, Versions


def judge_versions(settings: Settings, seen: Observation) -> Iterator[Finding]:
    if settings.kernel_version:
        yield from _compare("kernel", "the kernel", seen.kernel, settings.kernel_version)
    if settings.bios_version:
        yield from _compare("bios", "the BIOS", seen.bios, settings.bios_version)
    for module, allowed in settings.driver_versions.items():
        if (version := seen.modules.get(module)) is not None:  # else it is reported as not loaded
            yield from _compare(module, f"the module {module}", version, allowed)
    for pattern, allowed in settings.firmware_versions.items():
        parts = [f for f in seen.firmware if fnmatchcase(f.device, pattern) or fnmatchcase(f.model, pattern)]
        if not parts:
            yield VERSION(pattern, f"no RDMA card or NVMe drive matches {pattern!r} in firmware_versions")
        for part in parts:
            yield from _compare(part.device, f"the firmware of {part.device}", part.version, allowed)


def _compare(subject: str, what: str, version: str, allowed: Versions) -> Iterator[Finding]:
    patterns = (allowed,) if isinstance(allowed, str) else allowed
    if not version:
        yield NO_RESULT(subject, f"{what} states no version")
    elif not any(version == pattern or fnmatchcase(version, pattern) for pattern in patterns):
        yield VERSION(subject, f"{what} is version {version}; expected {' or '.join(patterns)}")
