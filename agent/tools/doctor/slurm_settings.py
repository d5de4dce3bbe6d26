"""Slurm's settings, as the controller has them, and the hooks that they name."""

import glob
import os
import re
from collections.abc import Iterator

from agent.tools.doctor.notes import UNANSWERED, Look, Note, fault
from agent.tools.doctor.permissions import WRITABLE, on_a_share
from agent.tools.doctor.site import Site
from agent.tools.install.layout import ENVIRONMENT_FILE, HOOK_FOLDER
from checks import Skip, Summary
from checks.readers.permissions import writable_by_others

_SETTING = re.compile(r"^(\w+)(?:\[\d+\])? *= (.*)$", re.MULTILINE)
_SECONDS = re.compile(r"[0-9]+(\.[0-9]*)?")
_CURL_SECONDS = 20  # the prolog's default HEALTHCTL_TIMEOUT
_SCONTROL_SECONDS = 34  # what the prolog allows for the guard's count, and for reading and draining the node
_BOOT_SECONDS = 600

NO_PROLOG = fault(
    "NO_PROLOG",
    "Slurm has no Prolog, or none that mentions healthctl, so jobs may start unchecked.",
    f"Set Prolog={HOOK_FOLDER}/prolog.sh, or call that from your own.",
)
NO_EPILOG = fault(
    "NO_EPILOG",
    "No Epilog mentions healthctl, so the agent is not told when a job ends.",
    f"Set Epilog={HOOK_FOLDER}/epilog.sh, or call that from your own.",
    "warn",
)
BAD_HOOK = fault(
    "BAD_HOOK",
    "A hook that slurm.conf names is missing, is not executable or has a setting that it cannot use.",
    "Run healthctl setup, or correct slurm.conf.",
)
HOLDS_JOBS = fault(
    "HOLDS_JOBS",
    "Slurm holds a job that the prolog denies until someone releases it.",
    "Add nohold_on_prolog_fail to SchedulerParameters.",
    "warn",
)
LATE_PROLOG = fault(
    "LATE_PROLOG",
    "A job can start before the prolog has answered on all of its nodes.",
    "Add Alloc and DeferBatch to PrologFlags.",
    "warn",
)
CONFINED_PROLOG = fault(
    "CONFINED_PROLOG",
    "The prolog runs in the job's cgroup, so while the agent is down it can see too few GPUs.",
    "Remove RunInJob from PrologFlags, or keep the agent running.",
    "warn",
)
STRANDS_NODES = fault(
    "STRANDS_NODES",
    "A setting of Slurm's can keep a drained node out after it has healed.",
    "Change the setting that the detail names.",
    "warn",
)
SHORT_TIMEOUT = fault(
    "SHORT_TIMEOUT",
    "A timeout of the prolog or of Slurm is shorter than what it waits for.",
    "Raise the one that the detail names.",
    "warn",
)
NO_RETURN = fault(
    "NO_RETURN",
    "Nothing returns a drained node once it has healed.",
    f"Set [slurm] manage = true, or HealthCheckProgram={HOOK_FOLDER}/healthcheck.sh with a "
    "HealthCheckInterval and HealthCheckNodeState=ANY.",
    "warn",
)
NO_REBOOT = fault(
    "NO_REBOOT",
    "The agent may ask for reboots, but Slurm has no RebootProgram.",
    "Set RebootProgram in slurm.conf, or [slurm] reboot = false.",
)
UNKNOWN_NODE = fault(
    "UNKNOWN_NODE", "Slurm has no node of this name.", "Set [slurm] node to this node's name in Slurm."
)


def parse_config(text: str) -> dict[str, list[str]]:
    """From `scontrol show config`. Since Slurm 24.05 a hook can have several lines."""
    settings: dict[str, list[str]] = {}
    for key, value in _SETTING.findall(text):
        if value.strip() not in ("", "(null)"):
            settings.setdefault(key, []).append(value.strip())
    return settings


def not_installed(site: Site, error: str) -> Note:
    if site.slurm.manage or site.slurm.bin_dir:
        return unreachable(error)
    return Skip("scontrol was not found; if this node is in a Slurm cluster, set [slurm] bin_dir")


def unreachable(error: str) -> Note:
    action = f"Try scontrol ping. See [slurm] bin_dir, and SLURM_CONF in {ENVIRONMENT_FILE}."
    return UNANSWERED("scontrol", f"Slurm's settings are unknown: {error}", action=action)


def examine(site: Site, look: Look) -> Iterator[Note]:
    settings = site.slurm_settings
    if "ClusterName" not in settings:
        yield unreachable("scontrol show config gave none")
        return
    yield from _options(site)
    ours = set()
    for key in ("Prolog", "Epilog", "HealthCheckProgram"):
        for pattern in (_located(site, written) for written in settings.get(key, ())):
            yield from on_a_share(pattern)
            look(pattern)
            for script in sorted(glob.glob(pattern)) or [pattern]:
                if not (os.path.isfile(script) and os.access(script, os.X_OK)):
                    yield BAD_HOOK(script, f"{key} names {script}, which is no program on this node")
                elif how := writable_by_others(script):
                    yield WRITABLE(script, f"others can change {script}, which Slurm runs as root: {how}")
                if _mentions_us(script):
                    ours.add(key)
    if "Prolog" not in settings:
        yield NO_PROLOG("Prolog", "Slurm has no Prolog, so jobs start without asking the gate")
    elif "Prolog" not in ours:  # though it may call a script that does
        yield NO_PROLOG("Prolog", "no Prolog script mentions healthctl", status="warn")
    if "Epilog" not in ours:
        yield NO_EPILOG(
            "Epilog", "no Epilog script mentions healthctl, so it cannot tell when a job has ended"
        )
    states = _words(site, "HealthCheckNodeState") - {"cycle"}
    repeats = _number(site, "HealthCheckInterval") and (not states or states & {"any", "idle"})
    if not (site.slurm.manage or ("HealthCheckProgram" in ours and repeats)):
        yield NO_RETURN("manage", "nothing returns a drained node once it has healed")
    else:
        yield from _stranding(site)
    drained = f"; this node has the reason {site.slurm_reason}" if site.slurm_reason else ""
    yield Summary(f"cluster {settings['ClusterName'][0]} calls the hooks{drained}")


def _options(site: Site) -> Iterator[Note]:
    if not site.slurm_knows_node:
        yield UNKNOWN_NODE("node", f"Slurm does not know this node: {site.slurm_node_error}")
    elif site.slurm_node_error:
        yield unreachable(site.slurm_node_error)
    if "nohold_on_prolog_fail" not in _words(site, "SchedulerParameters"):
        detail = (
            "without nohold_on_prolog_fail, a job that the prolog denies is held until someone releases it"
        )
        yield HOLDS_JOBS("SchedulerParameters", detail)
    flags = _words(site, "PrologFlags")
    if "alloc" not in flags:
        detail = "without PrologFlags=Alloc, a node is not asked until a step of the job reaches it"
        yield LATE_PROLOG("PrologFlags", detail)
    elif "deferbatch" not in flags:
        detail = "without PrologFlags=DeferBatch, a batch script starts once its first node has answered"
        yield LATE_PROLOG("PrologFlags", detail)
    if "runinjob" in flags:
        yield CONFINED_PROLOG(
            "PrologFlags", "with PrologFlags=RunInJob, the prolog sees only the job's devices"
        )
    written = site.environment.get("HEALTHCTL_TIMEOUT", "").partition("#")[0].strip(" \t\"'")
    asking = float(written) if _SECONDS.fullmatch(written) else _CURL_SECONDS
    if written and not _SECONDS.fullmatch(written):
        detail = f"curl refuses HEALTHCTL_TIMEOUT={written}, so the prolog never asks the agent"
        yield BAD_HOOK(
            "HEALTHCTL_TIMEOUT", detail, action=f"Write a number of seconds in {ENVIRONMENT_FILE}."
        )
    elif asking <= site.prolog_seconds:
        detail = f"the prolog waits {asking:g} s, but its gate may take {site.prolog_seconds:g}"
        yield SHORT_TIMEOUT(
            "HEALTHCTL_TIMEOUT", detail, action=f"Raise HEALTHCTL_TIMEOUT in {ENVIRONMENT_FILE}."
        )
    key = "PrologTimeout" if _number(site, "PrologTimeout") else "PrologEpilogTimeout"
    if 0 < (allowed := _number(site, key)) < (worst := 2 * asking + _SCONTROL_SECONDS):
        yield SHORT_TIMEOUT(
            key, f"{key} is {allowed} s, but with a frozen agent the prolog can take {worst:g}"
        )
    if site.slurm.reboot and "RebootProgram" not in site.slurm_settings:
        yield NO_REBOOT("RebootProgram", "[slurm] reboot is on, but Slurm has no RebootProgram")
    is_endless = "infinite" in _words(site, "ResumeTimeout")
    if site.slurm.reboot and not is_endless and (allowed := _number(site, "ResumeTimeout")) < _BOOT_SECONDS:
        detail = f"ResumeTimeout is {allowed} s, and Slurm sets DOWN a node that takes longer to reboot"
        yield SHORT_TIMEOUT("ResumeTimeout", detail, action=f"Raise it to {_BOOT_SECONDS} or more.")


def _stranding(site: Site) -> Iterator[Note]:
    # Even 1 does not help: it wants the reason to be exactly "Not responding".
    if not site.slurm.resume_down and (value := site.slurm_settings.get("ReturnToService", ["2"])[0]) != "2":
        yield STRANDS_NODES(
            "ReturnToService",
            f"with ReturnToService={value}, a drained node that is power-cycled comes back DOWN and stays so",
            action="Set [slurm] resume_down = true, or ReturnToService=2.",
        )
    # A partition can have a SuspendTime of its own, but needs the program.
    saves_power = "SuspendProgram" in site.slurm_settings or _number(site, "SuspendTime")
    if saves_power and "drain" not in _words(site, "SuspendExcStates"):
        yield STRANDS_NODES(
            "SuspendExcStates",
            "power saving turns a drained node off, and then no agent runs to return it",
            action="Add DRAIN to SuspendExcStates (Slurm 23.02 and later).",
        )


def _located(site: Site, script: str) -> str:
    """In a configless cluster, a hook with no slash in its name is copied beside the node's slurm.conf."""
    if "/" in script:
        return script
    spool = site.slurm_settings.get("SlurmdSpoolDir", ["/var/spool/slurmd"])[0]
    spool = spool.replace("%n", site.slurm.node_name()).replace("%h", os.uname().nodename.partition(".")[0])
    conf = site.slurm.conf or site.slurm_conf or os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf"
    places = [
        f"{folder}/{script}" for folder in (f"{spool}/conf-cache", "/run/slurm/conf", os.path.dirname(conf))
    ]
    return next((place for place in places if glob.glob(place)), places[0])


def _words(site: Site, key: str) -> set[str]:
    return {word for value in site.slurm_settings.get(key, ()) for word in value.lower().split(",")}


def _number(site: Site, key: str) -> int:
    found = re.match(r"[0-9]{1,10}", site.slurm_settings.get(key, [""])[0])
    return int(found[0]) if found else 0


def _mentions_us(script: str) -> bool:
    try:
        with open(script, "rb") as file:
            return b"healthctl" in file.read(1 << 20)
    except OSError:
        return False
