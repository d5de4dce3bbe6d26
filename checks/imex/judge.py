"""Fail this tray for its own daemon or its own disagreement; for a peer's trouble, only warn."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec import Struct, field, structs

from checks import (
    MISCONFIGURED,
    NO_RESULT,
    Case,
    Finding,
    Judgement,
    Metric,
    Outcome,
    Remember,
    Skip,
    Summary,
)
from checks.imex import reasons
from checks.imex.domain import cut_off_from, find_local, listed, mismatch, outvoted_by, troubles
from checks.imex.host import Host
from checks.imex.output import READY, UNAVAILABLE, Domain, parse_domain, parse_state
from checks.imex.probe import Observation, System, is_ready
from checks.imex.settings import Settings
from checks.rules.gpus import NO_GPU
from checks.rules.timers import Timers

SERVICE = "nvidia-imex"
_REFUSALS = {
    "version": reasons.VERSION_MISMATCH,
    "node list": reasons.NODE_LIST_MISMATCH,
    "authentication": reasons.AUTHENTICATION,
}

DAEMON_READY = Metric("imex_ready", "1 if the local daemon answers READY.")
DOMAIN_UP = Metric("imex_domain_up", "1 if every node of the domain is ready and connected.")
NODES = Metric("imex_nodes", "Nodes in the domain.")
NODES_READY = Metric("imex_nodes_ready", "Nodes in the domain whose daemon is ready.")

_SERVICE_OFF = re.compile(r"IMEX_CMD_ENABLED|command.{0,40}\b(disabled|not enabled)", re.IGNORECASE)
_TOOL_BROKE = re.compile(
    r"permission denied|(be|as|requires?) root|privilege|usage:|(invalid|unrecognized|unknown) option",
    re.IGNORECASE,
)


class Memory(Struct):
    system: System = "unknown"  # for when NVML cannot say
    timers: Timers = field(default_factory=Timers)


ImexCase = Case[Settings, Observation, Memory]


def judge(case: ImexCase) -> Judgement:
    seen, memory, mode = case.observation, case.memory, case.settings.mode
    if seen.system == "no_fabric":
        yield Skip("no GPU is in an NVLink fabric now, so IMEX has nothing to serve; nvlink judges that")
        return
    if seen.system != "unknown":
        memory.system = seen.system
    if mode == "auto" and memory.system != "multi_node":
        yield Remember(memory)
        yield _not_applicable(memory.system)
        return
    assert seen.daemon is not None
    ready = is_ready(seen.daemon)
    if mode == "auto" and not ready and seen.host and seen.host.value and seen.host.value.masked:
        yield Remember(memory)
        yield Skip(
            f"{SERVICE}.service is masked, as where Kubernetes runs IMEX in pods; mode can overrule that"
        )
        return
    said = list(_judge_domain(case) if ready else _judge_daemon(case, seen.daemon))
    yield Remember(memory)
    if seen.daemon.end == "done":
        yield DAEMON_READY(ready)
    for item in said:
        # Under per_job the daemon is a job's, and the next job starts its own.
        if mode == "per_job" and isinstance(item, Finding) and item.status == "fail":
            yield structs.replace(item, status="warn")
        else:
            yield item


def _not_applicable(system: System) -> Finding | Skip:
    if system == "unknown":
        return NO_RESULT(SERVICE, "NVML cannot tell yet whether NVLink spans nodes here; mode can settle it")
    return Skip(NO_GPU if system == "no_gpu" else "NVLink does not span nodes here, so IMEX is not needed")


def _judge_daemon(case: ImexCase, daemon: Outcome[Any]) -> Iterator[Finding | Summary]:
    settings = case.settings
    state = parse_state(daemon.stdout)
    inspection = case.observation.host
    assert inspection is not None
    host = inspection.value if inspection.end == "done" else None
    if daemon.end == "unstarted":
        yield MISCONFIGURED(SERVICE, f"{settings.ctl_path} cannot be run: {daemon.error}")
    elif daemon.end == "done" and state not in (None, READY, UNAVAILABLE):
        yield _starting(case, f"is in state {state}", on_peers=str(state).startswith("WAITING_FOR"))
    elif settings.mode == "per_job" and host and not host.daemon_running:
        case.memory.timers.advance(case, {})
        yield Summary("the daemon is stopped, as it is between jobs")
    elif daemon.end != "done":
        yield daemon.failure(SERVICE)
    elif state == READY:
        yield NO_RESULT(SERVICE, f"{settings.ctl_path} -q said READY, but exited with {daemon.exit_code}")
    else:
        yield _judge_silence(case, daemon, host) if host else inspection.failure(SERVICE)


def _judge_silence(case: ImexCase, daemon: Outcome[Any], host: Host) -> Finding:
    """The tool's words for a stopped daemon are not documented, so rule out the other causes first."""
    settings = case.settings
    output = daemon.stdout + daemon.stderr
    said = f"{settings.ctl_path} -q {_quote(daemon)}"
    if host.command_service is False or (host.command_service is None and _SERVICE_OFF.search(output)):
        start = "restart it" if host.daemon_running else "run systemctl enable --now nvidia-imex"
        fix = f"set IMEX_CMD_ENABLED=1 in {settings.config_path} and {start}"
        return MISCONFIGURED(SERVICE, f"the daemon's command service is off, so it cannot be asked: {fix}")
    if daemon.exit_code in (126, 127) or _TOOL_BROKE.search(output):
        return MISCONFIGURED(SERVICE, said)
    if daemon.exit_code == 0 and parse_state(daemon.stdout) is None and not re.search("(?i)fail", output):
        return NO_RESULT(SERVICE, said)
    if not host.daemon_running:
        return reasons.STOPPED(SERVICE, f"the daemon is not running: {said}")
    if host.command_service is None:
        doubt = f"{settings.config_path} does not set IMEX_CMD_ENABLED=1"
        return MISCONFIGURED(SERVICE, f"the daemon runs but cannot be asked, and {doubt}: {said}")
    return _starting(case, f"runs but does not answer ({said})")


def _starting(case: ImexCase, what: str, *, on_peers: bool = False) -> Finding:
    """Only READY resets the timer, so a daemon that keeps restarting runs out of grace too."""
    seconds = case.memory.timers.advance(case, {"starting": 0})["starting"]
    if seconds < case.settings.start_grace_seconds:
        return reasons.STARTING(SERVICE, f"the daemon {what}")
    detail = f"the daemon {what}, not ready after {seconds:.0f} s"
    return reasons.STUCK(SERVICE, detail, scope="shared" if on_peers else "node")


def _judge_domain(case: ImexCase) -> Judgement:
    listing, host = case.observation.domain, case.observation.host
    domain = parse_domain(listing.stdout) if listing and listing.end == "done" else None
    if domain is None:
        case.memory.timers.advance(case, {})
        yield reasons.DOMAIN_UNKNOWN("domain", f"{case.settings.ctl_path} -N {_quote(listing)}")
        return
    local = find_local(domain, host.value.names if host and host.value else ())
    wrong = troubles(domain, local)
    up = not wrong and domain.state in ("UP", "")
    ready = sum(member.state == READY for member in domain.members.values())
    tally = f"{ready} of {len(domain.members)} nodes are ready"
    yield from (DOMAIN_UP(up), NODES(len(domain.members)), NODES_READY(ready))
    yield Summary(f"the daemon is ready; {tally}")
    if fault := _own_fault(case, domain, local):
        yield fault
    elif not up:
        state = "" if domain.state in ("UP", "") else f"the domain is {domain.state}, "
        yield reasons.DOMAIN_DEGRADED("domain", "; ".join([state + tally, *wrong]))


def _own_fault(case: ImexCase, domain: Domain, local: int | None) -> Finding | None:
    unreached = [] if local is None else cut_off_from(domain, local)
    lasted = case.memory.timers.advance(case, {"isolated": 0} if unreached else {})
    if local is None:
        return None
    if rivals := outvoted_by(domain, local):
        refusal = mismatch(domain, local, rivals[0]) or ""
        ours, theirs = domain.members[local].version, domain.members[rivals[0]].version
        versions = f" ({ours} here, {theirs} there)" if refusal == "version" and ours and theirs else ""
        detail = f"{len(rivals)} peers refuse this tray's {refusal}{versions}: {listed(domain, rivals)}"
        return _REFUSALS[refusal](SERVICE, detail)
    if unreached and lasted["isolated"] >= case.settings.start_grace_seconds:
        return reasons.ISOLATED(
            SERVICE, f"this tray reaches none of its ready peers: {listed(domain, unreached)}"
        )
    return None


def _quote(outcome: Outcome[Any] | None) -> str:
    if outcome is None or outcome.hung:
        return "gave no answer in time"
    text = " ".join(f"{outcome.stdout} {outcome.stderr} {outcome.error}".split())[:200]
    return f"exited with {outcome.exit_code} and said " + (f'"{text}"' if text else "nothing")
