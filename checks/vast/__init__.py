"""A VAST or other NFS mount: the right one, connected, answering and writable by a job."""

from msgspec import Struct

from checks import NO_RESULT, Case, Check, Context, Finding, Judgement, Metric, Outcome, Summary
from checks.contract.wording import size
from checks.readers.mounts import Mount, MountTableError, mount_holding, read_table
from checks.vast.peers import Peers
from checks.vast.reasons import (
    CODE,
    FINDMNT_FAILED,
    HUNG,
    NO_SPACE,
    NOT_USABLE,
    TRANSPORT_DEGRADED,
    WRONG_FILESYSTEM,
)
from checks.vast.settings import Settings, identify
from checks.vast.visit import LOCAL_STAGES, Visit, count_peers, visit

GIB = 1 << 30
_RECOUNT_SECONDS = 0.4
_OUT_OF_RESOURCES = ("EMFILE", "ENFILE", "ENOMEM")  # the probe's own, which says nothing of the mount
# The server's answers to a read-only export, an unexport, a folder's mode or a folder that it has lost.
_REFUSALS = ("EROFS", "EACCES", "EPERM", "ESTALE", "ENOENT", "ENOTDIR", "EREMOTEIO")

FREE = Metric("vast_free_bytes", "Space that the probe's user can still take.")
SIZE = Metric("vast_size_bytes", "Size of the share.")
LATENCY = Metric("vast_stage_duration_seconds", "How long each stage of the latest probe took.")
PEERS = Metric("vast_peers", "Distinct servers with an established connection.")
SYN_SENT = Metric("vast_syn_sent_sockets", "Connections to the mount's servers that are unanswered.")


class Observation(Struct):
    seen: Visit
    outcome: Outcome[None] | None = None  # None if the table alone settled it
    allowed_seconds: float = 0.0


async def probe(context: Context, settings: Settings) -> Observation:
    seen = Visit(settings.point)
    context.watch_mount(seen.point)
    try:
        mount = seen.mount = mount_holding(read_table(context.paths.procfs), seen.point)
    except MountTableError as error:
        return Observation(Visit(seen.point, table_error=str(error)))
    problem = identify(settings, seen.point, mount)
    if problem and problem.reason == WRONG_FILESYSTEM.name:
        return Observation(seen)  # whereas no mount may be a symlink or an idle automount

    left = context.remaining()
    allowed = min(settings.probe_timeout_seconds, left - min(_RECOUNT_SECONDS, left / 5))
    # The lease is the mount's, not the path's: a probe stuck on a detached mount says nothing of its successor.
    lease = f"mount:{seen.point}:{mount.id if mount else ''}"
    outcome = await context.call(visit, (settings, context.paths), lease=lease, timeout=allowed)
    seen, outcome.value = outcome.value or seen, None
    for path in [
        seen.point,
        *map(settings.below, [*settings.require_paths_on_mount, settings.probe_subdir or "."]),
    ]:
        context.watch_mount(path)
    if outcome.hung and seen.mount and outcome.step not in LOCAL_STAGES:
        recount = await context.call(count_peers, (seen.mount, context.paths), timeout=_RECOUNT_SECONDS)
        seen.peers = recount.value
    return Observation(seen, outcome, allowed)  # type: ignore[arg-type]


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, seen, outcome = case.settings, case.observation.seen, case.observation.outcome
    path = settings.point
    if seen.table_error:
        yield FINDMNT_FAILED(path, seen.table_error)
        return
    yield from _metrics(path, case.observation)
    if outcome and outcome.end != "done":
        yield from _unfinished(settings, seen, outcome, case.observation.allowed_seconds)
    elif problem := identify(settings, seen.point, seen.mount):
        yield problem
    elif seen.replaced:
        yield WRONG_FILESYSTEM(path, f"the mount at {path} was replaced during the check")
    elif seen.mount and (seen.failure or seen.free is not None):
        findings = [*_use(settings, seen, seen.mount), *_transport(settings, seen.peers)]
        yield from findings
        if not findings:
            yield Summary(_summary(settings, seen, seen.mount))
    else:
        yield NO_RESULT(path, f"{path} was not probed, since it did not match the settings at the time")


def _unfinished(settings: Settings, seen: Visit, outcome: Outcome[None], allowed: float) -> Judgement:
    path = settings.point
    if not outcome.hung or outcome.step in LOCAL_STAGES:
        if seen.mount and seen.failure and not identify(settings, seen.point, seen.mount):
            yield from _use(settings, seen, seen.mount)  # what was seen before the probe broke still stands
        yield outcome.failure(path)
        return
    # A dead server's sockets stay established for minutes, so only unanswered connects point at the network.
    if seen.peers and seen.peers.syn_sent and not seen.peers.peers:
        yield from _transport(settings, seen.peers)
    seconds = outcome.seconds if outcome.end == "stuck" else allowed
    process = f" ({outcome.diagnosis})" if outcome.diagnosis else ""
    yield HUNG(path, f"{path} gave no answer to {outcome.step} in {round(seconds, 1):g} s{process}")


def _use(settings: Settings, seen: Visit, mount: Mount) -> list[Finding]:
    path, failure = settings.point, seen.failure
    findings = [
        WRONG_FILESYSTEM(stray, f"{stray} is not on {path} but on {where}")
        for stray, where in seen.elsewhere.items()
    ]
    if mount.read_only:
        sandbox = (
            "" if mount.superblock_read_only else "; if jobs can write, the agent's unit file is the cause"
        )
        findings.append(NOT_USABLE(path, f"{path} is mounted read-only{sandbox}"))
    if failure and failure.errno in _OUT_OF_RESOURCES:
        findings.append(NO_RESULT(path, f"the probe could not go past {failure.stage}: {failure.text}"))
    elif failure:
        reason = NO_SPACE if failure.errno in ("ENOSPC", "EDQUOT") else NOT_USABLE
        squashed = failure.errno in ("EACCES", "EPERM") and seen.user == "root"
        hint = "; root may be squashed, so set probe_user" if squashed else ""
        what = f"{failure.stage} as {seen.user} failed on {path}: {failure.text} ({failure.errno})"
        ours = failure.local or (failure.errno == "EROFS" and mount.read_only)
        scope = "shared" if failure.errno in _REFUSALS and not ours else reason.scope
        findings.append(reason(path, what + hint, scope=scope))
    if seen.free is not None and seen.free < settings.min_free_gib * GIB:
        findings.append(
            NO_SPACE(path, f"{path} has {size(seen.free)} free, below {settings.min_free_gib:g} GiB")
        )
    return findings


def _transport(settings: Settings, found: Peers | None) -> list[Finding]:
    if found is None or found.uncounted or found.peers >= settings.min_established_peers:
        return []
    path = settings.point
    return [
        TRANSPORT_DEGRADED(
            path,
            f"{path} has {found.peers} of {settings.min_established_peers} required peers on port {found.port}: "
            f"{found.established} established, {found.syn_sent} SYN-SENT",
        )
    ]


def _summary(settings: Settings, seen: Visit, mount: Mount) -> str:
    parts = [f"{settings.point} is {mount.source} ({mount.fstype})", f"{size(seen.free or 0)} free"]
    if found := seen.peers:
        parts.append(
            f"peers not counted, as {found.uncounted}" if found.uncounted else f"peers: {found.peers}"
        )
    parts.append(f"wrote as {seen.user}" if seen.wrote else "writing was not tested (no probe_subdir)")
    return "; ".join(parts)


def _metrics(path: str, observation: Observation) -> Judgement:
    seen = observation.seen
    if seen.free is not None and seen.size is not None:
        yield FREE(seen.free, path=path)
        yield SIZE(seen.size, path=path)
    if seen.peers and not seen.peers.uncounted:
        yield PEERS(seen.peers.peers, path=path)
        yield SYN_SENT(seen.peers.syn_sent, path=path)
    stages: dict[str, float] = {}
    for stage, seconds in observation.outcome.steps if observation.outcome else ():
        stages[stage] = stages.get(stage, 0.0) + seconds
    yield from (LATENCY(seconds, path=path, stage=stage) for stage, seconds in stages.items())


CHECK = Check(
    description="A VAST or other NFS mount: the right one, connected, answering and writable by a job.",
    settings=Settings,
    codes=(CODE,),
    probe=probe,
    judge=judge,
    after_job=False,
    probe_settings=("path", "probe_subdir", "require_paths_on_mount", "probe_user"),
)
