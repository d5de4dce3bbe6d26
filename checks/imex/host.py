"""What this host can tell about IMEX when the tool cannot. It runs in a child."""

import contextlib
import os
import socket

from msgspec import Struct

from checks import Step
from checks.readers.sysfs import attribute

PRELOAD = ("psutil",)


class Where(Struct):
    config: str
    procfs: str


class Host(Struct):
    command_service: bool | None = None  # None where the config does not say
    daemon_running: bool = False
    names: list[str] = []  # its host name and addresses
    masked: bool = False  # systemd's unit, which NVIDIA's DRA driver for Kubernetes requires


def inspect_host(step: Step, where: Where) -> Host:
    import psutil

    step(f"read {where.config}")
    host = Host()
    with contextlib.suppress(OSError), open(where.config, errors="replace") as file:
        host.command_service = command_service(file.read(1 << 20))
    step("look for nvidia-imex")
    units = (f"{where.procfs}/self/root/{top}/systemd/system/nvidia-imex.service" for top in ("etc", "run"))
    host.masked = any(os.path.islink(unit) and os.readlink(unit) == os.devnull for unit in units)
    pids = filter(str.isdigit, os.listdir(where.procfs))
    host.daemon_running = any(attribute(f"{where.procfs}/{pid}/comm") == "nvidia-imex" for pid in pids)
    host.names = [socket.gethostname()] + [
        entry.address.partition("%")[0]
        for entries in psutil.net_if_addrs().values()
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    return host


def command_service(config: str) -> bool | None:
    """Whether a config.cfg lets the daemon be asked."""
    pairs = (line.partition("#")[0].partition("=") for line in config.splitlines())
    value = {key.strip(): value.strip(" \t\"'") for key, _, value in pairs}.get("IMEX_CMD_ENABLED")
    return value != "0" if value else None
