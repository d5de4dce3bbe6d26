"""The verdict on an all_reduce."""

import os
import re
import signal

from msgspec import structs

from checks import Case, Finding, Judgement, Metric, Skip, Summary, counted
from checks.all_reduce import causes
from checks.all_reduce.bandwidth import bus_gbps, collective_seconds, published_gbps
from checks.all_reduce.blame import Fault, faults, hang_of, last_words
from checks.all_reduce.causes import Cause, cause_of
from checks.all_reduce.observation import STAGES, Attempt, Observation, Rank
from checks.all_reduce.reasons import BY_STAGE, DEVICE, HARNESS, IMPORT, SLOW, TRANSPORT
from checks.all_reduce.settings import Settings
from checks.rules.gpus import ALL_IGNORED, NO_GPU

BANDWIDTH = Metric(
    "all_reduce_bus_bandwidth_bytes_per_second",
    "Bus bandwidth of the last all_reduce.",
    better="higher",
    title="bus bandwidth",
    unit=("GB/s", 1e9),
)
PUBLISHED = Metric(
    "all_reduce_published_bus_bandwidth_bytes_per_second", "Published bus bandwidth for these GPUs and size."
)
STARTUP = Metric("all_reduce_startup_seconds", "Time until all ranks were through their first collective.")
COLLECTIVE = Metric("all_reduce_collective_seconds", "Time of one all_reduce.")

_SLOW_BELOW = 0.7
_CLEAR_STALL_SECONDS = 5
_SENT_BY_OTHERS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)
_UNKNOWN = "the GPUs' health is unknown"


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, seen = case.settings, case.observation
    if not seen.attempts:
        yield _not_run(case)
        return
    attempt = seen.attempts[-1]
    if not case.named and all(_lacks_nccl(rank) for rank in attempt.ranks):
        yield Skip("no NCCL library, so the GPUs were not tested: install libnccl.so.2 or set nccl_library")
        return
    findings = [_finding(fault, attempt, settings) for fault in faults(attempt)] or _broken_protocol(attempt)
    if attempt.cut_short and len(seen.attempts) > 1 and all(f.status == "error" for f in findings):
        # The retry proved nothing, but the first run verified the GPUs.
        seen, findings = structs.replace(seen, attempts=seen.attempts[:1]), []
    yield from findings
    if not findings:
        yield from _transport(settings, seen.attempts[-1])
        yield from _performance(settings, seen)


def _not_run(case: Case[Settings, Observation, None]) -> Finding | Skip:
    seen = case.observation
    if seen.mig:
        return Skip(f"MIG is enabled on {', '.join(seen.mig)}, and NCCL does not run across MIG instances")
    if seen.driver_error:
        return IMPORT("", f"the NVIDIA driver cannot be used, so {_UNKNOWN}: NVML says {seen.driver_error}")
    if case.settings.ranks:
        aside = f", and {len(seen.ignored)} under ignore" if seen.ignored else ""
        return DEVICE(
            "",
            f"ranks is {case.settings.ranks}, but this node has {counted(len(seen.gpus), 'NVIDIA GPU')}{aside}",
            action="Correct ranks, or find the missing GPUs with lspci.",
            repair="none",
        )
    if seen.ignored:
        return Skip(ALL_IGNORED)
    if not case.named:
        return Skip(NO_GPU)
    return IMPORT(
        "",
        f"nothing ran, so {_UNKNOWN}: no NVIDIA driver answers, and {NO_GPU}",
        action='Run it on a GPU node; for other devices set backend = "torch" and torch_backend.',
    )


def _lacks_nccl(rank: Rank) -> bool:
    return rank.report.error.startswith("ImportError: libnccl.so.2: cannot open shared object file")


def _finding(fault: Fault, attempt: Attempt, settings: Settings) -> Finding:
    first, everyone = fault.ranks[0], len(fault.ranks) == len(attempt.ranks)
    if len(fault.ranks) == 1:
        subject, who = first.subject, str(first)
    elif everyone:
        subject, who = "", f"all {len(fault.ranks)} ranks"
    else:
        subject, who = ",".join(rank.subject for rank in fault.ranks), ", ".join(map(str, fault.ranks))
    logs = f"; logs in {os.path.dirname(first.log)}" if first.log else ""
    reason = HARNESS if first.lost else BY_STAGE.get(fault.stage, HARNESS)
    cause = _cause(fault, attempt) or _other_suspect(fault, everyone, settings)
    if cause and not cause.unfit:
        changes = {"status": "error", "scope": "agent", "action": cause.action, "repair": "none"}
    elif cause and cause.action and reason.status == "fail":
        changes = {"action": cause.action, "repair": "none"}
    else:
        changes = {}
    unknown = f"; {_UNKNOWN}" if changes.get("status", reason.status) == "error" else ""
    return reason(subject, f"{who} {fault.what}{unknown}{logs}", **changes)


def _cause(fault: Fault, attempt: Attempt) -> Cause | None:
    first = fault.ranks[0]
    if fault.hung:
        return causes.BUDGET if attempt.cut_short and not _clearly_hung(fault, attempt) else None
    if first.lost or not fault.ended or fault.stage in ("", "import"):
        return None
    if first.outcome.exit_code == -signal.SIGKILL and attempt.oom_killed and not first.report.error:
        return causes.OUT_OF_MEMORY
    # NCCL's first warning is often the cause, and its last error only the effect.
    warnings = [line for line in first.outcome.stdout.splitlines() if "NCCL WARN" in line]
    return cause_of("\n".join([last_words(first), *warnings]))


def _other_suspect(fault: Fault, everyone: bool, settings: Settings) -> Cause | None:
    """Where resetting a GPU, which can mean a reboot, would not help."""
    first = fault.ranks[0]
    died_of = -(first.outcome.exit_code or 0) if fault.ended else 0
    several = len(fault.ranks) > 1
    if hang_of(first) == "stopped" or died_of in _SENT_BY_OTHERS:
        return causes.SIGNALLED
    if died_of in _CRASHES:
        return causes.ALL_CRASH if several and everyone else causes.CRASH
    if settings.torch_backend == "gloo":
        return causes.NO_GPU_USED
    if settings.transport == "ib_loopback" and fault.stage in ("process_group", "collective"):
        return causes.NETWORK
    if several and everyone and fault.hung and hang_of(first) != "driver":
        return causes.ALL_HANG
    return causes.SHARED_ERROR if several and fault.ended else None


def _clearly_hung(fault: Fault, attempt: Attempt) -> bool:
    """Whether a stall shows a hang, though the budget ended it before the check's own limit did."""
    first = fault.ranks[0]
    if hang_of(first) == "stopped":
        return True
    alone = len(fault.ranks) == 1 < len(attempt.ranks)
    quick_step = not first.in_slow_step or (fault.stage == "collective" and alone)
    return quick_step and attempt.stalled_seconds >= max(_CLEAR_STALL_SECONDS, attempt.seconds / 2)


def _broken_protocol(attempt: Attempt) -> list[Finding]:
    return [
        HARNESS(rank.subject, f"{rank} did not report each stage once and in order, so {_UNKNOWN}")
        for rank in attempt.ranks
        if tuple(step for step in rank.steps if step in STAGES) != STAGES
    ]


def _transport(settings: Settings, attempt: Attempt) -> Judgement:
    if settings.transport != "nvlink" and len(attempt.ranks) == 1:
        yield TRANSPORT("", f"one GPU sends nothing, so {settings.transport} was not tested")
    elif settings.transport == "mnnvl" and not any(
        re.search(r"\bMNNVL 1\b", rank.outcome.stdout) for rank in attempt.ranks
    ):
        yield TRANSPORT("", "NCCL's log does not show multi-node NVLink in use, so IMEX was not tested")


def _performance(settings: Settings, seen: Observation) -> Judgement:
    attempt, size = seen.attempts[-1], settings.message_mib
    startup = max(map(_startup_seconds, attempt.ranks))
    yield STARTUP(startup)
    yield COLLECTIVE(collective_seconds(attempt))
    count = len(attempt.ranks)
    of = f" of {len(seen.gpus)}" if len(seen.gpus) > count else ""
    unit = ("CPU rank" if settings.torch_backend == "gloo" else "GPU") + ("s" if count > 1 or of else "")
    library = attempt.ranks[0].report.library
    yield Summary(f"verified {size} MiB on {count}{of} {unit} ({library}); start-up took {startup:.1f} s")

    if seen.ignored:
        yield Summary(f"ignored: {', '.join(seen.ignored)}")

    measured = bus_gbps(attempt, size)
    if measured is None:
        yield Summary("one rank moves no data, so there is no bandwidth to report")
        return
    names = [seen.gpus.get(rank.gpu, "") for rank in attempt.ranks]
    published = None if settings.transport == "ib_loopback" else published_gbps(names, size)
    bandwidth = f"bus bandwidth {measured:.1f} GB/s"
    yield BANDWIDTH(measured * 1e9)
    if published:
        yield PUBLISHED(published * 1e9)
        yield Summary(f"{bandwidth}, {measured / published:.0%} of the published {published:g}")
    else:
        yield Summary(f"{bandwidth}, with no published figure for this hardware, size and transport")

    if measured < (floor := settings.min_busbw_gbps or 0):
        below = f"{bandwidth} at {size} MiB is below min_busbw_gbps = {floor:g}"
        if len(seen.attempts) > 1:
            yield SLOW("", f"{below}, in two runs", status="fail")
        else:
            yield SLOW("", f"{below}, and no time was left to confirm it")
    elif published and measured < _SLOW_BELOW * published:
        share = f"{measured / published:.0%} of the {published:g} GB/s published for {count} x {names[0]}"
        yield SLOW("", f"{bandwidth} at {size} MiB is {share}")


def _startup_seconds(rank: Rank) -> float:
    timed = next((at for at, step in enumerate(rank.steps) if "timed all_reduce" in step), 0)
    return sum(seconds for _, seconds in rank.outcome.steps[:timed])
