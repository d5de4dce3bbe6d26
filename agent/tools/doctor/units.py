"""The units as systemd has them, with the site's drop-ins applied."""

import os
import subprocess
from collections.abc import Iterator

from agent.children.scope import UNIT_VARIABLE
from agent.config.files import SYSTEM_SOCKET
from agent.tools.doctor.notes import UNANSWERED, Look, Note, fault
from agent.tools.doctor.site import Site
from agent.tools.install.layout import ENVIRONMENT_FILE, SERVICE, SOCKET, UNITS
from checks import Skip, Summary

Properties = dict[str, str]

_SEE_EDITS = "Run systemctl cat healthctl, and undo that setting."
NO_UNIT = fault(
    "NO_UNIT",
    "A unit is missing, masked or cannot be loaded.",
    "Run healthctl setup, then systemctl daemon-reload. Unmask it if it is masked.",
)
INACTIVE = fault(
    "INACTIVE",
    "A unit is not running.",
    "Run systemctl start healthctl. If that fails, see journalctl -u healthctl.",
)
NOT_ENABLED = fault(
    "NOT_ENABLED", "A unit will not start at boot.", "Run systemctl enable healthctl.", "warn"
)
UNIT_CHANGED = fault(
    "UNIT_CHANGED",
    "A unit has changed on disk since systemd read it.",
    "Run systemctl daemon-reload, then systemctl restart healthctl.",
    "warn",
)
BLINDED = fault(
    "BLINDED",
    "A setting of the service hides the node from the checks, or slows them into failing.",
    _SEE_EDITS,
)
WEAKENED = fault(
    "WEAKENED",
    "The service has lost a safeguard: its watchdog, its restart, its order or its leases.",
    _SEE_EDITS,
    "warn",
)
WRONG_SOCKET = fault(
    "WRONG_SOCKET",
    "The socket unit does not listen where the clients ask.",
    f"Give ListenStream=, paths.socket and HEALTHCTL_SOCKET in {ENVIRONMENT_FILE} one value.",
)

# Each setting, the values that do no harm, and what any other does.
_SANDBOX = {
    "PrivateDevices": (("no",), "hides the GPUs, the drives and the kernel log"),
    "DevicePolicy": (("auto",), "denies the GPUs and the drives"),
    "DeviceAllow": ((), "denies every device that it does not list"),
    "ProtectKernelLogs": (("no",), "hides the kernel log, and so every Xid"),
    "PrivateNetwork": (("no",), "hides the share's connections"),
    "PrivateUsers": (("no",), "takes the rights that NVMe commands need"),
    "ProcSubset": (("all",), "hides most of /proc"),
    "ProtectSystem": (("no", "yes", "full"), "makes a share that was mounted first look read-only"),
    "User": (("root", "0"), "takes the rights that most checks need"),
}


def examine(site: Site, look: Look) -> Iterator[Note]:
    if not os.path.isdir("/run/systemd/system"):
        yield Skip("systemd is not running")
        return
    look("systemctl show")
    shown = [subprocess.run(["systemctl", "show", unit], capture_output=True) for unit in UNITS]
    if failed := next((done for done in shown if done.returncode), None):
        said = failed.stderr.decode(errors="replace").strip()
        yield UNANSWERED("systemctl", f"systemctl show failed: {said}", action="See that systemd answers.")
        return
    service, socket = (parse(done.stdout.decode(errors="replace")) for done in shown)
    yield from judge(service, socket, [site.socket, site.environment.get("HEALTHCTL_SOCKET", SYSTEM_SOCKET)])


def parse(text: str) -> Properties:
    """A property that has several lines gets all their values."""
    found: Properties = {}
    for line in text.split("\n"):
        name, _, value = line.partition("=")
        found[name] = f"{found[name]} {value}" if name in found else value
    return found


def judge(service: Properties, socket: Properties, sockets_in_use: list[str]) -> Iterator[Note]:
    for name, unit in ((SERVICE, service), (SOCKET, socket)):
        if unit.get("LoadState") != "loaded":
            yield NO_UNIT(name, f"{name} is {unit.get('LoadState')}")
            continue
        if unit.get("ActiveState") not in ("active", "reloading"):
            yield INACTIVE(name, f"{name} is {unit.get('ActiveState')} ({unit.get('SubState')})")
        if unit.get("UnitFileState") != "enabled":
            yield NOT_ENABLED(name, f"{name} will not start at boot")
        if unit.get("NeedDaemonReload") == "yes":
            yield UNIT_CHANGED(name, f"{name} has changed on disk")
    if service.get("LoadState") == "loaded":
        yield from _settings(service)
    if socket.get("LoadState") == "loaded":
        for path in sockets_in_use:
            if f" {path} (Stream)" not in f" {socket.get('Listen')}":
                yield WRONG_SOCKET(path, f"clients use {path}, but {SOCKET} has {socket.get('Listen')}")
    yield Summary(f"{SERVICE} and {SOCKET} are running and enabled")


def _settings(service: Properties) -> Iterator[Note]:
    for key, (harmless, effect) in _SANDBOX.items():
        if (value := service.get(key)) and value not in harmless:
            yield BLINDED(key, f"{key}={value} {effect}")
    limited = any(service.get(key, "infinity") != "infinity" for key in ("MemoryMax", "CPUQuotaPerSecUSec"))
    if limited and f"{UNIT_VARIABLE}=" not in service.get("Environment", ""):
        yield BLINDED(
            UNIT_VARIABLE, f"without {UNIT_VARIABLE}, the unit's limits slow active checks into failing"
        )
    if service.get("WatchdogUSec") == "0":
        yield WEAKENED("WatchdogSec", "there is no watchdog, so a frozen agent stays frozen")
    if service.get("Restart") == "no":
        yield WEAKENED("Restart", "Restart=no leaves a crashed agent down")
    if "slurmd.service" not in service.get("Before", "").split():
        yield WEAKENED("Before", "the agent is not ordered before slurmd")
    if service.get("RuntimeDirectory") and service.get("RuntimeDirectoryPreserve") != "yes":
        yield WEAKENED("RuntimeDirectory", "RuntimeDirectory= loses the leases and grace records at a stop")
