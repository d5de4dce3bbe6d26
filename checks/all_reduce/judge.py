"""The verdict on an all_reduce."""

import re

from msgspec import structs

from checks import Case, Finding, Judgement, Metric, Skip, Summary
from checks.all_reduce.bandwidth import bus_gbps, collective_seconds, published_gbps
from checks.all_reduce.observation import Observation, Rank
from checks.all_reduce.reasons import BY_STAGE, DEVICE, HARNESS, IMPORT, SLOW, TRANSPORT
from checks.all_reduce.settings import Settings
from checks.all_reduce.sums import wrong_sums
from checks.ranks.blame import Fault, faults
from checks.ranks.causes import NO_GPU_USED, Cause, Words
from checks.ranks.observation import Attempt
from checks.ranks.verdict import UNKNOWN, broken_protocol, explain, finding, why_not_run
from checks.rules.gpus import NO_GPU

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
_WORDS = Words(
    "all_reduce",
    "NCCL",
    "message_mib",
    "the library's version, env and, for ib_loopback, libibverbs and the ports",
)
_NETWORK = Cause(
    True,
    'Check the NICs and their ports, and see if transport = "nvlink" passes, then run healthctl check all_reduce.',
)


def judge(case: Case[Settings, Observation, None]) -> Judgement:
    settings, seen = case.settings, case.observation
    if not seen.attempts:
        yield _not_run(case)
        return
    attempt = seen.attempts[-1]
    if not case.named and all(_lacks_nccl(rank) for rank in attempt.ranks):
        yield Skip("no NCCL library, so the GPUs were not tested: install libnccl.so.2 or set nccl_library")
        return
    findings = [_finding(fault, attempt, settings) for fault in faults(attempt, wrong_sums(attempt.ranks))]
    findings = findings or broken_protocol(attempt, HARNESS)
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
    if why := why_not_run(seen, case.settings.ranks, IMPORT, DEVICE):
        return why
    if not case.named:
        return Skip(NO_GPU)
    return IMPORT(
        "",
        f"nothing ran, so {UNKNOWN}: no NVIDIA driver answers, and {NO_GPU}",
        action='Run it on a GPU node; for other devices set backend = "torch" and torch_backend.',
    )


def _lacks_nccl(rank: Rank) -> bool:
    return rank.report.error.startswith("ImportError: libnccl.so.2: cannot open shared object file")


def _finding(fault: Fault, attempt: Attempt[Rank], settings: Settings) -> Finding:
    reason = HARNESS if fault.ranks[0].lost else BY_STAGE.get(fault.stage, HARNESS)
    suspect = None
    if settings.torch_backend == "gloo":
        suspect = NO_GPU_USED
    elif settings.transport == "ib_loopback" and fault.stage in ("process_group", "collective"):
        suspect = _NETWORK
    return finding(fault, attempt, reason, explain(fault, attempt, suspect), _WORDS)


def _transport(settings: Settings, attempt: Attempt[Rank]) -> Judgement:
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
